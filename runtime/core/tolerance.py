"""A tolerance is the relative error that a faster build may have. 0 means equal to rounding."""

import math

from opserve.runtime.core.errors import InvalidError


def checked_tolerance(tolerance: object) -> float:
    if isinstance(tolerance, bool) or not (isinstance(tolerance, int | float) and 0 <= tolerance < math.inf):
        raise InvalidError(
            f"the tolerance is {tolerance!r}; expected a number that is 0 or more, such as 0.02"
        )
    return float(tolerance)
