"""Decides which builds a worker has open. It opens them on demand, and closes others to keep the budget."""

import functools
import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

from opserve.runtime.core import errors
from opserve.runtime.core.device import Device
from opserve.runtime.core.messages import Hosting, Opened, WorkerSettings
from opserve.runtime.engines.engine import Engine
from opserve.runtime.engines.failures import DeviceFullError
from opserve.runtime.worker.budget import Borrower, cost
from opserve.runtime.worker.hosted import Hosted
from opserve.runtime.worker.loader import EngineLoader
from opserve.runtime.worker.runner import Runner
from opserve.runtime.worker.supervisor import SupervisorClient
from opserve.runtime.worker.threads import Threads

log = logging.getLogger(__name__)


# How long the main worker waits for lent room to come back, before it opens one model regardless.
LOAN_SECONDS = 5.0
# A copy that is opened for profiling or for threads only displaces models that have been idle for this long.
_STALE_SECONDS = 60.0


def _is_busy(hosted: Hosted) -> bool:
    return bool(hosted.queue.active or hosted.in_flight)


@dataclass(slots=True)
class _Demand:
    """A model that is to be opened, for callers of `host` or for the requests in its queue."""

    loads: list[Future[Opened]] = field(default_factory=list)
    # For a swap: the hosting with the new build. It takes effect only once that build is open.
    successor: Hosting | None = None
    # At the last try the budget had room, but the device did not.
    found_device_full: bool = False

    def add_load(self) -> Future[Opened]:
        self.loads.append(load := Future[Opened]())
        load.set_running_or_notify_cancel()  # Whoever waits for the load cannot cancel it.
        return load

    def succeed(self, opened: Opened) -> None:
        for load in self.loads:
            load.set_result(opened)

    def fail(self, error: errors.OpserveError) -> None:
        for load in self.loads:
            load.set_exception(error)


