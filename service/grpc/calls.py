"""A class for each kind of gRPC call, and the choice among them by method path."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Mapping

from grpc_health.v1 import health_pb2
from tritonclient.grpc import service_pb2 as messages

from opserve.runtime.core import errors
from opserve.runtime.core.tensors import Buffer
from opserve.service.access import Need
from opserve.service.grpc import reflection
from opserve.service.grpc.connection import GrpcConnection
from opserve.service.grpc.inference import Inference, Reply, field_start
from opserve.service.grpc.methods import HEALTH_CHECK, HEALTH_WATCH, NEEDS, SERVICE
from opserve.service.grpc.rpc import MAX_BACKLOG_BYTES, Rpc
from opserve.service.grpc.status import CODINGS, NotGrpcError, UnimplementedError

# Answers any method but inference: takes the method's path and the request, and returns the reply.
Answerer = Callable[[str, bytes], Awaitable[bytes]]

_WATCH_SECONDS = 0.1
# How many of one stream's requests run side by side.
_MAX_UNANSWERED = 256
_NOT_SERVING = health_pb2.HealthCheckResponse(status="NOT_SERVING").SerializeToString()
_SERVICE_UNKNOWN = health_pb2.HealthCheckResponse(status="SERVICE_UNKNOWN").SerializeToString()
_FINAL = messages.ModelInferResponse(
    parameters={"triton_final_response": {"bool_param": True}}
).SerializeToString()


def route(answer: Answerer, connection: GrpcConnection, stream_id: int, headers: Mapping[str, str]) -> Rpc:
    if headers.get(":method") != "POST" or not headers.get("content-type", "").startswith("application/grpc"):
        raise NotGrpcError("this port takes only gRPC calls: POST, with the content-type application/grpc")
    path = headers.get(":path", "")
    kind = _OWN_KINDS.get(path)
    if kind is None and path not in NEEDS:
        raise UnimplementedError(f"the method {path[:200]} is not supported")
    connection.front.access.check_key(NEEDS.get(path, Need.API), headers.get("authorization", ""))
    if (coding := headers.get("grpc-encoding")) and coding not in CODINGS:
        raise UnimplementedError(f"grpc-encoding '{coding[:64]}' is not supported; use gzip or deflate")
    if kind is not None:
        return kind(connection, stream_id, headers)
    call = (_Watch if path == HEALTH_WATCH else _Unary)(connection, stream_id, headers)
    call.answer = answer
    return call


class _Single(Rpc):
    """A call with one request."""

    __slots__ = ("work",)

    def __init__(self, connection: GrpcConnection, stream_id: int, headers: Mapping[str, str]) -> None:
        Rpc.__init__(self, connection, stream_id, headers)
        self.work: Inference | asyncio.Task[None] | None = None

    def received(self, payload: Buffer) -> None:
        if self.work is not None:
            raise errors.InvalidError("this method takes one message")
        self.begin(payload)

    def begin(self, payload: Buffer) -> None:
        raise NotImplementedError

    def ended(self) -> None:
        if self.work is None:
            raise errors.InvalidError("the call has no message")

    def cancel(self) -> None:
        if (work := self.work) is not None:
            self.work = None
            work.cancel()


class _Infer(_Single):
    __slots__ = ()

    def begin(self, payload: Buffer) -> None:
        self.work = Inference(self.connection.front.dataplane, payload, self.headers, self._respond)
        self.work.begin(may_wait=True)

    def _respond(self, _: Inference, reply: Reply) -> None:
        self.work = None
        if isinstance(reply, errors.OpserveError):
            return self.finish(reply)
        self.send(*reply)
        self.finish()


class _Unary(_Single):
    __slots__ = ("answer",)
    answer: Answerer

    def begin(self, payload: Buffer) -> None:
        self.work = asyncio.create_task(self.reply(bytes(payload)))
        self.work.add_done_callback(self._replied)

    async def reply(self, payload: bytes) -> None:
        self.send(await self.answer(self.headers[":path"], payload))

    def _replied(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled():
            self.finish(task.exception())


class _Watch(_Unary):
    __slots__ = ()

    async def reply(self, payload: bytes) -> None:
        told = None
        while True:
            try:
                status = await self.answer(HEALTH_CHECK, payload)
            except errors.NotFoundError:
                status = _SERVICE_UNKNOWN
            except errors.UnavailableError:
                status = _NOT_SERVING
            if status != told:
                self.send(told := status)
            await asyncio.sleep(_WATCH_SECONDS)

    def wind_up(self) -> None:
        self.send(_NOT_SERVING)
        self.finish()


class _InferStream(Rpc):
    """ModelStreamInfer. Requests run side by side, so that they can be merged.

    Replies keep the order of the requests. A failed request gets an error reply, and the stream goes on.
    """

    __slots__ = ("_backlog_bytes", "_ending", "_has_ended", "_order", "_replies")

    def __init__(self, connection: GrpcConnection, stream_id: int, headers: Mapping[str, str]) -> None:
        Rpc.__init__(self, connection, stream_id, headers)
        # Each request that has had no reply yet, with its size.
        self._order: deque[tuple[Inference, int]] = deque()
        self._backlog_bytes = 0
        # Replies that wait for the replies before them.
        self._replies: dict[Inference, list[Buffer]] = {}
        self._has_ended = False
        self._ending: errors.OpserveError | None = None

    def is_full(self) -> bool:
        return (
            len(self._order) >= _MAX_UNANSWERED
            or self._backlog_bytes + self.unsent_bytes >= MAX_BACKLOG_BYTES
        )

    def received(self, payload: Buffer) -> None:
        if self._has_ended:
            return
        call = Inference(self.connection.front.dataplane, payload, self.headers, self._respond)
        self._order.append((call, len(payload)))
        self._backlog_bytes += len(payload)
        # Even a large request is decoded here, not in a thread, because a sequence must begin in order.
        call.begin(may_wait=False)

    def ended(self) -> None:
        self._has_ended = True
        if not self._order:
            self.finish(self._ending)

    def wind_up(self) -> None:
        if self.is_receiving:
            self._ending = errors.UnavailableError("the server is shutting down")
            self.ended()

    def cancel(self) -> None:
        self._replies.clear()
        while self._order:
            self._order.pop()[0].cancel()

    def _respond(self, call: Inference, reply: Reply) -> None:
        self._replies[call] = _in_band(call.id, reply)
        while self._order and self._order[0][0] in self._replies:
            call, size_bytes = self._order.popleft()
            self._backlog_bytes -= size_bytes
            self.send(*self._replies.pop(call))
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
    **dict.fromkeys(reflection.PATHS, reflection.Reflection),
}
