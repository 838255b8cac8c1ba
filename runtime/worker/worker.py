"""The loop of a device's worker process: take jobs in, form a batch when the device is free, answer."""

import contextlib
import functools
import logging
import os
import select
import socket
import time
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import Future
from typing import Any

from opserve.runtime.batching.merging import UnsplittableError
from opserve.runtime.batching.scheduler import Batch, Scheduler, Work
from opserve.runtime.core import errors, host
from opserve.runtime.core.messages import Hosting, Job, Opened, Report, Result, WorkerSettings
from opserve.runtime.core.model import REFORMAT
from opserve.runtime.core.rows import RowPlan
from opserve.runtime.core.tensors import Tensor
from opserve.runtime.engines.session import DeviceFaultError, DeviceFullError
from opserve.runtime.ipc.arena import Arena
from opserve.runtime.ipc.pace import Pace
from opserve.runtime.ipc.process import is_same_user
from opserve.runtime.worker import trials
from opserve.runtime.worker.connection import Connection
from opserve.runtime.worker.hosted import Hosted
from opserve.runtime.worker.reformat import HostedReformat
from opserve.runtime.worker.residency import Residency
from opserve.runtime.worker.runner import Outcome, Runner
from opserve.runtime.worker.supervisor import Supervisor
from opserve.runtime.worker.threads import LONG_RUN_SECONDS
from opserve.runtime.worker.windows import Windows

log = logging.getLogger(__name__)


_EVENTS = 32
_WRITABLE = select.EPOLLOUT


