"""Which of a worker's models are open: opening them on demand, and closing others to keep the budget."""

import functools
import logging
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field

from opserve.runtime.core import errors, host
from opserve.runtime.core.device import Device
from opserve.runtime.core.messages import Hosting, Opened, WorkerSettings
from opserve.runtime.engines.engine import Engine
from opserve.runtime.engines.opening import engine_class, open_engine
from opserve.runtime.engines.session import DeviceFullError
from opserve.runtime.worker.hosted import Hosted
from opserve.runtime.worker.runner import Runner
from opserve.runtime.worker.supervisor import Supervisor
from opserve.runtime.worker.threads import Threads

log = logging.getLogger(__name__)


# What an open session costs beyond its weights.
_SESSION_BYTES = 256 << 10
# Where the budget is short, the spare worker closes a model that has been idle for this long.
_SPARE_IDLE_SECONDS = 0.5
# How long the main worker waits for lent room to come back, before it opens one model regardless.
LOAN_SECONDS = 5.0
# A second copy of a model, which is no necessity, only displaces models that have been idle for this long.
_STALE_SECONDS = 60.0


def _cost(models: Iterable[Hosted]) -> int:
    return sum(each.hosting.model.size_bytes + _SESSION_BYTES for each in models)


def _is_busy(hosted: Hosted) -> bool:
    return bool(hosted.queue.active or hosted.in_flight)


@dataclass(slots=True)
class _Demand:
    """A model that is to be opened, for these loads or for the requests in its queue."""

    loads: list[Future[Opened]] = field(default_factory=list)
    # The budget had room at the last try, but the device did not.
    found_device_full: bool = False


