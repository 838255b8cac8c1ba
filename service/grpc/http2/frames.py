"""HTTP/2 frames: their numbers, how they are written, and the limits that this server announces."""

import enum
import struct

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"

# Frame types, flags and settings are plain numbers, because enums are slow to compare.
DATA, HEADERS, PRIORITY, RST_STREAM, SETTINGS, PUSH_PROMISE, PING, GOAWAY, WINDOW_UPDATE, CONTINUATION = (
    range(10)
)
END_STREAM, ACK, END_HEADERS, PADDED, HAS_PRIORITY = 0x1, 0x1, 0x4, 0x8, 0x20
SET_MAX_STREAMS, SET_STREAM_WINDOW, SET_MAX_FRAME, SET_MAX_HEADERS = range(3, 7)

# The length and the type share the first word. The flags and the stream's id follow.
HEAD = struct.Struct(">IBI")
SETTING = struct.Struct(">HI")
# The largest stream id, and the largest window.
MAX_31_BITS = (1 << 31) - 1
DEFAULT_WINDOW_BYTES = 65_535
DEFAULT_FRAME_BYTES = 16_384

# These limit what a client has open at one time. Nothing limits what it does over a connection's life.
MAX_STREAMS = 1024
MAX_FRAME_BYTES = 256 << 10
MAX_HEADER_BYTES = 64 << 10
STREAM_WINDOW_BYTES = 16 << 20
# Only the streams' windows hold a client back, so one stream's backlog cannot block the others.
CONNECTION_WINDOW_BYTES = 1 << 30


class Reason(enum.IntEnum):
    """Why a stream was reset or a connection was closed."""

    NO_ERROR = 0
    PROTOCOL_ERROR = 1
    FLOW_CONTROL_ERROR = 3
    FRAME_SIZE_ERROR = 6
    REFUSED_STREAM = 7
    CANCEL = 8
    COMPRESSION_ERROR = 9
    ENHANCE_YOUR_CALM = 11


class Http2Error(Exception):
    """The client broke the protocol, which ends its connection."""

    def __init__(self, message: str, reason: Reason = Reason.PROTOCOL_ERROR) -> None:
        super().__init__(message)
        self.reason = reason


def frame(kind: int, flags: int, stream_id: int, payload: bytes = b"") -> bytes:
    return HEAD.pack(len(payload) << 8 | kind, flags, stream_id) + payload


def reset(stream_id: int, reason: Reason) -> bytes:
    return frame(RST_STREAM, 0, stream_id, reason.to_bytes(4))


def window_update(stream_id: int, size_bytes: int) -> bytes:
    return frame(WINDOW_UPDATE, 0, stream_id, size_bytes.to_bytes(4))


def go_away(last_stream_id: int, reason: Reason = Reason.NO_ERROR, message: str = "") -> bytes:
    return frame(GOAWAY, 0, 0, last_stream_id.to_bytes(4) + reason.to_bytes(4) + message.encode())


def greeting() -> bytes:
    settings = {
        SET_MAX_STREAMS: MAX_STREAMS,
        SET_STREAM_WINDOW: STREAM_WINDOW_BYTES,
        SET_MAX_FRAME: MAX_FRAME_BYTES,
        SET_MAX_HEADERS: MAX_HEADER_BYTES,
    }
    payload = b"".join(SETTING.pack(*each) for each in settings.items())
    return frame(SETTINGS, 0, 0, payload) + window_update(0, CONNECTION_WINDOW_BYTES - DEFAULT_WINDOW_BYTES)


def check_length(payload: memoryview, is_right: bool) -> None:
    if not is_right:
        raise Http2Error(f"a frame of this type cannot have {len(payload)} bytes", Reason.FRAME_SIZE_ERROR)


def without_padding(payload: memoryview) -> memoryview:
    if not payload or payload[0] >= len(payload):
        raise Http2Error("a frame is shorter than its padding")
    return payload[1 : len(payload) - payload[0]]


def widened(window_bytes: int, change_bytes: int) -> int:
    if window_bytes + change_bytes > MAX_31_BITS:
        raise Http2Error("a window has grown past 2 GiB", Reason.FLOW_CONTROL_ERROR)
    return window_bytes + change_bytes
