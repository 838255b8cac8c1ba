"""`--ops-library`, with onnxruntime-extensions."""

import io
import os
import subprocess
import sys
import zipfile
from unittest import mock

import numpy as np
import pytest
from onnx import helper

from tests import models
from tests.harness import Server, error, free_port

# The import changes the environment, which the other tests' processes must not inherit.
with mock.patch.dict(os.environ):
    extensions = pytest.importorskip("onnxruntime_extensions", reason="the extensions are not installed")


def upper_case():
    model = models.parse("(string[N] x) => (string[N] y) { y = ai.onnx.contrib.StringUpper(x) }")
    model.opset_import.append(helper.make_opsetid("ai.onnx.contrib", 1))
    return model


@pytest.mark.slow
def test_workers_and_sandboxes_load_the_library():
    with Server("--ops-library", extensions.get_library_path()) as server:
        server.upload("upper", upper_case())
        assert server.infer("upper", {"x": np.array(["ab", "c"], object)})["y"].tolist() == ["AB", "C"]
        assert server.post("/v1/models/upper:predict", json={"instances": ["d"]}).json() == {
            "predictions": ["D"]
        }
        assert "StringUpper" in str(server.json("/v2/models/upper/plan"))
        assert "StringUpper" in server.batching("upper")["reason"]


def test_the_environment_that_the_extensions_leave_breaks_nothing():
    with Server(env={"PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION": "python"}) as server:
        server.upload("mlp", models.mlp())
        assert server.json("/v2/models/mlp/config")["input"][0]["data_type"] == "TYPE_FP32"


def test_an_upload_cannot_name_a_library(server, name):
    library = extensions.get_library_path()
    config = f'backend: "onnxruntime" model_operations {{ op_library_filename: "{library}" }}'
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as folder:
        folder.writestr("model.onnx", upper_case().SerializeToString())
        folder.writestr("config.pbtxt", config)
    assert "op_library_filename" in error(server.put(f"/v2/models/{name}", content=archive.getvalue()), 400)
    assert "StringUpper" in error(
        server.put(f"/v2/models/{name}", content=upper_case().SerializeToString()), 400
    )


@pytest.mark.slow
def test_a_file_that_is_no_library_stops_the_start(tmp_path):
    (library := tmp_path / "broken.so").write_text("not a library")
    options = ["--port", str(free_port()), "--store", tmp_path / "store", "--devices", "cpu"]
    ended = subprocess.run(
        [sys.executable, "-m", "opserve", "serve", *options, "--ops-library", library],
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert ended.returncode and f"--ops-library {library} cannot be loaded" in ended.stderr
