"""The soak's verdict is worth something only if it notices what goes wrong."""

import asyncio
import os

import numpy as np
import pytest

from benchmarks.soak.calls import Case, Reply, Tally, equals, outcome_of
from benchmarks.soak.resources import Resources
from benchmarks.soak.sequences import run_sequence

Y = np.float32([[1, 2]])
GOOD, BAD = Case("m", {}, equals(Y)), Case("m", {}, (400,))


@pytest.mark.parametrize(
    ("case", "reply", "outcome"),
    [
        (GOOD, Reply(200, y=Y), "right"),
        (GOOD, Reply(200, y=Y + 1), "wrong"),
        (GOOD, Reply(200, y=Y[0]), "wrong"),
        (GOOD, Reply(200, y=Y * np.nan), "wrong"),
        (GOOD, Reply(503, "the queue of device 'cpu' is full"), "refused"),
        (GOOD, Reply(503, "UNAVAILABLE: Socket closed"), "innocent failure"),
        (GOOD, Reply(504), "innocent failure"),
        (BAD, Reply(400), "rejected"),
        (BAD, Reply(500), "wrong"),
        (BAD, Reply(200, y=Y), "wrong"),
    ],
)
def test_outcomes(case, reply, outcome):
    assert outcome_of(case, reply, may_expire=False) == outcome


@pytest.mark.parametrize(("times_applied", "is_wrong"), [(0, False), (1, False), (2, True)])
def test_an_abandoned_step_may_be_applied_once_at_most(times_applied, is_wrong):
    tally, sums = Tally(), {}

    def apply(case, times):
        key = case.parameters["sequence_id"]
        sums[key] = sums.get(key, 0) + times * case.inputs["x"]
        return sums[key]

    async def infer(case):
        return Reply(200, y=apply(case, 1))

    async def abandon(case, _):
        apply(case, times_applied)

    async def run():
        for _ in range(50):
            await run_sequence(tally, "sequences", infer, abandon)

    asyncio.run(run())
    assert tally.counts["sequences"]["abandoned"] and bool(tally.problems()) == is_wrong


def test_a_leak_of_descriptors_is_noticed():
    resources, leaked = Resources(os.getpid()), []
    try:
        for _ in range(100):
            leaked.append(os.open(os.devnull, os.O_RDONLY))
            resources.sample({})
    finally:
        for each in leaked:
            os.close(each)
    assert any("Descriptors of supervisor grew" in each for each in resources.problems())
