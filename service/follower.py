"""A further HTTP process. It feeds the device queues itself, and leaves all else to the supervisor."""

import asyncio
import signal
import socket
from collections.abc import Sequence

import uvloop
from starlette.types import Receive, Scope, Send

from opserve.runtime.core import host
from opserve.runtime.core.background import Background
from opserve.runtime.core.model import Model
from opserve.runtime.core.request import Answer, Options
from opserve.runtime.core.tensors import Tensor
from opserve.runtime.core.traffic import Traffic
from opserve.runtime.ipc.peer import Peer
from opserve.runtime.serving.executor import Executor
from opserve.runtime.serving.pool import Pool, PoolSettings
from opserve.service import logs
from opserve.service.calls import FollowerCalls, LeaderCalls
from opserve.service.dataplane import Dataplane
from opserve.service.http.app import follower_app
from opserve.service.http.front import Front
from opserve.service.http.proxy import Proxy
from opserve.service.http.routes.server import LIVE_PATH, liveness
from opserve.service.listening import listen
from opserve.service.metrics.ledger import Ledger
from opserve.service.metrics.totals import Handover
from opserve.service.reporting import Reporter
from opserve.service.settings import Settings
from opserve.service.supervision import Supervision


def main(connection: socket.socket, *listening: socket.socket) -> None:
    uvloop.run(Follower(listening).run(connection))


class Follower(FollowerCalls):
    def __init__(self, listening: Sequence[socket.socket]) -> None:
        self._listening = listening
        self._ledger = Ledger()
        self._stop, self._terminated = asyncio.Event(), asyncio.Event()
        self._background = Background()

    async def run(self, connection: socket.socket) -> None:
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, self._terminated.set)
        self._supervisor: Peer[LeaderCalls] = await Peer.over(connection, self)
        await self._supervisor.closed.wait()

    async def start(
        self,
        settings: Settings,
        pool_settings: PoolSettings,
        models: list[Model],
        traffic: dict[str, Traffic],
        supervisor_address: str,
    ) -> None:
        logs.configure(settings.log_format)
        self._executor = Executor(Pool(pool_settings, self._ledger.ran), self._ledger.stepped, self._forward)
        self._executor.pool.quarantined = lambda key: self._supervisor.notify(LeaderCalls.quarantine, key)
        for name, each in traffic.items():
            self._executor.catalog.route(name, each)
        for model in models:
            self._executor.publish(model)
        self._reporter = Reporter(settings.access_log)
        front = Front(settings, Dataplane(self._executor, self._ledger, self._reporter, self._look_up))
        self._proxy, self._supervision = Proxy(supervisor_address), Supervision(self._supervisor)
        app = follower_app(front, self._pass_on)
        self._serving = listen(front, app, self._answer_grpc, self._listening, self._stop)
        self._background.every(1, self._executor.pool.trim)
        self._background.every(1, self._supervision.check)
        host.settle()

    async def wants_to_leave(self) -> bool:
        return self._terminated.is_set() or self._serving.done()

    async def publish(self, model: Model) -> None:
        self._executor.publish(model)

    async def route(self, routing: tuple[str, Traffic]) -> None:
        self._executor.catalog.route(*routing)

    async def withdraw(self, key: int) -> None:
        self._executor.catalog.remove(key)

    async def retire(self, key: int) -> None:
        await self._executor.retire(key)

    async def quarantine(self, key: int) -> None:
        self._executor.pool.quarantine(key)

    async def hand_over(self) -> Handover:
        return Handover(self._ledger.take(), self._executor.pool.read_queues(), self._executor.shadows.take())

    async def drain(self) -> None:
        self._stop.set()
        await self._serving
        self._reporter.close()

    async def _pass_on(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._supervision.unless_stalled():
            if (scope["method"], scope["path"]) == ("GET", LIVE_PATH):
                # The proxy needs descriptors, and a passing lack of those must not get the server restarted.
                await liveness(await self._supervisor.call(LeaderCalls.dead_reason))(scope, receive, send)
            else:
                await self._proxy(scope, receive, send)

    async def _answer_grpc(self, path: str, payload: bytes) -> bytes:
        async with self._supervision.unless_stalled():
            return await self._supervisor.ask(LeaderCalls.answer_grpc, path, payload)

    async def _look_up(self, name: str, number: int | None) -> None:
        async with self._supervision.unless_stalled():
            await self._supervisor.ask(LeaderCalls.look_up, name, number)

    async def _forward(
        self, name: str, number: int | None, inputs: list[Tensor], outputs: tuple[str, ...], options: Options
    ) -> Answer:
        return await self._supervisor.ask(LeaderCalls.infer, name, number, inputs, outputs, options)
