"""What the supervisor and its followers may call in each other."""

from typing import Protocol

from opserve.runtime.core.calls import CatalogCalls
from opserve.runtime.core.model import Model
from opserve.runtime.core.request import Answer, Options
from opserve.runtime.core.tensors import Tensor
from opserve.runtime.core.traffic import Traffic
from opserve.runtime.serving.pool import PoolSettings
from opserve.service.metrics.totals import Handover
from opserve.service.settings import Settings


class FollowerCalls(CatalogCalls, Protocol):
    """The supervisor calls these in a follower."""

    async def start(
        self,
        settings: Settings,
        pool_settings: PoolSettings,
        models: list[Model],
        traffic: dict[str, Traffic],
        supervisor_address: str,
    ) -> None:
        """Begins to serve these models on the sockets that the follower inherited."""

    async def wants_to_leave(self) -> bool:
        """The heartbeat. The supervisor decides when to drain, since it may have had the same SIGTERM."""

    async def quarantine(self, key: int) -> None:
        """Sends a model's requests to the spare worker, because one of them has crashed or hung."""

    async def hand_over(self) -> Handover:
        """Gives up what the follower has counted since the last call."""

    async def drain(self) -> None:
        """Stops listening, and returns once every request has its answer."""


class LeaderCalls(Protocol):
    """A follower calls these in the supervisor."""

    async def dead_reason(self) -> str | None:
        """Why the server needs a restart, if it does."""

    async def quarantine(self, key: int) -> None:
        """Tells every HTTP process that one of a model's requests has crashed or hung."""

    async def look_up(self, name: str, number: int | None) -> None:
        """Returns once the version is in every catalog, or raises why it will not be."""

    async def answer_grpc(self, path: str, payload: bytes) -> bytes:
        """Answers a gRPC method other than inference."""

    async def infer(
        self, name: str, number: int | None, inputs: list[Tensor], outputs: tuple[str, ...], options: Options
    ) -> Answer:
        """Runs a request of a sequence, since the supervisor holds the state."""
