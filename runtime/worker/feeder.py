"""A feeder is an HTTP process that sends jobs. This is the worker's end of the link to it."""

import os
import select
import socket
import struct

import msgspec

from opserve.runtime.batching.lanes import Work
from opserve.runtime.core.messages import Job, Report, Submission
from opserve.runtime.ipc.arena import Arena
from opserve.runtime.ipc.frames import FrameReader, frame

_READ_BYTES = 1 << 16
_DO_NOT_WAIT = int(socket.MSG_DONTWAIT)
# How long the worker waits for a feeder, as seconds and microseconds. A short wait lets a long reply leave
# before the next run begins. A long wait would let one stalled feeder hold up the others.
_PATIENCE = struct.pack("@ll", 0, 250_000)


class Feeder:
    def __init__(self, accepted: socket.socket, poller: select.epoll) -> None:
        """The feeder's first message holds the descriptors of two arenas, for requests and for replies."""
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            accepted.setsockopt(socket.SOL_SOCKET, option, _PATIENCE)
        _, descriptors, _, _ = socket.recv_fds(accepted, 1, 2)
        try:
            if len(descriptors) != 2:  # The system drops those for which this process has no room.
                raise ConnectionError("the shared memory did not arrive")
            requests, self.replies = map(Arena, descriptors)
        finally:
            for descriptor in descriptors:
                os.close(descriptor)
        self.socket = accepted
        # The jobs not yet answered or cancelled.
        self.waiting: dict[int, Work[Job]] = {}
        self._reader = FrameReader()
        self._decode = msgspec.msgpack.Decoder(Submission, ext_hook=requests.ext_hook).decode
        self._unsent = bytearray()
        self._poller = poller
        poller.register(accepted, select.EPOLLIN)
        self.send(Report([]))

    def receive(self) -> list[Submission]:
        """All that has arrived. Raises ConnectionError once the other side has gone."""
        submissions: list[Submission] = []
        while True:
            try:
                chunk = self.socket.recv(_READ_BYTES, _DO_NOT_WAIT)
            except BlockingIOError:
                return submissions
            if not chunk:
                raise ConnectionError
            submissions += map(self._decode, self._reader.feed(chunk))
            if len(chunk) < _READ_BYTES:
                return submissions

    def send_outputs(self, report: Report) -> None:
        groups = [result.outputs for result in report.results]
        if (shared := self.replies.share(groups)) is not groups:
            for result, outputs in zip(report.results, shared, strict=True):
                result.outputs = outputs
        self.send(report)

    def send(self, report: Report) -> None:
        message = frame(report)
        if self._unsent:
            self._unsent += message
        elif (sent := self._write(message, 0)) < len(message):
            self._unsent = message[sent:]
            self._poller.modify(self.socket, select.EPOLLIN | select.EPOLLOUT)

    def flush(self) -> None:
        """Called when the socket takes data again."""
        del self._unsent[: self._write(self._unsent, _DO_NOT_WAIT)]
        if not self._unsent:
            self._poller.modify(self.socket, select.EPOLLIN)

    def close(self) -> None:
        self.waiting.clear()
        self._unsent.clear()
        self.socket.close()

    def _write(self, data: bytearray, flags: int) -> int:
        try:
            return self.socket.send(data, flags)
        except BlockingIOError:
            return 0
        except OSError:  # A side that has gone is noticed on the next read.
            return len(data)
