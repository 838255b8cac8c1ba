"""The check of narrowed inputs, for every pair of datatypes, against Python's exact arithmetic."""

import itertools
import math

import numpy as np
import pytest

from opserve.runtime.core.errors import InvalidError
from opserve.runtime.core.narrowing import check_fit, is_narrowing
from opserve.runtime.core.tensors import DTYPES, Tensor

# The least magnitude that each float type rounds to infinity.
OVERFLOWS = {"FP16": 2**16 - 2**4, "BF16": 2**128 - 2**119, "FP32": 2**128 - 2**103, "FP64": 2**1024}
WHOLE = {"BOOL": range(2)}
for bits in (8, 16, 32, 64):
    WHOLE |= {f"UINT{bits}": range(2**bits), f"INT{bits}": range(-(2 ** (bits - 1)), 2 ** (bits - 1))}
EDGES = [
    sign * 2**bits + offset
    for sign in (1, -1)
    for bits in (0, 7, 8, 15, 16, 31, 32, 63, 64)
    for offset in (-1, 0)
]


def samples(datatype):
    if datatype in WHOLE:
        return np.array([each for each in EDGES if each in WHOLE[datatype]], DTYPES[datatype])
    special = [0.5, -0.0, 3.4e38, 1e300, math.inf, -math.inf, math.nan]
    with np.errstate(over="ignore"):
        return np.array([*map(float, EDGES), *special]).astype(DTYPES[datatype])


def fits(value, datatype):
    if datatype in WHOLE:
        return math.isfinite(value) and value == int(value) and int(value) in WHOLE[datatype]
    return not math.isfinite(value) or abs(value) < OVERFLOWS[datatype]


@pytest.mark.parametrize("source", [*WHOLE, *OVERFLOWS])
def test_exactly_the_values_that_do_not_fit_are_refused(source):
    for target, value in itertools.product([*WHOLE, *OVERFLOWS], samples(source)):
        tensor = Tensor.of("x", np.array([0, value, 1], DTYPES[source]))
        if fits(value.item(), target):
            check_fit(tensor, [target])
            continue
        assert is_narrowing(source, target), (target, value)
        with pytest.raises(InvalidError, match=f"input 'x' is {target} and cannot hold"):
            check_fit(tensor, [target])


def test_an_empty_tensor_fits():
    assert check_fit(Tensor.of("x", np.zeros((0, 3))), ["UINT8"]) is None


def test_widening_needs_no_check():
    pairs = [("UINT8", "FP32"), ("INT64", "FP32"), ("INT32", "INT64"), ("BOOL", "INT8"), ("FP16", "BF16")]
    assert not any(itertools.starmap(is_narrowing, pairs))
