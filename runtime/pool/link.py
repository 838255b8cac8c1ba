"""An HTTP process's connection to one worker, and the tickets that are out with it."""

import asyncio
import logging
import os
import socket
import time
from collections import defaultdict
from collections.abc import Callable
from typing import cast

import msgspec

from runtime import errors, host
from runtime.devices.messages import Job, Report, Submission
from runtime.ipc import arena
from runtime.ipc.frames import FrameReader, frame
from runtime.ipc.pace import Pace
from runtime.request import Answer, Done

log = logging.getLogger(__name__)

_UNKNOWN_ROW_SECONDS = 0.001
_SHARES_CORE = host.cpu_count() == 1
# With a core of its own the worker could be running meanwhile, so it is kept waiting less.
_GATHER_SECONDS = 0.005 if _SHARES_CORE else 0.0001


class Ticket(msgspec.Struct, eq=False, gc=False):
    """A job from its submission to its answer, through any number of worker crashes.

    The collector does not see it, so each way out must break the cycles through `link` and `expiry`.
    """

    job: Job
    rows: int
    size_bytes: int
    done: Done
    submitted: float
    # The devices that may run it.
    devices: tuple[str, ...]
    link: "Link | None" = None
    expiry: asyncio.TimerHandle | None = None
    expected_seconds: float = 0.0
    losses: int = 0

    def cancel(self) -> None:
        if self.expiry:
            self.expiry.cancel()
            self.expiry = None
        if self.link:
            self.link.withdraw(self)

    def fail(self, error: errors.OpserveError) -> None:
        self.cancel()
        self.done(error)


