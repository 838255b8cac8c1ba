"""One gRPC connection, on zttp's HTTP/2. grpcio's own server is ten times slower on small requests."""

import asyncio
import functools
import struct
from collections.abc import Callable, Mapping
from typing import Any, cast

import zttp
from uvicorn.server import ServerState

from runtime import errors
from service.grpc.rpc import Rpc, UnimplementedError
from service.http.front import Front
from service.progress import MIN_PROGRESS_BYTES, Progress

# zttp offers windows of 64 KB and has no setting for more, but it refills them as it parses, so a client
# can be allowed further ahead. These frames do that: SETTINGS for each stream, WINDOW_UPDATE for them all.
_WINDOW_BYTES = 16 << 20
_WIDER_WINDOWS = struct.pack(">xHBBIHI", 6, 4, 0, 0, 4, _WINDOW_BYTES) + struct.pack(
    ">xHBBII", 4, 8, 0, 0, _WINDOW_BYTES
)
_CONTROL_EVENTS = (zttp.WindowUpdate, zttp.Ping, zttp.Settings)
_LAST_STREAM = (1 << 31) - 1
# A connection is not read further while this many of its requests are unanswered.
_MAX_UNANSWERED = 256


# Makes the call for a path, or raises why not. It runs before any message is taken in.
Router = Callable[["Connection", int, bytes, Mapping[str, str]], Rpc]


@functools.lru_cache(maxsize=256)
def _as_text(fields: tuple[tuple[bytes, bytes], ...]) -> Mapping[str, str]:
    return {name.decode("latin-1"): value.decode("latin-1") for name, value in fields}


class Connection(asyncio.Protocol):
    """Has the methods through which uvicorn's server drains its own connections."""

    def __init__(self, front: Front, route: Router, server_state: ServerState, **_: Any) -> None:
        self.front = front
        self.http2 = zttp.Connection(zttp.SERVER, zttp.HTTP2)
        self.calls: dict[int, Rpc] = {}
        self._route = route
        self._output: list[bytes] = []
        self._connections = cast(set["Connection"], server_state.connections)
        self._loop = asyncio.get_running_loop()
        self._is_flushing = self._is_closing = self._is_paused = False
        self._unanswered = self._unacknowledged_bytes = 0
        self._progress = Progress(front.settings.client_timeout_seconds)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._connections.add(self)
        self.http2.initiate_connection()
        self._transport.write(self.http2.data_to_send() + _WIDER_WINDOWS)
        if len(self._connections) > self.front.settings.max_connections:
            self.shutdown()

    def connection_lost(self, exc: Exception | None) -> None:
        self._connections.discard(self)
        for call in list(self.calls.values()):
            self._abandon(call)

    def data_received(self, data: bytes) -> None:
        self._progress.moved_bytes += len(data)
        self._unacknowledged_bytes += len(data)
        has_data = False
        try:
            self.http2.receive_data(data)
            while (event := self.http2.next_event()) is not zttp.NEED_DATA:
                has_data |= type(event) is zttp.Data
                if type(event) is zttp.Request:
                    self._open(event)
                elif type(event) is zttp.ConnectionClosed:
                    return self._transport.close()
                elif type(event) in _CONTROL_EVENTS:
                    self.flush_soon()
                elif call := self.calls.get(getattr(event, "stream_id", 0)):
                    self._pass_on(event, call)
        except zttp.ProtocolError:
            self._flush()
            return self._transport.close()
        # zttp refills the windows after every frame of data. They are wide, so that can wait for a reply.
        if not has_data or self._is_closing or self._unacknowledged_bytes > _WINDOW_BYTES // 16:
            self._flush()

    def pause_writing(self) -> None:
        self._is_paused = True
        self.count_unanswered(0)

    def resume_writing(self) -> None:
        self._is_paused = False
        self.count_unanswered(0)

    def count_unanswered(self, change: int) -> None:
        """For streams, which could otherwise send without bound."""
        self._unanswered += change
        should_pause = self._unanswered >= _MAX_UNANSWERED or self._is_paused
        if not self._transport.is_closing() and should_pause == self._transport.is_reading():
            (self._transport.pause_reading if should_pause else self._transport.resume_reading)()

    def forget(self, call: Rpc) -> bool:
        """Returns whether the call was still open."""
        self._progress.moved_bytes += MIN_PROGRESS_BYTES
        call.discard_input()
        return self.calls.pop(call.stream.stream_id, None) is not None

    def take_output(self) -> None:
        if data := self.http2.data_to_send():
            self._progress.moved_bytes += len(data)
            self._output.append(data)

    def flush_soon(self) -> None:
        if not self._is_flushing:
            self._is_flushing = True
            self._loop.call_soon(self._flush)

    def retire(self, within: float = 0) -> None:
        """Asks the client to move to a new connection. What it has begun meanwhile is still served."""
        self.http2.close(0, _LAST_STREAM)
        self._flush()

    def shutdown(self) -> None:
        self._is_closing = True
        for call in list(self.calls.values()):
            call.wind_up()
        self.retire()

    def check_progress(self, now: float) -> None:
        """Called every second. Drops a client that stalls within a message or in reading, or stays idle."""
        buffered = sum(call.pending_bytes for call in self.calls.values())
        is_unread = self.http2.has_pending_send() or self._transport.get_write_buffer_size()
        is_waited_for = bool(is_unread or (buffered and self._transport.is_reading()))
        if self._progress.is_overdue(now, is_waited_for, bool(self.calls) and not is_waited_for):
            self._transport.abort() if is_waited_for else self.shutdown()

    def _open(self, request: zttp.Request) -> None:
        headers = _as_text(tuple(request.headers))
        try:
            call = self.calls[request.stream_id] = self._route(self, request.stream_id, request.path, headers)
            if self._is_closing:
                raise errors.UnavailableError("the server is shutting down")
            if request.end_stream:
                call.ended()
        except Exception as error:
            self.calls.setdefault(request.stream_id, Rpc(self, request.stream_id, headers)).finish(
                error, 501 if isinstance(error, UnimplementedError) else None
            )

    def _pass_on(self, event: object, call: Rpc) -> None:
        try:
            if type(event) is zttp.Data:
                call.feed(event.data)
            elif type(event) is zttp.RstStream:
                self._abandon(call)
            elif call.pending_bytes:
                raise errors.InvalidError("the call ended within a message")
            else:
                call.ended()
        except Exception as error:
            call.finish(error)

    def _abandon(self, call: Rpc) -> None:
        self.forget(call)
        call.cancel()

    def _flush(self) -> None:
        self._is_flushing, self._unacknowledged_bytes = False, 0
        if self._transport.is_closing():
            return
        self.take_output()
        if output := self._output:
            self._output = []
            self._transport.writelines(output)
        if self._is_closing and not self.calls and not self.http2.has_pending_send():
            self._transport.close()
