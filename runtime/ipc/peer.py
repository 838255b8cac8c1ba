"""Calls in both directions between two processes, for everything but tensor traffic."""

import asyncio
import itertools
import socket
from collections.abc import Awaitable, Callable
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, cast

import msgspec

from opserve.runtime.core import errors
from opserve.runtime.core.background import Background
from opserve.runtime.ipc.frames import FrameReader, annotations_of, frame, invoke, restore

P = ParamSpec("P")
R = TypeVar("R")
Other_co = TypeVar("Other_co", covariant=True)


class PeerCall(msgspec.Struct, array_like=True, tag=0):
    id: int
    method: str
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    is_cancellable: bool = False


class PeerAnswer(msgspec.Struct, array_like=True, tag=1):
    id: int
    value: Any = None
    error: errors.PackedError | None = None


class PeerCancel(msgspec.Struct, array_like=True, tag=2):
    id: int


class PeerLostError(errors.UnavailableError):
    def __init__(self) -> None:
        super().__init__("a process of this server has stopped; try again")


decode = msgspec.msgpack.Decoder(PeerCall | PeerAnswer | PeerCancel).decode


def failure(call: PeerCall, error: Exception) -> PeerAnswer:
    return PeerAnswer(call.id, error=errors.pack(errors.as_failure(error)))


class Peer(asyncio.Protocol, Generic[Other_co]):
    """One end of a connection between two processes.

    The type parameter lists the methods that this end can call. The other end calls the methods of `handler`.
    Calls start in the order in which they were made.
    """

    def __init__(self, handler: object) -> None:
        self._handler = handler
        self._reader = FrameReader()
        self._ids = itertools.count()
        self._waiting: dict[int, tuple[asyncio.Future[Any], type]] = {}
        self._serving = Background()
        self._cancellable: dict[int, asyncio.Task[None]] = {}
        self.closed = asyncio.Event()

    @classmethod
    async def over(cls, connection: socket.socket, handler: object = None) -> Self:
        loop = asyncio.get_running_loop()
        return (await loop.create_unix_connection(lambda: cls(handler), sock=connection))[1]

    def call(
        self, method: Callable[Concatenate[Other_co, P], Awaitable[R]], /, *args: P.args, **kwargs: P.kwargs
    ) -> asyncio.Future[R]:
        """Calls `method` in the other process, which finishes it even if the caller stops waiting."""
        return self.call_by_name(method.__name__, method, args, kwargs)

    def call_by_name(
        self, name: str, function: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> asyncio.Future[Any]:
        """Calls the method `name`, and converts the result to the return type of `function`."""
        return self._begin(PeerCall(next(self._ids), name, arguments, keywords), function)

    async def ask(
        self, method: Callable[Concatenate[Other_co, P], Awaitable[R]], /, *args: P.args, **kwargs: P.kwargs
    ) -> R:
        """Like `call`, but the other process cancels the work if the caller is cancelled or dies."""
        call_id = next(self._ids)
        try:
            call = PeerCall(call_id, method.__name__, args, kwargs, is_cancellable=True)
            return cast(R, await self._begin(call, method))
        finally:
            if self._waiting.pop(call_id, None):
                self._send(PeerCancel(call_id))

    def notify(
        self, method: Callable[Concatenate[Other_co, P], object], /, *args: P.args, **kwargs: P.kwargs
    ) -> None:
        """Calls `method` in the other process, and ignores its result or error."""
        self._send(PeerCall(-1, method.__name__, args, kwargs))

    def close(self) -> None:
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        for payload in self._reader.feed(data):
            message = decode(payload)
            if isinstance(message, PeerCall):
                self._start_serving(message)
            elif isinstance(message, PeerCancel):
                if task := self._cancellable.get(message.id):
                    task.cancel()
            elif waiting := self._waiting.pop(message.id, None):
                _settle(*waiting, message)

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set()
        for future, _ in self._waiting.values():
            if not future.done():
                future.set_exception(PeerLostError())
        self._waiting.clear()
        for task in self._cancellable.values():
            task.cancel()

    def _begin(self, call: PeerCall, function: Callable[..., Any]) -> asyncio.Future[Any]:
        future = asyncio.get_running_loop().create_future()
        if self.closed.is_set():
            future.set_exception(PeerLostError())
        else:
            self._waiting[call.id] = future, annotations_of(function)["return"]
            self._send(call)
        return future

    def _start_serving(self, call: PeerCall) -> None:
        task = self._serving.start(self._serve(call))
        if call.is_cancellable:
            self._cancellable[call.id] = task
            task.add_done_callback(lambda _: self._cancellable.pop(call.id))

    async def _serve(self, call: PeerCall) -> None:
        try:
            work = invoke(getattr(self._handler, call.method), call.arguments, call.keywords)
            self._send(PeerAnswer(call.id, await work))
        except Exception as error:
            self._send(failure(call, error))

    def _send(self, message: PeerCall | PeerAnswer | PeerCancel) -> None:
        if not self._transport.is_closing():
            self._transport.write(frame(message))


def _settle(future: asyncio.Future[Any], kind: type, answer: PeerAnswer) -> None:
    if future.done():
        return
    try:
        if answer.error:
            future.set_exception(errors.unpack(answer.error))
        else:
            future.set_result(restore(answer.value, kind))
    except msgspec.ValidationError as error:
        future.set_exception(errors.as_failure(error))
