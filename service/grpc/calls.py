"""The kinds of gRPC call, and which path is which."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Mapping

from grpc_health.v1 import health_pb2
from tritonclient.grpc import service_pb2 as messages

from runtime import errors
from runtime.tensors import Buffer
from service.access import Need
from service.grpc.connection import Connection
from service.grpc.inference import Inference, Reply, field_start
from service.grpc.methods import HEALTH_CHECK, NEEDS, SERVICE
from service.grpc.rpc import Rpc, UnimplementedError
from service.http import compression

# Answers any method but inference: takes its path and its request, and gives its reply.
Answerer = Callable[[str, bytes], Awaitable[bytes]]

_WATCH_SECONDS = 0.1
_FINAL = messages.ModelInferResponse(
    parameters={"triton_final_response": {"bool_param": True}}
).SerializeToString()


def route(
    answer: Answerer, connection: Connection, stream_id: int, path: bytes, headers: Mapping[str, str]
) -> Rpc:
    method = path.decode("latin-1")
    kind = _OWN_KINDS.get(method)
    if kind is None and method not in NEEDS:
        raise UnimplementedError(f"the method {method[:200]} is not supported")
    connection.front.access.check_key(NEEDS.get(method, Need.API), headers.get("authorization", ""))
    if kind is not None and kind is not _Watch:
        return kind(connection, stream_id, headers)
    call = (_Watch if kind else _Unary)(connection, stream_id, headers)
    call.answer, call.method = answer, method
    return call


def _plain(call: Rpc, payload: Buffer, coding: str | None) -> Buffer:
    if coding is None:
        return payload
    known = compression.request_coding(coding)
    if known is None:
        raise errors.InvalidError("the message is compressed, but the call names no grpc-encoding")
    return compression.inflate(payload, known, call.connection.front.settings.max_request_bytes)


class _Single(Rpc):
    """A call with one request."""

    __slots__ = ("work",)

    def __init__(self, connection: Connection, stream_id: int, headers: Mapping[str, str]) -> None:
        Rpc.__init__(self, connection, stream_id, headers)
        self.work: Inference | asyncio.Task[None] | None = None

    def received(self, payload: Buffer, coding: str | None) -> None:
        if self.work is not None:
            raise errors.InvalidError("this method takes one message")
        self.begin(payload, coding)

    def begin(self, payload: Buffer, coding: str | None) -> None:
        raise NotImplementedError

    def ended(self) -> None:
        if self.work is None:
            raise errors.InvalidError("the call has no message")

    def cancel(self) -> None:
        if self.work is not None:
            self.work.cancel()


class _Infer(_Single):
    __slots__ = ()

    def begin(self, payload: Buffer, coding: str | None) -> None:
        self.work = Inference(
            self.connection.front.dataplane, _plain(self, payload, coding), self.headers, self._respond
        )
        self.work.begin(may_wait=True)

    def _respond(self, _: Inference, reply: Reply) -> None:
        self.work = None  # It refers back to this call, and only the collector would free the two.
        if isinstance(reply, errors.OpserveError):
            return self.finish(reply)
        self.send(*reply)
        self.finish()


class _Unary(_Single):
    __slots__ = ("answer", "method")
    answer: Answerer
    method: str

    def begin(self, payload: Buffer, coding: str | None) -> None:
        async def run() -> None:
            try:
                await self.reply(bytes(await asyncio.to_thread(_plain, self, payload, coding)))
            except Exception as error:
                self.work = None
                self.finish(error)

        self.work = asyncio.create_task(run())

    async def reply(self, payload: bytes) -> None:
        self.send(await self.answer(self.method, payload))
        self.finish()

    def cancel(self) -> None:
        """A load or an unload that has begun runs to its end, as over HTTP."""

    def send(self, *parts: Buffer) -> None:
        if self.stream.stream_id in self.connection.calls:
            super().send(*parts)


class _Watch(_Unary):
    __slots__ = ()

    async def reply(self, payload: bytes) -> None:
        told = None
        while self.stream.stream_id in self.connection.calls:
            try:
                status = await self.answer(HEALTH_CHECK, payload)
            except errors.NotFoundError:
                status = health_pb2.HealthCheckResponse(status="SERVICE_UNKNOWN").SerializeToString()
            if status != told:
                self.send(told := status)
            await asyncio.sleep(_WATCH_SECONDS)

    def wind_up(self) -> None:
        self.send(health_pb2.HealthCheckResponse(status="NOT_SERVING").SerializeToString())
        self.finish()


class _InferStream(Rpc):
    """Requests run side by side, so that they batch. Replies keep their order, with failures in band."""

    __slots__ = ("_ending", "_has_ended", "_order", "_replies")

    def __init__(self, connection: Connection, stream_id: int, headers: Mapping[str, str]) -> None:
        Rpc.__init__(self, connection, stream_id, headers)
        self._order: deque[Inference] = deque()
        self._replies: dict[Inference, Reply] = {}
        self._has_ended = False
        self._ending: errors.OpserveError | None = None

    def received(self, payload: Buffer, coding: str | None) -> None:
        if self._has_ended:
            return
        if (self.stream.pending_bytes or 0) > self.connection.front.settings.max_request_bytes:
            raise errors.TooLargeError("too many of this stream's replies have not been read")
        call = Inference(
            self.connection.front.dataplane, _plain(self, payload, coding), self.headers, self._respond
        )
        self._order.append(call)
        self.connection.count_unanswered(1)
        # Decoded at once whatever its size, since the requests of a sequence must begin in order.
        call.begin(may_wait=False)

    def ended(self) -> None:
        self._has_ended = True
        if not self._order:
            self.finish(self._ending)

    def wind_up(self) -> None:
        if not self._has_ended:
            self._ending = errors.UnavailableError("the server is shutting down")
            self.ended()

    def cancel(self) -> None:
        self.connection.count_unanswered(-len(self._order))
        while self._order:
            self._order.pop().cancel()

    def _respond(self, call: Inference, reply: Reply) -> None:
        self._replies[call] = reply
        while self._order and self._order[0] in self._replies:
            call = self._order.popleft()
            self.connection.count_unanswered(-1)
            self.send(*_in_band(call.id, self._replies.pop(call)))
        if self._has_ended:
            self.ended()


def _in_band(request_id: str, reply: Reply) -> list[Buffer]:
    wrapper = messages.ModelStreamInferResponse
    if isinstance(reply, errors.OpserveError):
        return [wrapper(error_message=str(reply), infer_response={"id": request_id}).SerializeToString()]
    parts = [*reply, _FINAL]
    return [field_start(wrapper.INFER_RESPONSE_FIELD_NUMBER, sum(map(len, parts))), *parts]


_OWN_KINDS: dict[str, type[Rpc]] = {
    f"/{SERVICE}/ModelInfer": _Infer,
    f"/{SERVICE}/ModelStreamInfer": _InferStream,
    "/grpc.health.v1.Health/Watch": _Watch,
}
