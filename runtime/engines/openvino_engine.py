"""The engine that runs a build on OpenVINO, on the CPU. `graphs/fitting/doubts.py` prepares its file.

OpenVINO holds integers in 32 bits, loses NaN in some ops, and answers some requests that onnxruntime refuses.
So every run that gives cause for doubt is left to onnxruntime, whose answer or refusal the caller gets.
"""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from opserve.runtime.core.copies import DOUBTS, INDEX_FLAGS
from opserve.runtime.core.device import Device
from opserve.runtime.core.errors import InvalidError
from opserve.runtime.core.messages import Hosting
from opserve.runtime.core.tensors import Array
from opserve.runtime.core.traces import RunTrace
from opserve.runtime.engines.engine import Engine
from opserve.runtime.engines.openvino_graph import CompiledGraph
from opserve.runtime.engines.openvino_library import core
from opserve.runtime.engines.session import Session, StopSignal, explain

# FP32 holds every integer up to this exactly, and a float of this size is far from overflowing.
_LARGEST_VALUE = 1 << 24
# OpenVINO's working memory cannot be limited, as onnxruntime's is. So a huge input is not given to it.
_MOST_VALUES = 1 << 24
# The copy in onnxruntime is closed once runs have not needed it for this long.
_KEPT_SECONDS = 30.0

_PROPERTIES = {
    # Without this hint, OpenVINO picks BF16 by itself where the processor has it.
    "INFERENCE_PRECISION_HINT": "f32",
    "CPU_DENORMALS_OPTIMIZATION": False,
    "NUM_STREAMS": 1,
    # The device's cores are already chosen, and OpenVINO's threads inherit the process's affinity.
    "ENABLE_CPU_PINNING": False,
    "ENABLE_HYPER_THREADING": True,
}


class OpenVinoEngine(Engine):
    def __init__(self, hosting: Hosting, device: Device, profile: bool) -> None:
        super().__init__(hosting, device, profile)
        began = time.monotonic()
        self._build, self._device = hosting.build, device
        own = {"INFERENCE_NUM_THREADS": device.threads, "PERF_COUNT": profile}
        try:
            model = core().read_model(self._build.path)
            self.graph = CompiledGraph(model, _PROPERTIES | self._build.options | own)
        except RuntimeError as error:
            reason = explain(error, Path(self._build.path).parent)
            raise InvalidError(f"OpenVINO cannot load the model: {reason}") from None
        self._request = self.graph.request
        self._input_names = {name for port in self._request.model_inputs for name in port.names}
        self._places = {name: place for place, name in enumerate(self.graph.output_names)}
        self._output_names = [name for name in self._places if name not in (DOUBTS, INDEX_FLAGS)]
        self._onnxruntime: Session | None = None
        self._doubted_at = 0.0
        self._traces: list[RunTrace] = []
        self.opened.open_seconds = time.monotonic() - began

    def run(
        self,
        feeds: Any,
        names: Sequence[str] = (),
        stop: StopSignal | None = None,
        rows: int | None = None,
        expected_seconds: float = 0.0,
    ) -> dict[str, Array]:
        began = time.monotonic()
        outputs = self._infer(feeds, names or self._output_names, stop) if self._is_ordinary(feeds) else None
        if window := self.window:
            ended = time.monotonic()
            window.note(None if outputs is None else rows, ended, feeds)
            nodes = self.graph.times_of_last_run(int(began * 1e6))
            if outputs is not None and rows is not None:
                duration_us = int((ended - began) * 1e6)
                self._traces.append(
                    RunTrace(int(began * 1e6), duration_us, rows, nodes, window.input_shapes[-1])
                )
        if outputs is not None:
            if self._onnxruntime and began - self._doubted_at > _KEPT_SECONDS:
                self._onnxruntime = None
            return outputs
        if stop and stop.is_set:
            raise InvalidError("the run was stopped")
        self._doubted_at = began
        self._onnxruntime = self._onnxruntime or Session.of(self._build, self._device)
        return self._onnxruntime.run(feeds, names, stop)

    def _is_ordinary(self, feeds: Mapping[str, Array]) -> bool:
        # OpenVINO treats an input that has a default value as a constant.
        if not self._input_names.issuperset(feeds):
            return False
        for name, array in feeds.items():
            bound = min(self._build.index_bounds.get(name, _LARGEST_VALUE), _LARGEST_VALUE)
            # NaN fails these comparisons too.
            if not (
                0 < array.size <= _MOST_VALUES and -bound <= array.min().item() <= array.max().item() < bound
            ):
                return False
        return True

    def _infer(
        self, feeds: Mapping[str, Array], names: Sequence[str], stop: StopSignal | None
    ) -> dict[str, Array] | None:
        """OpenVINO's answer, or None if it has none or there is cause to doubt it."""
        request = self._request
        if stop:
            stop.cancel = request.cancel
        try:
            if stop and stop.is_set:
                return None
            self.graph.infer(feeds)
        except RuntimeError:
            return None
        finally:
            if stop:
                stop.cancel = None
        if DOUBTS in self._places and not (request.get_output_tensor(self._places[DOUBTS]).data < 1).all():
            return None
        # The next run overwrites OpenVINO's own buffers.
        outputs = {name: request.get_output_tensor(self._places[name]).data.copy() for name in names}
        return outputs if all(np.isfinite(array).all() for array in outputs.values()) else None

    def harvest(self) -> list[RunTrace]:
        # OpenVINO's counters cannot be turned off again, but they only read the clock around each node.
        traces, self._traces, self.window = self._traces, [], None
        self.graph.add_shapes(traces)
        return traces

    def abandon_runaway_window(self) -> bool:
        return False

    def release_memory(self) -> None:
        self._onnxruntime = None

    def close(self) -> None:
        del self.graph, self._request, self._onnxruntime
