"""Where a worker's runs happen, and the watchdog that ends those that take too long."""

import functools
import os
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, TypeVar

import msgspec

from opserve.runtime.core import errors
from opserve.runtime.core.messages import WorkerSettings
from opserve.runtime.engines.failures import DeviceFaultError
from opserve.runtime.engines.session import StopSignal
from opserve.runtime.ipc.arena import Arena

T = TypeVar("T")

# The engine checks for termination between nodes only. A node that overstays this long ends the process.
_GRACE_SECONDS = 2.0


class Outcome(msgspec.Struct, Generic[T]):
    value: T | errors.OpserveError
    started: float
    seconds: float


class Runner:
    """On a CPU, runs happen on the worker's loop, since a second thread would only take turns with it.

    On an accelerator they happen on one fixed thread, so that the loop can stage the next batch meanwhile.
    """

    def __init__(self, settings: WorkerSettings) -> None:
        self._timeout_seconds = settings.run_timeout_seconds
        self._thread = ThreadPoolExecutor(1, "device") if settings.device.is_accelerator else None
        if self._thread:
            self._thread.submit(int)  # Starts the thread now; later the system may have none left.
        self._stop = StopSignal()
        self._has_stopped_a_run = False
        self._current: tuple[float, StopSignal, dict[Arena, list[int]]] | None = None
        self._posted: deque[Callable[[], object]] = deque()
        self.wakeup = os.eventfd(0, os.EFD_NONBLOCK)

    @property
    def is_running(self) -> bool:
        return self._current is not None

    def post(self, callback: Callable[[], object]) -> None:
        """Has the worker's loop call `callback`. Safe from any thread."""
        self._posted.append(callback)
        os.eventfd_write(self.wakeup, 1)

    def call_posted(self) -> None:
        os.eventfd_read(self.wakeup)
        # What these callbacks post waits for the loop's next turn, so that callers' batches get theirs.
        for _ in range(len(self._posted)):
            self._posted.popleft()()

    def run(
        self,
        work: Callable[[StopSignal], T],
        jobs: dict[Arena, list[int]],
        then: Callable[[Outcome[T]], object],
    ) -> None:
        """Calls `work` with a signal that stops it when overdue, then `then` on the worker's loop.

        While `work` runs, the ids in `jobs` are posted in their arenas, which shows what ran after a crash.
        """
        if self._thread is None:
            then(self._guarded(work, jobs))
        else:
            self._thread.submit(lambda: self.post(functools.partial(then, self._guarded(work, jobs))))

    def perform(self, chore: Callable[[], object]) -> None:
        """Calls `chore` where runs happen, after those that have been started."""
        self.run(lambda _: chore(), {}, lambda _: None)

    def watch(self, extra_seconds: float = 0.0) -> None:
        """Called a few times a second from another thread. `extra_seconds` extends this run's timeout."""
        if current := self._current:
            started, stop, jobs = current
            overdue = time.monotonic() - started - self._timeout_seconds - extra_seconds
            if overdue > 0:
                stop.set()
                self._has_stopped_a_run = True
            if overdue > _GRACE_SECONDS:
                # Each HTTP process sees only its own jobs, and must not blame one that shared its batch.
                if sum(map(len, jobs.values())) == 1:
                    next(iter(jobs)).post_overdue()
                os._exit(1)

    def _guarded(self, work: Callable[[StopSignal], T], jobs: dict[Arena, list[int]]) -> Outcome[T]:
        if self._has_stopped_a_run:
            self._has_stopped_a_run, self._stop = False, StopSignal()
        for arena, ids in jobs.items():
            arena.post_running(ids)
        value: T | errors.OpserveError
        started = time.monotonic()
        self._current = started, self._stop, jobs
        try:
            value = work(self._stop)
        except DeviceFaultError as fault:
            # The jobs stay posted as running, so they are the suspects of this crash.
            os.write(2, f"the device failed: {fault}\n".encode())
            os._exit(1)
        except Exception as error:
            value = errors.as_failure(error).with_traceback(None)
            if self._stop.is_set:
                value = errors.overdue(self._timeout_seconds)
        self._current = None
        for arena in jobs:
            arena.post_running(())
        return Outcome(value, started, time.monotonic() - started)
