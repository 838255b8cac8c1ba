"""One HTTP connection. Ordinary inference requests are answered here, and all others through ASGI."""

import asyncio
import functools
import math
import time
from typing import Any, cast

import httptools
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol, RequestResponseCycle

from opserve.runtime.core import errors
from opserve.service.http.exchange import JSON, Exchange, Reply, error_reply
from opserve.service.http.front import ORDINARY_STARTS, Front, Ordinary
from opserve.service.http.tls import stop_awaiting_close_notify
from opserve.service.progress import MIN_PROGRESS_BYTES, Progress

MAX_HEAD_BYTES = 64 << 10
_FAST_HEAD_BYTES = 4096
_HELD_BYTES = 64 << 10
# The parser builds objects for every pipelined request that it is fed, so it gets little at a time.
_FEED_BYTES = 8 << 10
# At the limit of connections, one that has done nothing for this long gives way to a new one.
_EVICTABLE_SECONDS = 3
_HEAD = b"%b%bdate: %b\r\ncontent-length: %d\r\n\r\n"
_USUAL_REPLY = (
    b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ndate: %b\r\ncontent-length: %d\r\n\r\n%b"
)


class _Flow(FlowControl):
    """Keeps reading paused during a backlog. uvicorn would resume it for each pipelined request."""

    is_backlogged = False

    def resume_reading(self) -> None:
        if not self.is_backlogged:
            super().resume_reading()


