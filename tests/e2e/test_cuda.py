"""The CUDA path, against onnxruntime on the CPU."""

import os
import signal

import numpy as np
import onnxruntime
import pytest

from benchmarks import assets
from tests import models
from tests.harness import Server, arrays, error, eventually, request, together

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(
        "CUDAExecutionProvider" not in onnxruntime.get_available_providers(),
        reason="needs a CUDA device and onnxruntime-gpu",
    ),
]


@pytest.fixture(scope="module")
def cuda():
    with Server("--devices", "auto", "--run-timeout", 5) as server:
        yield server
        assert "CUDA graph" not in server.log


def agree(server, name, model, requests, tolerance, rounds=3):
    """Alone and in crowds, and often enough that graphs are captured and replayed on other data."""
    expected = models.reference(model, requests)

    def check(index):
        models.assert_close(server.infer(name, requests[index]), expected[index], tolerance)

    for _ in range(rounds):
        for index in range(len(requests)):
            check(index)
        together(check, range(len(requests)))


def test_auto_finds_the_gpu_and_reports_on_it(cuda):
    device = cuda.devices()[0]
    assert (device["name"], device["provider"], device["reduced_precision"]) == (
        "cuda:0",
        "CUDAExecutionProvider",
        False,
    )
    assert cuda.metric("opserve_device_memory_bytes") > 0 and cuda.samples("opserve_device_utilization_ratio")


def test_auto_honours_cuda_visible_devices():
    with Server("--devices", "auto", env={"CUDA_VISIBLE_DEVICES": ""}) as server:
        assert [each["name"] for each in server.devices()] == ["cpu"]


@pytest.mark.parametrize("exported", ["N", 16])
def test_any_number_of_rows(cuda, name, exported):
    cuda.upload(name, models.mlp(exported))
    requests = [
        {"x": models.floats(rows, 4, seed=seed)} for seed, rows in enumerate([*[1] * 20, 3, 5, 17, 100, 5000])
    ]
    agree(cuda, name, models.mlp(), requests, 1e-5)


def test_fp16_convolution(cuda, name):
    cuda.upload(name, models.conv_relu())
    requests = [{"x": models.floats(rows, 64, 32, 32, seed=rows).astype(np.float16)} for rows in (1, 2, 3)]
    agree(cuda, name, models.conv_relu(), requests, 1e-2, rounds=8)


def test_resnet_in_full_precision_with_device_times(cuda, name):
    cuda.upload(name, assets.resnet18())
    agree(
        cuda,
        name,
        assets.resnet18(),
        [{"input": models.floats(1, 3, 224, 224, seed=seed)} for seed in range(10)],
        1e-4,
    )
    assert cuda.json(f"/v2/models/{name}/profile")["timing"] == "launch"
    measured = cuda.post(
        f"/v2/models/{name}/profile", json=request({"input": models.floats(8, 3, 224, 224)})
    ).json()
    assert measured["timing"] == "device" and measured["ops"][0]["op_type"] == "Conv"
    print("ops account for", measured["coverage"], "of the run")
    assert 0.5 < measured["coverage"] <= 1


def test_minilm_with_mixed_lengths(cuda, name):
    cuda.upload(name, assets.minilm())
    agree(cuda, name, assets.minilm(), [models.sentence(3 + seed % 20, seed) for seed in range(40)], 1e-4)


def test_models_that_the_tuned_path_must_leave_alone(cuda, name):
    top = models.parse(
        "(float[N, 6] x, int64[1] k) => (float[N, K] y, int64[N, K] at) { y, at = TopK(x, k) }"
    )
    cuda.upload(name, top)
    agree(
        cuda,
        name,
        top,
        [{"x": models.floats(2, 6, seed=seed), "k": np.int64([1 + seed % 3])} for seed in range(12)],
        0,
    )
    cuda.upload(name, models.identity("string"))
    assert cuda.infer(name, {"x": np.array([["日本語"]], object)})["y"].tolist() == [["日本語"]]
    cuda.upload(name, models.spin())
    assert cuda.infer(name, {"turns": np.int64(7)})["y"] == 7


def test_an_index_beyond_a_table_fails_alone(cuda, name):
    cuda.upload(name, models.gather())
    cuda.batching(name, max_queue_delay_ms=100)
    good, bad = together(lambda index: cuda.call(name, {"x": np.int64([index])}), [1, 999])
    assert arrays(good)["y"].tolist() == [[2, 3]] and "999" in error(bad, 400)


def test_swaps_and_a_killed_worker_fail_no_request(cuda, name):
    cuda.upload(name, models.plus(1))

    def work(seed):
        for turn in range(12 if seed == 0 else 1500):
            if seed:
                x = models.floats(1 + turn // 100, 8, seed=turn)
                reply = cuda.call(name, {"x": x})
                np.testing.assert_array_equal(arrays(reply)["y"], x + int(reply.json()["model_version"]))
            elif turn == 6:
                os.kill(eventually(lambda: cuda.devices()[0]["pid"]), signal.SIGKILL)
            else:
                version = int(cuda.json(f"/v2/models/{name}")["versions"][-1])
                cuda.upload(name, models.plus(version + 1))
                cuda.delete(f"/v2/models/{name}/versions/{version}")

    together(work, range(4))
