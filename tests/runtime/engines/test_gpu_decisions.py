"""What a worker decides about a GPU, tested without one. The messages follow the providers' own formats."""

import uuid
from types import SimpleNamespace

import numpy as np
import onnx
import pynvml
import pytest

from opserve.runtime.core.build import Build
from opserve.runtime.core.device import Device
from opserve.runtime.core.errors import InvalidError, OpserveError
from opserve.runtime.core.messages import Hosting
from opserve.runtime.core.model import Model
from opserve.runtime.core.tensors import Tensor
from opserve.runtime.engines import gauges
from opserve.runtime.engines.capturing import CaptureRecord, ReplayChecks
from opserve.runtime.engines.discovery import nvml_name
from opserve.runtime.engines.failures import CaptureError, DeviceFaultError, DeviceFullError
from opserve.runtime.engines.ort import OrtEngine
from opserve.runtime.engines.providers import environment_for, memory_options, provider_chain
from opserve.runtime.engines.session import Session
from opserve.runtime.engines.tensorrt import COMPILE_SECONDS, COMPILED_ROWS, TensorRtEngine, cache_options
from opserve.runtime.graphs.reading.inspection import inspect
from tests import models

CUDA = Device("cuda:1", "CUDAExecutionProvider", 1, uuid="GPU-1")
TENSORRT = Device("tensorrt:1", "TensorrtExecutionProvider", 1)
WHERE = " ; GPU=0 ; hostname=h ; file=/onnxruntime_src/cuda_graph.cc ; line=58 ; expr=cudaMalloc(&p, size);"
MESSAGES = {
    f"CUDA failure 2: out of memory{WHERE}": DeviceFullError,
    "Failed to allocate memory for requested buffer of size 1073741824": DeviceFullError,
    f"CUBLAS failure 3: CUBLAS_STATUS_ALLOC_FAILED{WHERE}": DeviceFullError,
    "CUDA error cudaErrorMemoryAllocation:out of memory": DeviceFullError,
    "CANN failure 207001: (look for ACL_ERROR_xxx in acl.h) ; NPU=0 ; expr=aclrtMalloc(&p)": DeviceFullError,
    f"CUDA failure 900: operation not permitted when stream is capturing{WHERE}": CaptureError,
    f"CUDA failure 901: operation failed due to a previous error during capture{WHERE}": CaptureError,
    "CUDA error cudaErrorStreamCaptureInvalidated:operation failed due to a previous error": CaptureError,
    f"CUDA failure 700: an illegal memory access was encountered{WHERE}": DeviceFaultError,
    f"CUDA failure 214: uncorrectable ECC error encountered{WHERE}": DeviceFaultError,
    f"CUDA failure 999: unknown error{WHERE}": DeviceFaultError,
    "TensorRT EP execution context enqueue failed.": DeviceFaultError,
    "CANN failure 507011: (look for ACL_ERROR_xxx in acl.h) ; NPU=0 ; expr=sync(s)": DeviceFaultError,
    "CANN error executing aclrtSynchronizeStream(stream)": DeviceFaultError,
    "WebGPU device lost (2): the adapter was removed": DeviceFaultError,
    "TensorRT EP failed to create engine from network.": OpserveError,
    "CANN error executing aclopCompileAndExecute(opname.c_str())": OpserveError,
    "CANN Graph error executing ge::aclgrphBuildModel(graph, options, model)": OpserveError,
    "TensorRT EP failed to call nvinfer1::IExecutionContext::setInputShape() for input 'x'": InvalidError,
    "Available memory of 1024 is smaller than requested bytes of 4096": InvalidError,
    "left operand cannot broadcast on dim 1 LeftShape: {1,600,384}, RightShape: {1,512,384}": InvalidError,
}


@pytest.fixture(scope="module")
def hosting(tmp_path_factory):
    path = tmp_path_factory.mktemp("mlp") / "model.onnx"
    onnx.save(models.mlp(), path)
    facts = inspect(path, Device(), False)
    model = Model(key=1, name="mlp", version=1, rows=facts.rows)
    return Hosting(model, Build(str(path), size_bytes=1000), [Tensor.of("x", models.floats(1, 4))])


@pytest.fixture
def chains(monkeypatch):
    """Opens every device's models on the CPU, and records the providers that it would have asked for."""
    asked = []

    def select(device, options, extra):
        asked.append(dict(provider_chain(device, extra)))
        return "CPUExecutionProvider", ["CPUExecutionProvider"]

    monkeypatch.setattr("opserve.runtime.engines.session.select_provider", select)
    return asked


def failing_with(message):
    def fail(*_, **__):
        raise RuntimeError(
            "[ONNXRuntimeError] : 1 : FAIL : Non-zero status code returned while running Conv node. "
            f"Name:'/conv/Conv' Status Message: /src/call.cc:123 void Call(int) [with T = int] {message}"
        )

    return fail


