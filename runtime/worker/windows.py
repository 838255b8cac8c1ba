"""A worker's profile windows: opens fresh ones, harvests those that are complete, and bounds their number."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass

from opserve.runtime.core.build import Build
from opserve.runtime.core.messages import Opened, WorkerSettings
from opserve.runtime.core.traces import RunTrace
from opserve.runtime.worker.hosted import Hosted
from opserve.runtime.worker.residency import Residency
from opserve.runtime.worker.runner import Outcome, Runner

# A window holds two descriptors for as long as it waits for requests.
MAX_WINDOWS = 32
# Opening and harvesting windows may take this share of a device's time.
_TIME_SHARE = 0.01
_BUSY_SECONDS = 5.0


@dataclass(slots=True)
class _TimeBudget:
    """How much of a device's time may go to windows. A model's first window is free."""

    interval_seconds: float
    _free_at: float = 0.0

    def spend(self, seconds: float, now: float) -> None:
        # Debt is capped, so that opening hundreds of models at start does not put off sampling for hours.
        self._free_at = min(max(self._free_at, now) + seconds / _TIME_SHARE, now + 10 * 60)

    def is_due(self, sampled_at: float, used_at: float, now: float) -> bool:
        """Whether a model, last sampled and used at these moments, should get a new window."""
        return (
            now >= self._free_at
            and now - sampled_at >= self.interval_seconds
            and sampled_at < used_at > now - _BUSY_SECONDS
        )


class Windows:
    """Methods run on the worker's loop. `profiled` gets a model's key, build and runs, on any thread."""

    def __init__(
        self,
        settings: WorkerSettings,
        residency: Residency,
        runner: Runner,
        profiled: Callable[[int, Build, list[RunTrace]], None],
    ) -> None:
        self._residency, self._runner, self._profiled = residency, runner, profiled
        self._budget = _TimeBudget(settings.profile_interval_seconds)
        self._is_accelerator = settings.device.is_accelerator
        residency.after_opening = self._end_surplus

    def harvest_if_complete(self, hosted: Hosted, now: float) -> None:
        if hosted.engine and hosted.engine.window and hosted.engine.window.is_complete(now):
            hosted.sampled_at = now
            self._harvest(hosted)

    def tidy(self, now: float) -> None:
        """Harvests, then opens a window for the busy model whose samples are oldest, if there is room."""
        for hosted in self._with_window():
            self.harvest_if_complete(hosted, now)
        if not self._budget.interval_seconds:
            return
        due = [each for each in self._residency.open_models() if self._is_due(each, now)]
        for hosted in sorted(due, key=lambda each: each.sampled_at):
            if reopening := self._residency.open_beside(hosted, now):
                reopening.add_done_callback(self._account_for_opening)
                return

    def _is_due(self, hosted: Hosted, now: float) -> bool:
        if hosted.is_fresh or (hosted.engine and hosted.engine.window):
            return False
        # An accelerator's sessions are slow to open, so a model there is sampled once.
        if self._is_accelerator and hosted.sampled_at:
            return False
        return self._budget.is_due(hosted.sampled_at, hosted.used_at, now)

    def _with_window(self) -> list[Hosted]:
        return [each for each in self._residency.open_models() if each.engine and each.engine.window]

    def _end_surplus(self) -> None:
        """The models that have been idle longest lose their windows, and get new ones when they are busy."""
        for hosted in sorted(self._with_window(), key=lambda each: each.used_at)[:-MAX_WINDOWS]:
            self._harvest(hosted)

    def _harvest(self, hosted: Hosted) -> None:
        engine, hosting = hosted.engine, hosted.hosting

        def harvest(_: object) -> None:
            if engine and engine.window and (runs := engine.harvest()):
                self._profiled(hosting.model.key, hosting.build, runs)

        def account(outcome: Outcome[None]) -> None:
            if hosted.sampled_at:  # An unused window must not put off the sampling of busy models.
                self._budget.spend(outcome.seconds, time.monotonic())

        self._runner.run(harvest, {}, account)

    def _account_for_opening(self, reopening: Future[Opened]) -> None:
        if not reopening.exception():
            opened = reopening.result()
            self._budget.spend(opened.open_seconds + opened.warm_up_seconds, time.monotonic())
