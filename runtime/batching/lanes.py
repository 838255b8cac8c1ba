"""What waits in a device's queue: each model has lanes, and each lane holds work that could share a run."""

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

_IDLE_LANES = 256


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
