"""The supervisor's side of the further HTTP processes."""

import asyncio
import contextlib
import itertools
import logging
import socket
from collections.abc import Awaitable, Callable, Sequence

from runtime.background import Background
from runtime.errors import OpserveError
from runtime.ipc.peer import PeerLostError
from runtime.ipc.process import Child
from runtime.request import Answer, Options
from runtime.runtime import Runtime
from runtime.tensors import Tensor
from service.settings import Settings

log = logging.getLogger(__name__)


class Followers:
    """Followers call all but `start` and `drain`. Their sockets stay open here, across restarts."""

    def __init__(
        self,
        settings: Settings,
        runtime: Runtime,
        supervisor_address: str,
        answer_grpc: Callable[[str, bytes], Awaitable[bytes]],
    ) -> None:
        self._answer_grpc = answer_grpc
        self._settings, self._runtime, self._address = settings, runtime, supervisor_address
        self._background = Background()
        self._sockets: Sequence[Sequence[socket.socket]] = ()

    def start(self, sockets: Sequence[Sequence[socket.socket]]) -> None:
        """One process for each group of sockets."""
        self._sockets = sockets
        self._runtime.pool.quarantined = self.quarantine
        for each in sockets:
            self._background.start(self._keep_alive(each))

    async def drain(self) -> None:
        for each in itertools.chain.from_iterable(self._sockets):
            each.close()
        for answer in [mirror.call("drain") for mirror in self._runtime.registry.mirrors]:
            with contextlib.suppress(PeerLostError):
                await answer
        await self._background.stop()

    def quarantine(self, key: int) -> None:
        self._runtime.pool.quarantine(key)
        for mirror in self._runtime.registry.mirrors:
            mirror.notify("quarantine", key)

    async def look_up(self, name: str, number: int | None) -> None:
        await self._runtime.find(name, number)

    async def answer_grpc(self, path: str, payload: bytes) -> bytes:
        return await self._answer_grpc(path, payload)

    async def infer(
        self, name: str, number: int | None, inputs: list[Tensor], outputs: tuple[str, ...], options: Options
    ) -> Answer:
        return await self._runtime.executor.infer(name, number, inputs, outputs, options)

    async def _keep_alive(self, listening: Sequence[socket.socket]) -> None:
        runtime = self._runtime
        while listening[0].fileno() >= 0:
            child = Child("service.follower:main", "http", listening)
            peer = await child.connect(self)
            runtime.registry.mirrors.add(peer)
            try:
                await peer.call(
                    "start", self._settings, runtime.pool.settings, [*runtime.executor.catalog], self._address
                )
                await peer.closed.wait()
            except OpserveError:
                await asyncio.sleep(1)
            finally:
                runtime.registry.mirrors.discard(peer)
                ending = await child.end()
            log.error("an HTTP process ended with %s; replacing it", ending)
