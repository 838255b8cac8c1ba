"""What crosses between a worker and the processes around it."""

from typing import Any

import msgspec

from opserve.runtime.core.build import Build
from opserve.runtime.core.device import Device
from opserve.runtime.core.errors import PackedError
from opserve.runtime.core.model import Model
from opserve.runtime.core.tensors import Tensor
from opserve.runtime.layouts.conversion import Conversion


class Job(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    """Inputs are in the model's order. No `outputs` means all."""

    id: int
    key: int
    inputs: list[Tensor]
    outputs: tuple[str, ...] = ()
    priority: int = 0
    alone: bool = False
    conversion: Conversion | None = None
    # The worker's own notes, never sent: the connection that the job came on, its pieces so far,
    # and whether a run of it has found the device's memory full.
    origin: Any = None
    progress: Any = None
    found_device_full: bool = False


class Submission(msgspec.Struct, array_like=True, gc=False):
    """Everything that arrived in one turn of an HTTP process's event loop."""

    jobs: list[Job]
    cancelled: list[int]


class Result(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    """`started` and `seconds` are set where the job took several runs."""

    id: int
    outputs: list[Tensor]
    error: PackedError | None = None
    started: float = 0.0
    seconds: float = 0.0


class Report(msgspec.Struct, array_like=True, gc=False):
    """The jobs that one run finished. Of the connections in a run, one alone is told to count it.

    `started` is on the monotonic clock, which all processes share.
    """

    results: list[Result]
    key: int = 0
    rows: int = 0
    started: float = 0.0
    seconds: float = 0.0
    row_limit: int = 0
    counted: bool = False
    # How many more of the connection's cancellations the worker has acted on, in the order of their sending.
    forgotten: int = 0


class WorkerSettings(msgspec.Struct, frozen=True):
    device: Device
    run_timeout_seconds: float
    # For the working memory of runs, and for the models kept open.
    memory_limit_bytes: int
    memory_budget_bytes: int
    # 0 turns sampling off.
    profile_interval_seconds: float
    # A device's two workers share its budget: the spare borrows room for each model that it opens.
    is_spare: bool = False
    # For the main worker: the keys of the models that the spare has open.
    lent: tuple[int, ...] = ()


class Hosting(msgspec.Struct):
    """A model for a worker. `warm_up` is a request known to run; without `eager`, it opens on demand."""

    model: Model
    warm_up: list[Tensor] | None = None
    eager: bool = True
    build: Build = Build("")

    def __post_init__(self) -> None:
        if not self.build.path:
            self.build = self.model.build


class Opened(msgspec.Struct):
    open_seconds: float = 0.0
    warm_up_seconds: float = 0.0
    cpu_fallback_nodes: int = 0


class Status(msgspec.Struct):
    provider: str = ""
    resident: list[int] = []
    idle_seconds: float = 0.0
    memory_bytes: int | None = None
    memory_total_bytes: int | None = None
    utilization: float | None = None
    # The worker's loop has not come round since the last heartbeat, although no run holds it up.
    is_loop_late: bool = False
