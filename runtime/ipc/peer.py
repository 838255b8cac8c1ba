"""Calls in both directions between two processes, for everything but tensor traffic."""

import asyncio
import inspect
import itertools
import socket
from typing import Any, cast

import msgspec

from opserve.runtime.core import errors
from opserve.runtime.core.background import Background
from opserve.runtime.ipc.frames import FrameReader, frame, invoke


class Call(msgspec.Struct, array_like=True, tag=0):
    id: int
    method: str
    arguments: list[Any]
    is_cancellable: bool = False


class Answer(msgspec.Struct, array_like=True, tag=1):
    id: int
    value: Any = None
    error: errors.PackedError | None = None


class Cancel(msgspec.Struct, array_like=True, tag=2):
    id: int


class PeerLostError(errors.UnavailableError):
    def __init__(self) -> None:
        super().__init__("a process of this server has stopped; try again")


decode = msgspec.msgpack.Decoder(Call | Answer | Cancel).decode


def failure(call: Call, error: Exception) -> Answer:
    return Answer(call.id, error=errors.pack(errors.as_failure(error)))


class Peer(asyncio.Protocol):
    """The other side calls the methods of `handler`, which may be coroutines. Calls start in order."""

    def __init__(self, handler: object) -> None:
        self._handler = handler
        self._reader = FrameReader()
        self._ids = itertools.count()
        self._waiting: dict[int, asyncio.Future[Any]] = {}
        self._serving = Background()
        self._cancellable: dict[int, asyncio.Task[None]] = {}
        self.closed = asyncio.Event()

    @classmethod
    async def over(cls, connection: socket.socket, handler: object = None) -> "Peer":
        loop = asyncio.get_running_loop()
        return (await loop.create_unix_connection(lambda: cls(handler), sock=connection))[1]

    def call(self, method: str, *arguments: Any) -> asyncio.Future[Any]:
        """The other side finishes the call even if nobody waits for it any more."""
        return self._begin(Call(next(self._ids), method, list(arguments)))

    async def ask(self, method: str, *arguments: Any) -> Any:
        """For a client's work. The other side cancels it once the caller, or its process, has gone."""
        call_id = next(self._ids)
        try:
            return await self._begin(Call(call_id, method, list(arguments), is_cancellable=True))
        finally:
            if self._waiting.pop(call_id, None):
                self._send(Cancel(call_id))

    def notify(self, method: str, *arguments: Any) -> None:
        self._send(Call(-1, method, list(arguments)))

    def close(self) -> None:
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        for payload in self._reader.feed(data):
            message = decode(payload)
            if isinstance(message, Call):
                self._start_serving(message)
            elif isinstance(message, Cancel):
                if task := self._cancellable.get(message.id):
                    task.cancel()
            elif (future := self._waiting.pop(message.id, None)) and not future.done():
                if message.error:
                    future.set_exception(errors.unpack(message.error))
                else:
                    future.set_result(message.value)

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set()
        for future in self._waiting.values():
            if not future.done():
                future.set_exception(PeerLostError())
        self._waiting.clear()
        for task in self._cancellable.values():
            task.cancel()

    def _begin(self, call: Call) -> asyncio.Future[Any]:
        future = asyncio.get_running_loop().create_future()
        if self.closed.is_set():
            future.set_exception(PeerLostError())
        else:
            self._waiting[call.id] = future
            self._send(call)
        return future

    def _start_serving(self, call: Call) -> None:
        task = self._serving.start(self._serve(call))
        if call.is_cancellable:
            self._cancellable[call.id] = task
            task.add_done_callback(lambda _: self._cancellable.pop(call.id))

    async def _serve(self, call: Call) -> None:
        try:
            value = invoke(getattr(self._handler, call.method), call.arguments)
            self._send(Answer(call.id, await value if inspect.isawaitable(value) else value))
        except Exception as error:
            self._send(failure(call, error))

    def _send(self, message: Call | Answer | Cancel) -> None:
        if not self._transport.is_closing():
            self._transport.write(frame(message))
