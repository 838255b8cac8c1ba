"""An HTTP process's connection to one worker, and the tickets that are out with it."""

import asyncio
import contextlib
import itertools
import logging
import os
import socket
import time
from collections.abc import Callable
from typing import Protocol, cast

import msgspec

from opserve.runtime.core import errors, host
from opserve.runtime.core.messages import Report, Submission
from opserve.runtime.core.request import Answer
from opserve.runtime.ipc import arena
from opserve.runtime.ipc.frames import FrameReader, frame
from opserve.runtime.ipc.pace import Pace
from opserve.runtime.serving.backlog import Backlog
from opserve.runtime.serving.ticket import Ticket

log = logging.getLogger(__name__)

_UNKNOWN_ROW_SECONDS = 0.001
_SHARES_CORE = host.cpu_count() == 1
# A worker with a core of its own could be running meanwhile, so requests are gathered for less time.
_GATHER_SECONDS = 0.005 if _SHARES_CORE else 0.0001
# What a cancelled job takes beside its tensors, so that even empty ones cannot pile up.
_JOB_BYTES = 512
_RECONNECT_SECONDS = 0.1
# How long requests wait for a connection that cannot be made.
_PATIENCE_SECONDS = 2.0


class _Abandoned(msgspec.Struct, gc=False):
    """A cancelled job whose bytes are still held by the worker, or in a buffer on the way to it."""

    key: int
    owner: int
    size_bytes: int


class LinkListener(Protocol):
    def overran(self, ticket: Ticket, error: errors.OpserveError) -> None:
        """The ticket's run passed the run timeout."""

    def suspect(self, key: int) -> None:
        """A job of this model crashed or overran after its caller had left."""

    def lost(self, link: "Link", running: list[Ticket], waiting: list[Ticket], overdue: bool) -> None:
        """The worker has gone, with these tickets unanswered."""


