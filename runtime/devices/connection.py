"""A worker's end of the link to one HTTP process."""

import os
import socket

import msgspec

from runtime.batching.scheduler import Work
from runtime.devices.messages import Job, Report, Submission
from runtime.ipc.arena import Arena
from runtime.ipc.frames import FrameReader, frame

_READ_BYTES = 1 << 16
_DO_NOT_WAIT = int(socket.MSG_DONTWAIT)


class Connection:
    def __init__(self, accepted: socket.socket) -> None:
        """The other side opens with the descriptors of two arenas: for requests and for replies."""
        _, descriptors, _, _ = socket.recv_fds(accepted, 1, 2)
        if len(descriptors) != 2:
            raise ConnectionError
        requests, self.replies = map(Arena, descriptors)
        for descriptor in descriptors:
            os.close(descriptor)
        self.socket = accepted
        # The jobs not yet answered or cancelled.
        self.waiting: dict[int, Work[Job]] = {}
        self._reader = FrameReader()
        self._decode = msgspec.msgpack.Decoder(Submission, ext_hook=requests.ext_hook).decode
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
        # A side that has gone is noticed on the next read.
        try:  # noqa: SIM105 (contextlib.suppress costs more than the rest of this call)
            self.socket.sendall(frame(report))
        except OSError:
            pass
