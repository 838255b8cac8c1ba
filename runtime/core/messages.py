"""The messages between a worker and the other processes."""

from typing import Any

import msgspec

from opserve.runtime.core.build import Build
from opserve.runtime.core.conversions import Conversion
from opserve.runtime.core.device import Device
from opserve.runtime.core.errors import PackedError
from opserve.runtime.core.model import Model
from opserve.runtime.core.tensors import Tensor


class Job(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    """A request as a worker gets it. Inputs are in the model's order, and empty `outputs` means all."""

    id: int
    key: int
    inputs: list[Tensor]
    outputs: tuple[str, ...] = ()
    priority: int = 0
    # Set for a job that is suspected of a crash. It shares its run with no other job.
    alone: bool = False
    # Set for a layout conversion, which needs no model.
    conversion: Conversion | None = None
    # The remaining fields are the worker's own notes, and are never sent: the job's `Feeder`, its `Pieces`,
    # and whether one of its runs found the device's memory full.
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
    """The jobs that one run finished. If several feeders shared the run, `counted` is set for only one.

    `started` is on the monotonic clock, which all processes share.
    """

    results: list[Result]
    key: int = 0
    rows: int = 0
    started: float = 0.0
    seconds: float = 0.0
    row_limit: int = 0
    counted: bool = False
    # How many more of the feeder's cancellations the worker has acted on, in the order they were sent.
    forgotten: int = 0


class WorkerSettings(msgspec.Struct, frozen=True):
    device: Device
    run_timeout_seconds: float
    # The most working memory that runs may take.
    memory_limit_bytes: int
    # The most memory that open builds may take.
    memory_budget_bytes: int
    # 0 turns sampling off.
    profile_interval_seconds: float
    # A device's two workers share its budget: the spare borrows room for each model that it opens.
    is_spare: bool = False
    # For the main worker: the keys of the models that the spare has open.
    lent: tuple[int, ...] = ()
    # Whether to keep samples of requests, for tuning.
    keeps_samples: bool = False


class Hosting(msgspec.Struct):
    """A version and its build for one device.

    `warm_up` is a request that is known to run. Without `eager`, the build opens at its first request.
    """

    model: Model
    build: Build
    warm_up: list[Tensor] | None = None
    eager: bool = True
    # Set if the build is a tuned one: the same version with its original build.
    original: "Hosting | None" = None
    # Set if the build is narrower than the original: the error that live checks allow it.
    tolerance: float | None = None
    # Set on such an `original`: the tuned build.
    stands_in_for: Build | None = None


class Opened(msgspec.Struct):
    """How the opening of a build went."""

    open_seconds: float = 0.0
    warm_up_seconds: float = 0.0
    cpu_fallback_nodes: int = 0


class Usage(msgspec.Struct, array_like=True):
    """What tuning needs to know of a version's traffic on one device."""

    samples: int = 0
    # The time of the runs that a faster build would noticeably shorten.
    engine_seconds: float = 0.0
    batch_rows: float = 0.0
    idle_seconds: float = 0.0
    # The error of a narrower build in the latest live checks.
    live_error: float | None = None


class Status(msgspec.Struct):
    """A worker's heartbeat. `resident` holds the keys of the versions that are open."""

    provider: str = ""
    resident: list[int] = []
    idle_seconds: float = 0.0
    memory_bytes: int | None = None
    memory_total_bytes: int | None = None
    utilization: float | None = None
    # The worker's loop has not come round since the last heartbeat, although no run holds it up.
    is_loop_late: bool = False
    # How many cores the worker has used since its last heartbeat, on average.
    cores_used: float = 0.0
    # By key, for the versions that have had traffic.
    usage: dict[int, Usage] = {}