class Link(asyncio.Protocol):
    """Connects when it has work. The worker's socket outlives its process, so a restart refuses nobody.

    Connecting fails while this process has no descriptors left, and is then tried again.
    """

    def __init__(
        self,
        device: str,
        address: str,
        row_seconds: dict[int, float],
        ran: Callable[[str, Report], None],
        max_rows: int,
        max_bytes: int,
        listener: LinkListener,
    ) -> None:
        self.device = device
        self.is_up = False
        self.tickets: dict[int, Ticket] = {}
        self.rows = self.size_bytes = 0
        self.max_rows, self.max_bytes = max_rows, max_bytes
        # Each model's share of the queue. To save time, it is counted only while the queue is about full.
        self._backlog: Backlog | None = None
        # Set while no connection can be made.
        self.failing_since: float | None = None
        self.expected_seconds = 0.0
        self.row_seconds = row_seconds
        self.row_limits: dict[int, int] = {}
        self._address, self._ran, self._listener = address, ran, listener
        # By job id, in the order of cancellation.
        self._abandoned: dict[int, _Abandoned] = {}
        self._is_closed = False
        self._loop = asyncio.get_running_loop()
        self._transport: asyncio.Transport | None = None
        self._connecting: asyncio.Task[None] | None = None
        self._outbox = Submission([], [])
        self._flushing = self._was_alone = self._is_polling = False
        self._pace = Pace()

    @property
    def fill(self) -> float:
        return max(self.rows / self.max_rows, self.size_bytes / self.max_bytes)

    def has_room(self, ticket: Ticket) -> bool:
        if self.fill < 1:
            return True
        if not self._backlog:
            self._backlog = Backlog(self.max_rows, self.max_bytes)
            for each in self.tickets.values():
                self._backlog.add(each.owner, each.rows, each.size_bytes)
            for job in self._abandoned.values():
                self._backlog.add(job.owner, 0, job.size_bytes)
        return self._backlog.has_room(ticket.owner, ticket.rows or 1, ticket.size_bytes or 1)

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
        self.rows += rows
        self.size_bytes += ticket.size_bytes
        if self._backlog:
            self._backlog.add(ticket.owner, rows, ticket.size_bytes)
        self.expected_seconds += seconds
        self._outbox.jobs.append(job)
        if self._flushing:
            return
        if was_alone and self._was_alone:
            self._flush()
        else:
            self._flush_soon()

    def withdraw(self, ticket: Ticket) -> None:
        """The job's bytes count until the worker has dropped them, which it cannot do during a run."""
        job, size_bytes = ticket.job, ticket.size_bytes + _JOB_BYTES
        self._take(job.id)
        self._abandoned[job.id] = _Abandoned(job.key, ticket.owner, size_bytes)
        self._count_abandoned(ticket.owner, size_bytes)
        self._outbox.cancelled.append(job.id)
        if not self._flushing:
            self._flush_soon()

    def connect(self) -> None:
        if not (self._transport or self._connecting or self._is_closed):
            self._connecting = self._loop.create_task(self._connect_until_up())

    def trim(self) -> None:
        if self.fill < 0.5:
            self._backlog = None
        if self._transport:
            self._requests.trim()

    def close(self) -> None:
        self._is_closed = True
        if self._connecting:
            self._connecting.cancel()
        if self._transport:
            self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport, self._connecting = cast(asyncio.Transport, transport), None
        self.failing_since = None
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
            if report.forgotten:
                self._forget(report.forgotten)
            for result in report.results:
                ticket = self._take(result.id)
                if ticket is None:
                    job, failure = (
                        self._abandoned.get(result.id),
                        result.error and errors.unpack(result.error),
                    )
                    if job and isinstance(failure, errors.DeadlineError):
                        self._listener.suspect(job.key)
                    continue
                if ticket.expiry:
                    ticket.cancel()
                try:
                    if result.error is None:
                        waited = (result.started or report.started) - ticket.submitted
                        ticket.done(Answer(result.outputs, waited, result.seconds or report.seconds))
                    elif isinstance(error := errors.unpack(result.error), errors.DeadlineError):
                        self._listener.overran(ticket, error)
                    else:
                        ticket.done(error)
                except Exception:  # One caller's trouble must not end the link that all share.
                    log.exception("an answer could not be delivered")
        self._stay_awake()

    def connection_lost(self, exc: Exception | None) -> None:
        running, overdue = set(self._replies.running()), self._replies.overdue()
        self._transport, self.is_up = None, False
        # The arenas' memory and descriptors go now, since a spare's link may never connect again.
        del self._requests, self._replies, self._decode
        if self._is_closed:
            return
        tickets = [ticket for job_id in list(self.tickets) if (ticket := self._take(job_id))]
        suspects = {job.key for job_id, job in self._abandoned.items() if job_id in running}
        self._start_afresh()
        self._listener.lost(
            self,
            [ticket for ticket in tickets if ticket.job.id in running],
            [ticket for ticket in tickets if ticket.job.id not in running],
            overdue,
        )
        for key in suspects:
            self._listener.suspect(key)

    async def _connect_until_up(self) -> None:
        while True:
            try:
                await self._loop.create_unix_connection(lambda: self, sock=self._open_socket())
                return
            except Exception as error:  # Were this task to die, every request would wait for ever.
                cause = error.strerror if isinstance(error, OSError) else repr(error)
                reason = f"the worker of device '{self.device}' cannot be reached: {cause}"
            if self.failing_since is None:
                self.failing_since = time.monotonic()
                log.error("%s", reason)
            if time.monotonic() - self.failing_since > _PATIENCE_SECONDS:
                for ticket in list(self.tickets.values()):
                    if ticket.link is self:  # One failure may cancel other tickets.
                        ticket.fail(errors.UnavailableError(reason))
                self._start_afresh()
            await asyncio.sleep(_RECONNECT_SECONDS)

    def _open_socket(self) -> socket.socket:
        """Connects, and hands the worker two new arenas. A failure leaves no descriptor open."""
        with contextlib.ExitStack() as always, contextlib.ExitStack() as on_failure:
            descriptors = [always.enter_context(arena.new_memory()) for _ in range(2)]
            requests, replies = map(arena.Arena, descriptors)
            connection = on_failure.enter_context(socket.socket(socket.AF_UNIX))
            connection.setblocking(False)
            connection.connect(self._address)
            socket.send_fds(connection, [b"\0"], descriptors)
            on_failure.pop_all()
        self._requests, self._replies, self._reader = requests, replies, FrameReader()
        self._decode = msgspec.msgpack.Decoder(Report, ext_hook=replies.ext_hook).decode
        return connection

    def _start_afresh(self) -> None:
        """With no connection and no ticket left, nothing holds the cancelled jobs but the outbox."""
        self._outbox = Submission([], [])
        self._forget(len(self._abandoned))

    def _forget(self, count: int) -> None:
        for job_id in list(itertools.islice(self._abandoned, count)):
            job = self._abandoned.pop(job_id)
            self._count_abandoned(job.owner, -job.size_bytes)

    def _count_abandoned(self, owner: int, size_bytes: int) -> None:
        self.size_bytes += size_bytes
        if self._backlog:
            self._backlog.add(owner, 0, size_bytes)

    def _take(self, job_id: int) -> Ticket | None:
        ticket = self.tickets.pop(job_id, None)
        if ticket is not None:
            ticket.link = None
            self.rows -= ticket.rows
            self.size_bytes -= ticket.size_bytes
            if self._backlog:
                self._backlog.add(ticket.owner, -ticket.rows, -ticket.size_bytes)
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
            else:
                self._start_afresh()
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
