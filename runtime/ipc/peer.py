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


class Call(msgspec.Struct, array_like=True, tag=0):
    id: int
    method: str
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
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


class Peer(asyncio.Protocol, Generic[Other_co]):
    """One end of a connection. The type parameter is the protocol of the methods that the other end has.

    The other end calls the methods of `handler` in turn. Calls start in the order in which they were made.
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
        """The other side finishes the call even if nobody waits for it any more."""
        return self.call_by_name(method.__name__, method, args, kwargs)

    def call_by_name(
        self, name: str, function: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> asyncio.Future[Any]:
        """The answer gets the type that `function` is declared to return."""
        return self._begin(Call(next(self._ids), name, arguments, keywords), function)

    async def ask(
        self, method: Callable[Concatenate[Other_co, P], Awaitable[R]], /, *args: P.args, **kwargs: P.kwargs
    ) -> R:
        """For a client's work. The other side cancels it once the caller, or its process, has gone."""
        call_id = next(self._ids)
        try:
            call = Call(call_id, method.__name__, args, kwargs, is_cancellable=True)
            return cast(R, await self._begin(call, method))
        finally:
            if self._waiting.pop(call_id, None):
                self._send(Cancel(call_id))

    def notify(
        self, method: Callable[Concatenate[Other_co, P], object], /, *args: P.args, **kwargs: P.kwargs
    ) -> None:
        """A call whose answer is ignored."""
        self._send(Call(-1, method.__name__, args, kwargs))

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

    def _begin(self, call: Call, function: Callable[..., Any]) -> asyncio.Future[Any]:
        future = asyncio.get_running_loop().create_future()
        if self.closed.is_set():
            future.set_exception(PeerLostError())
        else:
            self._waiting[call.id] = future, annotations_of(function)["return"]
            self._send(call)
        return future

    def _start_serving(self, call: Call) -> None:
        task = self._serving.start(self._serve(call))
        if call.is_cancellable:
            self._cancellable[call.id] = task
            task.add_done_callback(lambda _: self._cancellable.pop(call.id))

    async def _serve(self, call: Call) -> None:
        try:
            work = invoke(getattr(self._handler, call.method), call.arguments, call.keywords)
            self._send(Answer(call.id, await work))
        except Exception as error:
            self._send(failure(call, error))

    def _send(self, message: Call | Answer | Cancel) -> None:
        if not self._transport.is_closing():
            self._transport.write(frame(message))


def _settle(future: asyncio.Future[Any], kind: type, answer: Answer) -> None:
    if future.done():
        return
    try:
        if answer.error:
            future.set_exception(errors.unpack(answer.error))
        else:
            future.set_result(restore(answer.value, kind))
    except msgspec.ValidationError as error:
        future.set_exception(errors.as_failure(error))
