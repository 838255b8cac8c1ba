"""Where a worker's runs happen, and the watchdog that ends those that take too long."""

import functools
import os
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Generic, TypeVar

import msgspec

from opserve.runtime.core import errors
from opserve.runtime.core.messages import WorkerSettings
from opserve.runtime.engines.session import DeviceFaultError, run_options
from opserve.runtime.ipc.arena import Arena

T = TypeVar("T")

# The engine checks for termination between nodes only. A node that overstays this long ends the process.
_GRACE_SECONDS = 2.0


class Outcome(msgspec.Struct, Generic[T]):
    value: T | errors.OpserveError
    started: float
    seconds: float


class Runner:
    """On a CPU, runs inline: a second thread would only take turns with the first.

    On an accelerator, runs on one fixed thread, so that the worker's loop can stage the next batch meanwhile.
    """

    def __init__(self, settings: WorkerSettings) -> None:
        self._timeout_seconds = settings.run_timeout_seconds
        self._thread = ThreadPoolExecutor(1, "device") if settings.device.is_accelerator else None
        if self._thread:
            self._thread.submit(int)  # Starts the thread now; later the system may have none left.
        self._options = run_options()
        self._is_terminated = False
        self._current: tuple[float, Any, dict[Arena, list[int]]] | None = None
        self._posted: deque[Callable[[], object]] = deque()
        self.wakeup = os.eventfd(0, os.EFD_NONBLOCK)

    @property
    def is_running(self) -> bool:
        return self._current is not None

    def post(self, callback: Callable[[], object]) -> None:
        """From any thread: has the worker's loop call `callback`."""
        self._posted.append(callback)
        os.eventfd_write(self.wakeup, 1)

    def call_posted(self) -> None:
        os.eventfd_read(self.wakeup)
        # What these callbacks post waits for the loop's next turn, so that callers' batches get theirs.
        for _ in range(len(self._posted)):
            self._posted.popleft()()

    def run(
        self, work: Callable[[Any], T], jobs: dict[Arena, list[int]], then: Callable[[Outcome[T]], object]
    ) -> None:
        """Calls `work` with the engine's run options, then `then` on the worker's loop.

        The ids in `jobs` stand on their arenas' boards for as long as it runs.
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
            started, options, jobs = current
            overdue = time.monotonic() - started - self._timeout_seconds - extra_seconds
            if overdue > 0:
                self._is_terminated = options.terminate = True
            if overdue > _GRACE_SECONDS:
                # Each HTTP process sees only its own jobs, and must not blame one that had company.
                if sum(map(len, jobs.values())) == 1:
                    next(iter(jobs)).post_overdue()
                os._exit(1)

    def _guarded(self, work: Callable[[Any], T], jobs: dict[Arena, list[int]]) -> Outcome[T]:
        if self._is_terminated:
            self._is_terminated, self._options = False, run_options()
        for arena, ids in jobs.items():
            arena.post_running(ids)
        value: T | errors.OpserveError
        started = time.monotonic()
        self._current = started, self._options, jobs
        try:
            value = work(self._options)
        except DeviceFaultError as fault:
            # The jobs stay on the board, so that this counts as their crash.
            os.write(2, f"the device failed: {fault}\n".encode())
            os._exit(1)
        except Exception as error:
            value = errors.as_failure(error).with_traceback(None)
            if self._options.terminate:
                value = errors.overdue(self._timeout_seconds)
        self._current = None
        for arena in jobs:
            arena.post_running(())
        return Outcome(value, started, time.monotonic() - started)