class HttpConnection(HttpToolsProtocol):
    # An instance's dictionary gets slow past 30 attributes, and uvicorn's class has nearly that many.
    __slots__ = (
        "_buffered_bytes",
        "_chunks",
        "_exchange",
        "_front",
        "_head_bytes",
        "_held",
        "_incomplete",
        "_is_in_body",
        "_is_parsing",
        "_missing_bytes",
        "_owner",
        "_progress",
        "_refusal",
        "_running",
        "_unparsed_body_bytes",
        "_unsent_bytes",
        "_waited_for",
    )
    flow: _Flow

    def __init__(self, front: Front, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        self._front = front
        self._exchange: Exchange | None = None
        # The ordinary request whose body is still arriving, and its chunks.
        self._incomplete: Ordinary | None = None
        self._chunks: list[bytes | memoryview] = []
        self._missing_bytes = self._buffered_bytes = 0
        # The name of the model that the buffered bytes count against.
        self._owner = ""
        # Pipelined input that waits for the reply before it.
        self._held = b""
        # Whether uvicorn's parser is within a request, and within its body.
        self._is_parsing = self._is_in_body = False
        # How many bytes of the current headers, or of a chunked body's trailers, the parser has been fed.
        self._head_bytes = 0
        # The bytes still due of a body of known length. The parser may be fed these all at once.
        self._unparsed_body_bytes = 0
        # The ASGI request being answered; `cycle` is the last one parsed.
        self._running: RequestResponseCycle | None = None
        # The error reply to malformed input. It is sent once the requests before it are answered.
        self._refusal: Reply | None = None
        self._unsent_bytes = 0
        self._progress = Progress(front.settings.client_timeout_seconds)
        self._waited_for = False, False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.flow = _Flow(transport)
        if len(self.connections) > (limit := self._front.settings.max_connections) and not self._evict():
            self._refuse(errors.UnavailableError(f"the server has reached its limit of {limit} connections"))

    def connection_lost(self, exc: Exception | None) -> None:
        if self._exchange is not None:
            self._exchange.cancel()
        self._exchange, self._held, self._chunks = None, b"", []
        self._uncount()
        if self._running is not None and not self._running.response_complete:
            self._running.disconnected = True
            self._running.message_event.set()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._progress.moved_bytes += len(data)
        if self._incomplete is not None:
            self._collect(data)
        elif self._exchange is not None or self._held:
            self._hold(data)
        elif self._is_parsing or self._running is not None:
            self._delegate(data)
        elif self.flow.write_paused:
            self._hold(data)
        else:
            end = data.find(b"\r\n\r\n", 0, _FAST_HEAD_BYTES) + 4
            ordinary = (
                self._front.recognize(data[:end]) if end > 3 and data.startswith(ORDINARY_STARTS) else None
            )
            if ordinary is None:
                self._delegate(data)
            elif len(data) - end == ordinary.body_bytes:
                self._begin(ordinary, memoryview(data)[end:] if ordinary.head.json_bytes else data[end:])
            else:
                self._incomplete, self._missing_bytes = ordinary, ordinary.body_bytes
                self._collect(memoryview(data)[end:])

    def resume_writing(self) -> None:
        super().resume_writing()
        self._release_held()

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._is_parsing, self._head_bytes = True, 0

    def on_headers_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_headers_complete()
            self._unparsed_body_bytes = int(dict(self.headers).get(b"content-length", 0))
        self._is_in_body, self._head_bytes = True, 0

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        self._unparsed_body_bytes -= len(body)
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._is_parsing = self._is_in_body = False
        if not self.parser.should_upgrade():
            super().on_message_complete()

    def on_response_complete(self) -> None:
        self._running = None
        super().on_response_complete()
        self._unset_keepalive_if_required()  # Idle connections are left to `check_progress`.
        self._progress.moved_bytes += MIN_PROGRESS_BYTES
        if self._refusal is not None:
            self._end_with(self._refusal)
        elif self._held:
            self.loop.call_soon(self._release_held)

    def shutdown(self) -> None:
        self.deadline = 0.0
        if self._exchange is None and self._incomplete is None:
            super().shutdown()
            if self.scheme == "https" and self.transport.is_closing():
                stop_awaiting_close_notify(self.transport)

    def check_progress(self, now: float) -> None:
        """Called every second. Drops a client that stalls in sending or reading, or stays idle."""
        unsent = self.transport.get_write_buffer_size()
        self._progress.moved_bytes += max(0, self._unsent_bytes - unsent)
        self._unsent_bytes = unsent
        is_answering = self._exchange is not None or self._running is not None
        is_sending = (self._incomplete is not None or self._is_parsing) and not (
            self.flow.read_paused or self._held or (self._running and not self._is_reading_body())
        )
        before, self._waited_for = self._waited_for, (is_sending, bool(unsent))
        is_awaited = any(self._waited_for)
        is_excused = (is_answering and not is_awaited) or before != self._waited_for
        if not self._progress.is_overdue(now, is_awaited, is_excused):
            return
        if unsent:
            self.transport.abort()
        elif is_sending:
            timeout = self._front.settings.client_timeout_seconds
            self._refuse(errors.InvalidError(f"the request stalled for {timeout:g} s"), 408)
        else:
            self.transport.close()

    def _is_reading_body(self) -> bool:
        running = self._running
        return running is not None and running.more_body and not running.waiting_for_100_continue

    def _evict(self) -> bool:
        """Closes the connection that has been idle, or stalled in its headers, for longest."""
        idle = (
            each
            for each in cast(set[HttpConnection], self.connections)
            if not (each._exchange or each._running or each._incomplete or each._unsent_bytes)
            and each._progress.moved_bytes < MIN_PROGRESS_BYTES
        )
        oldest = min(idle, key=lambda each: each._progress.since)
        if time.monotonic() - oldest._progress.since < _EVICTABLE_SECONDS:
            return False
        self.connections.discard(oldest)
        oldest.transport.abort()
        return True

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self._running = cycle
        super()._start_asgi_task(cycle, functools.partial(self._front.date.stamp, app))

    def _delegate(self, data: bytes) -> None:
        start = 0
        while start < len(data) and self._refusal is None:
            if self.pipeline:
                return self._hold(data[start:])
            end = start + max(_FEED_BYTES, self._unparsed_body_bytes)
            self._feed(data[start:end])
            start = end

    def _feed(self, piece: bytes) -> None:
        self._head_bytes += len(piece)
        try:
            self.parser.feed_data(piece)
        except httptools.HttpParserUpgrade as upgrade:
            if self.parser.get_method() == b"CONNECT":
                return self._refuse(errors.InvalidError("this server is not a proxy"))
            head, self.parser = self._head_without_upgrade(), httptools.HttpRequestParser(self)
            self._feed(head + piece[upgrade.args[0] :])
        except httptools.HttpParserError:
            self._refuse(errors.InvalidError("the request is not valid HTTP"))
        else:
            if self._head_bytes > MAX_HEAD_BYTES:
                self._refuse(errors.TooLargeError(f"the headers exceed {MAX_HEAD_BYTES} bytes"), 431)

    def _head_without_upgrade(self) -> bytes:
        """Rebuilds the request's head without its Upgrade header.

        Java's client and `curl --http2` offer HTTP/2, and the parser would skip such a request's body.
        """
        line = b"%b %b HTTP/1.1\r\n" % (self.parser.get_method(), self.url)
        return b"".join(
            [line, *(b"%b: %b\r\n" % each for each in self.headers if each[0] != b"upgrade"), b"\r\n"]
        )

    def _hold(self, data: bytes | memoryview) -> None:
        self._held += data
        if len(self._held) > _HELD_BYTES:
            self.flow.is_backlogged = True
            self.flow.pause_reading()

    def _collect(self, data: bytes | memoryview) -> None:
        ordinary, missing = self._incomplete, self._missing_bytes
        assert ordinary is not None
        self._chunks.append(data[:missing])
        self._missing_bytes -= len(data)
        self._buffered_bytes += len(data)
        self._owner, is_whole = ordinary.head.target[0], self._missing_bytes <= 0
        try:
            self._front.count_body(self._owner, len(data), 0 if is_whole else self._buffered_bytes)
        except errors.UnavailableError as error:
            self._refuse(error)
        if not is_whole:
            return
        body = b"".join(self._chunks)
        self._hold(data[missing:])
        self._incomplete, self._chunks = None, []
        self._begin(ordinary, body)

    def _uncount(self) -> None:
        self._front.count_body(self._owner, -self._buffered_bytes)
        self._buffered_bytes = 0

    def _begin(self, ordinary: Ordinary, body: bytes | memoryview) -> None:
        self._exchange = ordinary.kind(self._front.dataplane, ordinary.head, body, self._respond)
        self._exchange.begin()

    def _respond(self, reply: Reply) -> None:
        """Queues a reply. A batch's replies are written together, so that clients are woken less often."""
        outbox = self._front.outbox
        if not outbox:
            self.loop.call_soon(self._empty_outbox)
        outbox.append((self, reply))

    def _empty_outbox(self) -> None:
        outbox, self._front.outbox = self._front.outbox, []
        for connection, reply in outbox:
            connection._send(reply)

    def _send(self, reply: Reply) -> None:
        self._exchange = None
        if self._buffered_bytes:
            self._uncount()
        self._progress.moved_bytes += MIN_PROGRESS_BYTES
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
            and not self.pipeline
            and not self.flow.write_paused
            and not self.transport.is_closing()
        ):
            held, self._held = self._held, b""
            self.flow.is_backlogged = False
            self.flow.resume_reading()
            self.data_received(held)

    def _refuse(self, error: errors.OpserveError, status: int | None = None) -> None:
        self._refusal = error_reply(error, status)
        self._end_with(self._refusal)

    def _end_with(self, refusal: Reply) -> None:
        if self._running is not None and not self._running.more_body:
            return  # A whole request is still to be answered, and replies keep their order.
        if self._is_in_body and self.cycle.response_started:
            self.transport.close()  # The broken request has had its reply.
        else:
            self._write_last(refusal)

    def _write_last(self, reply: Reply) -> None:
        reply.headers += ((b"connection", b"close"),)
        self._write(reply)
        self.transport.close()

    def _write(self, reply: Reply) -> None:
        body = reply.body
        if self.transport.is_closing():
            return
        date = self._front.date.value or self._front.date.renew()
        if reply.headers is JSON and reply.status == 200 and len(body) == 1:
            self.transport.write(_USUAL_REPLY % (date, len(body[0]), body[0]))
            return
        fields = b"".join([b"%b: %b\r\n" % field for field in reply.headers])
        head = _HEAD % (STATUS_LINE[reply.status], fields, date, sum(map(len, body)))
        self.transport.writelines([head, *body])
