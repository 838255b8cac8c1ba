"""KServe's Python clients. They pin other versions of our dependencies, so they are installed apart."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from benchmarks.assets import cached

PACKAGE = "kserve==0.21.0"


def install(folder):
    shutil.rmtree(folder, ignore_errors=True)
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--no-warn-conflicts"]
    subprocess.run([*pip, "--target", folder, PACKAGE], check=True)


@pytest.mark.slow
def test_rest_and_grpc(served):
    packages = cached(f"{PACKAGE.replace('==', '-')}-python{sysconfig.get_python_version()}", install)
    caller = Path(__file__).with_name("kserve_caller.py")
    printed = subprocess.check_output(
        [sys.executable, "-S", caller, served.url, served.grpc_address],
        env={**os.environ, "PYTHONPATH": str(packages), "no_proxy": "127.0.0.1"},
    )
    replies = [["asked", "plain", "y", [2, 2], [2, 3, 4, 5]], ["asked", "text", "y", [2, 1], ["日本語", "a"]]]
    expected = {"health": [True, True], "ready": [True, False], "replies": replies * 2}
    assert json.loads(printed.splitlines()[-1]) == [expected, expected]
