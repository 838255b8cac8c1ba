"""One gRPC call: its framed messages in both directions, and its status."""

import struct
from collections.abc import Mapping
from typing import TYPE_CHECKING
from urllib.parse import quote

from runtime import errors
from runtime.tensors import Buffer
from service.status import status_of

if TYPE_CHECKING:
    from service.grpc.connection import Connection

# By HTTP status; any other is INTERNAL.
_CODES = {400: 3, 504: 4, 404: 5, 403: 7, 413: 8, 507: 8, 409: 9, 501: 12, 503: 14, 401: 16}
_HEADERS = [(b"content-type", b"application/grpc"), (b"grpc-accept-encoding", b"identity,deflate,gzip")]
_OK = [(b"grpc-status", b"0")]
_PREFIX = struct.Struct(">BI")
_SPELT_OUT = "".join(chr(code) for code in range(32, 127) if chr(code) != "%")
_FRAME_BYTES = 16 << 10


class Rpc:
    """One call. A subclass hears of its messages, and answers with `send` and `finish`."""

    __slots__ = (
        "_chunks",
        "_has_replied",
        "_needed_bytes",
        "connection",
        "headers",
        "pending_bytes",
        "stream",
    )

    def __init__(self, connection: "Connection", stream_id: int, headers: Mapping[str, str]) -> None:
        self.connection, self.headers = connection, headers
        self.stream = connection.http2.stream(stream_id)
        # Of the message that is still arriving.
        self.pending_bytes = 0
        self._chunks: list[bytes] = []
        self._needed_bytes = _PREFIX.size
        self._has_replied = False

    def received(self, payload: Buffer, coding: str | None) -> None:
        raise NotImplementedError

    def ended(self) -> None:
        """The client has sent its last message."""

    def cancel(self) -> None:
        """The client has gone, or the call has failed."""

    def wind_up(self) -> None:
        """The server is stopping; a call that could stay open for ever must now come to its end."""

    def send(self, *parts: Buffer) -> None:
        """One message, given in parts."""
        stream, size = self.stream, sum(map(len, parts))
        if not self._has_replied:
            self._has_replied = True
            stream.send_response(200, _HEADERS)
        message = memoryview(b"".join([_PREFIX.pack(0, size), *parts]))
        stream.send_data(message[:_FRAME_BYTES])
        # A frame at a time, since zttp's buffers are slow to grow.
        for start in range(_FRAME_BYTES, len(message), _FRAME_BYTES):
            self.connection.take_output()
            stream.send_data(message[start : start + _FRAME_BYTES])
        self.connection.flush_soon()

    def finish(self, error: Exception | None = None, status: int | None = None) -> None:
        if not self.connection.forget(self):
            return
        trailers = _OK
        if error is not None:
            self.cancel()
            failure = errors.as_failure(error)
            # Clients drop calls whose headers pass 8 KB.
            text = quote(
                str(failure).encode(errors="replace")[:2000].decode(errors="ignore").strip(), _SPELT_OUT
            )
            trailers = [
                (b"grpc-status", b"%d" % _CODES.get(status or status_of(failure), 13)),
                (b"grpc-message", text.encode()),
            ]
        if self._has_replied:
            self.stream.end_message(trailers)
        else:
            self.stream.send_response(200, _HEADERS + trailers, True)
        self.connection.flush_soon()

    def feed(self, data: bytes) -> None:
        front = self.connection.front
        if self.pending_bytes + len(data) < self._needed_bytes:
            return self._keep(data)
        if self._chunks:
            data = b"".join([*self._chunks, data])
            self.discard_input()
        start, limit = 0, front.settings.max_request_bytes
        self._needed_bytes = _PREFIX.size
        while len(data) - start >= _PREFIX.size:
            is_compressed, length = _PREFIX.unpack_from(data, start)
            if length > limit:
                raise errors.TooLargeError(f"the message is larger than the limit of {limit} bytes")
            end = start + _PREFIX.size + length
            if end > len(data):
                self._needed_bytes = end - start
                break
            self.received(
                memoryview(data)[start + _PREFIX.size : end],
                self.headers.get("grpc-encoding", "") if is_compressed else None,
            )
            if end == len(data) or self.stream.stream_id not in self.connection.calls:
                return
            start = end
        self._keep(data[start:])

    def discard_input(self) -> None:
        self.connection.front.buffered_bytes -= self.pending_bytes
        self._chunks, self.pending_bytes = [], 0

    def _keep(self, data: bytes) -> None:
        self._chunks.append(data)
        self.pending_bytes += len(data)
        self.connection.front.buffered_bytes += len(data)
        self.connection.front.check_room(self.pending_bytes)


class UnimplementedError(errors.NotFoundError):
    """No such method."""
