"""One gRPC connection: it starts calls, drops clients that stall, and drains with the server."""

import asyncio
import socket
from collections.abc import Callable, Mapping
from typing import Any, cast

from uvicorn.server import ServerState

from opserve.service.grpc.http2.connection import Http2Connection
from opserve.service.grpc.http2.frames import Http2Error, Reason
from opserve.service.grpc.rpc import Rpc
from opserve.service.http.front import Front
from opserve.service.progress import MIN_PROGRESS_BYTES, Progress

# A stream may be silent for days, so TCP keep-alive is the only way to notice that a client's host is gone.
_PROBE_AFTER_SECONDS = 120
# A call is paused while its client reads nothing, perhaps because it is working through buffered replies.
# Paused calls are reset only once those of this process hold more than this together.
_MAX_PAUSED_BYTES = 128 << 20

# Creates the call that a stream's headers ask for, or raises an error. It runs before any message is read.
Router = Callable[["GrpcConnection", int, Mapping[str, str]], Rpc]


class GrpcConnection(Http2Connection):
    """uvicorn drains this connection as it does its own, by calling `retire` and `shutdown`."""

    _all_paused_bytes = 0

    def __init__(self, front: Front, route: Router, server_state: ServerState, **_: Any) -> None:
        super().__init__()
        self.front = front
        self.max_message_bytes = front.settings.max_request_bytes
        self._calls = cast(dict[int, Rpc], self.streams)
        self._route = route
        self._connections = cast(set["GrpcConnection"], server_state.connections)
        self._progress = Progress(front.settings.client_timeout_seconds)
        self._buffered_bytes = self._paused_bytes = 0
        self._is_shutting_down = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._connections.add(self)
        if connected := transport.get_extra_info("socket"):
            connected.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _PROBE_AFTER_SECONDS)
        if len(self._connections) > (limit := self.front.settings.max_connections):
            self.fail(Http2Error(f"the server has reached its limit of {limit} connections", Reason.NO_ERROR))

    def connection_lost(self, exc: Exception | None) -> None:
        self._connections.discard(self)
        self._count_paused(-self._paused_bytes)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._progress.moved_bytes += len(data)
        Http2Connection.data_received(self, data)

    def flushed(self, data_bytes: int) -> None:
        self._progress.moved_bytes += data_bytes
        Http2Connection.flushed(self, data_bytes)

    def open(self, stream_id: int, headers: Mapping[str, str]) -> Rpc:
        self._progress.moved_bytes += MIN_PROGRESS_BYTES
        try:
            call = self._route(self, stream_id, headers)
            if "grpc-timeout" in headers:
                call.set_deadline(headers["grpc-timeout"])
        except Exception as error:
            call = Rpc(self, stream_id, headers)
            call.finish(error)
        if self._is_shutting_down:
            call.wind_up()
        return call

    def count_buffered(self, change_bytes: int) -> None:
        """Counts input that is not yet taken as messages. Raises if the server has no room for it."""
        self._buffered_bytes += change_bytes
        self.front.count_body(id(self), change_bytes, self._buffered_bytes if change_bytes > 0 else 0)

    def retire(self, within: float = 0) -> None:
        self.leave()

    def shutdown(self) -> None:
        self._is_shutting_down = True
        for call in self._calls.values():
            call.wind_up()
        self.leave_soon()

    def check_progress(self, now: float) -> None:
        """Called every second. Drops a client that stalls within a message or in reading, or stays idle."""
        is_awaited = bool(self.transport.get_write_buffer_size())
        self._count_paused(-self._paused_bytes)
        for call in list(self._calls.values()):
            if self._is_paused(call, now):
                self._keep_or_reset(call)
            is_awaited |= call.is_within_message() or bool(call.unsent_bytes and not self.send_window_bytes)
        if self._progress.is_overdue(now, is_awaited, bool(self._calls) and not is_awaited):
            self.transport.abort() if is_awaited else self.leave_soon()

    def _is_paused(self, call: Rpc, now: float) -> bool:
        """Whether the client has left the call's replies unread for the client timeout."""
        if not call.unsent_bytes or call.send_window_bytes > 0:
            call.reading = None
            return False
        call.reading = call.reading or Progress(self.front.settings.client_timeout_seconds)
        return call.reading.is_overdue(now, is_awaited=True, is_excused=False)

    def _keep_or_reset(self, call: Rpc) -> None:
        held_bytes = call.unsent_bytes + call.counted_bytes
        if self._is_shutting_down or GrpcConnection._all_paused_bytes + held_bytes > _MAX_PAUSED_BYTES:
            self.reset(call, Reason.CANCEL)
        else:
            self._count_paused(held_bytes)

    def _count_paused(self, change_bytes: int) -> None:
        self._paused_bytes += change_bytes
        GrpcConnection._all_paused_bytes += change_bytes
