"""One device's queue: decides which rows run next. It has no clock, thread or tensor in it."""

from typing import Generic

from opserve.runtime.batching.forming import form_batch, skip_dropped
from opserve.runtime.batching.lanes import Batch, J, Lane, ModelQueue, Work

# Work that has waited this long shares the device with more urgent work instead of yielding to it.
PATIENCE_SECONDS = 2.0


class Scheduler(Generic[J]):
    """Models share the device's time evenly, and the lanes of a model share its part.

    The one that has used the least time goes next. One that was idle starts level with those being served,
    so it neither waits behind a flood nor saves up time.
    """

    def __init__(self) -> None:
        self._active: dict[ModelQueue[J], None] = {}
        self._clock = 0.0

    def __bool__(self) -> bool:
        return bool(self._active)

    def add(self, lane: Lane[J], work: Work[J]) -> None:
        if not lane.waiting:
            self._activate(lane)
        lane.waiting.append(work)

    def retry(self, batch: Batch[J], company: int) -> None:
        """Puts a failed batch back in front, to run in batches of at most `company` pieces."""
        self._activate(batch.lane)
        for work in reversed(batch.pieces):
            work.company = company
            batch.lane.waiting.appendleft(work)

    def next_batch(self, now: float) -> Batch[J] | None:
        """Forms a batch from what waits now. Call it only when the device can take one."""
        models = list(self._active)
        if len(models) > 1:
            models.sort(key=lambda model: model.used_seconds)
        for model in models:
            while not model.policy.paused and (lane := _choose_lane(model, now)):
                batch = form_batch(lane)
                if not lane.waiting:
                    self._deactivate(lane)
                if batch:
                    self._clock, model.lane_clock = model.used_seconds, lane.used_seconds
                    return batch
        return None

    def wake_at(self) -> float | None:
        """When delayed work becomes due, if `next_batch` had nothing."""
        due = (lane.ready_at() for model in self._active if not model.policy.paused for lane in model.active)
        return min(due, default=None)

    def charge(self, batch: Batch[J], seconds: float, succeeded: bool = True) -> None:
        """Accounts for a batch's time on the device."""
        lane = batch.lane
        lane.used_seconds += seconds
        lane.model.used_seconds += seconds
        if succeeded and batch.rows:
            lane.costs.note(batch.rows, batch.length, seconds)

    def prune(self, model: ModelQueue[J]) -> None:
        """Takes dropped work off the front of the lanes, so that a model that nobody waits for is idle."""
        for lane in list(model.active):
            skip_dropped(lane)
            if not lane.waiting:
                self._deactivate(lane)

    def clear(self, model: ModelQueue[J]) -> list[Work[J]]:
        """Takes out everything that a model has waiting."""
        removed: list[Work[J]] = []
        for lane in list(model.active):
            removed += lane.waiting
            lane.waiting.clear()
            self._deactivate(lane)
        return removed

    def _activate(self, lane: Lane[J]) -> None:
        model = lane.model
        if not model.active:
            model.used_seconds = max(model.used_seconds, self._clock)
            self._active[model] = None
        lane.used_seconds = max(lane.used_seconds, model.lane_clock)
        model.active[lane] = None

    def _deactivate(self, lane: Lane[J]) -> None:
        del lane.model.active[lane]
        if not lane.model.active:
            del self._active[lane.model]


def _choose_lane(model: ModelQueue[J], now: float) -> Lane[J] | None:
    ready = list(model.active)
    if model.policy.delay_seconds:
        ready = [lane for lane in ready if lane.ready_at() <= now]
    if len(ready) <= 1:
        return ready[0] if ready else None
    return _most_deserving(ready, now)


def _most_deserving(ready: list[Lane[J]], now: float) -> Lane[J]:
    urgent = min(lane.priority for lane in ready)
    return min(
        (
            lane
            for lane in ready
            if lane.priority == urgent or now - lane.waiting[0].arrived > PATIENCE_SECONDS
        ),
        key=lambda lane: (lane.used_seconds, lane.priority, lane.waiting[0].arrived),
    )
