"""Derives the steps that turn one layout into another, from shapes alone. Numpy or a graph runs them.

Each layout cuts the named axes into blocks. If the axes are cut wherever either layout cuts them, both
layouts consist of the same pieces, in different orders. So every conversion is: pad, reshape, transpose,
reshape and trim. Steps that change nothing are left out.
"""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import msgspec

from opserve.runtime.core.errors import InvalidError
from opserve.runtime.layouts.axes import UNIT, Layout, LayoutAxis, block_size, outer_axes

# A size that is known only at run time is written as the name of its axis.
Dim = int | str
Dims = tuple[Dim, ...]
# Part of a tensor: (dimension, start, stop) for each dimension that is not taken whole.
Region = tuple[tuple[int, int, int], ...]


class LayoutStep(msgspec.Struct, frozen=True):
    """One step of a conversion. `shape` is the shape of its result."""

    shape: Dims


class Slice(LayoutStep, frozen=True):
    """Keeps the start of each dimension."""


class Pad(LayoutStep, frozen=True):
    """Appends filler to each dimension, and writes it over `blanks`, the source's own padding."""

    blanks: tuple[Region, ...] = ()


class Reshape(LayoutStep, frozen=True):
    pass


class Transpose(LayoutStep, frozen=True):
    order: tuple[int, ...]


class Count(NamedTuple):
    """How many values along an axis are real, and how many the result stores."""

    real: int
    stored: int


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def stored_sizes(layout: Layout, text: str, shape: Dims) -> dict[str, int]:
    """Checks that `shape` fits the layout. Returns the known size of each named axis, padding included."""
    if len(shape) != len(layout):
        raise InvalidError(f"layout {text} has {len(layout)} dimensions, but the shape is {list(shape)}")
    sizes = {}
    for index, (axis, size) in enumerate(zip(layout, shape, strict=True)):
        if axis.extent not in (None, size):
            raise InvalidError(
                f"layout {text} needs size {axis.extent} in dimension {index}, but the shape is {list(shape)}"
            )
        if axis.extent is None and isinstance(size, int):
            sizes[axis.name] = size * axis.stride
    return sizes


def shape_in(layout: Layout, sizes: Mapping[str, int]) -> Dims:
    """The shape that holds axes of these sizes, in whole blocks."""
    return tuple(
        axis.extent or (-(-sizes[axis.name] // axis.stride) if axis.name in sizes else axis.name)
        for axis in layout
    )


def derive(source: Layout, target: Layout, shape: Dims, counts: Mapping[str, Count]) -> list[LayoutStep]:
    """The steps from `source` to `target`.

    `counts` must have every axis that either layout blocks. An axis that it lacks keeps its unknown size.
    """
    clashing = {name for name in counts if not _nested(_cuts(name, source, target))}
    if clashing:
        # Blocks such as 4 and 6 have no common pieces, so those axes are made whole on the way.
        whole = tuple(
            LayoutAxis(axis.name, 1, None) if axis.name in clashing else axis
            for axis in source
            if axis.name not in clashing or axis.extent is None
        )
        held = {
            name: Count(real, real if name in clashing else round_up(real, block_size(whole, name)))
            for name, (real, _) in counts.items()
        }
        middle = shape_in(whole, {name: count.stored for name, count in held.items()})
        return _needed(shape, derive(source, whole, shape, held) + derive(whole, target, middle, counts))

    source = _narrowed(source, target, counts)
    real = {name: count.real for name, count in counts.items()}
    stored = {name: count.stored for name, count in counts.items()}
    working = {name: round_up(size, _cuts(name, source, target)[-1]) for name, size in stored.items()}
    before, after = _pieces(source, target), _pieces(target, source)
    pieces = shape_in(before, working)
    steps: list[LayoutStep] = [
        Slice(shape_in(source, real)),
        Pad(shape_in(source, working), tuple(_blanks(source, counts))),
    ]
    order = tuple(before.index(piece) for piece in after)
    moved = [index for index in order if pieces[index] != 1]
    if moved != sorted(moved):
        steps += [Reshape(pieces), Transpose(shape_in(after, working), order)]
    return _needed(shape, [*steps, Reshape(shape_in(target, working)), Slice(shape_in(target, stored))])


def _cuts(name: str, *layouts: Layout) -> list[int]:
    return sorted({axis.stride for layout in layouts for axis in layout if axis.name == name})


def _nested(cuts: list[int]) -> bool:
    return all(large % small == 0 for small, large in itertools.pairwise(cuts))


def _narrowed(source: Layout, target: Layout, counts: Mapping[str, Count]) -> Layout:
    """Shrinks a block that holds all of its axis, so that padding is dropped before it would be moved."""
    for name, (_, stored) in counts.items():
        block = block_size(source, name)
        if 0 < stored < block and block_size(target, name) == 1:
            narrower = {
                LayoutAxis(name, block, None): LayoutAxis(name, stored, None),
                LayoutAxis(name, 1, block): LayoutAxis(name, 1, stored),
            }
            if narrower.keys() == {axis for axis in source if axis.name == name}:
                source = tuple(narrower.get(axis, axis) for axis in source)
    return source


def _pieces(layout: Layout, other: Layout) -> Layout:
    """`layout`, cut further wherever `other` is."""
    pieces = []
    for axis in layout:
        if axis.name == UNIT:
            continue
        top = axis.extent and axis.stride * axis.extent
        for cut in reversed(_cuts(axis.name, layout, other)):
            if axis.stride <= cut < (top or math.inf):
                pieces.append(LayoutAxis(axis.name, cut, top and top // cut))
                top = cut
    return tuple(pieces)


def _blanks(source: Layout, counts: Mapping[str, Count]) -> Iterator[Region]:
    """The parts of the source's padding that the result would keep. They may hold any values."""
    for name, outer in outer_axes(source).items():
        real, stored = counts.get(name, (0, 0))
        last, used = divmod(real, source[outer].stride)
        if not used or stored == real:
            continue
        within: Region = ((outer, last, last + 1),)
        for index, axis in enumerate(source):
            if axis.name == name and axis.extent and used:
                digit, used = divmod(used, axis.stride)
                yield (*within, (index, digit + bool(used), axis.extent))
                within = (*within, (index, digit, digit + 1))


def _needed(shape: Dims, steps: list[LayoutStep]) -> list[LayoutStep]:
    kept: list[LayoutStep] = []
    for step in steps:
        if isinstance(step, Reshape) and kept and isinstance(kept[-1], Reshape):
            kept.pop()
        resizes = step.shape != (kept[-1].shape if kept else shape)
        if resizes or isinstance(step, Transpose) or (isinstance(step, Pad) and step.blanks):
            kept.append(step)
    return kept