class Residency:
    """Every method runs on the worker's loop. Sessions open on a thread, so that the device keeps serving."""

    def __init__(
        self,
        settings: WorkerSettings,
        runner: Runner,
        failed: Callable[[Hosted, errors.OpserveError], None],
        supervisor: Supervisor,
    ) -> None:
        self.models: dict[int, Hosted] = {}
        self.threads = Threads()
        self.after_opening: Callable[[], None] = lambda: None
        self._settings, self._runner, self._failed, self._supervisor = settings, runner, failed, supervisor
        self._engine_class = engine_class(settings.device)
        # One thread: onnxruntime can race when sessions are created side by side.
        self._loader = ThreadPoolExecutor(1, "loader")
        self._loader.submit(int)  # Starts the thread now; later the system may have none left.
        self._wanted: dict[Hosted, _Demand] = {}
        self._shrunk_at = 0.0
        self._opening: Hosted | None = None
        # The latest closing on the device's thread, if the allocator has not been trimmed since.
        self._closed: threading.Event | None = None
        # The keys of the models that the spare holds, as last agreed; and the main worker's unmet loans.
        self._lent: Sequence[int] = settings.lent
        self._lent_at = time.monotonic()
        self._loans: list[Future[None]] = []

    def open_models(self) -> list[Hosted]:
        return [each for each in self.models.values() if each.engine]

    def has_room(self, hosted: Hosted) -> bool:
        return self._excess([*self._wanted.keys() - {hosted, self._opening}, hosted]) <= 0

    def want(self, hosted: Hosted) -> Future[Opened]:
        """Opens the model as soon as there is room for it."""
        future: Future[Opened] = Future()
        future.set_running_or_notify_cancel()  # Whoever waits for it cannot cancel it.
        if hosted.engine:
            future.set_result(hosted.engine.opened)
        else:
            self._wanted.setdefault(hosted, _Demand()).loads.append(future)
            self.advance()
        return future

    def need(self, hosted: Hosted) -> None:
        """Opens the model for the requests in its queue, unless they have left by then."""
        if hosted not in self._wanted:
            self._wanted[hosted] = _Demand()
            self.advance()

    def lend(self, keys: Sequence[int]) -> Future[None]:
        """The spare worker holds these models, or is about to. The future ends once they have room."""
        if set(keys) - set(self._lent):
            self._lent_at = time.monotonic()
        self._lent = keys
        loan: Future[None] = Future()
        self._loans.append(loan)
        loan.set_running_or_notify_cancel()
        self.advance()
        return loan

    def advance(self) -> None:
        """Starts the next load. Called again whenever a model may have become idle."""
        if not (self._wanted or self._loans) or self._opening:
            return
        if self._loans:
            if self._lent and not self._make_room([]):
                return
            self._release_memory()
            while self._loans:
                self._loader.submit(self._loans.pop().set_result, None)
        for hosted, demand in list(self._wanted.items()):
            if not (demand.loads or hosted.queue.active):
                del self._wanted[hosted]
                continue
            is_loan_due = self._is_main and self._lent and time.monotonic() - self._lent_at < LOAN_SECONDS
            has_room = self._make_room([hosted], demand.found_device_full)
            if has_room and not (is_loan_due and self._excess([hosted]) > 0):
                self._open(hosted, None)
            return

    def open_beside(self, hosted: Hosted, now: float) -> Future[Opened] | None:
        """Opens a fresh copy to take an open model's place, if the budget can hold both."""
        if self._wanted or self._loans or self._opening:
            return None
        stale = [each for each in self._idle() if now - each.used_at > _STALE_SECONDS and each is not hosted]
        if self._excess([hosted]) > _cost(stale):
            return None
        while self._excess([hosted]) > 0:
            self._close(stale.pop(0))
        copy: Future[Opened] = Future()
        self._open(hosted, copy)
        return copy

    def evict_one_idle(self) -> bool:
        """Closes the model that has been idle longest, if there is one."""
        if idle := self._idle():
            self._close(idle[0])
        return bool(idle)

    def shrink_arenas(self) -> None:
        """On a card each model has an arena of its own, which keeps the peak of its runs."""
        if self._settings.device.is_nvidia:
            since, self._shrunk_at = self._shrunk_at, time.monotonic()
            for hosted in self.open_models():
                if hosted.engine and (hosted.used_at > since or hosted.in_flight):
                    self._runner.perform(hosted.engine.release_memory)

    def forget(self, key: int) -> Hosted | None:
        hosted = self.models.pop(key, None)
        if hosted:
            self._close(hosted)
            for load in self._wanted.pop(hosted, _Demand()).loads:
                load.set_exception(errors.UnavailableError("the model was unloaded while it was loading"))
            self.advance()
        return hosted

    def tidy(self, now: float) -> None:
        """Called about once a second."""
        if not (self._wanted or self._opening):
            self._give_back_loans(now)
            self._adjust_threads(now)
        self._release_memory()
        self.advance()

    @property
    def _is_main(self) -> bool:
        return not self._settings.is_spare

    def _excess(self, added: Sequence[Hosted]) -> int:
        """By how many bytes the budget would be passed if these models were opened too."""
        lent = [self.models.get(key) for key in self._lent if self._is_main]
        taken = filter(None, [*self.open_models(), self._opening, *lent, *added])
        return _cost(taken) - self._settings.memory_budget_bytes

    def _idle(self) -> list[Hosted]:
        return sorted(
            (each for each in self.open_models() if not _is_busy(each)), key=lambda each: each.used_at
        )

    def _make_room(self, added: Sequence[Hosted], one_at_least: bool = False) -> bool:
        """Closes models until `added` fits or none is open. False if a model must have its first run."""
        excess = self._excess(added)
        # Idle models go first. If all are busy, one that has had a run gives way, and queues again.
        for victim in sorted(self.open_models(), key=lambda each: (_is_busy(each), each.used_at)):
            if (excess > 0 or one_at_least) and not (_is_busy(victim) and victim.is_fresh):
                excess, one_at_least = excess - _cost([victim]), False
                self._close(victim)
        return (excess <= 0 and not one_at_least) or not self.open_models()

    def _is_budget_short(self, keys: Sequence[int]) -> bool:
        """For the spare: whether the main worker could lack room while these models are held here."""
        held = filter(None, map(self.models.get, keys))
        return _cost([*self.models.values(), *held]) > self._settings.memory_budget_bytes

    def _give_back_loans(self, now: float) -> None:
        if self._is_main:
            return
        if self._is_budget_short(self._lent):
            for hosted in self._idle():
                if now - hosted.used_at > _SPARE_IDLE_SECONDS:
                    self._close(hosted)
        self._agree_on_loan(self.open_models())

    def _agree_on_loan(self, held: Sequence[Hosted]) -> None:
        """For the spare. The loader tells the main worker, after the closings and before the next opening."""
        keys = sorted({each.hosting.model.key for each in held})
        if keys != self._lent:
            self._lent, must_wait = keys, self._is_budget_short(keys)
            self._release_memory()
            self._loader.submit(lambda: wait([self._supervisor.borrow(keys)], None if must_wait else 0))

    def _adjust_threads(self, now: float) -> None:
        hosted = self.threads.next_to_reopen(now) if self._settings.device.threads > 1 else None
        if hosted and (hosted in self.threads.holders or not self.open_beside(hosted, now)):
            self._close(hosted)
            self.want(hosted)

    def _close(self, hosted: Hosted) -> None:
        if engine := hosted.engine:
            self._dispose(engine)
            hosted.use(None)
            self.threads.holders.discard(hosted)
            if hosted.queue.active and hosted.hosting.model.key in self.models:
                self._wanted.setdefault(hosted, _Demand())

    def _dispose(self, engine: Engine) -> None:
        closed = self._closed = threading.Event()
        # On the device's own thread, behind the runs that still use it.
        self._runner.run(lambda _: engine.close(), {}, lambda _: closed.set())

    def _release_memory(self) -> None:
        """Whatever the loader is given after this finds the closed models' memory free."""
        if closed := self._closed:
            self._closed = None
            self._loader.submit(closed.wait)
            self._loader.submit(host.release_freed_memory)

    def _open(self, hosted: Hosted, copy: Future[Opened] | None) -> None:
        self._opening = hosted
        if not self._is_main:
            self._agree_on_loan([*self.open_models(), hosted])
        elif self._closed:
            self._loader.submit(self._closed.wait)
        now, interval = time.monotonic(), self._settings.profile_interval_seconds
        profile = bool(interval) and (not hosted.sampled_at or now - hosted.sampled_at >= interval)
        device = self._settings.device
        if device.threads > 1 and not self.threads.are_due_to(hosted):
            device = device.with_one_thread()
        self._loader.submit(self._build, hosted, hosted.hosting, device, profile, copy)

    def _build(
        self, hosted: Hosted, hosting: Hosting, device: Device, profile: bool, copy: Future[Opened] | None
    ) -> None:
        """Runs on the loader's thread."""
        put_back = functools.partial(self._supervisor.put_back, hosting.model.key)
        result = open_engine(self._engine_class, hosting, device, profile, lambda: wait([put_back()]))
        self._runner.post(functools.partial(self._opened, hosted, device, result, copy))

    def _opened(
        self,
        hosted: Hosted,
        device: Device,
        result: Engine | errors.OpserveError,
        copy: Future[Opened] | None,
    ) -> None:
        self._opening = None
        if isinstance(result, DeviceFullError) and hosted in self._wanted and self.open_models():
            self._wanted[hosted].found_device_full = True
            self.shrink_arenas()
            demand = None
        else:
            demand = self._wanted.pop(hosted, None)
        loads = [*(demand.loads if demand else ()), *filter(None, [copy])]
        if isinstance(result, errors.OpserveError):
            if demand:
                # The requests are not at fault, whatever is wrong with the model.
                self._failed(hosted, errors.UnavailableError(str(result)))
            if copy:
                log.warning("%s could not be opened again: %s", hosted.hosting.model.title, result)
                hosted.sampled_at = time.monotonic()
                self.threads.forget_runs(hosted)
            for load in loads:
                load.set_exception(result)
        else:
            if demand or hosted.engine:
                self._use(hosted, result, device)
            else:  # Dropped or evicted while it opened.
                self._dispose(result)
            for load in loads:
                load.set_result(result.opened)
        self.advance()

    def _use(self, hosted: Hosted, engine: Engine, device: Device) -> None:
        if hosted.engine:
            self._dispose(hosted.engine)
        hosted.use(engine)
        hosted.used_at = hosted.opened_at = time.monotonic()
        if device.threads > 1:
            self.threads.holders.add(hosted)
        self.after_opening()
