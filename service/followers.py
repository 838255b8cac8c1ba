"""Starts, watches and answers the followers, which are the HTTP processes other than the supervisor."""

import asyncio
import contextlib
import itertools
import logging
import socket
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from opserve.runtime.core import errors
from opserve.runtime.core.background import Background
from opserve.runtime.core.request import Answer, Options
from opserve.runtime.core.tensors import Tensor
from opserve.runtime.ipc.peer import Peer, PeerLostError
from opserve.runtime.ipc.process import Child
from opserve.runtime.ipc.stalls import START_LIMITS, TICK_SECONDS, StallError, answer_of
from opserve.runtime.runtime import Supervisor
from opserve.service.calls import FollowerCalls, LeaderCalls
from opserve.service.metrics.totals import Handover
from opserve.service.settings import Settings
from opserve.service.supervision import HTTP_PROCESS_LIMITS

log = logging.getLogger(__name__)

_RETRY_SECONDS = 2.0
# How long to wait beyond a follower's own limit for draining.
_GRACE_SECONDS = 8.0


class Followers(LeaderCalls):
    """Keeps the followers running. Their sockets stay open here, across restarts."""

    def __init__(
        self,
        settings: Settings,
        supervisor: Supervisor,
        supervisor_address: str,
        answer_grpc: Callable[[str, bytes], Awaitable[bytes]],
        listen: Callable[[Sequence[socket.socket], asyncio.Event], asyncio.Future[Any]],
    ) -> None:
        """`listen` serves sockets in this process."""
        self._answer_grpc, self._listen = answer_grpc, listen
        self._stand_ins: dict[asyncio.Event, asyncio.Future[Any]] = {}
        self._is_draining = False
        self._peers: set[Peer[FollowerCalls]] = set()
        self._settings, self._supervisor, self._address = settings, supervisor, supervisor_address
        self._background = Background()
        self._sockets: Sequence[Sequence[socket.socket]] = ()

    def start(self, sockets: Sequence[Sequence[socket.socket]]) -> None:
        """Starts one process for each group of sockets."""
        self._sockets = sockets
        self._supervisor.pool.quarantined = self._spread_quarantine
        for each in sockets:
            self._background.start(self._keep_alive(each))

    async def drain(self) -> None:
        self._is_draining, settings = True, self._settings
        for each in itertools.chain.from_iterable(self._sockets):
            each.close()
        for stop in self._stand_ins:
            stop.set()
        draining = [*map(_dismiss, self._peers), *self._stand_ins.values()]
        seconds = settings.drain_seconds + settings.runtime.run_timeout_seconds + _GRACE_SECONDS
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*draining, return_exceptions=True), seconds)
        await self._background.stop()

    def hand_over(self) -> list[asyncio.Future[Handover]]:
        return [peer.call(FollowerCalls.hand_over) for peer in self._peers]

    async def dead_reason(self) -> str | None:
        return self._supervisor.health.dead_reason()

    async def quarantine(self, key: int) -> None:
        self._spread_quarantine(key)

    def _spread_quarantine(self, key: int) -> None:
        self._supervisor.pool.quarantine(key)
        for peer in self._peers:
            peer.notify(FollowerCalls.quarantine, key)

    async def look_up(self, name: str, number: int | None) -> None:
        await self._supervisor.find(name, number)

    async def answer_grpc(self, path: str, payload: bytes) -> bytes:
        return await self._answer_grpc(path, payload)

    async def infer(
        self, name: str, number: int | None, inputs: list[Tensor], outputs: tuple[str, ...], options: Options
    ) -> Answer:
        return await self._supervisor.executor.infer(name, number, inputs, outputs, options)

    async def _keep_alive(self, listening: Sequence[socket.socket]) -> None:
        relieved = None
        while not self._is_draining:
            try:
                child, peer = await self._start(listening)
            except Exception as error:
                log.error("an HTTP process cannot be started: %s", errors.as_failure(error))
                relieved = relieved or self._stand_in(listening)
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            if relieved:
                relieved.set()
            relieved, vacated = None, asyncio.Event()
            self._background.start(self._watch(child, peer, vacated))
            await vacated.wait()

    async def _start(self, listening: Sequence[socket.socket]) -> tuple[Child, Peer[FollowerCalls]]:
        supervisor = self._supervisor
        child = Child("opserve.service.follower:main", "http", listening)
        peer: Peer[FollowerCalls] = await child.connect(self)
        self._peers.add(peer)
        models = supervisor.registry.add_follower(peer)
        try:
            answer = peer.call(
                FollowerCalls.start,
                self._settings,
                supervisor.pool.settings,
                models,
                supervisor.catalog.traffic,
                self._address,
            )
            await answer_of(answer, lambda: [child.pid], START_LIMITS)
        except BaseException:
            await self._end(child, peer)
            raise
        return child, peer

    async def _watch(self, child: Child, peer: Peer[FollowerCalls], vacated: asyncio.Event) -> None:
        """Sets `vacated` once the follower needs a successor. A leaving follower is watched to its end."""
        try:
            while True:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(peer.closed.wait(), TICK_SECONDS)
                answer = peer.call(FollowerCalls.wants_to_leave)
                is_leaving = await answer_of(answer, lambda: [child.pid], HTTP_PROCESS_LIMITS)
                if is_leaving and not (vacated.is_set() or self._is_draining):
                    log.info("an HTTP process was told to stop; draining and replacing it")
                    vacated.set()
                    self._background.start(_dismiss(peer))
        except StallError as error:
            log.error("an HTTP process %s", error)
        except PeerLostError:
            pass
        finally:
            ending = await self._end(child, peer)
            if not (vacated.is_set() or self._is_draining):
                log.error("an HTTP process ended with %s; replacing it", ending)
            vacated.set()

    async def _end(self, child: Child, peer: Peer[FollowerCalls]) -> str:
        self._peers.discard(peer)
        self._supervisor.registry.remove_follower(peer)
        peer.close()
        return await child.end()

    def _stand_in(self, listening: Sequence[socket.socket]) -> asyncio.Event | None:
        """Serves a missing follower's sockets, which still get connections, until the event is set."""
        stop = asyncio.Event()
        try:
            serving = self._listen([each.dup() for each in listening], stop)
        except (OSError, errors.OpserveError):
            return None
        self._stand_ins[stop] = serving
        serving.add_done_callback(lambda _: self._stand_ins.pop(stop))
        return stop


async def _dismiss(follower: Peer[FollowerCalls]) -> None:
    """Closing the connection ends the process."""
    with contextlib.suppress(errors.OpserveError):
        await follower.call(FollowerCalls.drain)
    follower.close()
