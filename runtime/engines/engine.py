"""What a worker needs from an open build, whichever library runs it."""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from opserve.runtime.batching import merging
from opserve.runtime.core.device import Device
from opserve.runtime.core.errors import OpserveError
from opserve.runtime.core.messages import Hosting, Opened
from opserve.runtime.core.rows import RowPlan
from opserve.runtime.core.tensors import Array, Tensor
from opserve.runtime.core.traces import RunTrace
from opserve.runtime.engines.failures import DeviceFaultError, DeviceFullError
from opserve.runtime.engines.session import StopSignal
from opserve.runtime.engines.window import Window


class Engine(ABC):
    """One build, open on one device.

    The worker's loader thread creates it and warms it up. After that the worker's loop calls `stage` and
    the two methods before it. The thread that runs batches calls the rest.
    """

    def __init__(self, hosting: Hosting, device: Device, profile: bool) -> None:
        # The runs that have been profiled so far, or None while the profiler is off.
        self.window = Window() if profile else None
        self.opened = Opened()
        # How long a warm run takes for each row, or 0 if that is unknown.
        self.row_seconds = 0.0
        # The batch sizes that run best. Empty if all sizes run equally well.
        self.sizes: tuple[int, ...] = ()
        # How far the current run may pass the run timeout, because the engine compiles for its shapes.
        self.extra_seconds = 0.0

    def warm_up(self, hosting: Hosting) -> None:
        """A refused warm-up is no error: inputs that ran on one device may be refused by another."""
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
        """Merges requests into the `feeds` of one run."""
        return merging.merge(plan, requests, length, filled_to)

    @abstractmethod
    def run(
        self,
        feeds: Any,
        names: Sequence[str] = (),
        stop: StopSignal | None = None,
        rows: int | None = None,
        expected_seconds: float = 0.0,
    ) -> dict[str, Array]:
        """Computes the named outputs, or all. `feeds` holds arrays by input name, or comes from `stage`.

        `rows` is given for callers' batches, which are the only runs that a profile shows.
        """

    @abstractmethod
    def harvest(self) -> list[RunTrace]:
        """Ends the window and returns its runs. The engine goes on serving, without the profiler's cost."""

    @abstractmethod
    def abandon_runaway_window(self) -> bool:
        """Ends the window if the current run's trace takes too much memory. The watchdog calls this."""

    @abstractmethod
    def release_memory(self) -> None:
        """Gives the device back the working memory that earlier runs have kept."""

    @abstractmethod
    def close(self) -> None: ...
