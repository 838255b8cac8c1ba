"""One device's queue: decides which rows run next. It has no clock, thread or tensor in it."""

import bisect
import itertools
from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import msgspec

from opserve.runtime.batching.costs import Costs

J = TypeVar("J")

# With no limit set, a batch is sized to hold the device for about this long.
SLICE_SECONDS = 0.05
MAX_ROWS = 4096
# Work that has waited this long shares the device with more urgent work instead of yielding to it.
PATIENCE_SECONDS = 2.0

_IDLE_LANES = 256
_LENGTH_CANDIDATES = 1024
# Beyond its allowance, a batch may hold this much padding for each real position.
_PADDING_SHARE = 0.1
_LEAST_ALLOWANCE = 4


@dataclass(slots=True)
class Policy:
    """A model's rules, read anew for every batch."""

    merge: bool = False
    split: bool = False
    max_rows: int | None = None
    # Every run takes exactly this many rows, so a request is cut wherever that fills one.
    fixed_rows: int | None = None
    delay_seconds: float = 0.0
    # What a new lane assumes for its first batch.
    first_rows: int = 8
    # Where only some sizes run well, a limit that is not set is one of them.
    sizes: tuple[int, ...] = ()
    paused: bool = False


class Work(msgspec.Struct, Generic[J], eq=False, gc=False):
    """Rows `start` to `start + rows` of a job. `length` is what padding would have to even out."""

    job: J
    rows: int
    arrived: float
    length: int = 1
    start: int = 0
    # The most pieces of work, this one included, that its batch may hold.
    company: int = MAX_ROWS
    is_cut: bool = False
    dropped: bool = False
    # Of a trimmed job: the length of each of its rows. Rows run in this order, the longest first.
    row_lengths: Sequence[int] = ()


