"""The trial, given plans that the proof would never make, and runs that fail for reasons of their own."""

import numpy as np
import pytest

from opserve.runtime.batching.comparison import first_difference
from opserve.runtime.batching.sampler import Sampler
from opserve.runtime.batching.trial import confirm
from opserve.runtime.core.errors import DeadlineError, InvalidError, UnavailableError
from opserve.runtime.core.rows import PadPlan, RowPlan
from opserve.runtime.core.tensors import Tensor
from tests.models import floats

PLAIN = RowPlan(True, "", {"x": 0}, {"y": 0})
PADDED = RowPlan(True, "", {"x": 0, "mask": 0}, {"y": 0}, None, PadPlan("mask", {"x": 1, "mask": 1}, {}))


def judge(function, plan=PLAIN, length=6):
    def run(feeds):
        with np.errstate(all="ignore"):
            return {"y": function(**feeds)}

    rows = [{"x": floats(1, length, seed=seed), "mask": np.ones((1, length), "f")} for seed in range(3)]
    return confirm(run, plan, [[Tensor.of(name, row[name]) for name in plan.input_axes] for row in rows])


def differs(expected, actual):
    return bool(
        first_difference([Tensor.of("y", np.float32(expected))], [Tensor.of("y", np.float32(actual))])
    )


@pytest.mark.parametrize("sentinel", [-1e4, -1e9, -3e38, -np.inf, np.nan])
@pytest.mark.parametrize("hidden", [1, 50, 98])
def test_sentinels_hide_no_difference_however_many_they_are(sentinel, hidden):
    logits = 3 * floats(100)
    logits[:hidden] += sentinel
    assert not differs(logits, logits * (1 + 1e-6 * floats(100, seed=1)))
    assert differs(logits, logits + 0.1 * (np.arange(100) == 99))


@pytest.mark.parametrize("scale", [1e-6, 1, 1e3, 1e7])
@pytest.mark.parametrize("size", [2, 10, 10_000])
def test_rounding_is_no_difference_at_any_scale(scale, size):
    for seed in range(20):
        values = scale * floats(size, seed=seed)
        assert not differs(values, values + 3e-6 * scale * floats(size, seed=seed + 1))
        assert differs(values, values * 1.05)


@pytest.mark.parametrize("fixed_rows", [None, 2, 8])
@pytest.mark.parametrize("shift", [1, -1])
def test_a_neighbour_with_a_weight_of_zero_is_found(fixed_rows, shift):
    def spills(x):
        neighbours = np.roll(x, shift, 0)
        neighbours[min(shift, 0)] = 0
        return x + 0 * neighbours

    verdict = judge(spills, RowPlan(True, "", {"x": 0}, {"y": 0}, fixed_rows))
    assert not verdict.independent and "NaN" in verdict.reason


@pytest.mark.parametrize("weight", [None, 0])
def test_a_refused_hostile_row_refutes_nothing_and_hides_nothing(weight):
    def refuses_nan(x):
        if np.isnan(x).any():
            raise InvalidError("NaN")
        return x if weight is None else x + weight * x.sum(0)

    assert judge(refuses_nan).independent == (weight is None)


def test_nan_on_both_sides_confirms_nothing():
    assert judge(lambda x: x * np.nan) is None
    # Only rows that were cut short are NaN, alone and padded.
    verdict = judge(lambda x, mask: np.where(mask.sum(1) < 6, np.nan, x.sum(1)), PADDED)
    assert verdict.padding and not verdict.pads


@pytest.mark.parametrize("failing", range(10))
@pytest.mark.parametrize("error", [DeadlineError("slow"), InvalidError("Failed to allocate memory")])
def test_an_interruption_at_any_run_decides_nothing(failing, error):
    runs = iter(range(100))

    def total(x, mask):
        if next(runs) == failing:
            raise error
        return np.where(mask, x, 0).sum(1)

    with pytest.raises((DeadlineError, UnavailableError)):
        judge(total, PADDED)
    assert judge(total, PADDED).pads


def test_padding_is_withdrawn_if_it_is_wrong_and_left_open_if_the_rows_cannot_tell():
    for function in (lambda x, mask: x.mean(1), lambda x, mask: x.sum(1)):
        verdict = judge(function, PADDED)
        assert verdict.independent and verdict.padding is None and "'y'" in verdict.padding_refusal
    assert judge(lambda x, mask: x.sum(1), PADDED, length=1) == PADDED


def test_rows_are_offered_again_after_an_interruption():
    sampler, request = Sampler(PLAIN), [Tensor.of("x", floats(2, 4))]
    rows = sampler.offer(request)
    assert rows and not sampler.offer(request)
    sampler.ask_again()
    assert sampler.offer(request) == rows
