"""Cuts a connection's bytes into frames."""

from collections.abc import Iterator

from opserve.service.grpc.http2.frames import (
    DATA,
    HEAD,
    MAX_31_BITS,
    MAX_FRAME_BYTES,
    PADDED,
    PREFACE,
    Http2Error,
    Reason,
)

# The type, the flags, the stream's id and the payload.
Frame = tuple[int, int, int, memoryview]


class Http2Reader:
    def __init__(self) -> None:
        self._preface = PREFACE
        # The start of a frame, kept until `_needed_bytes` of it have come.
        self._start = bytearray()
        self._needed_bytes = 0
        # For a DATA frame that has arrived in part: the number of missing bytes, the flags and the stream's
        # id.
        self._cut: tuple[int, int, int] | None = None

    def read(self, data: bytes) -> Iterator[Frame]:
        """Yields frames, and a DATA frame in pieces as it arrives. Exhaust this before the next call."""
        if self._preface:
            if not self._preface.startswith(data[: len(self._preface)]):
                raise Http2Error("this port speaks gRPC, which needs HTTP/2")
            self._preface, data = self._preface[len(data) :], data[len(self._preface) :]
        if self._start:
            self._start += data
            if len(self._start) < self._needed_bytes:
                return
            data, self._start = bytes(self._start), bytearray()
        view, at, size = memoryview(data), 0, len(data)
        if self._cut:
            at, flags, stream_id = self._cut
            self._cut = (at - size, flags, stream_id) if at > size else None
            yield DATA, 0 if self._cut else flags, stream_id, view[:at]
        while at < size:
            start = end = at + 9
            if start <= size:
                word, flags, stream_id = HEAD.unpack_from(data, at)
                end += word >> 8
                stream_id &= MAX_31_BITS
                if end - start > MAX_FRAME_BYTES:
                    raise Http2Error("a frame is larger than was allowed", Reason.FRAME_SIZE_ERROR)
                if end <= size:
                    yield word & 255, flags, stream_id, view[start:end]
                    at = end
                    continue
                if word & 255 == DATA and not flags & PADDED:
                    self._cut = end - size, flags, stream_id
                    yield DATA, 0, stream_id, view[start:]
                    return
            self._start, self._needed_bytes = bytearray(view[at:]), end - at
            return
