"""One HTTP/2 stream: its two windows, and the part of its response that is not yet written."""

from collections import deque
from typing import TYPE_CHECKING

from opserve.runtime.core.tensors import Buffer
from opserve.service.grpc.http2 import frames
from opserve.service.grpc.http2.frames import DATA, END_HEADERS, END_STREAM, HEAD, HEADERS

if TYPE_CHECKING:
    from opserve.service.grpc.http2.writer import Http2Writer


class Stream:
    """A subclass takes the request in `feed`, and answers by setting `head`, `queue` and `trailers`."""

    __slots__ = (
        "_unsent",
        "connection",
        "head",
        "id",
        "is_receiving",
        "send_window_bytes",
        "trailers",
        "unacknowledged_bytes",
        "unsent_bytes",
    )

    def __init__(self, connection: "Http2Writer", stream_id: int) -> None:
        self.connection, self.id = connection, stream_id
        self.is_receiving = True
        self.send_window_bytes = connection.first_send_window_bytes
        self.unacknowledged_bytes = self.unsent_bytes = 0
        # Header blocks of at most 16 KB that are still to be written. The trailers end the stream.
        self.head = self.trailers = b""
        self._unsent: deque[Buffer] = deque()

    def feed(self, data: memoryview) -> None:
        """Called with each part of the request. `is_receiving` is already false for the last part."""
        raise NotImplementedError

    def written(self, size_bytes: int) -> None:
        """Called after the stream wrote this much data in its turn, if it is still open."""

    def abandon(self) -> None:
        """Called when the stream is reset or its connection is lost."""
        self._unsent.clear()

    def acknowledge(self) -> None:
        """Returns the received bytes to the client's window. Not calling this holds the client back."""
        if self.unacknowledged_bytes > frames.STREAM_WINDOW_BYTES // 8 and self.is_receiving:
            self.connection.send_control(frames.window_update(self.id, self.unacknowledged_bytes))
            self.unacknowledged_bytes = 0

    def queue(self, parts: list[Buffer], size_bytes: int) -> None:
        """Queues data to send. The parts are not copied, so they must not change afterwards."""
        self._unsent += parts
        self.unsent_bytes += size_bytes
        self.connection.schedule(self)

    def write(self, output: list[Buffer], max_bytes: int, max_frame_bytes: int) -> int:
        """Adds the frames that may go now to `output`. Returns how many bytes of data they hold."""
        if self.head:
            output.append(frames.frame(HEADERS, END_HEADERS, self.id, self.head))
            self.head = b""
        unsent = self._unsent
        size_bytes = left = max(0, min(self.unsent_bytes, self.send_window_bytes, max_bytes))
        while left:
            room = min(left, max_frame_bytes)
            left -= room
            output.append(HEAD.pack(room << 8 | DATA, 0, self.id))
            while room:
                part = unsent.popleft()
                if len(part) > room:
                    view = memoryview(part)
                    unsent.appendleft(view[room:])
                    part = view[:room]
                output.append(part)
                room -= len(part)
        self.unsent_bytes -= size_bytes
        self.send_window_bytes -= size_bytes
        if self.trailers and not self.unsent_bytes:
            output.append(frames.frame(HEADERS, END_HEADERS | END_STREAM, self.id, self.trailers))
            if self.is_receiving:
                output.append(frames.reset(self.id, frames.Reason.NO_ERROR))
        return size_bytes
