"""Bounded runs of two fuzzers: atheris on the parsers, and schemathesis on a real server."""

import importlib.util
import re
import subprocess
import sys

import numpy as np
import pytest

from tests import models
from tests.harness import ROOT, Server

pytestmark = pytest.mark.slow


def needs(package):
    return pytest.mark.skipif(
        not importlib.util.find_spec(package), reason=f"needs {package}, of the fuzz extra"
    )


@needs("atheris")
@pytest.mark.parametrize(
    "target", ["body", "numbers", "head", "compressed", "http2", "grpc_request", "upload", "config"]
)
def test_a_parser_under_atheris(tmp_path, target):
    options = ["-seed=1", "-max_total_time=2", "-timeout=30", f"-artifact_prefix={tmp_path}/"]
    command = [sys.executable, "-m", "tests.fuzz.targets", target, tmp_path, *options]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, errors="replace")
    assert run.returncode == 0, (run.stdout + run.stderr)[-4000:]
    assert re.search(r"Done \d+ runs", run.stderr)


# Most calls name a model that exists, or they would get no further than a 404. Deletions name another.
CONFIG = """
[dictionaries.names]
values = ["plus", "sum"]

[parameters]
"path.name" = { dictionary = "names", probability = 0.9 }
"path.version" = "1"

[[operations]]
include-method = ["DELETE"]
parameters = { "path.name" = "spare" }

[[operations]]
include-path-regex = "/repository/models/"
parameters = { "path.name" = "spare" }
"""


@needs("schemathesis")
def test_the_api_under_schemathesis(tmp_path):
    (tmp_path / "schemathesis.toml").write_text(CONFIG)
    with Server() as server:
        for name, model in (
            ("plus", models.plus(1)),
            ("spare", models.plus(1)),
            ("sum", models.accumulator()),
        ):
            server.upload(name, model)
        options = (
            "--checks not_a_server_error --phases coverage,fuzzing --max-examples 10 --seed 1 --no-color"
        )
        command = [sys.executable, "-c", "from schemathesis.cli import schemathesis; schemathesis()", "run"]
        command += [f"{server.url}/openapi.json", *options.split(), "--suppress-health-check", "all"]
        run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert run.returncode == 0, (run.stdout + run.stderr)[-6000:]
        assert "Traceback" not in server.log
        assert server.infer("plus/versions/1", {"x": np.float32([[1]])})["y"] == 2
        assert server.devices()[0]["restarts"] == 0
