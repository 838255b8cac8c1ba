"""Checks that a request's values survive the conversion to a narrower datatype."""

from collections.abc import Sequence

import numpy as np

from opserve.runtime.core.errors import InvalidError
from opserve.runtime.core.tensors import DTYPES, FLOATS, Array, Tensor

INTEGER_RANGES = {"BOOL": (0, 1)} | {
    datatype: (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))
    for datatype, dtype in DTYPES.items()
    if dtype.kind in "iu"
}
_LARGEST = {datatype: highest for datatype, (_, highest) in INTEGER_RANGES.items()} | {
    datatype: int(np.nextafter(*np.array([np.inf, 0], DTYPES[datatype])).item()) for datatype in FLOATS
}


def describe_values(datatype: str) -> str:
    """What a numeric datatype can hold, worded to follow "expected"."""
    if datatype in FLOATS:
        return "a number within its range"
    if datatype == "BOOL":
        return "true or false"
    return "a whole number from {} to {}".format(*INTEGER_RANGES[datatype])


def is_narrowing(source: str, target: str) -> bool:
    """Whether some value of `source` does not fit `target`. A value that a float type only rounds fits."""
    if target in FLOATS:
        return _LARGEST[source] > _LARGEST[target]
    return not np.can_cast(DTYPES[source], DTYPES[target])


def check_fit(tensor: Tensor, datatypes: Sequence[str]) -> None:
    """Refuses an input whose values would not survive the conversion to each of `datatypes` in turn."""
    values = tensor.array()
    for datatype in datatypes if values.size else ():
        with np.errstate(all="ignore"):
            converted = values.astype(DTYPES[datatype])
            misfits = _misfits(values, converted, datatype)
        if misfits:
            raise InvalidError(
                f"input '{tensor.name}' is converted to {datatype}, which cannot hold {misfits[0]}; "
                f"expected {describe_values(datatype)}"
            )
        values = converted


def _misfits(values: Array, converted: Array, datatype: str) -> list[float]:
    """Some of the values that do not fit; none if all do."""
    if datatype in FLOATS:
        changed = np.isinf(converted) & np.isfinite(values)
    else:
        # Python compares a float with a 64-bit integer exactly, which numpy does not.
        lowest, highest = INTEGER_RANGES[datatype]
        extremes = values.min().item(), values.max().item()
        if beyond := [each for each in extremes if not lowest <= each <= highest]:
            return beyond
        changed = converted.astype(values.dtype) != values
    return list(values[changed][:1].tolist())
