"""A model open on a worker's device: stages a batch, runs it, and notes the runs that are profiled."""

import contextlib
import math
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil

from opserve.runtime.batching import merging
from opserve.runtime.core.device import CPU_PROVIDER, Device
from opserve.runtime.core.errors import InvalidError, OpserveError
from opserve.runtime.core.messages import Hosting, Opened
from opserve.runtime.core.rows import RowPlan
from opserve.runtime.core.tensors import Array, Shape, Tensor
from opserve.runtime.engines import gauges
from opserve.runtime.engines.providers import memory_options
from opserve.runtime.engines.sampling import Window
from opserve.runtime.engines.session import DeviceFaultError, DeviceFullError, Session, run_options

_RUNAWAY_BYTES = 64 << 20
_TWIN_BELOW_BYTES = 2 << 20
_BRIEF_SECONDS = 0.001


class Engine:
    """Built on the loader thread. After that the worker's loop calls `stage`, and its device the rest."""

    def __init__(self, hosting: Hosting, device: Device, profile: bool) -> None:
        began = time.monotonic()
        self._session = self.open(hosting, device, profile)
        # Waking other threads costs a brief run more than they save it, so a small model is opened twice.
        has_twin = device.threads > 1 and hosting.model.size_bytes < _TWIN_BELOW_BYTES
        self._one_threaded = self.open(hosting, device.with_one_thread(), False) if has_twin else None
        self.window = Window() if profile else None
        self.opened = Opened(open_seconds=time.monotonic() - began)
        # How long a warm run takes for each row; 0 if unknown.
        self.row_seconds = 0.0
        # The batch sizes that run best, if it matters.
        self.sizes: tuple[int, ...] = ()
        # What the current run may take beyond the run timeout, because the provider compiles for its shapes.
        self.extra_seconds = 0.0
        self._index_bounds: dict[str, int] = {}
        self._has_loops = profile and any(node[1] in ("Loop", "Scan") for node in self._session.placement())
        self._bytes_before_run = math.inf
        self._arena = f"gpu:{device.index}" if device.is_nvidia else None
        self._warm_up = hosting.warm_up
        if device.is_accelerator:
            self.opened.cpu_fallback_nodes = sum(
                node[2] == CPU_PROVIDER for node in self._session.placement()
            )
            self._index_bounds = hosting.model.index_bounds

    def open(self, hosting: Hosting, device: Device, profile: bool, **provider_options: Any) -> Session:
        model = hosting.model
        card_bytes = gauges.read(device)[1] if device.is_nvidia else None
        return Session(
            Path(model.path),
            device,
            profile=profile,
            bfloat16_outputs=model.bfloat16_outputs,
            max_length=model.max_length,
            provider_options=memory_options(model.size_bytes, card_bytes) | provider_options,
        )

    def warm_up(self, hosting: Hosting) -> None:
        """Best effort: inputs that ran on one device may still be refused by another."""
        if hosting.warm_up is None:
            return
        began = time.monotonic()
        try:
            self.run({each.name: each.array() for each in hosting.warm_up})
        except (DeviceFaultError, DeviceFullError):
            raise
        except OpserveError:
            return
        self.opened.warm_up_seconds = time.monotonic() - began
        rows = merging.count_rows(hosting.model.rows, {each.name: each.shape for each in hosting.warm_up})
        self.row_seconds = self.opened.warm_up_seconds / (rows or 1)

    def shape_to_run(self, rows: int, length: int) -> tuple[int, int]:
        """The rows to fill a batch to, and the length to pad it to."""
        return rows, length

    def is_worth_staging(self) -> bool:
        """Whether even a lone request should go through `stage`."""
        return False

    def stage(
        self, plan: RowPlan, requests: Sequence[Sequence[Tensor]], length: int | None, filled_to: int
    ) -> Any:
        """Prepares a merged run; the result is for `run`."""
        return merging.merge(plan, requests, length, filled_to)

    def run(
        self,
        feeds: Any,
        names: Sequence[str] = (),
        options: Any = None,
        rows: int | None = None,
        expected_seconds: float = 0.0,
    ) -> dict[str, Array]:
        """`rows` marks a run of real traffic, which alone counts as a sample."""
        window = self.window
        if window is None:
            if self._one_threaded and 0 < expected_seconds < _BRIEF_SECONDS:
                return self._one_threaded.run(feeds, names, options)
            return self.execute(feeds, names, options)
        window.note(None, 0.0)
        if self._has_loops:
            self._bytes_before_run = psutil.Process().memory_info().rss
        outputs = self.execute(feeds, names, options)
        window.rows.pop()
        window.note(rows, time.monotonic(), self.arrays_in(feeds))
        return outputs

    def arrays_in(self, feeds: Any) -> dict[str, Array]:
        """The input arrays of a run, whether or not `stage` prepared it."""
        return dict(feeds)

    def abandon_runaway_window(self) -> bool:
        """Called by the watchdog during a run. The profiler keeps 2 KB for each node of a loop's turn."""
        if not (self._has_loops and self.window):
            return False
        if psutil.Process().memory_info().rss - self._bytes_before_run < _RUNAWAY_BYTES:
            return False
        self.window = None
        self._session.engine.end_profiling()
        return True

    def execute(self, feeds: Any, names: Sequence[str], options: Any) -> dict[str, Array]:
        if self._index_bounds:
            self.check_indices(feeds)
        return self._session.run(feeds, names, options)

    def check_indices(self, feeds: dict[str, Array]) -> None:
        """An accelerator answers an index beyond a table with zeros, where the CPU refuses it."""
        for name, bound in self._index_bounds.items():
            indices = feeds.get(name)
            if indices is not None and indices.size and not -bound <= indices.min() <= indices.max() < bound:
                wrong = indices[(indices < -bound) | (indices >= bound)][0]
                reason = f"input '{name}' holds the index {wrong}, but its table has {bound} rows"
                raise self._session.rejection(reason, feeds)

    def release_memory(self) -> None:
        """Gives a card the working memory back that this model's own arena has kept."""
        if not (self._arena and self._warm_up):
            return
        options = run_options()
        options.add_run_config_entry("memory.enable_memory_arena_shrinkage", self._arena)
        # An arena shrinks only at the end of a run.
        with contextlib.suppress(InvalidError, DeviceFullError):
            self.run({each.name: each.array() for each in self._warm_up}, (), options)

    def close(self) -> None:
        del self._session, self._one_threaded

    def harvest(self) -> tuple[bytes, list[int | None], list[dict[str, Shape]]]:
        """Ends the window. The session goes on serving, without the profiler's cost."""
        assert self.window is not None
        window, self.window = self.window, None
        return self._session.end_profiling(), window.rows, window.input_shapes
