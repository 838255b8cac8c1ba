"""Which numbers fit which datatype. JSON requests, the Python API and adapted inputs follow these rules."""

import contextvars

import numpy as np

from opserve.runtime.core.errors import InvalidError
from opserve.runtime.core.tensors import DTYPES, Array

# By datatype: the lowest and the highest value.
INTEGER_RANGES = {"BOOL": (0, 1)} | {
    datatype: (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))
    for datatype, dtype in DTYPES.items()
    if dtype.kind in "iu"
}

# Running a cast in this context makes overflow an error, for a fraction of the cost of `np.errstate`.
_raising = contextvars.Context()
_raising.run(np.seterr, over="raise")


def narrowed(name: str, datatype: str, values: Array) -> Array:
    """Casts the flat `values` of input `name`. Floats may be rounded; any other change raises."""
    dtype = DTYPES[datatype]
    if dtype is values.dtype:
        return values
    if datatype in INTEGER_RANGES:
        if values.dtype.kind not in "biu":  # Floats, BF16 among them.
            return _whole(name, datatype, values)
        lowest, highest = INTEGER_RANGES[datatype]
        if len(values) and (int(values.min()) < lowest or int(values.max()) > highest):
            raise misfit(name, datatype, str(values[(values < lowest) | (values > highest)][0]))
        return values.astype(dtype)
    try:
        narrow: Array = _raising.copy().run(values.astype, dtype)
        # A cast to or from BF16, which is not one of numpy's own types, does not report overflow.
        is_reported = datatype != "BF16" and values.dtype.kind in "biuf"
        if is_reported or np.array_equal(np.isfinite(narrow), np.isfinite(values)):
            return narrow
    except FloatingPointError:
        pass
    finite = values[np.isfinite(values)]
    raise misfit(name, datatype, str(finite[np.abs(finite).argmax()]))


def _whole(name: str, datatype: str, floats: Array) -> Array:
    lowest, highest = INTEGER_RANGES[datatype]
    floats = floats.astype(np.float64)
    # One past the highest integer is a power of two, which a float holds exactly.
    fits = (floats == np.trunc(floats)) & (floats >= lowest) & (floats < float(highest + 1))
    if not fits.all():
        raise misfit(name, datatype, str(floats[~fits][0]))
    return floats.astype(DTYPES[datatype])


def misfit(name: str, datatype: str, value: str) -> InvalidError:
    expected = "a number within its range"
    if datatype in INTEGER_RANGES:
        expected = (
            "true or false"
            if datatype == "BOOL"
            else "a whole number from {} to {}".format(*INTEGER_RANGES[datatype])
        )
    return InvalidError(
        f"input '{name}' is {datatype} and cannot hold {value.strip()[:40] or 'an empty list'}; "
        f"expected {expected}"
    )
