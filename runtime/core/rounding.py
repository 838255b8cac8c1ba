"""Tells a changed value from one that was only rounded differently."""

import numpy as np

from opserve.runtime.core.tensors import DATATYPES, Array

# As a share of a value plus the output's ordinary magnitude. Batched kernels sum in another order.
_TOLERANCES = {"FP64": 1e-6, "FP32": 1e-3, "FP16": 1e-2, "BF16": 5e-2}
# Values this many times the rest, or the median, no longer count as ordinary.
_OUTLYING = 16.0
# Among honest values, a gap of ratio r above the n smallest has a chance of about r ** -n.
_UNLIKELY = 1e3


def close(expected: Array, actual: Array) -> Array:
    """For each value of two float arrays of one shape: whether it is equal to rounding. NaN equals NaN."""
    tolerance = _TOLERANCES[DATATYPES[expected.dtype]]
    with np.errstate(all="ignore"):
        wanted, got = expected.astype(np.float64), actual.astype(np.float64)
        return np.isclose(got, wanted, tolerance, tolerance * _ordinary_magnitude(wanted), equal_nan=True)


def largest_ordinary(values: Array) -> float:
    """The largest magnitude that is no sentinel, such as the -1e9 of a banned class, however many are."""
    return float(_ordinary_sizes(values).max(initial=0.0))


def _ordinary_magnitude(values: Array) -> float:
    sizes = _ordinary_sizes(values)
    if not sizes.size or sizes[-1] <= 1:
        return float(sizes.max(initial=0.0))
    return float(min(sizes[-1], _OUTLYING * sizes[(sizes.size - 1) // 2]))


def _ordinary_sizes(values: Array) -> Array:
    """The magnitudes of the values that are no sentinels, in ascending order."""
    sizes = np.sort(np.abs(values[np.isfinite(values) & (values != 0)]))
    if not sizes.size or sizes[-1] <= 1:
        return sizes
    # Values near zero are often what is left of a subtraction, and carry the rounding of larger ones.
    sizes = np.maximum(sizes, 1.0)
    for below in np.flatnonzero(sizes[1:] > _OUTLYING * sizes[:-1]) + 1:
        if below * np.log(sizes[below] / sizes[below - 1]) > np.log(_UNLIKELY):
            sizes = sizes[:below]
            break
    # Sentinels beside nothing but zeros are all alike.
    return np.ones(1) if sizes[0] == sizes[-1] and sizes.size < values.size else sizes