class Worker:
    """Holds nothing that a crash could lose: the other side keeps each job until it is answered."""

    def __init__(self, settings: WorkerSettings, listener: socket.socket, supervisor: Supervisor) -> None:
        self.runner = Runner(settings)
        self.residency = Residency(settings, self.runner, self._fail_waiting, supervisor)
        self._windows = Windows(settings, self.residency, self.runner, supervisor.profiled)
        self.active_at = time.monotonic()
        self._supervisor = supervisor
        self._listener = listener
        self._is_accepting = True
        self._profiling = bool(settings.profile_interval_seconds)
        self._scheduler: Scheduler[Job] = Scheduler()
        self._connections: dict[int, Connection] = {}
        self._running: list[Batch[Job]] = []
        # On a single core, polling would only hold up the process that the next job comes from.
        self._pace = Pace() if host.cpu_count() > 1 else None
        self._poller = select.epoll()
        self._poller.register(self.runner.wakeup, select.EPOLLIN)
        self._poller.register(listener, select.EPOLLIN)
        self._reformat = self.residency.models[REFORMAT.key] = HostedReformat(Hosting(REFORMAT))

    def serve(self) -> None:
        timeout: float | None = None
        while True:
            for descriptor, events in self._wait(timeout):
                if connection := self._connections.get(descriptor):
                    if events & _WRITABLE:
                        connection.flush()
                    self._receive(connection)
                elif descriptor == self.runner.wakeup:
                    self.runner.call_posted()
                else:
                    self._accept()
            timeout = None
            if self._scheduler and (not self._running or self._should_stage()):
                now = time.monotonic()
                if batch := self._scheduler.next_batch(now):
                    self._start(batch)
                    del batch  # Or an idle worker would keep its last request in memory.
                    timeout = 0 if self._scheduler else None
                else:
                    self.residency.advance()  # A model may have had only dropped work, and be idle now.
                    if (due := self._scheduler.wake_at()) is not None:
                        timeout = max(0.0, due - now)

    def host(self, hosting: Hosting, make_room: bool) -> Future[Opened] | None:
        """Adds a model or updates its settings. Returns the load that this began, if any."""
        models = self.residency.models
        hosted = models.get(hosting.model.key) or models.setdefault(hosting.model.key, Hosted(hosting))
        hosted.update(hosting)
        if hosting.eager and (make_room or hosted.engine or self.residency.has_room(hosted)):
            return self.residency.want(hosted)
        return None

    def drop(self, key: int) -> None:
        if hosted := self.residency.forget(key):
            self._fail_waiting(hosted, errors.UnavailableError(f"{hosted.hosting.model.title} was unloaded"))

    def running_models(self) -> list[Hosted]:
        """Safe from any thread."""
        keys = [batch.pieces[0].job.key for batch in list(self._running)]
        return [hosted for key in keys if (hosted := self.residency.models.get(key))]

    def tidy(self) -> None:
        """Called about once a second."""
        now = time.monotonic()
        if not self._is_accepting:
            self._is_accepting = True
            self._poller.modify(self._listener, select.EPOLLIN)
        if self._reformat.traces:
            traces, self._reformat.traces = self._reformat.traces, []
            if self._profiling:
                self._supervisor.profiled(REFORMAT.key, traces)
        self.residency.tidy(now)
        self._windows.tidy(now)
        for connection in self._connections.values():
            connection.replies.trim()

    def _wait(self, timeout: float | None) -> list[tuple[int, int]]:
        if self._pace and timeout is None and not self._running and self._pace.note(time.monotonic()):
            while time.monotonic() < self._pace.expected_by:
                os.sched_yield()
                if events := self._poller.poll(0, _EVENTS):
                    return events
        return self._poller.poll(timeout, _EVENTS)

    def _accept(self) -> None:
        try:
            with contextlib.ExitStack() as on_failure:
                accepted = on_failure.enter_context(self._listener.accept()[0])
                if is_same_user(accepted):
                    self._connections[accepted.fileno()] = Connection(accepted, self._poller)
                    on_failure.pop_all()
        except OSError as error:
            # With no descriptors left, trying again at once would only spin. `tidy` resumes.
            log.warning("a connection could not be accepted: %s", error)
            self._is_accepting = False
            self._poller.modify(self._listener, 0)

    def _receive(self, connection: Connection) -> None:
        now = self.active_at = time.monotonic()
        if self._pace:
            self._pace.note(now)
        models, waiting, add = self.residency.models, connection.waiting, self._scheduler.add
        try:
            for submission in connection.receive():
                for job in submission.jobs:
                    hosted = models.get(job.key)
                    if hosted is None:
                        gone = errors.UnavailableError("the model was unloaded; try again")
                        connection.send(Report([Result(job.id, [], errors.pack(gone))]))
                        continue
                    job.origin = connection
                    lane, work = hosted.admit(job, now)
                    waiting[job.id] = work
                    add(lane, work)
                    if hosted.engine is None and not hosted.is_ready:
                        self.residency.need(hosted)
                if cancelled := submission.cancelled:
                    self._cancel([waiting.pop(each) for each in cancelled if each in waiting])
                    connection.send(Report([], forgotten=len(cancelled)))
        except ConnectionError:
            self._cancel(waiting.values())
            del self._connections[connection.socket.fileno()]
            connection.close()

    def _cancel(self, works: Iterable[Work[Job]]) -> None:
        """Lets go of the tensors at once, although the scheduler only drops work at a lane's front."""
        running = {work for batch in self._running for work in batch.pieces}
        keys = set()
        for work in works:
            work.dropped = True
            keys.add(work.job.key)
            if not (work.is_cut or work in running):
                work.job.inputs = []
        for hosted in filter(None, map(self.residency.models.get, keys)):
            self._scheduler.prune(hosted.queue)
        self.residency.advance()

    def _should_stage(self) -> bool:
        """A second batch is staged behind the running one, once enough waits that it would not be a runt."""
        if len(self._running) > 1:
            return False
        (running,) = self._running
        unanswered = sum(len(connection.waiting) for connection in self._connections.values())
        return unanswered >= 2 * len(running.pieces) or running.pieces[-1].is_cut

    def _start(self, batch: Batch[Job]) -> None:
        hosted = self.residency.models[batch.pieces[0].job.key]
        hosted.in_flight += 1
        self._running.append(batch)
        finish = functools.partial(self._finish, hosted, batch)
        try:
            execution = hosted.prepare(batch)
        except DeviceFaultError:
            raise
        except Exception as error:
            finish(Outcome(errors.as_failure(error).with_traceback(None), time.monotonic(), 0.0))
            return
        jobs: defaultdict[Arena, list[int]] = defaultdict(list)
        for work in batch.pieces:
            job = work.job
            jobs[job.origin.replies].append(job.id)
        self.runner.run(execution, jobs, finish)

    def _finish(self, hosted: Hosted, batch: Batch[Job], outcome: Outcome[list[list[Tensor]]]) -> None:
        self._answer(hosted, batch, outcome)  # First, since callers are waiting.
        hosted.in_flight -= 1
        self._running.remove(batch)
        now = hosted.used_at = self.active_at = outcome.started + outcome.seconds
        self._scheduler.charge(batch, outcome.seconds, isinstance(outcome.value, list))
        if hosted.sampler and isinstance(outcome.value, list):
            job = batch.pieces[0].job
            trials.offer(hosted, job, self.runner, functools.partial(self._supervisor.judged, job.key))
        if hosted.engine and hosted.engine.window:
            self._windows.harvest_if_complete(hosted, now)
        if outcome.seconds > LONG_RUN_SECONDS:
            self.residency.threads.note_long_run(hosted, outcome.seconds, now)
        self.residency.advance()

    def _answer(self, hosted: Hosted, batch: Batch[Job], outcome: Outcome[list[list[Tensor]]]) -> None:
        results: defaultdict[Connection, list[Result]] = defaultdict(list, {batch.pieces[0].job.origin: []})
        if isinstance(outcome.value, list):
            for work, outputs in zip(batch.pieces, outcome.value, strict=True):
                job = work.job
                result = (
                    self._collect(hosted, work, outputs, outcome) if work.is_cut else Result(job.id, outputs)
                )
                if result and job.origin.waiting.pop(job.id, None):
                    results[job.origin].append(result)
        else:
            self._recover(hosted, batch, outcome.value)
        key, counted = hosted.hosting.model.key, True
        limit = batch.lane.row_limit(batch.length) if batch.rows > 1 else 0
        rows = (
            batch.rows if batch.lane.divisible else hosted.hosting.model.rows_in(batch.pieces[0].job.inputs)
        )
        for connection, answers in results.items():
            connection.send_outputs(
                Report(answers, key, rows, outcome.started, outcome.seconds, limit, counted)
            )
            counted = False

    def _collect(
        self, hosted: Hosted, work: Work[Job], outputs: list[Tensor], outcome: Outcome[Any]
    ) -> Result | None:
        try:
            return hosted.collect(work, outputs, outcome.started, outcome.seconds)
        except Exception as error:
            self._fail(work, errors.as_failure(error))
            return None

    def _recover(self, hosted: Hosted, batch: Batch[Job], error: errors.OpserveError) -> None:
        """Only a request that fails alone is at fault."""
        key = hosted.hosting.model.key
        if isinstance(error, UnsplittableError):
            self._supervisor.judged(key, RowPlan(False, str(error)))
        is_hosted = key in self.residency.models
        if isinstance(error, DeviceFullError) and is_hosted and self._free_device(batch.pieces[0].job):
            self._scheduler.retry(batch, batch.pieces[0].company)
        elif len(batch.pieces) == 1 or not is_hosted:
            for work in batch.pieces:
                self._fail(work, error)
        else:
            # Halving would cost a run timeout at each level.
            slow = isinstance(error, errors.DeadlineError)
            self._scheduler.retry(batch, 1 if slow else (len(batch.pieces) + 1) // 2)
        if is_hosted and not hosted.is_ready:  # It gave way to another model during the run.
            self.residency.need(hosted)

    def _free_device(self, job: Job) -> bool:
        """Frees memory for a run that found none. Returns whether the run is worth another try."""
        is_first, job.found_device_full = not job.found_device_full, True
        has_evicted = self.residency.evict_one_idle()
        if is_first:
            self.residency.shrink_arenas()
        return is_first or has_evicted

    def _fail(self, work: Work[Job], error: errors.OpserveError) -> None:
        job = work.job
        if rest := job.origin.waiting.pop(job.id, None):
            rest.dropped = True
            job.origin.send(Report([Result(job.id, [], errors.pack(error))]))

    def _fail_waiting(self, hosted: Hosted, error: errors.OpserveError) -> None:
        for work in self._scheduler.clear(hosted.queue):
            self._fail(work, error)
