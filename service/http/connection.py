"""One client connection. Ordinary inference requests are answered here; uvicorn's ASGI handling gets the rest."""

import asyncio
import math
import time
from typing import Any

from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from runtime import errors
from service.http.exchange import JSON, Exchange, Reply, error_reply
from service.http.front import Front, Ordinary

MAX_HEAD_BYTES = 64 << 10
IDLE_SECONDS = 120
# Less than this in a client timeout is no progress, so that trickling cannot hold a connection.
_MIN_PROGRESS_BYTES = 4096
_FAST_HEAD_BYTES = 4096
_HELD_BYTES = 64 << 10


class Connection(HttpToolsProtocol):
    def __init__(self, front: Front, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        self._front = front
        self._exchange: Exchange | None = None
        # The ordinary request whose body is still arriving, and its chunks.
        self._incomplete: Ordinary | None = None
        self._chunks: list[bytes] = []
        self._missing_bytes = 0
        # Pipelined input that waits for the reply before it.
        self._held = b""
        # Whether uvicorn's parser is within a request, and the bytes it has had of an unfinished head.
        self._is_parsing = False
        self._head_bytes: int | None = None
        self._moved_bytes = self._unsent_bytes = 0
        self._progress_at = time.monotonic()
        self._waited_for = False, False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        if len(self.connections) > (limit := self._front.settings.max_connections):
            self._refuse(errors.UnavailableError(f"the server has reached its limit of {limit} connections"))

    def connection_lost(self, exc: Exception | None) -> None:
        if self._exchange is not None:
            self._exchange.cancel()
        self._exchange, self._held, self._chunks = None, b"", []
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._moved_bytes += len(data)
        if self._incomplete is not None:
            self._collect(data)
        elif self._is_parsing or (self.cycle is not None and not self.cycle.response_complete):
            self._delegate(data)
        elif self._exchange is not None or self._held or self.flow.write_paused:
            self._held += data
            if len(self._held) > _HELD_BYTES:
                self.flow.pause_reading()
        else:
            end = data.find(b"\r\n\r\n", 0, _FAST_HEAD_BYTES) + 4
            ordinary = (
                self._front.recognize(data[:end])
                if end > 3 and data.startswith(b"POST /v2/models/")
                else None
            )
            if ordinary is None:
                self._delegate(data)
            elif len(data) - end == ordinary.body_bytes:
                self._begin(ordinary, data[end:])
            else:
                self._incomplete, self._missing_bytes = ordinary, ordinary.body_bytes
                self._collect(data[end:])

    def resume_writing(self) -> None:
        super().resume_writing()
        self._release_held()

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._is_parsing, self._head_bytes = True, 0

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._is_parsing = False
        super().on_message_complete()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._unset_keepalive_if_required()  # Idle connections are left to `check_progress`.
        self._moved_bytes += _MIN_PROGRESS_BYTES

    def send_400_response(self, msg: str) -> None:
        self._refuse(errors.InvalidError("the request is not valid HTTP"))

    def shutdown(self) -> None:
        self.deadline = 0.0
        if self._exchange is None and self._incomplete is None:
            super().shutdown()

    def check_progress(self, now: float) -> None:
        """Called every second. Drops a client that stalls in sending, or in reading, or that stays idle."""
        unsent = self.transport.get_write_buffer_size()
        self._moved_bytes += max(0, self._unsent_bytes - unsent)
        self._unsent_bytes = unsent
        is_answering = self._exchange is not None or (
            self.cycle is not None and not self.cycle.response_complete
        )
        is_sending = (self._incomplete is not None or self._is_parsing) and not self.flow.read_paused
        if (
            self._moved_bytes >= _MIN_PROGRESS_BYTES
            or (is_answering and not is_sending and not unsent)
            or (is_sending, bool(unsent)) != self._waited_for
        ):
            self._moved_bytes, self._progress_at = 0, now
        self._waited_for = is_sending, bool(unsent)
        timeout = self._front.settings.client_timeout_seconds
        if unsent and now - self._progress_at > timeout:
            self.transport.abort()
        elif is_sending and now - self._progress_at > timeout:
            self._refuse(errors.InvalidError(f"the request stalled for {timeout:g} s"), 408)
        elif now - self._progress_at > max(timeout, IDLE_SECONDS):
            self.transport.close()

    def _delegate(self, data: bytes) -> None:
        super().data_received(data)
        if self._head_bytes is not None:
            self._head_bytes += len(data)
            # The chunk in which a head begins may be mostly an earlier request, so it alone proves nothing.
            if self._head_bytes > MAX_HEAD_BYTES and self._head_bytes > len(data):
                self._refuse(
                    errors.TooLargeError(f"the request's headers exceed {MAX_HEAD_BYTES} bytes"), 431
                )

    def _collect(self, data: bytes) -> None:
        ordinary, missing = self._incomplete, self._missing_bytes
        assert ordinary is not None
        self._chunks.append(data[:missing])
        self._missing_bytes -= len(data)
        if self._missing_bytes <= 0:
            body, self._held = b"".join(self._chunks), data[missing:]
            self._incomplete, self._chunks = None, []
            self._begin(ordinary, body)

    def _begin(self, ordinary: Ordinary, body: bytes) -> None:
        self._exchange = Exchange(self._front.dataplane, ordinary.head, body, self._respond)
        self._exchange.begin()

    def _respond(self, reply: Reply) -> None:
        self._exchange = None
        self._moved_bytes += _MIN_PROGRESS_BYTES
        if self.deadline != math.inf:
            self._write_last(reply)
            return
        self._write(reply)
        if self._held:
            self.loop.call_soon(self._release_held)

    def _release_held(self) -> None:
        if (
            self._held
            and self._exchange is None
            and not self.flow.write_paused
            and not self.transport.is_closing()
        ):
            held, self._held = self._held, b""
            self.flow.resume_reading()
            self.data_received(held)

    def _refuse(self, error: errors.OpserveError, status: int | None = None) -> None:
        self._write_last(error_reply(error, status))

    def _write_last(self, reply: Reply) -> None:
        reply.headers += ((b"connection", b"close"),)
        self._write(reply)
        self.transport.close()

    def _write(self, reply: Reply) -> None:
        body = reply.body
        if self.transport.is_closing():
            return
        if reply.headers is JSON and reply.status == 200 and len(body) == 1:
            self.transport.write(
                b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n%b"
                % (len(body[0]), bytes(body[0]))
            )
            return
        fields = b"".join([b"%b: %b\r\n" % field for field in reply.headers])
        head = b"%b%bcontent-length: %d\r\n\r\n" % (STATUS_LINE[reply.status], fields, sum(map(len, body)))
        self.transport.writelines([head, *body])
