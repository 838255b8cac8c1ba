"""The engine that runs a build on onnxruntime. The CUDA and TensorRT engines extend it."""

import contextlib
import math
import time
from collections.abc import Sequence
from typing import Any

import psutil

from opserve.runtime.core.device import CPU_PROVIDER, Device
from opserve.runtime.core.errors import InvalidError
from opserve.runtime.core.messages import Hosting
from opserve.runtime.core.tensors import Array
from opserve.runtime.core.traces import RunTrace
from opserve.runtime.engines import gauges
from opserve.runtime.engines.engine import Engine
from opserve.runtime.engines.failures import DeviceFullError
from opserve.runtime.engines.providers import memory_options
from opserve.runtime.engines.session import Session, StopSignal

_RUNAWAY_BYTES = 64 << 20
_TWIN_BELOW_BYTES = 2 << 20
_BRIEF_SECONDS = 0.001


class OrtEngine(Engine):
    def __init__(self, hosting: Hosting, device: Device, profile: bool) -> None:
        super().__init__(hosting, device, profile)
        began = time.monotonic()
        self._session = self.open(hosting, device, profile)
        # For a brief run, waking threads costs more than it saves. So a small model gets a second session.
        has_twin = device.threads > 1 and hosting.build.size_bytes < _TWIN_BELOW_BYTES
        self._one_threaded = self.open(hosting, device.with_one_thread(), False) if has_twin else None
        self.opened.open_seconds = time.monotonic() - began
        self._has_loops = profile and any(node[1] in ("Loop", "Scan") for node in self._session.placement())
        self._bytes_before_run = math.inf
        self._arena = f"gpu:{device.index}" if device.is_nvidia else None
        self._warm_up = hosting.warm_up
        if device.is_accelerator:
            self.opened.cpu_fallback_nodes = sum(
                node[2] == CPU_PROVIDER for node in self._session.placement()
            )

    def open(self, hosting: Hosting, device: Device, profile: bool, **provider_options: Any) -> Session:
        card_bytes = gauges.read(device)[1] if device.is_nvidia else None
        limits = memory_options(hosting.build.size_bytes, card_bytes)
        return Session.of(hosting.build, device, profile=profile, provider_options=limits | provider_options)

    def run(
        self,
        feeds: Any,
        names: Sequence[str] = (),
        stop: StopSignal | None = None,
        rows: int | None = None,
        expected_seconds: float = 0.0,
    ) -> dict[str, Array]:
        window = self.window
        if window is None:
            if self._one_threaded and 0 < expected_seconds < _BRIEF_SECONDS:
                return self._one_threaded.run(feeds, names, stop)
            return self.execute(feeds, names, stop)
        window.note(None, 0.0)
        if self._has_loops:
            self._bytes_before_run = psutil.Process().memory_info().rss
        outputs = self.execute(feeds, names, stop)
        window.rows.pop()
        window.note(rows, time.monotonic(), self.arrays_in(feeds))
        return outputs

    def arrays_in(self, feeds: Any) -> dict[str, Array]:
        """The input arrays of a run, whether or not `stage` prepared it."""
        return dict(feeds)

    def abandon_runaway_window(self) -> bool:
        # The profiler keeps 2 KB for each node in each turn of a loop.
        if not (self._has_loops and self.window):
            return False
        if psutil.Process().memory_info().rss - self._bytes_before_run < _RUNAWAY_BYTES:
            return False
        self.window = None
        self._session.abandon_profiling()
        return True

    def execute(self, feeds: Any, names: Sequence[str], stop: StopSignal | None) -> dict[str, Array]:
        return self._session.run(feeds, names, stop)

    def release_memory(self) -> None:
        # Only on an NVIDIA card does a model have an arena of its own.
        if self._arena and self._warm_up:
            feeds = {each.name: each.array() for each in self._warm_up}
            with contextlib.suppress(InvalidError, DeviceFullError):
                self.run(feeds, (), StopSignal.shrinking(self._arena))

    def close(self) -> None:
        del self._session, self._one_threaded

    def harvest(self) -> list[RunTrace]:
        assert self.window is not None
        window, self.window = self.window, None
        return self._session.traces(window.rows, window.input_shapes)