@pytest.mark.parametrize("message", MESSAGES)
def test_what_a_failed_run_means(chains, hosting, message):
    for device, expected in ((CUDA, MESSAGES[message]), (Device(), InvalidError)):
        engine = OrtEngine(hosting, device, False)
        engine._session._run = failing_with(message)
        with pytest.raises(OpserveError) as raised:
            engine.run({"x": models.floats(1, 4)})
        assert raised.type is expected


def test_a_load_on_a_full_device_is_not_blamed_on_the_model(chains, tmp_path, monkeypatch):
    monkeypatch.setattr("onnxruntime.InferenceSession", failing_with(f"CUDA failure 2: out of memory{WHERE}"))
    with pytest.raises(DeviceFullError, match="cuda:1 has no memory left"):
        Session(tmp_path / "model.onnx", CUDA)


def test_a_model_may_take_its_weights_and_half_the_card(chains, hosting, monkeypatch):
    monkeypatch.setattr(gauges, "read", lambda _: (0, 16 << 30, 0.0))
    OrtEngine(hosting, CUDA, False)
    TensorRtEngine(hosting, TENSORRT, False)
    assert [each["CUDAExecutionProvider"]["gpu_mem_limit"] for each in chains] == [2000 + (8 << 30)] * 2
    assert "gpu_mem_limit" not in chains[1]["TensorrtExecutionProvider"]
    assert chains[1]["TensorrtExecutionProvider"]["trt_engine_cache_enable"]
    assert not any(name.startswith("trt_") for name in chains[1]["CUDAExecutionProvider"])
    assert memory_options(1000, None) == {}


def test_releasing_memory_shrinks_the_arena_of_that_card(chains, hosting):
    asked = []
    for device in (CUDA, Device()):
        engine = OrtEngine(hosting, device, False)
        engine._session._run = lambda names, feeds, options: asked.append(options) or []
        engine.release_memory()
    assert [each.get_run_config_entry("memory.enable_memory_arena_shrinkage") for each in asked] == ["gpu:1"]


def test_tensorrt_gets_tf32_only_when_asked():
    assert environment_for(TENSORRT) == {"NVIDIA_TF32_OVERRIDE": "0"}
    assert environment_for(Device("tensorrt:0", TENSORRT.provider, reduced_precision=True)) == {}


def test_tensorrt_gets_time_to_build_only_for_shapes_outside_those_that_it_has_run(chains, hosting):
    engine = TensorRtEngine(hosting, TENSORRT, False)
    engine.warm_up(hosting)
    assert engine.sizes[-1] == COMPILED_ROWS

    def extra_seconds(rows):
        engine.run({"x": models.floats(rows, 4)})
        return engine.extra_seconds

    rows = [1, 7, COMPILED_ROWS, 100, 100, 50]
    assert list(map(extra_seconds, rows)) == [0, 0, 0, COMPILE_SECONDS, 0, 0]


def test_tensorrt_does_without_a_cache_that_cannot_be_written(tmp_path):
    assert cache_options(tmp_path / "gone" / "model.onnx", TENSORRT) == {}


def test_repeated_requests_do_not_use_up_the_checks_of_a_graph():
    def feeds(x, scale=1):
        return {"x": np.float32([x, np.nan]), "scale": np.float32([scale])}

    checks = ReplayChecks(feeds(0))
    assert [checks.is_due(feeds(0)) for _ in range(1000)] == [True] + [False] * 999
    assert [checks.is_due(feeds(x)) for x in (1, 1, 2, 3, 4)] == [True, False, True, False, False]
    # An input that has never changed is still unproven.
    assert [checks.is_due(feeds(5, scale)) for scale in (2, 3, 4)] == [True, True, False]


def test_a_capture_that_ends_badly_is_not_tried_by_the_next_worker(tmp_path):
    def record(index=0):
        return CaptureRecord(tmp_path / "model.onnx", index)

    with record().attempt():
        assert record().has_failed  # What the next worker sees if this one dies here.
    assert not record().has_failed
    with pytest.raises(CaptureError), record().attempt():
        raise CaptureError
    assert record().has_failed and not record(1).has_failed


def test_a_mig_slice_is_known_by_its_own_uuid():
    card, own = uuid.uuid4(), uuid.uuid4()
    assert nvml_name(card.bytes, card.bytes) == f"GPU-{card}"
    assert nvml_name(card.bytes, own.bytes) == f"MIG-{own}"


def test_a_mig_slice_reports_memory_without_utilisation(monkeypatch):
    def unsupported(_):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    monkeypatch.setattr(gauges, "_card", str)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", lambda _: SimpleNamespace(used=1, total=10))
    monkeypatch.setattr(pynvml, "nvmlDeviceGetUtilizationRates", unsupported)
    assert gauges.read(CUDA) == (1, 10, None)
