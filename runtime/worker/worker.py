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

import msgspec

from opserve.runtime.batching.lanes import Batch, Work
from opserve.runtime.batching.merging import UnsplittableError
from opserve.runtime.batching.policy import rows_in
from opserve.runtime.batching.scheduler import Scheduler
from opserve.runtime.core import errors, host
from opserve.runtime.core.conversions import CONVERSIONS
from opserve.runtime.core.messages import Hosting, Job, Opened, Report, Result, WorkerSettings
from opserve.runtime.core.rows import RowPlan
from opserve.runtime.core.tensors import Tensor
from opserve.runtime.engines.failures import DeviceFaultError, DeviceFullError
from opserve.runtime.ipc.arena import Arena
from opserve.runtime.ipc.pace import Pace
from opserve.runtime.ipc.process import is_same_user
from opserve.runtime.worker import samples, trials
from opserve.runtime.worker.converter import Converter
from opserve.runtime.worker.feeder import Feeder
from opserve.runtime.worker.hosted import Hosted
from opserve.runtime.worker.originals import Originals
from opserve.runtime.worker.residency import Residency
from opserve.runtime.worker.runner import Outcome, Runner
from opserve.runtime.worker.supervisor import SupervisorClient
from opserve.runtime.worker.threads import LONG_RUN_SECONDS
from opserve.runtime.worker.windows import Windows

log = logging.getLogger(__name__)


# The failures of a run that another build might not have, unlike a time-out or a lack of memory.
_ENGINE_ERRORS = (errors.OpserveError, errors.InvalidError, UnsplittableError)
_EVENTS = 32
_WRITABLE = select.EPOLLOUT


