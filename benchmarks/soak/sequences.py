"""A stateful sequence, with some steps abandoned on the way."""

import random
import uuid
from collections.abc import Awaitable, Callable

import numpy as np

from benchmarks.soak.calls import Array, Case, Reply, Tally

_MAX_STEPS = 24


async def run_sequence(
    tally: Tally,
    kind: str,
    infer: Callable[[Case], Awaitable[Reply]],
    abandon: Callable[[Case, float], Awaitable[None]],
) -> None:
    """The model keeps two sums. Answered steps add to the first, which must be exact. Abandoned steps add 1
    to the second, and each may be applied once or not at all.
    """
    sequence_id, steps = uuid.uuid4().hex, random.randint(2, _MAX_STEPS)
    total = abandoned = applied = 0

    def is_right(y: Array, _: int) -> bool:
        nonlocal applied
        if y.shape != (1, 2) or y[0, 0] != total + amount or y[0, 1] not in range(applied, abandoned + 1):
            return False
        applied = int(y[0, 1])
        return True

    def step(first: int, second: int, **marks: bool) -> Case:
        return Case(
            "sum", {"x": np.float32([[first, second]])}, is_right, {"sequence_id": sequence_id, **marks}
        )

    for turn in range(steps):
        if total and random.random() < 0.1:
            abandoned += 1
            await abandon(step(0, 1), random.uniform(0, 0.005))
            tally.count(kind, "abandoned")
        amount = random.randint(1, 1000)
        # One sequence in ten is never ended, and is left to expire.
        case = step(
            amount, 0, sequence_start=not total, sequence_end=turn == steps - 1 and random.random() < 0.9
        )
        outcome = await tally.check(kind, case, infer(case))
        if outcome == "right":
            total += amount
        elif outcome != "refused":
            return
