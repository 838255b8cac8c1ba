"""TensorRT compiles a model for a range of shapes, and compiles again when a run falls outside it."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnxruntime as ort

from opserve.runtime.batching import merging
from opserve.runtime.core.copies import SERVED_SUFFIX
from opserve.runtime.core.device import Device
from opserve.runtime.core.errors import InvalidError
from opserve.runtime.core.messages import Hosting
from opserve.runtime.core.tensors import Array, Shape
from opserve.runtime.engines.failures import DeviceFullError
from opserve.runtime.engines.ort import OrtEngine
from opserve.runtime.engines.session import Session, StopSignal

TENSORRT_PROVIDER = "TensorrtExecutionProvider"
COMPILE_SECONDS = 600.0
# Loading compiles for batches of up to this many rows, and merging then stays within them.
COMPILED_ROWS = 32


def has_tensorrt() -> bool:
    """Whether onnxruntime has the provider. If TensorRT's own libraries are missing, opening says so."""
    return TENSORRT_PROVIDER in ort.get_available_providers()


class CompiledShapes:
    """The smallest and largest size that each axis of each input has run with."""

    def __init__(self) -> None:
        self._ranges: dict[tuple[str, int], tuple[int, int]] = {}

    def covers(self, shapes: Mapping[str, Shape]) -> bool:
        return bool(self._ranges) and self._ranges == self._widened(shapes)

    def add(self, shapes: Mapping[str, Shape]) -> None:
        self._ranges = self._widened(shapes)

    def _widened(self, shapes: Mapping[str, Shape]) -> dict[tuple[str, int], tuple[int, int]]:
        ranges = dict(self._ranges)
        for name, shape in shapes.items():
            for axis, size in enumerate(shape):
                lowest, highest = ranges.get((name, axis), (size, size))
                ranges[name, axis] = min(lowest, size), max(highest, size)
        return ranges


def cache_options(model: Path, device: Device) -> dict[str, Any]:
    """The cache lies beside the version's private file, because its keys ignore the weights' values."""
    folder = str(model.with_name(f"tensorrt-{device.index}{SERVED_SUFFIX}"))
    try:
        Path(folder).mkdir(exist_ok=True)
    except OSError:  # On a full disk the model still opens, and is compiled anew.
        return {}
    return {
        "trt_engine_cache_enable": True,
        "trt_engine_cache_path": folder,
        "trt_timing_cache_enable": True,
        "trt_timing_cache_path": folder,
    }


class TensorRtEngine(OrtEngine):
    def __init__(self, hosting: Hosting, device: Device, profile: bool) -> None:
        self._compiled = CompiledShapes()
        super().__init__(hosting, device, profile)

    def open(self, hosting: Hosting, device: Device, profile: bool, **provider_options: Any) -> Session:
        caches = cache_options(Path(hosting.build.path), device)
        return super().open(hosting, device, profile, **caches)

    def warm_up(self, hosting: Hosting) -> None:
        """Runs the smallest and the largest batch, so that no batch between them needs compiling."""
        super().warm_up(hosting)
        plan = hosting.model.rows
        if not (hosting.warm_up and self.row_seconds and plan.independent) or plan.fixed_rows:
            return
        row = merging.take_rows(plan, {each.name: each.array() for each in hosting.warm_up}, 0, 1)
        began, most = time.monotonic(), hosting.model.batching.max_batch_size or COMPILED_ROWS
        try:
            for size in (1, most, most):  # The last run compiles nothing, so its time is the model's own.
                feeds, started = merging.merge(plan, [row], None, size), time.monotonic()
                self.run(feeds)
        except (InvalidError, DeviceFullError):
            return
        self.row_seconds = (time.monotonic() - started) / most
        self.sizes = tuple(range(1, most + 1))
        self.opened.warm_up_seconds += time.monotonic() - began

    def execute(self, feeds: Any, names: Sequence[str], stop: StopSignal | None) -> dict[str, Array]:
        shapes = {name: array.shape for name, array in feeds.items()}
        self.extra_seconds = 0.0 if self._compiled.covers(shapes) else COMPILE_SECONDS
        outputs = super().execute(feeds, names, stop)
        self._compiled.add(shapes)
        return outputs
