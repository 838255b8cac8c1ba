"""Layout names such as NCHWc4, read as lists of named axes."""

import functools
import math
import re
from typing import NamedTuple

from opserve.runtime.core.errors import InvalidError

MAX_AXES = 16
MAX_BLOCK = 1 << 16
UNIT = "1"

_TOKEN = re.compile(r"[A-Z1]|[a-z][1-9][0-9]{0,5}")


class LayoutAxis(NamedTuple):
    """One dimension of a layout: it counts `name` in steps of `stride`.

    `extent` is a block's size, or None for the outer part, whose size depends on the tensor.
    In NCHWc4, C is LayoutAxis("C", 4, None) and c4 is LayoutAxis("C", 1, 4).
    """

    name: str
    stride: int
    extent: int | None


Layout = tuple[LayoutAxis, ...]


@functools.lru_cache(maxsize=256)
def parse_layout(text: str) -> Layout:
    tokens = _TOKEN.findall(text[:128])
    if not tokens or "".join(tokens) != text or len(tokens) > MAX_AXES:
        raise InvalidError(
            f"'{text[:64]}' is not a layout; write up to {MAX_AXES} axes, outermost first: a capital letter "
            "for an axis, 1 for an axis of size one, and a small letter with a size for a block, as in NCHWc4"
        )
    strides: dict[str, int] = {}
    axes: list[LayoutAxis] = []
    for token in reversed(tokens):
        name, block = token[0].upper(), int(token[1:]) if token[1:] else None
        if name == UNIT:
            axes.append(LayoutAxis(UNIT, 1, 1))
            continue
        if tokens.count(name) != 1 or LayoutAxis(name, strides.get(name, 1), None) in axes:
            raise InvalidError(f"layout '{text}' must name the axis {name} once, before any block of it")
        axes.append(LayoutAxis(name, strides.get(name, 1), block))
        strides[name] = strides.get(name, 1) * (block or 1)
    if max(strides.values(), default=1) > MAX_BLOCK:
        raise InvalidError(f"layout '{text}' has a block of more than {MAX_BLOCK} values")
    return tuple(reversed(axes))


def outer_axes(layout: Layout) -> dict[str, int]:
    """For each axis name, the index of its outermost dimension."""
    return {axis.name: index for index, axis in enumerate(layout) if axis.extent is None}


def block_size(layout: Layout, name: str) -> int:
    return math.prod(axis.extent or 1 for axis in layout if axis.name == name)


def parse_pair(source: str, target: str) -> tuple[Layout, Layout]:
    """Two layouts, checked to be of the same tensor."""
    pair = parse_layout(source), parse_layout(target)
    ours, theirs = (outer_axes(layout).keys() for layout in pair)
    if ours != theirs:
        only = (
            f"only {text} has {', '.join(sorted(names))}"
            for text, names in ((source, ours - theirs), (target, theirs - ours))
            if names
        )
        raise InvalidError(
            f"{source} cannot become {target}: both need the same axes, but {' and '.join(only)}"
        )
    return pair
