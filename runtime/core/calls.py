"""What one process may call in another. A caller names a method here, and the other side implements it."""

from typing import Protocol

from opserve.runtime.core.build import Build
from opserve.runtime.core.messages import Hosting, Opened, Status, WorkerSettings
from opserve.runtime.core.model import Model
from opserve.runtime.core.rows import RowPlan
from opserve.runtime.core.tensors import StoredTensor
from opserve.runtime.core.traces import RunTrace
from opserve.runtime.core.traffic import Traffic


class WorkerCalls(Protocol):
    """The supervisor calls these in a worker. They are answered while the device is busy, too."""

    async def start(self, settings: WorkerSettings, hostings: list[Hosting]) -> Status:
        """Tests the device with a small model. The worker takes jobs only once it knows every model."""

    async def host(self, hosting: Hosting, make_room: bool) -> Opened | None:
        """Adds a version, or updates its settings or build. With `hosting.eager`, returns once it is open.

        A new build replaces the old one without failing a request. If this raises, the old one goes on.
        """

    async def drop(self, key: int) -> None:
        """Closes a model and fails the jobs that wait for it."""

    async def lend(self, keys: list[int]) -> None:
        """Returns once the memory budget has room for the spare worker to hold these models."""

    async def samples(self, key: int) -> list[list[StoredTensor]]:
        """A version's latest distinct requests, in the model's own shapes."""

    async def status(self) -> Status:
        """The heartbeat. Each call also starts the worker's housekeeping."""


class SupervisorCalls(Protocol):
    """A worker calls these in the supervisor."""

    async def profiled(self, key: int, build: Build | None, runs: list[RunTrace]) -> None:
        """Hands over the runs of a finished profile window. Layout conversions have no build."""

    async def distrusted(self, key: int, build: Build, reason: str) -> None:
        """Reports that a tuned build has drifted, or has failed where the original did not."""

    async def judged(self, key: int, plan: RowPlan) -> None:
        """Reports what a trial, or a failed run, has shown about a model's rows."""

    async def put_back(self, key: int) -> None:
        """Restores a model's working files, if they were deleted."""

    async def borrow(self, keys: list[int]) -> None:
        """A spare worker names the models that it holds or is opening. Returns once they have room."""


class CatalogCalls(Protocol):
    """The registry calls these in each further HTTP process, to keep that process's catalog current."""

    async def publish(self, model: Model) -> None:
        """Adds a version, or replaces it."""

    async def route(self, routing: tuple[str, Traffic]) -> None:
        """Sets the traffic of the model with this name."""

    async def withdraw(self, key: int) -> None:
        """Keeps new requests from reaching a version."""

    async def retire(self, key: int) -> None:
        """Returns once no request of the process uses the version any more."""
