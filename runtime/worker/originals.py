"""Keeps a version's original at hand while a tuned build serves, to check that build and to stand in for it.

The original is hosted like any model, under the negative of the version's key. So it opens only when it is
needed, and within the memory budget.
"""

import functools
import math
import random
import time
from collections.abc import Callable
from concurrent.futures import Future

import numpy as np
from msgspec.structs import replace

from opserve.runtime.batching import merging
from opserve.runtime.batching.lanes import Batch
from opserve.runtime.core.comparison import Comparison
from opserve.runtime.core.messages import Hosting, Job, Opened, WorkerSettings
from opserve.runtime.core.tensors import Array
from opserve.runtime.engines.session import StopSignal
from opserve.runtime.worker.checks import Checks
from opserve.runtime.worker.hosted import Hosted
from opserve.runtime.worker.residency import Residency
from opserve.runtime.worker.runner import Outcome, Runner
from opserve.runtime.worker.supervisor import SupervisorClient

# A check runs at most this many rows of a request, so that it holds up other callers only briefly.
_CHECKED_ROWS = 4
_RETRY_SECONDS = 1.0
_IDLE_SECONDS = 60.0


class Originals:
    """Every method runs on the worker's loop."""

    def __init__(
        self, settings: WorkerSettings, residency: Residency, runner: Runner, supervisor: SupervisorClient
    ) -> None:
        self._is_accelerator, self._is_spare = settings.device.is_accelerator, settings.is_spare
        self._residency, self._runner, self._supervisor = residency, runner, supervisor
        # By the version's key.
        self._originals: dict[int, Hosted] = {}

    def of(self, hosted: Hosted) -> Hosted:
        """The original of a model whose build is a tuned one. It may be closed."""
        hosting, key = hosted.hosting.original, hosted.hosting.model.key
        assert hosting is not None
        hosting = replace(hosting, model=replace(hosting.model, key=-key))
        if not (original := self._originals.get(key)):
            original = Hosted(hosting, self._is_accelerator)
            original.sampled_at = math.inf  # It is never profiled.
            self._originals[key] = self._residency.models[-key] = original
        elif _settings(original.hosting) != _settings(hosting):
            original.update(hosting)
        return original

    def for_trials(self, hosted: Hosted) -> Hosted:
        """A trial judges the original's plan, and could take a narrower build's rounding for mixed rows."""
        return self.of(hosted) if hosted.checks or hosted.hosting.build.any_batch else hosted

    def note_success(self, hosted: Hosted, batch: Batch[Job], now: float) -> None:
        """Checks a narrower build if that is due, or reports that an original has stood in for its build."""
        hosting = hosted.hosting
        if (checks := hosted.checks) and now >= checks.due_at:
            self._check(hosted, checks, random.choice(batch.pieces).job)
        # The spare runs shadows too, but only the suspects of a crash run alone.
        elif (tuned := hosting.stands_in_for) and (batch.pieces[0].job.alone or not self._is_spare):
            fault = "its worker crashed" if self._is_spare else "it failed a request"
            reason = f"{fault}, and the original answered in its place"
            self._supervisor.distrusted(abs(hosting.model.key), tuned, reason)

    def tidy(self, now: float, drop: Callable[[int], None]) -> None:
        """Drops the originals that no build needs any more, once they have answered their jobs."""
        for key, original in list(self._originals.items()):
            hosted = self._residency.models.get(key)
            is_recent = now - original.used_at < _IDLE_SECONDS
            is_needed = hosted and hosted.hosting.original and (hosted.checks or is_recent)
            if not (is_needed or original.queue.active or original.in_flight):
                del self._originals[key]
                drop(-key)

    def _check(self, hosted: Hosted, checks: Checks, job: Job) -> None:
        """Runs some rows of a job that succeeded on both builds, and compares the answers."""
        original, tuned = self.of(hosted), hosted.engine
        if not (tuned and job.inputs):
            return
        checks.due_at = math.inf
        if not (wide := original.engine):
            is_first = not original.opened_at
            self._residency.want(original).add_done_callback(functools.partial(_opened, checks, is_first))
            return
        feeds = _some_rows(original, job)

        def compare(stop: StopSignal) -> Comparison:
            # An accelerator's outputs may lie in a buffer that the next run overwrites.
            actual = {name: np.array(array) for name, array in tuned.run(feeds, job.outputs, stop).items()}
            comparison = Comparison()
            comparison.add(wide.run(feeds, job.outputs, stop), actual)
            return comparison

        self._runner.run(compare, {}, functools.partial(self._checked, hosted, original, checks))

    def _checked(
        self, hosted: Hosted, original: Hosted, checks: Checks, outcome: Outcome[Comparison]
    ) -> None:
        now = original.used_at = outcome.started + outcome.seconds
        # The builds that are being checked share the time.
        sharers = sum(now - each.used_at < _IDLE_SECONDS for each in self._originals.values())
        seconds, hosting = outcome.seconds * sharers, hosted.hosting
        if not isinstance(outcome.value, Comparison) or hosted.checks is not checks:
            checks.spend(seconds, now)
            return
        tolerance = hosting.tolerance or 0.0
        checks.note(outcome.value, tolerance, seconds, now)
        if checks.has_drifted(tolerance):
            checks.due_at = now + _RETRY_SECONDS
            reason = f"its error on live traffic rose to {checks.pooled.error:.3g}, above {tolerance:g}"
            self._supervisor.distrusted(hosting.model.key, hosting.build, reason)


def _settings(hosting: Hosting) -> object:
    return hosting.model, hosting.stands_in_for


def _opened(checks: Checks, is_first: bool, opening: Future[Opened]) -> None:
    """The first opening is free. Later ones, after the original gave way to other models, are paid for."""
    now = time.monotonic()
    if opening.exception():
        checks.due_at = now + _RETRY_SECONDS
        return
    checks.spend(0 if is_first else opening.result().open_seconds, now)
    # The check comes before the pause, in which the original might be closed again.
    checks.due_at = now


def _some_rows(original: Hosted, job: Job) -> dict[str, Array]:
    """One run's inputs, which the original takes even if its batch size is fixed."""
    plan, policy = original.plan, original.queue.policy
    arrays = {each.name: each.array() for each in job.inputs}
    rows = merging.count_rows(plan, {each.name: each.shape for each in job.inputs})
    if not (rows and policy.split):
        return arrays
    count = min(rows, policy.fixed_rows or _CHECKED_ROWS)
    chosen = merging.take_rows(plan, arrays, random.randint(0, rows - count), count)
    return merging.merge(plan, [chosen], None, policy.fixed_rows or 0)
