"""The sending half of a connection: whose turn it is to write, and how much the client has room for."""

import asyncio
from typing import cast

from opserve.runtime.core.tensors import Buffer
from opserve.service.grpc.http2 import frames
from opserve.service.grpc.http2.stream import Stream

# Data is written in turns of the event loop, so that neither a ping nor a small reply waits for a large one.
_STREAM_TURN_BYTES = 256 << 10
_TURN_BYTES = 1 << 20
# Output up to this size is joined, because a write costs more for each piece than the copy does.
_JOINED_BYTES = 32 << 10


class Http2Writer(asyncio.Protocol):
    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        # A stream is here until its last frame is written, or until it is reset.
        self.streams: dict[int, Stream] = {}
        self.send_window_bytes = self.first_send_window_bytes = frames.DEFAULT_WINDOW_BYTES
        self.max_frame_bytes = frames.DEFAULT_FRAME_BYTES
        self.is_open = True
        self._output: list[Buffer] = []
        # The streams that wait for a turn, in order.
        self._scheduled: dict[Stream, None] = {}
        self._will_flush = self._is_socket_full = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.transport.write(frames.greeting())

    def connection_lost(self, exc: Exception | None) -> None:
        self.is_open = False
        self._output.clear()
        for stream in list(self.streams.values()):
            self.drop(stream)

    def pause_writing(self) -> None:
        self._is_socket_full = True

    def resume_writing(self) -> None:
        self._is_socket_full = False
        self.flush_soon()

    def flushed(self, data_bytes: int) -> None:
        """Called after each write to the transport, with the bytes of streams' data in it."""

    def send_control(self, frame: bytes) -> None:
        """Sends a control frame, ahead of any data that streams have queued."""
        self._output.append(frame)
        self.flush_soon()

    def schedule(self, stream: Stream) -> None:
        self._scheduled[stream] = None
        if not self._will_flush:
            self.flush_soon()

    def reset(self, stream: Stream, reason: frames.Reason) -> None:
        self.send_control(frames.reset(stream.id, reason))
        self.drop(stream)

    def drop(self, stream: Stream) -> None:
        del self.streams[stream.id]
        stream.abandon()
        self._scheduled.pop(stream, None)

    def widen(self, stream: Stream, change_bytes: int) -> None:
        stream.send_window_bytes = frames.widened(stream.send_window_bytes, change_bytes)
        if stream.unsent_bytes:
            self.schedule(stream)

    def flush_soon(self) -> None:
        if not self._will_flush:
            self._will_flush = True
            self.loop.call_soon(self.flush)

    def flush(self) -> None:
        self._will_flush = False
        output, self._output = self._output, []
        if not self.is_open or self.transport.is_closing():
            return
        scheduled, data_bytes, still_open = self._scheduled, 0, []
        for stream in () if self._is_socket_full else list(scheduled):
            if data_bytes >= _TURN_BYTES:
                self.flush_soon()
                break
            if stream.unsent_bytes and not self.send_window_bytes:
                continue  # It keeps its place until the client widens the connection's window.
            del scheduled[stream]
            size = stream.write(output, min(self.send_window_bytes, _STREAM_TURN_BYTES), self.max_frame_bytes)
            self.send_window_bytes -= size
            data_bytes += size
            if stream.trailers and not stream.unsent_bytes:
                del self.streams[stream.id]
            else:
                still_open.append((stream, size))
        if output:
            self.transport.writelines(output if data_bytes > _JOINED_BYTES else [b"".join(output)])
        for stream, size in still_open:
            if stream.unsent_bytes and stream.send_window_bytes > 0:
                self.schedule(stream)
            stream.written(size)
        self.flushed(data_bytes)
