"""Tells a changed answer from one that was only rounded differently."""

from collections.abc import Sequence

import numpy as np

from opserve.runtime.core.tensors import FLOATS, Array, Tensor

# As a share of a value plus the output's ordinary magnitude. Batched kernels sum in another order.
_TOLERANCES = {"FP64": 1e-6, "FP32": 1e-3, "FP16": 1e-2, "BF16": 5e-2}
# Values this many times the rest, or the median, no longer count as ordinary.
_OUTLYING = 16.0
# Among honest values, a gap of ratio r above the n smallest has a chance of about r ** -n.
_UNLIKELY = 1e3


def first_difference(expected: Sequence[Tensor], actual: Sequence[Tensor]) -> str | None:
    """The name of the first output that differs by more than rounding. NaN equals only NaN."""
    for one, other in zip(expected, actual, strict=True):
        if one.shape != other.shape:
            return one.name
        if bytes(one.data) != bytes(other.data) and not (one.datatype in FLOATS and _close(one, other).all()):
            return one.name
    return None


def are_distinct(left: Sequence[Tensor], right: Sequence[Tensor]) -> bool:
    """Whether two answers differ somewhere that neither is NaN."""
    for one, other in zip(left, right, strict=True):
        if one.shape == other.shape and one.datatype in FLOATS:
            if not (_close(one, other) | np.isnan(one.array()) | np.isnan(other.array())).all():
                return True
        elif first_difference([one], [other]):
            return True
    return False


def is_blank(answer: Sequence[Tensor]) -> bool:
    """Whether some output is all NaN, which a wrong run would match as well as a right one."""
    return any(each.datatype in FLOATS and len(each.data) and np.isnan(each.array()).all() for each in answer)


def _close(expected: Tensor, actual: Tensor) -> Array:
    tolerance = _TOLERANCES[expected.datatype]
    with np.errstate(all="ignore"):
        wanted, got = expected.array().astype(np.float64), actual.array().astype(np.float64)
        return np.isclose(got, wanted, tolerance, tolerance * _ordinary_magnitude(wanted), equal_nan=True)


def _ordinary_magnitude(values: Array) -> float:
    """The size of the values that are no sentinels, such as the -1e9 of a banned class, however many are."""
    sizes = np.sort(np.abs(values[np.isfinite(values) & (values != 0)]))
    if not sizes.size or sizes[-1] <= 1:
        return float(sizes.max(initial=0.0))
    # Values near zero are often what is left of a subtraction, and carry the rounding of larger ones.
    sizes = np.maximum(sizes, 1.0)
    for below in np.flatnonzero(sizes[1:] > _OUTLYING * sizes[:-1]) + 1:
        if below * np.log(sizes[below] / sizes[below - 1]) > np.log(_UNLIKELY):
            sizes = sizes[:below]
            break
    # Sentinels beside nothing but zeros are all alike.
    if sizes[0] == sizes[-1] and sizes.size < values.size:
        return 1.0
    return float(min(sizes[-1], _OUTLYING * sizes[(sizes.size - 1) // 2]))
