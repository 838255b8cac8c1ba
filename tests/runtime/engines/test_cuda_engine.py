"""The CUDA engine's own logic, with host memory in place of a card's and the CPU in place of its kernels."""

import ctypes
import enum
import importlib
import sys
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest

from opserve.runtime.core.device import Device
from opserve.runtime.core.errors import InvalidError
from opserve.runtime.core.messages import Hosting
from opserve.runtime.core.model import Model
from opserve.runtime.core.tensors import Tensor
from opserve.runtime.engines.session import Session
from opserve.runtime.graphs.reading.inspection import inspect
from tests import models

CUDA = Device("cuda:0", "CUDAExecutionProvider")
TABLE = models.floats(10, 4)
RESULTS = enum.Enum("CUresult", ["CUDA_SUCCESS", "CUDA_ERROR_OUT_OF_MEMORY"])


class HostDriver:
    CUresult, CUstream_flags = RESULTS, SimpleNamespace(CU_STREAM_NON_BLOCKING=1)

    def __init__(self):
        self._blocks = []
        self.cuMemAlloc = self.cuMemHostAlloc = self._allocate
        self.cuMemcpyHtoDAsync = self.cuMemcpyDtoHAsync = self._copy

    def _allocate(self, size, *_):
        self._blocks.append(np.empty(size, np.uint8))
        return RESULTS.CUDA_SUCCESS, self._blocks[-1].ctypes.data

    def _copy(self, target, source, size, _):
        return RESULTS.CUDA_SUCCESS, ctypes.memmove(target, source, size)

    def __getattr__(self, _):
        return lambda *_: (RESULTS.CUDA_SUCCESS, 0)


@pytest.fixture
def open_engine(monkeypatch, tmp_path):
    """Opens a model whose index is computed. Each call stands for a new worker."""
    monkeypatch.setitem(sys.modules, "cuda.bindings", SimpleNamespace(driver=HostDriver()))
    on_cpu = "CPUExecutionProvider", ["CPUExecutionProvider"]
    monkeypatch.setattr("opserve.runtime.engines.session.select_provider", lambda *_: on_cpu)
    monkeypatch.setattr(Session, "is_all_on_device", lambda _: True)
    for method in ("bind_input", "bind_output"):
        bind = getattr(onnxruntime.IOBinding, method)
        monkeypatch.setattr(
            onnxruntime.IOBinding,
            method,
            lambda self, name, _, *rest, bind=bind: bind(self, name, "cpu", *rest),
        )
    cuda = importlib.import_module("opserve.runtime.engines.cuda")
    monkeypatch.setattr(cuda, "_GRAPH_BELOW_SECONDS", float("inf"))
    text = "(int64[N] x) => (float[N, 4] y) { i = Add(x, one) y = Gather(table, i) }"
    onnx.save(models.parse(text, table=TABLE, one=np.int64(1)), tmp_path / "model.onnx")
    facts = inspect(tmp_path / "model.onnx", CUDA, False)
    described = {"inputs": facts.inputs, "outputs": facts.outputs, "rows": facts.rows}
    hosting = Hosting(Model(key=1, name="m", version=1, **described), facts.build)

    def open_one():
        engine = cuda.CudaEngine(hosting, CUDA, False)

        def look_up(index):
            outputs = engine.run(engine.stage(facts.rows, [[Tensor.of("x", np.int64([index - 1]))]], None, 1))
            models.assert_close(outputs, {"y": TABLE[[index]]}, 0)

        return engine, look_up

    yield open_one
    for module in ("cuda", "cuda_memory"):
        del sys.modules[f"opserve.runtime.engines.{module}"]
        delattr(sys.modules["opserve.runtime.engines"], module)


def test_a_wrong_index_is_refused_before_and_after_a_capture(open_engine):
    engine, look_up = open_engine()
    for index in range(10):
        with pytest.raises(InvalidError, match="beyond its table"):
            look_up(10 + index)
        look_up(index)
    assert len(engine._graphs) == 1


def test_a_failed_capture_fails_no_request_and_is_not_repeated(open_engine, monkeypatch):
    run, captures = onnxruntime.InferenceSession.run_with_iobinding, []

    def refuse_captures(self, binding, options):
        if options.get_run_config_entry("gpu_graph_id") != "-1":
            captures.append(options)
            raise RuntimeError("CUDA failure 900: operation not permitted when stream is capturing ; GPU=0")
        run(self, binding, options)

    monkeypatch.setattr(onnxruntime.InferenceSession, "run_with_iobinding", refuse_captures)
    for _ in range(2):
        _, look_up = open_engine()
        for index in range(10):
            look_up(index)
    assert len(captures) == 1
