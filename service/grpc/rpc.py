"""One gRPC call: its messages in both directions, its deadline and its end."""

import asyncio
import functools
import re
import struct
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from opserve.runtime.core import errors
from opserve.runtime.core.tensors import Buffer
from opserve.service.dataplane import LARGE_BYTES
from opserve.service.grpc import status
from opserve.service.grpc.http2.frames import Reason
from opserve.service.grpc.http2.stream import Stream
from opserve.service.http import compression
from opserve.service.progress import Progress

if TYPE_CHECKING:
    from opserve.service.grpc.connection import GrpcConnection

# Before each message: whether it is compressed, and its length.
_PREFIX = struct.Struct(">BI")
_TIMEOUT = re.compile("([0-9]{1,18})([HMSmun])")
_UNIT_SECONDS = {"H": 3600, "M": 60, "S": 1, "m": 1e-3, "u": 1e-6, "n": 1e-9}
_JOINED_BYTES = 16 << 10
_MESSAGES_PER_TURN = 256
# A call takes no further message while it holds this much of unanswered requests and unread replies.
MAX_BACKLOG_BYTES = 32 << 20
# One thread inflates all large messages, one at a time, since a message can inflate to 1,000 times its size.
_inflater = ThreadPoolExecutor(1, "inflate")


class Rpc(Stream):
    """The base of all calls. A subclass gets messages in `received`, and answers with `send` and `finish`."""

    __slots__ = (
        "_has_replied",
        "_inflating",
        "_input",
        "_timer",
        "counted_bytes",
        "headers",
        "is_finished",
        "reading",
    )
    connection: "GrpcConnection"

    def __init__(self, connection: "GrpcConnection", stream_id: int, headers: Mapping[str, str]) -> None:
        Stream.__init__(self, connection, stream_id)
        self.headers = headers
        self.is_finished = self._has_replied = False
        # The client's progress in reading, while replies wait for it.
        self.reading: Progress | None = None
        # Received bytes that are not yet taken as a message. None once the last message has been taken.
        self._input: bytearray | None = bytearray()
        # The bytes that count against the connection's limit: `_input`, and a message being inflated.
        self.counted_bytes = 0
        self._inflating: asyncio.Future[bytes] | None = None
        self._timer: asyncio.TimerHandle | None = None

    def received(self, payload: Buffer) -> None:
        raise NotImplementedError

    def ended(self) -> None:
        """Called when the client has sent its last message."""

    def cancel(self) -> None:
        """Called when the call is over. Stops its work and drops its references, to leave no cycle."""

    def wind_up(self) -> None:
        """Called when the server is stopping. A call that could stay open for ever must end."""

    def is_full(self) -> bool:
        """Whether to stop taking messages. Flow control then soon stops the client from sending."""
        return self.unsent_bytes >= MAX_BACKLOG_BYTES

    def is_within_message(self) -> bool:
        return bool(self._input) and self.is_receiving and self._can_take()

    def set_deadline(self, timeout: str) -> None:
        if not (parts := _TIMEOUT.fullmatch(timeout)):
            raise errors.InvalidError(
                f"grpc-timeout is '{timeout[:32]}', not a number and a unit as in '250m'"
            )
        self._timer = self.connection.loop.call_later(int(parts[1]) * _UNIT_SECONDS[parts[2]], self._expire)

    def send(self, *parts: Buffer) -> None:
        """Sends one message, which is given in parts."""
        if self.is_finished:
            return
        if not self._has_replied:
            self._has_replied, self.head = True, status.HEAD
        size = sum(map(len, parts))
        message = [_PREFIX.pack(0, size), *parts]
        self.queue(message if size > _JOINED_BYTES else [b"".join(message)], _PREFIX.size + size)

    def finish(self, error: BaseException | None = None) -> None:
        if not self.is_finished:
            self._release()
            failure = None if error is None else errors.as_failure(error)
            self.trailers = status.trailers(failure, self._has_replied)
            self.connection.schedule(self)

    def abandon(self) -> None:
        Stream.abandon(self)
        if not self.is_finished:
            self._release()

    def feed(self, data: memoryview) -> None:
        if self._input is None:
            return
        try:
            size = len(data) - _PREFIX.size
            is_one_message = not self._input and size >= 0 and _PREFIX.unpack_from(data) == (0, size)
            if is_one_message and size <= self.connection.max_message_bytes and self._can_take():
                self.received(data[_PREFIX.size :])
            else:
                self._input += data
                self._count(len(data))
            self._take_messages()
        except Exception as error:
            self.finish(error)

    def written(self, size_bytes: int) -> None:
        if self.reading:
            self.reading.moved_bytes += size_bytes
        # A reply may have made room for the messages that wait.
        self.feed(memoryview(b""))

    def _can_take(self) -> bool:
        return not (self._inflating or self.is_full())

    def _take_messages(self) -> None:
        taken = 0
        while (waiting := self._input) is not None and self._can_take():
            if waiting and self._take_message(waiting):
                taken += 1
                if taken == _MESSAGES_PER_TURN and not self.is_finished:
                    return self.connection.schedule(self)
            elif self.is_receiving:
                return self.acknowledge()
            elif waiting:
                raise errors.InvalidError("the call ended within a message")
            else:
                self._input = None
                self.ended()

    def _take_message(self, waiting: bytearray) -> bool:
        """Takes one message from `waiting`. Returns False if it has not arrived whole."""
        if len(waiting) < _PREFIX.size:
            return False
        is_compressed, length = _PREFIX.unpack_from(waiting)
        if length > (limit := self.connection.max_message_bytes):
            raise errors.TooLargeError(f"the message is larger than the limit of {limit} bytes")
        if (end := _PREFIX.size + length) > len(waiting):
            return False
        # Only the smaller part is copied: the message, or the bytes after it.
        if 2 * end > len(waiting):
            payload, self._input = memoryview(waiting)[_PREFIX.size : end], waiting[end:]
        else:
            payload = memoryview(waiting[_PREFIX.size : end])
            del waiting[:end]
        self._count(-end)
        self._inflate(payload) if is_compressed else self.received(payload)
        return True

    def _inflate(self, payload: memoryview) -> None:
        coding, limit = self.headers.get("grpc-encoding", "identity"), self.connection.max_message_bytes
        if coding == "identity":
            raise errors.InvalidError("the message is compressed, but the call names no grpc-encoding")
        try:
            inflated = compression.inflate(payload, coding, min(limit, LARGE_BYTES))
        except errors.TooLargeError:
            self._count(len(payload))
            loop = self.connection.loop
            self._inflating = loop.run_in_executor(_inflater, compression.inflate, payload, coding, limit)
            self._inflating.add_done_callback(functools.partial(self._inflated, len(payload)))
        else:
            self.received(inflated)

    def _inflated(self, compressed_bytes: int, work: asyncio.Future[bytes]) -> None:
        self._inflating = None
        if work.cancelled():
            return
        # Raising the error here would tie it, this frame and `work` into a cycle.
        if work.exception() or self.is_finished:
            return self.finish(work.exception())
        try:
            self._count(-compressed_bytes)
            self.received(work.result())
            self._take_messages()
        except Exception as error:
            self.finish(error)

    def _count(self, change_bytes: int) -> None:
        self.counted_bytes += change_bytes
        self.connection.count_buffered(change_bytes)

    def _expire(self) -> None:
        if self.unsent_bytes:  # The status would wait behind replies that are no longer wanted.
            self.connection.reset(self, Reason.CANCEL)
        else:
            self.finish(errors.DeadlineError("the call's deadline has passed"))

    def _release(self) -> None:
        self.is_finished, self._input = True, None
        if self.counted_bytes:
            self._count(-self.counted_bytes)
        if self._timer:
            self._timer.cancel()
            self._timer = None
        if self._inflating:
            self._inflating.cancel()
        self.cancel()
