"""A further HTTP process. It feeds the device queues itself, and leaves all else to the supervisor."""

import asyncio
import functools
import socket
from collections.abc import Sequence

import uvloop

from runtime import host
from runtime.background import Background
from runtime.executor import Executor
from runtime.ipc.frames import restore
from runtime.ipc.peer import Peer
from runtime.models.model import Model
from runtime.pool.pool import Pool, PoolSettings
from runtime.request import Answer, Options
from runtime.tensors import Tensor
from service import logs
from service.dataplane import Dataplane
from service.http.app import follower_app
from service.http.front import Front
from service.http.proxy import Proxy
from service.listening import listen
from service.metrics.ledger import Ledger
from service.metrics.totals import Handover
from service.reporting import Reporter
from service.settings import Settings


def main(connection: socket.socket, *listening: socket.socket) -> None:
    uvloop.run(Follower(listening).run(connection))


class Follower:
    """The supervisor calls the public methods."""

    def __init__(self, listening: Sequence[socket.socket]) -> None:
        self._listening = listening
        self._ledger = Ledger()
        self._stop = asyncio.Event()
        self._background = Background()

    async def run(self, connection: socket.socket) -> None:
        self._supervisor = await Peer.over(connection, self)
        await self._supervisor.closed.wait()

    def start(
        self, settings: Settings, pool_settings: PoolSettings, models: list[Model], supervisor_address: str
    ) -> None:
        logs.configure(settings.log_format)
        self._executor = Executor(Pool(pool_settings, self._ledger.ran), self._ledger.stepped, self._forward)
        self._executor.pool.quarantined = functools.partial(self._supervisor.notify, "quarantine")
        for model in models:
            self.publish(model)
        self._reporter = Reporter(settings.access_log)
        front = Front(settings, Dataplane(self._executor, self._ledger, self._reporter, self._look_up))
        app = follower_app(front, Proxy(supervisor_address))
        self._serving = listen(front, app, self._answer_grpc, self._listening, self._stop)
        self._background.every(1, self._executor.pool.trim)
        host.settle()

    def publish(self, model: Model) -> None:
        self._executor.publish(model)

    def withdraw(self, key: int) -> None:
        self._executor.catalog.remove(key)

    async def retire(self, key: int) -> None:
        await self._executor.retire(key)

    def quarantine(self, key: int) -> None:
        self._executor.pool.quarantine(key)

    def hand_over(self) -> Handover:
        return Handover.of(self._ledger, self._executor.pool)

    async def drain(self) -> None:
        self._stop.set()
        await self._serving
        self._reporter.close()

    async def _answer_grpc(self, path: str, payload: bytes) -> bytes:
        return bytes(await self._supervisor.call("answer_grpc", path, payload))

    async def _look_up(self, name: str, number: int | None) -> None:
        await self._supervisor.call("look_up", name, number)

    async def _forward(
        self, name: str, number: int | None, inputs: list[Tensor], outputs: tuple[str, ...], options: Options
    ) -> Answer:
        return restore(await self._supervisor.call("infer", name, number, inputs, outputs, options), Answer)
