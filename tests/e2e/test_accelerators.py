"""Accelerators. WebGPU over software Vulkan proves the code path anywhere; tests marked `gpu` need CUDA."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime_ep_webgpu
import psutil
import pytest

from tests import models
from tests.e2e.test_batching import check_together
from tests.harness import ROOT, Server, eventually, together

VULKAN = Path("/usr/lib/chromium/vk_swiftshader_icd.json")
SOFTWARE = {"VK_ICD_FILENAMES": str(VULKAN), "ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER": "1"}

needs_vulkan = pytest.mark.skipif(not VULKAN.exists(), reason="needs Debian's chromium-common and libvulkan1")


@pytest.fixture(scope="module")
def webgpu():
    with Server("--devices", "webgpu:0,cpu", env=SOFTWARE) as server:
        yield server


@needs_vulkan
def test_a_pipeline_crosses_from_the_accelerator_to_the_cpu(webgpu):
    webgpu.upload("mlp", models.mlp())
    webgpu.upload("plus", models.plus(1))
    steps = [
        {"model": "mlp", "inputs": {"x": "x"}, "outputs": {"y": "between"}, "device": "webgpu:0"},
        {"model": "plus", "inputs": {"x": "between"}, "outputs": {"y": "y"}, "device": "cpu"},
    ]
    assert webgpu.put("/v2/pipelines/both", json={"steps": steps, "outputs": ["y"]}).status_code == 200
    requests = [{"x": models.floats(1 + seed % 3, 4, seed=seed)} for seed in range(16)]
    answers = together(lambda inputs: webgpu.infer("both", inputs), requests)
    for answer, direct in zip(answers, models.reference(models.mlp(), requests), strict=True):
        models.assert_close(answer, {"y": direct["y"] + 1}, 1e-4)
    assert [each["provider"] for each in webgpu.devices()] == [
        "WebGpuExecutionProvider",
        "CPUExecutionProvider",
    ]
    profile = eventually(lambda: (found := webgpu.json("/v2/models/mlp/profile"))["runs"] and found)
    assert profile["timing"] == "launch" and "WebGpuExecutionProvider" in {
        node["provider"] for node in profile["nodes"]
    }
    assert webgpu.metric("opserve_profile_info", model="mlp", device="webgpu:0", timing="launch") == 1


@needs_vulkan
def test_nodes_that_land_on_the_cpu_are_shown(webgpu, name):
    webgpu.upload(
        name, models.parse("(float[N, 4] x) => (float[N, 4] y) { t = Tanh(x) y = ai.onnx.ml.Binarizer(t) }")
    )
    providers = {
        task["op_type"]: task["provider"] for task in webgpu.json(f"/v2/models/{name}/plan")["tasks"]
    }
    assert (providers["Tanh"], providers["Binarizer"]) == ("WebGpuExecutionProvider", "CPUExecutionProvider")
    assert webgpu.metric("opserve_cpu_fallback_nodes", model=name, device="webgpu:0") == 1


@needs_vulkan
def test_a_plugin_provider_is_given_by_its_library(name):
    with Server("--devices", f"vendor:0={onnxruntime_ep_webgpu.get_library_path()}", env=SOFTWARE) as server:
        server.upload(name, models.mlp())
        assert (
            check_together(
                server, name, models.mlp(), [{"x": models.floats(1, 4, seed=seed)} for seed in range(7)], 1e-4
            )
            < 7
        )
        assert [(each["name"], each["provider"]) for each in server.devices()] == [
            ("vendor:0", "WebGpuExecutionProvider")
        ]


@pytest.mark.parametrize(
    ("device", "said"),
    [
        ("cuda:99", "install-gpu"),
        ("cann:99", "onnxruntime-cann"),
        ("webgpu:99", "Vulkan"),
        ("tpu", "unknown device"),
        ("x:0=/no.so", "does not exist"),
    ],
)
def test_a_device_that_cannot_be_used_stops_the_start(tmp_path, device, said):
    command = [
        sys.executable,
        "-m",
        "opserve",
        "serve",
        "--port",
        "0",
        "--store",
        tmp_path,
        "--devices",
        f"cpu,{device}",
    ]
    ended = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, timeout=120)
    assert ended.returncode == 1 and said in ended.stderr and "Traceback" not in ended.stderr


def test_http_processes_agree_on_models_sequences_and_metrics():
    with Server("--http-workers", 3) as server:
        # A new connection each time, so that the kernel spreads them over the processes.
        server.http.headers["connection"] = "close"

        def followers():
            return [
                each
                for each in psutil.Process(server.process.pid).children()
                if "opserve-http" in each.cmdline()
            ]

        for amount in (1, 2):
            server.upload("plus", models.plus(amount))
            assert {server.infer("plus", {"x": np.float32([[0]])})["y"].item() for _ in range(20)} == {amount}
        assert server.metric("opserve_requests_total", model="plus", status="200") == 40
        server.upload("sum", models.accumulator())
        server.put("/v2/models/sum/state", json={"state": [{"input": "before", "output": "after"}]})
        killed = followers()[0]
        killed.kill()
        eventually(lambda: len(followers()) == 2 and killed not in followers())
        for turn in range(1, 21):
            parameters = {"sequence_id": 1, "sequence_start": turn == 1}
            assert server.infer("sum", {"x": np.float32([[1, 0]])}, parameters=parameters)["y"][0, 0] == turn
        assert server.metric("opserve_requests_total", model="plus", status="200") == 40
        server.delete("/v2/models/plus")
        assert {server.call("plus", {"x": np.float32([[0]])}).status_code for _ in range(20)} == {404}
