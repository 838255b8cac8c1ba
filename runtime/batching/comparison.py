"""The questions that a trial asks about two answers. `core/rounding.py` says what counts as equal."""

from collections.abc import Sequence

import numpy as np

from opserve.runtime.core.rounding import close
from opserve.runtime.core.tensors import FLOATS, Array, Tensor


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
    return close(expected.array(), actual.array())
