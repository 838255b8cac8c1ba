"""One server with every extra at work. .ci/versions runs this at both ends of the declared versions."""

import ast
import importlib.metadata
import json
import re
import sys
import threading
import tomllib
from http.server import BaseHTTPRequestHandler, HTTPServer

import grpc
import numpy as np
import pytest
import safetensors.numpy
import tritonclient.grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests import models
from tests.e2e.test_accelerators import SOFTWARE, VULKAN, needs_vulkan
from tests.harness import ROOT, Server, eventually, free_port
from tests.runtime.store.mock_s3 import MockS3

GRPC_PORT = free_port()
X = {"x": models.floats(3000, 4)}


@pytest.fixture(scope="module")
def spans():
    exported = []

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            exported.append(self.rfile.read(int(self.headers["content-length"])))
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Collector) as collector:
        threading.Thread(target=collector.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{collector.server_port}", exported
        collector.shutdown()


@pytest.fixture(scope="module")
def s3():
    with MockS3() as mock:
        yield mock


@pytest.fixture(scope="module")
def full(s3, spans):
    env = s3.env | SOFTWARE | {"OTEL_EXPORTER_OTLP_ENDPOINT": spans[0], "OTEL_BSP_SCHEDULE_DELAY": "100"}
    options = [
        "--demo",
        "--log-format=json",
        "--access-log",
        "--memory-budget=1GB",
        f"--grpc-port={GRPC_PORT}",
    ]
    devices = "cpu,webgpu:0" if VULKAN.exists() else "cpu"
    with Server(*options, f"--devices={devices}", store=s3.location, env=env) as server:
        server.upload("mlp", models.mlp())
        yield server


@pytest.mark.parametrize("device", ["cpu", pytest.param("webgpu:0", marks=needs_vulkan)])
def test_http_answers_and_is_counted_logged_and_traced(full, spans, device):
    answer = full.infer("mlp", X, id=f"on-{device}", parameters={"device": device})
    models.assert_close(answer, models.reference(models.mlp(), X), 1e-4)
    assert eventually(lambda: full.metric("opserve_op_duration_seconds_count", model="mlp", device=device))
    line = eventually(lambda: next((each for each in full.log.splitlines() if f"on-{device}" in each), None))
    assert json.loads(line)["status"] == 200
    assert eventually(lambda: any(b"mlp" in each for each in spans[1]))


def test_grpc_answers(full):
    with tritonclient.grpc.InferenceServerClient(f"127.0.0.1:{GRPC_PORT}") as client:
        given = tritonclient.grpc.InferInput("x", X["x"].shape, "FP32").set_data_from_numpy(X["x"])
        answer = {"y": client.infer("mlp", [given]).as_numpy("y")}
        assert client.get_model_config("mlp").config.name == "mlp"
    models.assert_close(answer, models.reference(models.mlp(), X), 1e-4)
    with grpc.insecure_channel(f"127.0.0.1:{GRPC_PORT}") as channel:
        health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    assert health.status == health.SERVING


def test_new_weights_are_served_and_kept_on_s3(full, s3):
    scale = models.parse("(float[N, 2] x) => (float[N, 2] y) { y = Mul(x, w) }", w=np.float32([1, 1]))
    full.upload("scale", scale)
    weights = safetensors.numpy.save({"w": np.float32([2, 3])})
    assert full.post("/v2/models/scale/weights", content=weights).status_code == 200
    assert full.infer("scale", {"x": np.float32([[1, 1]])})["y"].tolist() == [[2, 3]]
    assert "prefix/index/scale@2.version" in s3.objects


def test_the_pages_and_what_they_load_are_served(full):
    assert "/v2/health/ready" in full.json("/openapi.json")["paths"]
    for page in ("/", "/docs"):
        reply = full.get(page)
        files = re.findall(r'(?:src|href)="([^"]+\.(?:js|css))"', reply.text)
        assert files and all(full.get(reply.url.join(each)).status_code == 200 for each in files)


def test_everything_that_the_source_imports_is_declared():
    def plain(requirement):
        return re.match(r"[\w.-]+", requirement)[0].lower().replace("_", "-")

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for_users = ("cuda", "grpc", "openvino", "otel", "s3", "webgpu")
    extras = [project["optional-dependencies"][each] for each in for_users]
    declared = {plain(each) for listed in (project["dependencies"], *extras) for each in listed}
    imported = set()
    for path in (*ROOT.glob("runtime/**/*.py"), *ROOT.glob("service/**/*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imported |= {each.name for each in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module)
    outside = {each.partition(".")[0] for each in imported} - {"opserve", *sys.stdlib_module_names}
    assert "numpy" in outside
    # These need not be installed here.
    providers = {"cuda": ["cuda-bindings"], "openvino": ["openvino"], "simdjson": ["pysimdjson"]}
    providers |= importlib.metadata.packages_distributions()
    assert {each for each in outside if declared.isdisjoint(map(plain, providers.get(each, ())))} == set()
