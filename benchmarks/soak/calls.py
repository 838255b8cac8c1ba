"""A request with its expected answer, a reply, and the count of how they compared."""

import re
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]

ANSWER_SECONDS = 60
FAULTS = ("wrong", "unanswered", "innocent failure")
OUTCOMES = ("right", "rejected", "refused", "expired", "abandoned", *FAULTS)
_FAULTS_SHOWN = 3
# Only a 503 for want of room is a refusal. Any other is a failure that the caller did not cause.
_NO_ROOM = re.compile(r"is full|too many large requests")


@dataclass(frozen=True)
class Reply:
    """`status` is HTTP's, also for gRPC. A failure inside a gRPC stream has none."""

    status: int | None
    message: str = ""
    version: int = 0
    y: Array | None = None


class UnansweredError(Exception):
    """No reply came in time, or the connection was lost."""


@dataclass(eq=False)
class Case:
    model: str
    inputs: dict[str, Array]
    # Says whether output `y` is right for the version that answered; or the statuses of a bad request.
    expected: Callable[[Array, int], bool] | tuple[int, ...]
    parameters: dict[str, Any] = field(default_factory=dict)
    # The request as each transport sends it, kept so that the client stays faster than the server.
    encoded: dict[str, bytes] = field(default_factory=dict)


def equals(wanted: Array) -> Callable[[Array, int], bool]:
    def agrees(y: Array, _: int) -> bool:
        is_alike = (y.shape, y.dtype) == (wanted.shape, wanted.dtype)
        return is_alike and (np.array_equal(y, wanted) or np.allclose(y, wanted, 1e-4, 1e-4))

    return agrees


def outcome_of(case: Case, reply: Reply, may_expire: bool) -> str:
    if reply.y is not None:
        return "right" if callable(case.expected) and case.expected(reply.y, reply.version) else "wrong"
    if reply.status in (503, None) and _NO_ROOM.search(reply.message):
        return "refused"
    if reply.status == 504 and may_expire:
        return "expired"
    if isinstance(case.expected, tuple):
        return "rejected" if reply.status in case.expected else "wrong"
    return "innocent failure"


class Tally:
    """Outcomes by kind of traffic. The first few faults of each sort are printed as they happen."""

    def __init__(self) -> None:
        self.counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self.slowest_seconds: defaultdict[str, float] = defaultdict(float)
        self._began = time.monotonic()

    async def check(self, kind: str, case: Case, call: Awaitable[Reply], may_expire: bool = False) -> str:
        """Awaits the reply, and counts and returns the outcome."""
        began = time.monotonic()
        try:
            reply = await call
        except UnansweredError as error:
            return self.count(kind, "unanswered", f"{case.model}: {error}")
        self.slowest_seconds[kind] = max(self.slowest_seconds[kind], time.monotonic() - began)
        outcome = outcome_of(case, reply, may_expire)
        return self.count(kind, outcome, f"{case.model}: {reply}" if outcome in FAULTS else "")

    def count(self, kind: str, outcome: str, detail: str = "") -> str:
        self.counts[kind][outcome] += 1
        if outcome in FAULTS and self.counts[kind][outcome] <= _FAULTS_SHOWN:
            print(
                f"{time.monotonic() - self._began:.0f} s, {kind}, {outcome}: {detail[:400]}", file=sys.stderr
            )
        return outcome

    def problems(self) -> list[str]:
        found = []
        for kind, counts in sorted(self.counts.items()):
            found += [f"{kind}: {counts[fault]:,} {fault}" for fault in FAULTS if counts[fault]]
            if counts["refused"] and not (counts["right"] or counts["rejected"] or counts["expired"]):
                found.append(f"{kind}: every request was refused")
        return found
