"""Checks a request's values where an adapted model casts them to a narrower datatype."""

from collections.abc import Sequence

import numpy as np

from opserve.runtime.core.casting import INTEGER_RANGES, narrowed
from opserve.runtime.core.errors import InvalidError
from opserve.runtime.core.tensors import DTYPES, FLOATS, Tensor

_LARGEST = {datatype: highest for datatype, (_, highest) in INTEGER_RANGES.items()} | {
    datatype: int(np.nextafter(*np.array([np.inf, 0], DTYPES[datatype])).item()) for datatype in FLOATS
}


def is_narrowing(source: str, target: str) -> bool:
    """Whether some value of `source` does not fit `target`. A value that a float type only rounds fits."""
    if target in FLOATS:
        return _LARGEST[source] > _LARGEST[target]
    return not np.can_cast(DTYPES[source], DTYPES[target])


def check_fit(tensor: Tensor, datatypes: Sequence[str]) -> None:
    """Refuses an input whose values would not survive the conversion to each of `datatypes` in turn."""
    values = tensor.array().ravel()
    try:
        for datatype in datatypes:
            values = narrowed(tensor.name, datatype, values)
    except InvalidError as error:
        raise InvalidError(f"once converted for the model, {error}") from None