@dataclass(slots=True, eq=False)
class Lane(Generic[J]):
    """Work that could share a run. Work in a lane that is not `divisible` runs whole and alone."""

    model: "ModelQueue[J]"
    priority: float
    divisible: bool
    padded: bool
    waiting: deque[Work[J]] = field(default_factory=deque)
    used_seconds: float = 0.0
    costs: Costs = field(default_factory=Costs)

    def row_limit(self, length: int = 1) -> int:
        policy, costs = self.model.policy, self.costs
        if limit := policy.max_rows or policy.fixed_rows:
            return min(limit, policy.fixed_rows or limit)
        # A model whose every run outlasts the slice must still get the chance to show that rows are cheap.
        seconds = max(SLICE_SECONDS, 2.2 * costs.one_row_seconds)
        rows = int(seconds / (costs.unit_seconds * length)) if costs.unit_seconds else policy.first_rows
        if costs.most_units:
            rows = min(rows, costs.most_units // length)
        rows = max(1, min(MAX_ROWS, rows))
        return policy.sizes[bisect.bisect_right(policy.sizes, rows) - 1] if policy.sizes else rows

    def ready_at(self) -> float:
        """When a batch should start: at once, unless a delay is set and the batch could still grow."""
        policy, head = self.model.policy, self.waiting[0]
        if not (policy.delay_seconds and policy.merge and self.divisible) or head.company < MAX_ROWS:
            return 0.0
        limit = self.row_limit(head.length)
        totals = itertools.accumulate(work.rows for work in self.waiting if not work.dropped)
        return 0.0 if any(rows >= limit for rows in totals) else head.arrived + policy.delay_seconds


@dataclass(slots=True, eq=False)
class ModelQueue(Generic[J]):
    policy: Policy = field(default_factory=Policy)
    lanes: dict[Hashable, Lane[J]] = field(default_factory=dict)
    active: dict[Lane[J], None] = field(default_factory=dict)
    used_seconds: float = 0.0
    lane_clock: float = 0.0

    def lane(self, key: Hashable, priority: float, divisible: bool, padded: bool = False) -> Lane[J]:
        """The lane for `key`. A lower `priority` is more urgent."""
        lane = self.lanes.get(key)
        if lane is None:
            if len(self.lanes) >= 2 * len(self.active) + _IDLE_LANES:
                self.lanes = {known: lane for known, lane in self.lanes.items() if lane.waiting}
            lane = self.lanes[key] = Lane(self, priority, divisible, padded)
        return lane


class Batch(msgspec.Struct, Generic[J], eq=False):
    lane: Lane[J]
    pieces: list[Work[J]]
    rows: int
    length: int


class Scheduler(Generic[J]):
    """Models share the device's time evenly, and the lanes of a model share its part.

    Whoever has used the least goes next. One that was idle starts level with those being served,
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
        """Puts a failed batch back in front, to run in smaller company until the culprit is alone."""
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
                batch = _take(lane)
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
            _skip_dropped(lane)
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


def _skip_dropped(lane: Lane[J]) -> None:
    while lane.waiting and lane.waiting[0].dropped:
        lane.waiting.popleft()


def _take(lane: Lane[J]) -> Batch[J] | None:
    waiting, policy = lane.waiting, lane.model.policy
    if waiting[0].dropped:
        _skip_dropped(lane)
        if not waiting:
            return None
    head = waiting[0]
    if head.rows == 1 and len(waiting) == 1:
        return Batch(lane, [waiting.pop()], 1, head.length)
    limit = lane.row_limit(head.length)
    # Work that was already cut can only go on in pieces.
    may_cut = lane.divisible and (policy.split or head.is_cut)
    rows = min(head.rows, limit) if may_cut else head.rows
    padding = 0
    if may_cut and head.row_lengths:
        rows, padding = _leading_rows(head, head.length, rows, _padding_allowance(lane, head.length))
    length = head.length
    batch = Batch(lane, [_cut(head, rows) if rows < head.rows else waiting.popleft()], rows, length)
    if waiting and rows < limit and lane.divisible and policy.merge and head.company > 1:
        if lane.padded:
            _add_similar_lengths(batch, padding)
        else:
            _add_in_order(batch, limit)
    return batch


def _cut(work: Work[J], rows: int) -> Work[J]:
    piece = Work(
        work.job, rows, work.arrived, work.length, work.start, work.company, True, False, work.row_lengths
    )
    work.is_cut = True
    work.start += rows
    work.rows -= rows
    if work.row_lengths:
        work.length = work.row_lengths[work.start]
    return piece


def _add_in_order(batch: Batch[J], limit: int) -> None:
    waiting, pieces, rows = batch.lane.waiting, batch.pieces, batch.rows
    company = pieces[0].company
    while waiting and rows < limit and len(pieces) < company:
        work = waiting[0]
        if work.company != company:
            break
        if work.dropped:
            waiting.popleft()
        elif rows + work.rows <= limit:
            pieces.append(waiting.popleft())
            rows += work.rows
        else:
            if batch.lane.model.policy.fixed_rows:
                pieces.append(_cut(work, limit - rows))
                rows = limit
            break
    batch.rows = rows


def _padding_allowance(lane: Lane[J], length: int) -> float:
    """How many positions of padding a batch may hold: they should cost less than another run would."""
    overhead = lane.costs.overhead_units
    return length / 2 if overhead is None else max(overhead, _LEAST_ALLOWANCE)


def _leading_rows(work: Work[J], length: int, most_rows: int, allowance: float) -> tuple[int, int]:
    """How many of a trimmed job's next rows can be padded to `length`, and the padding that this takes."""
    rows = padding = 0
    for row_length in work.row_lengths[work.start : work.start + min(most_rows, work.rows)]:
        allowance += _PADDING_SHARE * row_length
        if padding + length - row_length > allowance:
            break
        rows, padding = rows + 1, padding + length - row_length
    return rows, padding


def _add_similar_lengths(batch: Batch[J], padding: int) -> None:
    """Adds the work nearest in length, within the allowance. The batch holds `padding` positions so far."""
    lane, head = batch.lane, batch.pieces[0]
    allowance, limit = _padding_allowance(lane, head.length), lane.row_limit(head.length)
    candidates = [lane.waiting.popleft() for _ in range(min(len(lane.waiting), _LENGTH_CANDIDATES))]
    for work in sorted(candidates, key=lambda work: abs(work.length - head.length)):
        if work.dropped or work.company != head.company or work.job is head.job:
            continue
        length = max(batch.length, work.length)
        limit_then = limit if length == batch.length else min(limit, lane.row_limit(length))
        real = batch.rows * batch.length - padding
        left = allowance + _PADDING_SHARE * real - (batch.rows * length - real)
        if work.row_lengths and work.rows > 1:
            rows, added = _leading_rows(work, length, max(0, limit_then - batch.rows), left)
        else:
            rows, added = work.rows, work.rows * (length - work.length)
        if not rows or added > left + _PADDING_SHARE * (rows * length - added):
            continue
        if batch.rows + rows > limit_then or len(batch.pieces) >= head.company:
            break
        padding = batch.rows * length - real + added
        batch.pieces.append(_cut(work, rows) if rows < work.rows else work)
        batch.rows, batch.length, limit = batch.rows + rows, length, limit_then
    taken = set(batch.pieces)
    lane.waiting.extendleft(work for work in reversed(candidates) if work not in taken and not work.dropped)
