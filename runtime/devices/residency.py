"""Which of a worker's models are open: loading, eviction under the budget, and fresh profile windows."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from runtime import errors, host
from runtime.devices.device import Device
from runtime.devices.engine import Engine
from runtime.devices.hosted import Hosted
from runtime.devices.messages import Hosting, Opened, WorkerSettings
from runtime.devices.runner import Runner
from runtime.profiling.sampling import Budget

log = logging.getLogger(__name__)

# What an open session costs beyond its weights.
_SESSION_BYTES = 256 << 10


def _cost(hosted: Hosted) -> int:
    return hosted.hosting.model.size_bytes + _SESSION_BYTES


def _engine_class(device: Device) -> type[Engine]:
    if device.kind != "cuda":
        return Engine
    try:
        from runtime.devices.cuda import CudaEngine
    except ImportError:
        log.warning(
            "%s runs untuned, for want of the cuda-bindings package; see opserve install-gpu", device.name
        )
        return Engine
    return CudaEngine


class Residency:
    """Every method runs on the worker's loop. Sessions open on a thread, so that the device keeps serving."""

    def __init__(
        self, settings: WorkerSettings, runner: Runner, failed: Callable[[Hosted, errors.OpserveError], None]
    ) -> None:
        self.models: dict[int, Hosted] = {}
        self.budget = Budget(settings.profile_interval_seconds)
        self._settings = settings
        self._runner = runner
        self._failed = failed
        # One thread: onnxruntime can race when sessions are created side by side.
        self._loader = ThreadPoolExecutor(1, "loader")
        self._wanted: dict[Hosted, list[Future[Opened]]] = {}
        self._freed = False
        self._engine_class = _engine_class(settings.device)

    def want(self, hosted: Hosted) -> Future[Opened]:
        """Opens the model as soon as there is room for it."""
        future: Future[Opened] = Future()
        if hosted.engine:
            future.set_result(hosted.engine.opened)
        else:
            self._wanted.setdefault(hosted, []).append(future)
            self.advance()
        return future

    def has_room(self, hosted: Hosted) -> bool:
        taken = (each for each in self.models.values() if each.engine or each in self._wanted)
        return sum(map(_cost, taken)) + _cost(hosted) <= self._settings.memory_budget_bytes

    def advance(self) -> None:
        """Starts the next load. Called again whenever a model may have become idle."""
        if not self._wanted or any(each.loading for each in self._wanted):
            return
        hosted = next(iter(self._wanted))
        resident = sorted(
            (each for each in self.models.values() if each.engine), key=lambda each: each.used_at
        )
        excess = sum(map(_cost, resident)) + _cost(hosted) - self._settings.memory_budget_bytes
        # Idle models go first. If all are busy, one that has run gives way, and queues again.
        for victim in sorted(resident, key=lambda each: bool(each.queue.active)):
            if excess > 0 and not victim.in_flight and not (victim.queue.active and victim.is_fresh):
                excess -= _cost(victim)
                resident.remove(victim)
                self._close(victim)
                if victim.queue.active:
                    self._wanted[victim] = []
        if excess <= 0 or not resident:
            self._open(hosted)

    def forget(self, key: int) -> Hosted | None:
        hosted = self.models.pop(key, None)
        if hosted:
            self._close(hosted)
            for future in self._wanted.pop(hosted, ()):
                future.set_exception(errors.UnavailableError("the model was unloaded while it was loading"))
            self.advance()
        return hosted

    def refresh_profiles(self, now: float) -> None:
        """Opens a profiled session beside the busy model whose samples are oldest, if the budget allows."""
        settings = self._settings
        if not settings.profile_interval_seconds or settings.device.is_accelerator:
            return
        if self._wanted or any(each.loading for each in self.models.values()):
            return
        due = [
            each
            for each in self.models.values()
            if each.engine
            and not each.engine.window
            and self.budget.is_due(each.sampled_at, each.used_at, now)
        ]
        # The second session lives for a moment only, so it may pass the models' budget by a quarter.
        affordable = [
            each for each in due if self.has_room(each) or 4 * _cost(each) <= settings.memory_budget_bytes
        ]
        if affordable:
            self._open(min(affordable, key=lambda each: each.sampled_at))

    def release_memory(self) -> None:
        if self._freed:
            self._freed = False
            self._loader.submit(host.release_freed_memory)

    def _close(self, hosted: Hosted) -> None:
        if engine := hosted.engine:
            # On the device's own thread, behind the runs that still use it.
            self._runner.run(lambda _: engine.close(), {}, lambda _: None)
        hosted.use(None)
        self._freed = True

    def _open(self, hosted: Hosted) -> None:
        hosted.loading = True
        now, interval = time.monotonic(), self._settings.profile_interval_seconds
        profile = bool(interval) and (not hosted.sampled_at or now - hosted.sampled_at >= interval)
        future = self._loader.submit(self._build, hosted.hosting, profile)
        future.add_done_callback(lambda done: self._runner.post(lambda: self._opened(hosted, done)))

    def _build(self, hosting: Hosting, profile: bool) -> Engine:
        engine = self._engine_class(hosting, self._settings.device, profile)
        engine.warm_up(hosting)
        return engine

    def _opened(self, hosted: Hosted, future: Future[Engine]) -> None:
        hosted.loading = False
        waiters, now = self._wanted.pop(hosted, None), time.monotonic()
        if error := future.exception():
            failure = errors.as_failure(error)
            if waiters is None:
                log.warning("no new profile of %s: %s", hosted.hosting.model.title, failure)
                hosted.sampled_at = now
            else:
                self._failed(hosted, failure)
            for waiter in waiters or ():
                waiter.set_exception(failure)
        elif waiters is not None or hosted.engine:
            engine = future.result()
            if waiters is None:
                self.budget.spend(engine.opened.open_seconds + engine.opened.warm_up_seconds, now)
            self._close(hosted)
            hosted.use(engine)
            hosted.used_at = hosted.opened_at = now
            for waiter in waiters or ():
                waiter.set_result(engine.opened)
        else:  # Dropped or evicted while it opened.
            self._runner.run(lambda _: future.result().close(), {}, lambda _: None)
        self.advance()
