"""An inference over HTTP, from headers and body to a reply. The fast path and ASGI both use this code."""

import re
import threading
from collections.abc import Callable, Mapping

import msgspec

from opserve.runtime.core import errors
from opserve.runtime.core.conversions import CONVERSIONS
from opserve.runtime.core.model import Model
from opserve.runtime.core.request import Cancellable
from opserve.runtime.core.tensors import Buffer, Tensor
from opserve.runtime.layouts.conversion import parse_conversion
from opserve.service.dataplane import LARGE_BYTES, TIMING_HEADER, Call, Dataplane, Target
from opserve.service.http import compression, decoding, encoding
from opserve.service.protocol.request import InferRequest, sendable
from opserve.service.reporting import Timeline
from opserve.service.status import status_of

Headers = tuple[tuple[bytes, bytes], ...]

JSON: Headers = ((b"content-type", b"application/json"),)
LENGTH_HEADER = "inference-header-content-length"

_BINARY, _LENGTH_FIELD = (b"content-type", b"application/octet-stream"), LENGTH_HEADER.encode()
_MAX_NAME_LENGTH = 1024
_SAFE_ID = re.compile(r"[!-~]{1,128}")
# Writing a tensor as JSON, or compressing it, costs about as much as reading this many times its size.
_GROWTH = 16
# Bodies that inflate to more than this take turns, since a tiny request can inflate a thousandfold.
_SHARED_INFLATED_BYTES = 16 << 20
_inflating_alone = threading.Lock()


class Reply(msgspec.Struct, gc=False):
    status: int
    headers: Headers
    body: list[Buffer]


def error_reply(error: errors.OpserveError, status: int | None = None) -> Reply:
    status = status or status_of(error)
    extra = {503: ((b"retry-after", b"1"),), 401: ((b"www-authenticate", b"Bearer"),)}.get(status, ())
    message = str(error)[:4000].encode(errors="replace").decode()
    return Reply(status, JSON + extra, [msgspec.json.encode({"error": message})])


def _server_timing(timeline: Timeline) -> bytes:
    stages = {stage: seconds for stage, (_, seconds) in timeline.stages().items()}
    stages["total"] = timeline.ended - timeline.began
    return ", ".join(f"{stage};dur={1000 * seconds:.3f}" for stage, seconds in stages.items()).encode()


class Head:
    """What an inference request's headers say. Their names are in lower case."""

    __slots__ = ("echo", "headers", "json_bytes", "max_bytes", "reply_coding", "request_coding", "target")

    def __init__(self, target: Target, headers: Mapping[str, str], max_bytes: int) -> None:
        self.target, self.headers, self.max_bytes = target, headers, max_bytes
        length = headers.get(LENGTH_HEADER)
        if length is not None and not re.fullmatch("[0-9]{1,18}", length):
            raise errors.InvalidError(
                f"Inference-Header-Content-Length is '{length[:32]}', not a number of bytes"
            )
        self.json_bytes = None if length is None else int(length)
        self.request_coding = compression.request_coding(headers.get("content-encoding", ""))
        self.reply_coding = compression.reply_coding(headers.get("accept-encoding", ""))
        request_id = headers.get("x-request-id", "")
        self.echo: Headers = (
            ((b"x-request-id", request_id.encode()),) if _SAFE_ID.fullmatch(request_id) else ()
        )

    def decode(self, body: Buffer, model: Model | None) -> InferRequest:
        coding = self.request_coding
        if not coding:
            return decoding.decode(body, self.json_bytes, model)
        try:
            inflated = compression.inflate(body, coding, min(self.max_bytes, _SHARED_INFLATED_BYTES))
        except errors.TooLargeError:
            with _inflating_alone:
                return decoding.decode(
                    compression.inflate(body, coding, self.max_bytes), self.json_bytes, model
                )
        return decoding.decode(inflated, self.json_bytes, model)


class Exchange(Call[Reply]):
    __slots__ = ("_body", "_head", "_respond")

    def __init__(
        self, dataplane: Dataplane, head: Head, body: Buffer, respond: Callable[[Reply], None]
    ) -> None:
        Call.__init__(self, dataplane, head.target, head.headers)
        self._head, self._body, self._respond = head, body, respond

    def begin(self) -> None:
        head, size = self._head, len(self._body)
        # Deflate shrinks a thousandfold at most.
        self.start((1000 * size if head.request_coding else head.json_bytes or size) > LARGE_BYTES)

    def decode(self, model: Model | None) -> InferRequest:
        body, self._body = self._body, b""
        return self._head.decode(body, model)

    def is_slow_to_encode(self, request: InferRequest, size_bytes: int) -> bool:
        is_copy_only = not (self._head.reply_coding or request.classes) and all(
            map(request.is_binary, request.outputs or [""])
        )
        return not is_copy_only and size_bytes * _GROWTH > LARGE_BYTES

    def encode(self, request: InferRequest, name: str, version: int, outputs: list[Tensor]) -> Reply:
        text, tail = encoding.encode(request, name, version, outputs)
        reply = Reply(200, JSON, [text])
        if tail and any(map(len, tail)):
            reply.headers = (_BINARY, (_LENGTH_FIELD, b"%d" % len(text)))
            reply.body += tail
        if coding := self._head.reply_coding:
            reply.headers += ((b"content-encoding", coding.encode()),)
            reply.body = compression.deflate(reply.body, coding)
        return reply

    def deliver(self, reply: Reply | errors.OpserveError, timeline: Timeline | None) -> None:
        if not isinstance(reply, Reply):
            reply = error_reply(reply)
        if timeline and TIMING_HEADER in self.headers:
            reply.headers += ((b"server-timing", _server_timing(timeline)),)
        if self._head.echo:
            reply.headers += self._head.echo
        self._respond(reply)


# Makes the exchange for one request. A subclass of `Exchange` is such a function.
ExchangeKind = Callable[[Dataplane, Head, Buffer, Callable[[Reply], None]], Exchange]


class ReformatExchange(Exchange):
    """A layout conversion. It is read and answered like an inference, but addresses no model."""

    __slots__ = ()

    def resolve(self) -> bool:
        self.subject = CONVERSIONS
        return True

    def submit(self, request: InferRequest) -> tuple[Cancellable, int]:
        if len(request.inputs) != 1:
            raise errors.InvalidError(f"a reformat request has one input, not {len(request.inputs)}")
        if request.classes:
            raise errors.InvalidError("a reformat request cannot ask for classification")
        (tensor,) = request.inputs
        conversion = parse_conversion(sendable(request.parameters or {}))
        tensor.name = request.outputs[0] if request.outputs else tensor.name
        if len(tensor.name) > _MAX_NAME_LENGTH:  # No model bounds it, and replies' beginnings are cached.
            raise errors.InvalidError(f"a tensor's name may have at most {_MAX_NAME_LENGTH} characters")
        return self.dataplane.executor.pool.convert(tensor, conversion, request.options, self.answered), 1
