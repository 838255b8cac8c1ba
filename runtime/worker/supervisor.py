"""A worker's way to call the supervisor from any of its threads."""

import asyncio
from concurrent.futures import Future

from opserve.runtime.core.build import Build
from opserve.runtime.core.calls import SupervisorCalls
from opserve.runtime.core.rows import RowPlan
from opserve.runtime.core.traces import RunTrace
from opserve.runtime.ipc.peer import Peer


class SupervisorClient:
    """Made on the control thread, whose event loop carries the calls. `SupervisorCalls` describes them."""

    def __init__(self, peer: Peer[SupervisorCalls]) -> None:
        self._peer, self._loop = peer, asyncio.get_running_loop()

    def profiled(self, key: int, build: Build | None, runs: list[RunTrace]) -> None:
        self._loop.call_soon_threadsafe(lambda: self._peer.notify(SupervisorCalls.profiled, key, build, runs))

    def distrusted(self, key: int, build: Build, reason: str) -> None:
        self._loop.call_soon_threadsafe(
            lambda: self._peer.notify(SupervisorCalls.distrusted, key, build, reason)
        )

    def judged(self, key: int, plan: RowPlan) -> None:
        self._loop.call_soon_threadsafe(lambda: self._peer.notify(SupervisorCalls.judged, key, plan))

    def put_back(self, key: int) -> Future[None]:
        return asyncio.run_coroutine_threadsafe(self._peer.ask(SupervisorCalls.put_back, key), self._loop)

    def borrow(self, keys: list[int]) -> Future[None]:
        return asyncio.run_coroutine_threadsafe(self._peer.ask(SupervisorCalls.borrow, keys), self._loop)