class Worker:
    """A crash loses nothing, because each feeder keeps its jobs until they are answered."""

    def __init__(
        self, settings: WorkerSettings, listener: socket.socket, supervisor: SupervisorClient
    ) -> None:
        self.runner = Runner(settings)
        self.residency = Residency(settings, self.runner, self._fail_waiting, supervisor)
        self._windows = Windows(settings, self.residency, self.runner, supervisor.profiled)
        self._originals = Originals(settings, self.residency, self.runner, supervisor)
        self._settings = settings
        self.active_at = time.monotonic()
        self._supervisor = supervisor
        self._listener = listener
        self._is_accepting = True
        self._is_accelerator = settings.device.is_accelerator
        self._profiling = bool(settings.profile_interval_seconds)
        self._scheduler: Scheduler[Job] = Scheduler()
        self._feeders: dict[int, Feeder] = {}
        self._running: list[Batch[Job]] = []
        # On a single core, polling would only hold up the process that the next job comes from.
        self._pace = Pace() if host.cpu_count() > 1 else None
        self._poller = select.epoll()
        self._poller.register(self.runner.wakeup, select.EPOLLIN)
        self._poller.register(listener, select.EPOLLIN)
        self._converter = Converter()

    def serve(self) -> None:
        timeout: float | None = None
        while True:
            for descriptor, events in self._wait(timeout):
                if feeder := self._feeders.get(descriptor):
                    if events & _WRITABLE:
                        feeder.flush()
                    self._receive(feeder)
                elif descriptor == self.runner.wakeup:
                    self.runner.call_posted()
                else:
                    self._accept()
            timeout = None
            if self._scheduler and (not self._running or self._should_stage()):
                now = time.monotonic()
                if batch := self._scheduler.next_batch(now):
                    self._start(batch)
                    del batch  # Otherwise an idle worker would keep its last request in memory.
                    timeout = 0 if self._scheduler else None
                else:
                    self.residency.advance()  # A model may have had only dropped work, and be idle now.
                    if (due := self._scheduler.wake_at()) is not None:
                        timeout = max(0.0, due - now)

    def host(self, hosting: Hosting, make_room: bool) -> Future[Opened] | None:
        """Adds a model, or updates its settings or its build. Returns the load that this began, if any."""
        models = self.residency.models
        if self._settings.is_spare and hosting.original:
            # The crash that brings a request here may have been the tuned build's fault.
            hosting = msgspec.structs.replace(hosting.original, eager=hosting.eager)
        hosted = models.get(hosting.model.key) or models.setdefault(
            hosting.model.key, Hosted(hosting, self._is_accelerator, self._settings.keeps_samples)
        )
        if swap := self.residency.update(hosted, hosting):
            return swap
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
        if (traces := self._converter.take_traces()) and self._profiling:
            self._supervisor.profiled(CONVERSIONS.key, None, traces)
        sampled = [hosted for hosted in self.residency.models.values() if hosted.samples]
        samples.keep_within_bounds(each.samples for each in sorted(sampled, key=lambda each: -each.used_at))
        self._originals.tidy(now, self.drop)
        self.residency.tidy(now)
        self._windows.tidy(now)
        for feeder in self._feeders.values():
            feeder.replies.trim()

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
                    self._feeders[accepted.fileno()] = Feeder(accepted, self._poller)
                    on_failure.pop_all()
        except OSError as error:
            # With no descriptors left, trying again at once would only spin. `tidy` resumes.
            log.warning("a connection could not be accepted: %s", error)
            self._is_accepting = False
            self._poller.modify(self._listener, 0)

    def _receive(self, feeder: Feeder) -> None:
        now = self.active_at = time.monotonic()
        if self._pace:
            self._pace.note(now)
        models, waiting, add = self.residency.models, feeder.waiting, self._scheduler.add
        try:
            for submission in feeder.receive():
                for job in submission.jobs:
                    hosted = models.get(job.key)
                    if hosted is None and job.conversion is None:
                        gone = errors.UnavailableError("the model was unloaded; try again")
                        feeder.send(Report([Result(job.id, [], errors.pack(gone))]))
                        continue
                    job.origin = feeder
                    lane, work = (hosted or self._converter).admit(job, now)
                    waiting[job.id] = work
                    add(lane, work)
                    if hosted and hosted.engine is None:
                        self.residency.need(hosted)
                if cancelled := submission.cancelled:
                    self._cancel([waiting.pop(each) for each in cancelled if each in waiting])
                    feeder.send(Report([], forgotten=len(cancelled)))
        except ConnectionError:
            self._cancel(waiting.values())
            del self._feeders[feeder.socket.fileno()]
            feeder.close()

    def _cancel(self, works: Iterable[Work[Job]]) -> None:
        """Frees the jobs' tensors at once. The scheduler only drops work at a lane's front."""
        running = {work for batch in self._running for work in batch.pieces}
        keys = set()
        for work in works:
            work.dropped = True
            keys.add(work.job.key)
            if not (work.is_cut or work in running):
                work.job.inputs = []
        for hosted in filter(None, map(self.residency.models.get, keys)):
            self._scheduler.prune(hosted.queue)
        if CONVERSIONS.key in keys:
            self._scheduler.prune(self._converter.queue)
        self.residency.advance()

    def _should_stage(self) -> bool:
        """Whether enough work waits to stage a second batch, as large as the running one."""
        if len(self._running) > 1:
            return False
        (running,) = self._running
        unanswered = sum(len(feeder.waiting) for feeder in self._feeders.values())
        return unanswered >= 2 * len(running.pieces) or any(piece.is_cut for piece in running.pieces)

    def _start(self, batch: Batch[Job]) -> None:
        job = batch.pieces[0].job
        self._running.append(batch)
        if job.conversion:
            converted = functools.partial(self._finish_conversion, batch)
            return self.runner.run(
                lambda _: self._converter.convert(job), {job.origin.replies: [job.id]}, converted
            )
        hosted = self.residency.models[job.key]
        hosted.in_flight += 1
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

    def _finish_conversion(self, batch: Batch[Job], outcome: Outcome[list[Tensor]]) -> None:
        (work,) = batch.pieces
        job, results = work.job, []
        if isinstance(outcome.value, errors.OpserveError):
            self._fail(work, outcome.value)
        elif job.origin.waiting.pop(job.id, None):
            results.append(Result(job.id, outcome.value))
        job.origin.send_outputs(Report(results, job.key, 1, outcome.started, outcome.seconds, counted=True))
        self._running.remove(batch)
        self.active_at = outcome.started + outcome.seconds
        self._scheduler.charge(batch, outcome.seconds, isinstance(outcome.value, list))

    def _finish(self, hosted: Hosted, batch: Batch[Job], outcome: Outcome[list[list[Tensor]]]) -> None:
        self._answer(hosted, batch, outcome)  # First, since callers are waiting.
        hosted.in_flight -= 1
        self._running.remove(batch)
        now = hosted.used_at = self.active_at = outcome.started + outcome.seconds
        self._scheduler.charge(batch, outcome.seconds, isinstance(outcome.value, list))
        if isinstance(outcome.value, list):
            if outcome.seconds > LONG_RUN_SECONDS:
                hosted.samples.note_long_run(batch, outcome.seconds)
            if now >= hosted.samples.due_at:
                hosted.samples.take(batch)
            if hosted.sampler and (tried := self._originals.for_trials(hosted)).engine:
                job = batch.pieces[0].job
                trials.offer(
                    tried, job, self.runner, functools.partial(self._supervisor.judged, abs(job.key))
                )
            if hosted.checks or hosted.hosting.stands_in_for:
                self._originals.note_success(hosted, batch, now)
        if hosted.engine and hosted.engine.window:
            self._windows.harvest_if_complete(hosted, now)
        if outcome.seconds > LONG_RUN_SECONDS:
            self.residency.threads.note_long_run(hosted, outcome.seconds, now)
        self.residency.advance()

    def _answer(self, hosted: Hosted, batch: Batch[Job], outcome: Outcome[list[list[Tensor]]]) -> None:
        results: defaultdict[Feeder, list[Result]] = defaultdict(list, {batch.pieces[0].job.origin: []})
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
        key, counted = abs(hosted.hosting.model.key), True
        limit = batch.lane.row_limit(batch.length) if batch.rows > 1 else 0
        rows = (
            batch.rows if batch.lane.divisible else rows_in(hosted.hosting.model, batch.pieces[0].job.inputs)
        )
        for feeder, answers in results.items():
            feeder.send_outputs(Report(answers, key, rows, outcome.started, outcome.seconds, limit, counted))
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
        """Retries a failed batch in smaller parts, since only a request that fails alone is at fault."""
        key = hosted.hosting.model.key
        is_tuned = hosted.hosting.original is not None
        if isinstance(error, UnsplittableError) and is_tuned:
            self._supervisor.distrusted(key, hosted.hosting.build, "its replies could not be split into rows")
        elif isinstance(error, UnsplittableError):
            self._supervisor.judged(key, RowPlan(False, str(error)))
        is_hosted = key in self.residency.models
        if isinstance(error, DeviceFullError) and is_hosted and self._free_device(batch.pieces[0].job):
            self._scheduler.retry(batch, batch.pieces[0].company)
        elif len(batch.pieces) == 1 and is_hosted and is_tuned and type(error) in _ENGINE_ERRORS:
            self._pass_to_original(hosted, batch.pieces[0].job)
        elif len(batch.pieces) == 1 or not is_hosted:
            for work in batch.pieces:
                self._fail(work, error)
        else:
            # After a time-out the requests run singly, since each halving would cost another time-out.
            slow = isinstance(error, errors.DeadlineError)
            self._scheduler.retry(batch, 1 if slow else (len(batch.pieces) + 1) // 2)
        if is_hosted and hosted.engine is None:  # It gave way to another model during the run.
            self.residency.need(hosted)

    def _pass_to_original(self, hosted: Hosted, job: Job) -> None:
        """The caller of a job that a tuned build has failed gets the original's answer or error."""
        if rest := job.origin.waiting.get(job.id):
            rest.dropped = True
            original = self._originals.of(hosted)
            job = msgspec.structs.replace(job, key=original.hosting.model.key, progress=None)
            lane, work = original.admit(job, rest.arrived)
            job.origin.waiting[job.id] = work
            self._scheduler.add(lane, work)
            if original.engine is None:
                self.residency.need(original)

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
