"""One HTTP/2 connection: what each frame from the client does, and how the connection ends."""

from collections.abc import Iterator, Mapping

from opserve.service.grpc.http2 import frames, headers
from opserve.service.grpc.http2.frames import (
    ACK,
    CONTINUATION,
    DATA,
    END_HEADERS,
    END_STREAM,
    HEADERS,
    PADDED,
    Http2Error,
    Reason,
)
from opserve.service.grpc.http2.reader import Frame, Http2Reader
from opserve.service.grpc.http2.stream import Stream
from opserve.service.grpc.http2.writer import Http2Writer

# A connection yields to the others after this many frames. Each byte of new headers counts as a frame.
_TURN_FRAMES = 2048
# Reading pauses while this much output is unsent. Only a client that sends pings or the like, and never reads
# the answers, gets that far.
_MAX_UNREAD_BYTES = 4 << 20
# How long a client gets to confirm a GOAWAY, and later to close its side.
_GRACE_SECONDS = 1.0
_LEAVING_PING = b"goodbye!"
_NO_DATA = memoryview(b"")


class Http2Connection(Http2Writer):
    def __init__(self) -> None:
        super().__init__()
        self._reader, self._headers = Http2Reader(), headers.HeaderReader()
        self._last_stream_id = self._unacknowledged_bytes = self._frames_left = 0
        # For a header block that continues in later frames: its stream's id, first flags and bytes so far.
        self._continued: tuple[int, int, bytearray] | None = None
        self._is_leaving = self._is_refusing = self._has_yielded = False

    def open(self, stream_id: int, headers: Mapping[str, str]) -> Stream:
        raise NotImplementedError

    def data_received(self, data: bytes) -> None:
        self._take_turn(self._reader.read(data))

    def leave(self) -> None:
        """Asks the client to move to a new connection, and closes this one when its streams have ended.

        Streams that the client opened before it got the GOAWAY are still served, so none needs a retry.
        """
        if not self._is_leaving:
            self._is_leaving = True
            self.send_control(frames.go_away(frames.MAX_31_BITS))
            self.send_control(frames.frame(frames.PING, 0, 0, _LEAVING_PING))

    def leave_soon(self) -> None:
        """As `leave`, but does not wait long for a client that is silent."""
        self.leave()
        self.loop.call_later(_GRACE_SECONDS, self._refuse_new_streams)

    def fail(self, error: Http2Error) -> None:
        for stream in list(self.streams.values()):
            self.drop(stream)
        self._is_refusing = True
        self.send_control(frames.go_away(self._last_stream_id, error.reason, str(error)))
        self.flush()

    def flushed(self, data_bytes: int) -> None:
        if self._is_refusing and not self.streams:
            self._close()
        self._pace_reading()

    def _refuse_new_streams(self) -> None:
        if not self._is_refusing:
            self._is_refusing = True
            self.send_control(frames.go_away(self._last_stream_id))

    def _close(self) -> None:
        # Closing a socket to which the client still writes makes the kernel discard the last replies.
        self.is_open = False
        if self.transport.can_write_eof():
            self.transport.write_eof()
        self.loop.call_later(_GRACE_SECONDS, self.transport.close)

    def _pace_reading(self) -> None:
        transport = self.transport
        should_pause = self._has_yielded or transport.get_write_buffer_size() > _MAX_UNREAD_BYTES
        if should_pause == transport.is_reading() and not transport.is_closing():
            transport.pause_reading() if should_pause else transport.resume_reading()

    def _take_turn(self, arrived: Iterator[Frame]) -> None:
        if not self.is_open:
            return
        had_yielded, self._has_yielded, self._frames_left = self._has_yielded, False, _TURN_FRAMES
        try:
            for kind, flags, stream_id, payload in arrived:
                if self._continued or kind == CONTINUATION:
                    self._on_continuation(kind, flags, stream_id, payload)
                elif kind == DATA:
                    self._on_data(flags, stream_id, payload)
                elif kind == HEADERS:
                    self._on_headers(flags, stream_id, payload)
                else:
                    self._on_control(kind, flags, stream_id, payload)
                self._frames_left -= 1
                if self._frames_left <= 0:
                    self._has_yielded = True
                    self.loop.call_soon(self._take_turn, arrived)
                    break
        except Http2Error as error:
            return self.fail(error)
        if had_yielded or self._has_yielded:
            self._pace_reading()

    def _find(self, stream_id: int) -> Stream | None:
        """Returns None for a stream that has ended, since the client's frame may have crossed its end."""
        if not 0 < stream_id <= self._last_stream_id:
            raise Http2Error(f"stream {stream_id} was never opened")
        return self.streams.get(stream_id)

    def _on_data(self, flags: int, stream_id: int, payload: memoryview) -> None:
        self._unacknowledged_bytes += len(payload)
        if self._unacknowledged_bytes > frames.CONNECTION_WINDOW_BYTES // 8:
            self.send_control(frames.window_update(0, self._unacknowledged_bytes))
            self._unacknowledged_bytes = 0
        if (stream := self.streams.get(stream_id) or self._find(stream_id)) is None:
            return
        stream.unacknowledged_bytes += len(payload)
        if not stream.is_receiving:
            self.reset(stream, Reason.PROTOCOL_ERROR)
        elif stream.unacknowledged_bytes > frames.STREAM_WINDOW_BYTES:
            self.reset(stream, Reason.FLOW_CONTROL_ERROR)
        else:
            stream.is_receiving = not flags & END_STREAM
            stream.feed(frames.without_padding(payload) if flags & PADDED else payload)

    def _on_headers(self, flags: int, stream_id: int, payload: memoryview) -> None:
        if flags & PADDED:
            payload = frames.without_padding(payload)
        if flags & frames.HAS_PRIORITY:
            frames.check_length(payload, len(payload) >= 5)
            payload = payload[5:]
        if flags & END_HEADERS:
            self._on_block(flags, stream_id, payload.tobytes())
        else:
            self._continued = stream_id, flags, bytearray(payload)

    def _on_continuation(self, kind: int, flags: int, stream_id: int, payload: memoryview) -> None:
        if not self._continued or kind != CONTINUATION or stream_id != self._continued[0]:
            raise Http2Error("the frames of a header block must follow each other")
        _, first_flags, block = self._continued
        block += payload
        if len(block) > frames.MAX_HEADER_BYTES:
            raise headers.too_large()
        if flags & END_HEADERS:
            self._continued = None
            self._on_block(first_flags, stream_id, bytes(block))

    def _on_block(self, flags: int, stream_id: int, block: bytes) -> None:
        if (fields := self._headers.known.get(block)) is None:
            if len(block) > frames.MAX_HEADER_BYTES:
                raise headers.too_large()
            fields = self._headers.read(block)
            self._frames_left -= len(block)
        if not stream_id & 1:
            raise Http2Error("a client's streams have odd ids")
        if stream_id > self._last_stream_id:
            self._last_stream_id = stream_id
            if self._is_refusing or len(self.streams) >= frames.MAX_STREAMS:
                return self.send_control(frames.reset(stream_id, Reason.REFUSED_STREAM))
            self.streams[stream_id] = self.open(stream_id, fields)
        if flags & END_STREAM:
            self._on_data(END_STREAM, stream_id, _NO_DATA)

    def _on_control(self, kind: int, flags: int, stream_id: int, payload: memoryview) -> None:
        """Handles other frames. Priorities, unknown types and GOAWAY need nothing: replies are still due."""
        if kind == frames.WINDOW_UPDATE:
            frames.check_length(payload, len(payload) == 4)
            change_bytes = int.from_bytes(payload) & frames.MAX_31_BITS
            if not stream_id:
                self.send_window_bytes = frames.widened(self.send_window_bytes, change_bytes)
                self.flush_soon()
            elif stream := self._find(stream_id):
                self.widen(stream, change_bytes)
        elif kind == frames.RST_STREAM:
            frames.check_length(payload, len(payload) == 4)
            if stream := self._find(stream_id):
                self.drop(stream)
                self.flush_soon()  # The connection may have waited for this stream to close.
        elif kind == frames.PUSH_PROMISE or (stream_id and kind in (frames.PING, frames.SETTINGS)):
            raise Http2Error(f"a client may not send a frame of type {kind} on stream {stream_id}")
        elif kind == frames.PING:
            frames.check_length(payload, len(payload) == 8)
            if not flags & ACK:
                self.send_control(frames.frame(frames.PING, ACK, 0, payload.tobytes()))
            elif self._is_leaving and payload == _LEAVING_PING:
                self._refuse_new_streams()
        elif kind == frames.SETTINGS and not flags & ACK:
            frames.check_length(payload, len(payload) % frames.SETTING.size == 0)
            self._on_settings(dict(frames.SETTING.iter_unpack(payload)))

    def _on_settings(self, settings: dict[int, int]) -> None:
        self.max_frame_bytes = settings.get(frames.SET_MAX_FRAME, self.max_frame_bytes)
        if not frames.DEFAULT_FRAME_BYTES <= self.max_frame_bytes < 1 << 24:
            raise Http2Error("the frame size must be between 16 KiB and 16 MiB")
        if (window_bytes := settings.get(frames.SET_STREAM_WINDOW)) is not None:
            change_bytes = window_bytes - self.first_send_window_bytes
            self.first_send_window_bytes = frames.widened(self.first_send_window_bytes, change_bytes)
            self._frames_left -= len(self.streams)
            for stream in self.streams.values():
                self.widen(stream, change_bytes)
        self.send_control(frames.frame(frames.SETTINGS, ACK, 0))