class Link(asyncio.Protocol):
    """Connects when it has work. The worker's socket outlives its process, so a connection never fails."""

    def __init__(
        self,
        device: str,
        address: str,
        row_seconds: dict[int, float],
        ran: Callable[[str, Report], None],
        overran: Callable[[Ticket, errors.OpserveError], None],
        lost: Callable[["Link", list[Ticket], list[Ticket], bool], None],
    ) -> None:
        self.device = device
        self.is_up = False
        self.tickets: dict[int, Ticket] = {}
        self.tickets_by_model: defaultdict[int, int] = defaultdict(int)
        self.rows = self.size_bytes = 0
        self.expected_seconds = 0.0
        self.row_seconds = row_seconds
        self.row_limits: dict[int, int] = {}
        self._address, self._ran, self._overran, self._lost = address, ran, overran, lost
        self._loop = asyncio.get_running_loop()
        self._transport: asyncio.Transport | None = None
        self._connecting: asyncio.Task[object] | None = None
        self._outbox = Submission([], [])
        self._flushing = self._was_alone = self._is_polling = False
        self._pace = Pace()

    def seconds_for(self, key: int, rows: int) -> float:
        return rows * self.row_seconds.get(key, _UNKNOWN_ROW_SECONDS)

    def running(self) -> tuple[int, ...]:
        return self._replies.running() if self._transport else ()

    def send(self, ticket: Ticket) -> None:
        job, tickets, rows = ticket.job, self.tickets, ticket.rows
        ticket.link = self
        ticket.expected_seconds = seconds = rows * self.row_seconds.get(job.key, _UNKNOWN_ROW_SECONDS)
        # Waiting for the turn's end gathers a batch. A caller that has been alone so far need not wait.
        was_alone, self._was_alone = self._was_alone, not tickets
        tickets[job.id] = ticket
        self.tickets_by_model[job.key] += 1
        self.rows += rows
        self.size_bytes += ticket.size_bytes
        self.expected_seconds += seconds
        self._outbox.jobs.append(job)
        if self._flushing:
            return
        if was_alone and self._was_alone:
            self._flush()
        else:
            self._flush_soon()

    def withdraw(self, ticket: Ticket) -> None:
        self._take(ticket.job.id)
        self._outbox.cancelled.append(ticket.job.id)
        if not self._flushing:
            self._flush_soon()

    def connect(self) -> None:
        if self._transport or self._connecting:
            return
        connection = socket.socket(socket.AF_UNIX)
        connection.connect(self._address)
        descriptors = [arena.create_memory(), arena.create_memory()]
        socket.send_fds(connection, [b"\0"], descriptors)
        self._requests, self._replies = map(arena.Arena, descriptors)
        for descriptor in descriptors:
            os.close(descriptor)
        self._reader = FrameReader()
        self._decode = msgspec.msgpack.Decoder(Report, ext_hook=self._replies.ext_hook).decode
        self._connecting = self._loop.create_task(
            self._loop.create_unix_connection(lambda: self, sock=connection)
        )

    def trim(self) -> None:
        if self._transport:
            self._requests.trim()

    def close(self) -> None:
        self._lost = lambda *_: None
        if self._connecting:
            self._connecting.cancel()
        if self._transport:
            self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport, self._connecting = cast(asyncio.Transport, transport), None
        self._flush()

    def data_received(self, data: bytes) -> None:
        self.is_up = True
        for payload in self._reader.feed(data):
            report = self._decode(payload)
            if report.rows:
                self.row_seconds[report.key] = report.seconds / report.rows
            if report.row_limit:
                self.row_limits[report.key] = report.row_limit
            if report.counted:
                self._ran(self.device, report)
            for result in report.results:
                ticket = self._take(result.id)
                if ticket is None:
                    continue
                if ticket.expiry:
                    ticket.cancel()
                try:
                    if result.error is None:
                        waited = (result.started or report.started) - ticket.submitted
                        ticket.done(Answer(result.outputs, waited, result.seconds or report.seconds))
                    elif isinstance(error := errors.unpack(result.error), errors.DeadlineError):
                        self._overran(ticket, error)
                    else:
                        ticket.done(error)
                except Exception:  # One caller's trouble must not end the link that all share.
                    log.exception("an answer could not be delivered")
        self._stay_awake()

    def connection_lost(self, exc: Exception | None) -> None:
        running, overdue = set(self._replies.running()), self._replies.overdue()
        self._transport, self.is_up = None, False
        self._outbox = Submission([], [])
        tickets = [ticket for job_id in list(self.tickets) if (ticket := self._take(job_id))]
        self._lost(
            self,
            [ticket for ticket in tickets if ticket.job.id in running],
            [ticket for ticket in tickets if ticket.job.id not in running],
            overdue,
        )

    def _take(self, job_id: int) -> Ticket | None:
        ticket = self.tickets.pop(job_id, None)
        if ticket is not None:
            ticket.link = None
            self.tickets_by_model[ticket.job.key] -= 1
            self.rows -= ticket.rows
            self.size_bytes -= ticket.size_bytes
            self.expected_seconds = self.expected_seconds - ticket.expected_seconds if self.tickets else 0.0
        return ticket

    def _flush_soon(self) -> None:
        self._flushing = True
        self._loop.call_soon(self._flush_when_quiet, time.monotonic(), 0)

    def _flush_when_quiet(self, began: float, seen: int) -> None:
        """While requests keep coming, reading on for a moment spares the worker a message and a run."""
        gathered = len(self._outbox.jobs)
        if gathered > seen and time.monotonic() - began < _GATHER_SECONDS:
            self._loop.call_soon(self._flush_when_quiet, began, gathered)
        else:
            self._flush()

    def _flush(self) -> None:
        self._flushing = False
        if self._transport is None:
            if self.tickets:
                self.connect()
            return
        submission, self._outbox = self._outbox, Submission([], [])
        if self.size_bytes >= arena.SHARED_FROM_BYTES:
            jobs = [job for job in submission.jobs if job.id in self.tickets]
            shared = self._requests.share([job.inputs for job in jobs])
            # Copies, since a ticket must keep its own data in case the worker dies.
            submission.jobs = [
                msgspec.structs.replace(job, inputs=inputs) for job, inputs in zip(jobs, shared, strict=True)
            ]
        if not self._transport.is_closing():
            self._transport.write(frame(submission))
            self._stay_awake()

    def _stay_awake(self) -> None:
        if self._pace.note(time.monotonic()) and not (self._is_polling or (self.tickets and _SHARES_CORE)):
            self._is_polling = True
            self._loop.call_soon(self._poll)

    def _poll(self) -> None:
        """While a callback is due, the event loop looks at its sockets without sleeping."""
        if time.monotonic() > self._pace.expected_by or (self.tickets and _SHARES_CORE):
            self._is_polling = False
        else:
            os.sched_yield()
            self._loop.call_soon(self._poll)
