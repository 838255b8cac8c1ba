"""Finds and calls the programs that deploy/check installs."""

import shutil
import subprocess

import httpx
import onnx.parser
import pytest

from benchmarks.processes import ROOT

DEPLOY = ROOT / "deploy"
CACHE = ROOT / ".cache/deploy"


def program(name):
    path = shutil.which(name, path=CACHE / "tools/bin") or shutil.which(name)
    if not path:
        pytest.fail(f"{name} is not installed: run these tests with deploy/check")
    return path


def run(name, *arguments, **options):
    """The program's output. It must succeed."""
    done = subprocess.run([program(name), *map(str, arguments)], capture_output=True, text=True, **options)
    if done.returncode:
        raise RuntimeError(f"{name} failed:\n{done.stdout[-3000:]}{done.stderr[-3000:]}")
    return done.stdout


def client(url, key="", **options):
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    return httpx.Client(base_url=url, headers=headers, timeout=60, trust_env=False, **options)


def adder(amount):
    """The bytes of a model that adds `amount`, so that an answer tells which upload gave it."""
    return onnx.parser.parse_model(
        f"""<ir_version: 9, opset_import: ["" : 17]>
        adder (float[N,1] x) => (float[N,1] y) {{
            amount = Constant<value_float={amount}.0>()  y = Add(x, amount)
        }}"""
    ).SerializeToString()


def call_adder(http, path, **parameters):
    tensor = {"name": "x", "datatype": "FP32", "shape": [1, 1], "data": [0]}
    return http.post(f"{path}/infer", json={"inputs": [tensor], "parameters": parameters})


def amount_added(reply):
    assert reply.status_code == 200, reply.text
    return reply.json()["outputs"][0]["data"][0]
