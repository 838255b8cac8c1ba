"""Checks that nested JSON lists match a tensor's shape."""

import itertools
import math
import operator

from opserve.runtime.core.errors import InvalidError
from opserve.runtime.core.tensors import MAX_RANK, Shape

NOT_STRUCTURE = bytes(set(range(256)) - set(b"[],"))


def check_nesting(name: str, shape: Shape, structure: bytes, count: int) -> None:
    """Checks `structure`, the data's brackets and commas. Lists of one depth must be equally long."""
    sizes = nested_sizes(name, structure)
    if sizes is None:
        raise _ragged(name, shape)
    if count:
        _check_sizes(name, shape, sizes, count)


def nested_sizes(name: str, structure: bytes) -> list[int] | None:
    """The length of the lists at each depth, or None if they differ. An empty list counts as one value."""
    depth = len(structure) - len(structure.lstrip(b"["))
    if depth > MAX_RANK:
        raise InvalidError(f"input '{name}' is nested {depth} deep; the limit is {MAX_RANK}")
    expected, sizes = b"", []
    for level in range(1, depth + 1):
        length = structure.find(b"]" * level) + level - (depth - level)
        sizes.append(max(1, (length - 1) // (len(expected) + 1)))
        expected = b"[%b%b]" % ((expected + b",") * (sizes[-1] - 1), expected)
    return sizes[::-1] if structure == expected else None


def _check_sizes(name: str, shape: Shape, sizes: list[int], count: int) -> None:
    """Checks the lists' sizes. A list may cover several axes, such as a whole row, but not part of one."""
    if math.prod(sizes) != count:
        raise miscount(name, shape, math.prod(sizes))
    if count and not {*itertools.accumulate(sizes, operator.mul)} <= {
        1,
        *itertools.accumulate(shape, operator.mul),
    }:
        raise InvalidError(f"input '{name}' has shape {list(shape)}, but its data is nested as {sizes}")


def _ragged(name: str, shape: Shape) -> InvalidError:
    return InvalidError(
        f"input '{name}' has shape {list(shape)}, but its data is ragged: nested lists differ in length"
    )


def miscount(name: str, shape: Shape, found: int) -> InvalidError:
    return InvalidError(
        f"input '{name}' has {found} values, but its shape {list(shape)} needs {math.prod(shape)}"
    )