class Residency:
    """Every method runs on the worker's loop. Only one build opens at a time."""

    def __init__(
        self,
        settings: WorkerSettings,
        runner: Runner,
        failed: Callable[[Hosted, errors.OpserveError], None],
        supervisor: SupervisorClient,
    ) -> None:
        self.models: dict[int, Hosted] = {}
        self.threads = Threads()
        self.after_opening: Callable[[], None] = lambda: None
        self._settings, self._runner, self._failed = settings, runner, failed
        self.loader = EngineLoader(runner, supervisor)
        budget_bytes = settings.memory_budget_bytes
        self._borrower = (
            Borrower(self.models, budget_bytes, self.loader, supervisor) if settings.is_spare else None
        )
        self._wanted: dict[Hosted, _Demand] = {}
        self._shrunk_at = 0.0
        self._opening: Hosting | None = None
        # In the main worker: the keys of the models that the spare holds.
        self._lent: Sequence[int] = settings.lent
        self._lent_at = time.monotonic()
        # In the main worker: the spare's requests for room that have not been met yet.
        self._loans: list[Future[None]] = []

    def open_models(self) -> list[Hosted]:
        return [each for each in self.models.values() if each.engine]

    def has_room(self, hosted: Hosted) -> bool:
        """Whether the budget holds this model too, once all those that are wanted have opened."""
        opening = self._opening and self.models.get(self._opening.model.key)
        return self._excess([*self._wanted.keys() - {hosted, opening}, hosted]) <= 0

    def update(self, hosted: Hosted, hosting: Hosting) -> Future[Opened] | None:
        """Applies new settings. For a new build, returns the swap, which ends when that build serves.

        The old build serves until then, and goes on if the new one fails to open. Where the budget cannot
        hold both, the old build closes first and requests wait.
        """
        demand = self._wanted.get(hosted)
        if demand and demand.successor and demand.successor.build != hosting.build:
            del self._wanted[hosted]
            demand.fail(errors.ConflictError("another build was chosen while this one was opening"))
            self._reopen_if_needed(hosted)
        is_new = hosting.build != hosted.hosting.build
        if is_new and self._borrower:
            self._close(hosted)  # The spare has borrowed room for only one build of each model.
        if not (is_new and (hosting.eager or hosted.engine or hosted in self._wanted)):
            hosted.update(hosting)
            self.advance()
            return None
        demand = self._wanted.setdefault(hosted, _Demand())
        demand.successor, swap = hosting, demand.add_load()
        self.advance()
        return swap

    def want(self, hosted: Hosted) -> Future[Opened]:
        """Opens the model as soon as there is room for it."""
        if hosted.engine:
            load = Future[Opened]()
            load.set_result(hosted.engine.opened)
        else:
            load = self._wanted.setdefault(hosted, _Demand()).add_load()
            self.advance()
        return load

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
            self.loader.release_memory()
            while self._loans:
                self.loader.perform(functools.partial(self._loans.pop().set_result, None))
        for hosted, demand in list(self._wanted.items()):
            if not (demand.loads or hosted.queue.active):
                del self._wanted[hosted]
                continue
            is_loan_due = self._lent and time.monotonic() - self._lent_at < LOAN_SECONDS
            has_room = self._make_room([hosted], demand.found_device_full)
            if has_room and not (is_loan_due and self._excess([hosted]) > 0):
                self._open(hosted)
            return

    def open_beside(self, hosted: Hosted, now: float) -> Future[Opened] | None:
        """Opens a fresh copy to take an open model's place, if the budget can hold both."""
        if self._wanted or self._loans or self._opening:
            return None
        stale = [each for each in self._idle() if now - each.used_at > _STALE_SECONDS and each is not hosted]
        if self._excess([hosted]) > cost(each.hosting for each in stale):
            return None
        while self._excess([hosted]) > 0:
            self._close(stale.pop(0))
        self._open(hosted, copy := _Demand())
        return copy.add_load()

    def evict_one_idle(self) -> bool:
        """Closes the model that has been idle longest, if there is one."""
        if idle := self._idle():
            self._close(idle[0])
        return bool(idle)

    def shrink_arenas(self) -> None:
        """Frees working memory on a card, where each model's own arena keeps the size of its largest run."""
        if self._settings.device.is_nvidia:
            since, self._shrunk_at = self._shrunk_at, time.monotonic()
            for hosted in self.open_models():
                if hosted.engine and (hosted.used_at > since or hosted.in_flight):
                    self._runner.perform(hosted.engine.release_memory)

    def forget(self, key: int) -> Hosted | None:
        hosted = self.models.pop(key, None)
        if hosted:
            self._close(hosted)
            gone = errors.UnavailableError("the model was unloaded while it was loading")
            self._wanted.pop(hosted, _Demand()).fail(gone)
            self.advance()
        return hosted

    def tidy(self, now: float) -> None:
        """Called about once a second."""
        if not (self._wanted or self._opening):
            if self._borrower:
                for hosted in self._borrower.to_give_back(self._idle(), now):
                    self._close(hosted)
                self._borrower.announce(self.open_models())
            self._adjust_threads(now)
        self.loader.release_memory()
        self.advance()

    def _to_open(self, hosted: Hosted) -> Hosting:
        demand = self._wanted.get(hosted)
        return demand.successor if demand and demand.successor else hosted.hosting

    def _excess(self, added: Sequence[Hosted]) -> int:
        """By how many bytes the budget would be passed if these models were opened too."""
        held = filter(None, [*self.open_models(), *map(self.models.get, self._lent)])
        coming = filter(None, [self._opening, *map(self._to_open, added)])
        return cost([*(each.hosting for each in held), *coming]) - self._settings.memory_budget_bytes

    def _idle(self) -> list[Hosted]:
        return sorted(
            (each for each in self.open_models() if not _is_busy(each)), key=lambda each: each.used_at
        )

    def _make_room(self, added: Sequence[Hosted], one_at_least: bool = False) -> bool:
        """Closes models until `added` fits or none is open. False if a busy model must first have one run."""
        excess = self._excess(added)
        # Idle models close first, then a build that is being replaced, then busy models, which queue again.
        for victim in sorted(
            self.open_models(), key=lambda each: (1 if each in added else 2 * _is_busy(each), each.used_at)
        ):
            if (excess > 0 or one_at_least) and not (_is_busy(victim) and victim.is_fresh):
                excess, one_at_least = excess - cost([victim.hosting]), False
                self._close(victim)
        return (excess <= 0 and not one_at_least) or not self.open_models()

    def _adjust_threads(self, now: float) -> None:
        hosted = self.threads.next_to_reopen(now) if self._settings.device.threads > 1 else None
        if hosted and (hosted in self.threads.holders or not self.open_beside(hosted, now)):
            self._close(hosted)
            self.want(hosted)

    def _close(self, hosted: Hosted) -> None:
        if engine := hosted.engine:
            self.loader.close(engine)
            hosted.use(None)
            self.threads.holders.discard(hosted)
            self._reopen_if_needed(hosted)

    def _reopen_if_needed(self, hosted: Hosted) -> None:
        if hosted.engine is None and hosted.queue.active and hosted.hosting.model.key in self.models:
            self._wanted.setdefault(hosted, _Demand())

    def _open(self, hosted: Hosted, copy: _Demand | None = None) -> None:
        hosting = self._opening = self._to_open(hosted)
        if self._borrower:
            self._borrower.announce([*self.open_models(), hosted])
        interval = self._settings.profile_interval_seconds
        is_unsampled = not hosted.sampled_at or hosting is not hosted.hosting
        profile = bool(interval) and (is_unsampled or time.monotonic() - hosted.sampled_at >= interval)
        device = self._settings.device
        if device.threads > 1 and not self.threads.are_due_to(hosted):
            device = device.with_one_thread()
        self.loader.open(hosting, device, profile, functools.partial(self._opened, hosted, device, copy))

    def _opened(
        self, hosted: Hosted, device: Device, copy: _Demand | None, result: Engine | errors.OpserveError
    ) -> None:
        hosting, self._opening = self._opening, None
        assert hosting is not None
        is_current = hosting.build == self._to_open(hosted).build
        if not (is_current and (hosted.engine or hosted in self._wanted)):
            # The model was dropped, evicted or given another build while this one opened.
            if isinstance(result, Engine):
                self.loader.close(result)
        elif isinstance(result, Engine):
            self._use(hosted, result, device)
        else:
            self._handle_failure(hosted, result)
        if copy and isinstance(result, Engine):
            copy.succeed(result.opened)
        elif copy and isinstance(result, errors.OpserveError):
            log.warning("%s could not be opened again: %s", hosting.model.title, result)
            hosted.sampled_at = time.monotonic()
            self.threads.forget_runs(hosted)
            copy.fail(result)
        self.advance()

    def _use(self, hosted: Hosted, engine: Engine, device: Device) -> None:
        demand = self._wanted.pop(hosted, _Demand())
        if hosted.engine:
            self.loader.close(hosted.engine)
        if demand.successor:
            hosted.update(demand.successor)
            hosted.sampled_at = 0.0
        hosted.use(engine)
        hosted.used_at = hosted.opened_at = time.monotonic()
        if device.threads > 1:
            self.threads.holders.add(hosted)
        self.after_opening()
        demand.succeed(engine.opened)

    def _handle_failure(self, hosted: Hosted, error: errors.OpserveError) -> None:
        if hosted not in self._wanted:
            return
        if isinstance(error, DeviceFullError) and self.open_models():
            self._wanted[hosted].found_device_full = True
            self.shrink_arenas()
            return
        demand = self._wanted.pop(hosted)
        if demand.successor:
            self._reopen_if_needed(hosted)
        else:
            # The requests are not at fault, whatever is wrong with the model.
            self._failed(hosted, errors.UnavailableError(str(error)))
        demand.fail(error)
