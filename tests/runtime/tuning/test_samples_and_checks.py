"""The bounds on what a worker keeps of live traffic, and on the time that it spends on live checks."""

from types import SimpleNamespace

import numpy as np
import pytest

from opserve.runtime.core.comparison import Comparison
from opserve.runtime.core.rows import RowPlan
from opserve.runtime.core.tensors import Tensor
from opserve.runtime.worker import checks, samples

PLAN = RowPlan(True, "", {"x": 0}, {"y": 0})


def sampled(arrays):
    kept = samples.Samples(PLAN, is_on=True)
    for array in arrays:
        work = SimpleNamespace(start=0, job=SimpleNamespace(inputs=[Tensor.of("x", array)]))
        kept.take(SimpleNamespace(rows=len(array), pieces=[work]))
    return kept


def test_samples_are_the_latest_distinct_requests():
    kept = sampled(np.float32([[value // 2]]) for value in range(2000))
    assert [each[0].array().item() for each in kept.requests()] == list(range(1000 - 64, 1000))


def test_samples_stay_within_their_bytes():
    kept = sampled(np.full((8, 1 << 20), value, np.uint8) for value in range(12))
    assert {each[0].shape for each in kept.requests()} == {(2, 1 << 20)}
    assert sum(len(each[0].data) for each in kept.requests()) == kept.size_bytes == 16 << 20
    assert not sampled([np.zeros((1, 17 << 20), np.uint8)])

    samples.keep_within_bounds([*[SimpleNamespace(size_bytes=16 << 20)] * 4, kept])
    assert not kept


def off_by(error):
    comparison = Comparison()
    comparison.add({"y": np.ones(4)}, {"y": np.ones(4) + error})
    return comparison


def check_in_turn(live, errors, now=0.0):
    """Makes each check, of 10 ms, as soon as it is due. Returns the time, once they end or show drift."""
    for error in errors:
        now = max(now, live.due_at) + 0.01
        live.note(off_by(error), 0.02, 0.01, now)
        if live.has_drifted(0.02):
            break
    return now


@pytest.mark.parametrize("errors", [[0.01], [0.001, 0.025]])
def test_checks_keep_to_their_share_even_if_many_are_above_the_tolerance(errors):
    live, count = checks.Checks(), 1000
    elapsed = check_in_turn(live, errors * (count // len(errors)))
    assert not live.has_drifted(0.02) and count * 0.01 / elapsed < 0.0215


def test_drift_is_followed_up_at_once_but_one_early_outlier_decides_nothing():
    live = checks.Checks()
    began = check_in_turn(live, [0.05] + [0.005] * 100)
    assert not live.has_drifted(0.02)
    assert check_in_turn(live, [0.025] * 100, began) - began < 1 and live.has_drifted(0.02)
