"""Converts arrays between layouts. Imports neither onnx nor onnxruntime."""

import functools
import math
import re
import time
from collections.abc import Callable, Mapping
from typing import Annotated, Any, NamedTuple, cast

import msgspec
import numpy as np

from opserve.runtime.core.conversions import Conversion
from opserve.runtime.core.errors import InvalidError, TooLargeError
from opserve.runtime.core.tensors import DATATYPES, FLOATS, Array, Shape
from opserve.runtime.layouts import moves
from opserve.runtime.layouts.axes import MAX_BLOCK, Layout, LayoutAxis, block_size, outer_axes, parse_pair
from opserve.runtime.layouts.steps import (
    Count,
    LayoutStep,
    Pad,
    Reshape,
    Slice,
    Transpose,
    derive,
    round_up,
    stored_sizes,
)

MAX_RESULT_BYTES = 2 << 30

_Positive = Annotated[int, msgspec.Meta(ge=1)]
_ALIGNMENT = re.compile(r"\s*(?:([A-Z])\s*[=:]\s*)?([0-9]{1,9})\s*")


class _Parameters(msgspec.Struct, rename={"source": "from", "target": "to"}):
    source: str
    target: str
    channels: _Positive | None = None
    filters: _Positive | None = None
    bits: _Positive | None = None
    zero_point: int | float | None = None
    align: int | str | dict[str, int] | None = None


class Unpack(LayoutStep, frozen=True):
    """Gives each 4-bit value a byte of its own."""


class Pack(LayoutStep, frozen=True):
    """Puts 4-bit values back two to a byte."""


class _Plan(NamedTuple):
    steps: tuple[LayoutStep, ...]
    filler: Array


def parse_conversion(parameters: Mapping[str, Any]) -> Conversion:
    """Reads a reformat request's parameters, ignoring those that are not its own."""
    try:
        given = msgspec.convert(dict(parameters), _Parameters)
    except msgspec.ValidationError as error:
        raise InvalidError(
            f"the parameters do not describe a conversion ({error}); give the layouts 'from' and 'to', "
            "and if needed 'channels', 'filters', 'bits', 'zero_point' and 'align'"
        ) from None
    _, target = parse_pair(given.source, given.target)
    align = _parse_align(given.align, "K" if "K" in outer_axes(target) else "C")
    zero_point = given.zero_point or 0
    return Conversion(
        given.source, given.target, given.channels, given.bits, zero_point, align, given.filters
    )


def _parse_align(align: int | str | dict[str, int] | None, usual_axis: str) -> tuple[tuple[str, int], ...]:
    multiples = {usual_axis: align} if isinstance(align, int) else align or {}
    if isinstance(multiples, str):
        found = [_ALIGNMENT.fullmatch(part) for part in multiples.split(",", 32)]
        if not all(found):
            raise InvalidError(f"'align' is '{multiples[:64]}'; expected a number, or a form like 'K=64,C=8'")
        multiples = {match[1] or usual_axis: int(match[2]) for match in found if match}
    for multiple in multiples.values():
        if not 1 <= multiple <= MAX_BLOCK:
            raise InvalidError(f"'align' is {multiple}; expected a multiple from 1 to {MAX_BLOCK}")
    return tuple(sorted(multiples.items()))


def convert(
    array: Array, conversion: Conversion, record: Callable[[str, float], None] | None = None
) -> Array:
    """A contiguous array in the target layout, sharing memory with `array` if nothing had to move.

    `record` gets the op name and the seconds of each step as it ends.
    """
    steps, filler = _plan(conversion, array.shape, array.dtype)
    for step in steps:
        began = time.perf_counter()
        array = _apply(step, array, filler)
        if step is steps[-1]:
            array = np.ascontiguousarray(array)
        if record:
            record(type(step).__name__, time.perf_counter() - began)
    return np.ascontiguousarray(array)


def _apply(step: LayoutStep, array: Array, filler: Array) -> Array:
    shape = cast(Shape, step.shape)
    match step:
        case Reshape():
            return array.reshape(shape)
        case Slice():
            return array[tuple(map(slice, shape))]
        case Transpose():
            return moves.transposed(array, step.order)
        case Pad():
            result = np.empty(shape, array.dtype)
            result[tuple(map(slice, array.shape))] = array
            ends = [((index, size, shape[index]),) for index, size in enumerate(array.shape)]
            for region in (*ends, *step.blanks):
                where = [slice(None)] * array.ndim
                for index, start, stop in region:
                    where[index] = slice(start, stop)
                result[tuple(where)] = filler
            return result
        case Unpack():
            return moves.unpacked(array)
        case _:
            return moves.packed(array)


@functools.lru_cache(maxsize=512)
def _plan(conversion: Conversion, shape: Shape, dtype: np.dtype[Any]) -> _Plan:
    source, target = parse_pair(conversion.source, conversion.target)
    filler = _filler(conversion, dtype)
    if conversion.bits == 4:
        plan = _plan_packed(conversion, source, target, shape, filler)
    else:
        counts = _counts(conversion, source, target, shape)
        plan = _Plan(tuple(derive(source, target, shape, counts)), filler)
    for step in plan.steps:
        size = math.prod(size or 1 for size in cast(Shape, step.shape)) * dtype.itemsize
        if size > MAX_RESULT_BYTES:
            raise TooLargeError(
                f"converting shape {list(shape)} to {conversion.target} needs a tensor of {size} bytes; "
                f"the limit is {MAX_RESULT_BYTES}"
            )
    return plan


def _filler(conversion: Conversion, dtype: np.dtype[Any]) -> Array:
    datatype, value = DATATYPES.get(dtype, "BYTES"), conversion.zero_point
    if datatype == "BYTES":
        raise InvalidError("layouts apply to numeric tensors, not to BYTES")
    widths = (4, 8) if datatype in ("INT8", "UINT8") else (8 * dtype.itemsize,)
    if conversion.bits not in (None, *widths):
        raise InvalidError(
            f"'bits' is {conversion.bits}, but the tensor is {datatype}; "
            "the only packed form is 4 bits, two to a byte of UINT8 or INT8"
        )
    if datatype in FLOATS:
        with np.errstate(over="ignore"):
            fits = abs(value) < 1e308 and bool(np.isfinite(np.array(float(value), dtype)))
    else:
        span = 2 if datatype == "BOOL" else 1 << (conversion.bits or widths[-1])
        lowest = -span // 2 if dtype.kind == "i" else 0
        fits = lowest <= value < lowest + span and value == int(value)
    if not fits:
        kind = f"4-bit {datatype}" if conversion.bits == 4 else datatype
        raise InvalidError(f"'zero_point' is {value}, which {kind} cannot hold")
    return np.array(float(value) if datatype in FLOATS else int(value), dtype)


def _counts(conversion: Conversion, source: Layout, target: Layout, shape: Shape) -> dict[str, Count]:
    sizes = stored_sizes(source, conversion.source, shape)
    for parameter, name, real in (
        ("channels", "C", conversion.channels),
        ("filters", "K", conversion.filters),
    ):
        if real is not None and real > sizes.get(name, 0):
            raise InvalidError(
                f"'{parameter}' is {real}, but {conversion.source} of shape {list(shape)} "
                f"holds {sizes.get(name, 'none')} along {name}"
            )
        if real is not None:
            sizes[name] = real
    align = dict(conversion.align)
    if unknown := align.keys() - sizes.keys():
        raise InvalidError(f"'align' names the axis {min(unknown)[:64]}, which {conversion.target} lacks")
    return {
        name: Count(size, round_up(size, math.lcm(block_size(target, name), align.get(name, 1))))
        for name, size in sizes.items()
    }


def _plan_packed(
    conversion: Conversion, source: Layout, target: Layout, shape: Shape, filler: Array
) -> _Plan:
    values = (*shape[:-1], 2 * shape[-1]) if shape else ()
    try:
        counts = _counts(conversion, source, target, values)
    except InvalidError as error:
        raise InvalidError(
            f"{error} (counting two 4-bit values for each byte of the last dimension)"
        ) from None
    last = target[-1]
    real, stored = counts.get(last.name, (1, 1))
    if last.extent is None and last.name in "CK":
        # Only C and K may gain a value, since 'channels' and 'filters' can trim it on the way back.
        stored = stored if stored % 2 == 0 else stored + dict(conversion.align).get(last.name, 1)
        counts[last.name] = Count(real, stored)
    if (last.extent or stored) % 2:
        raise InvalidError(
            f"{conversion.target} would end in a dimension of {last.extent or stored}, but 4-bit values "
            "are packed in pairs along it; choose a layout that ends in an even size, or give 'align'"
        )
    nibble = filler & 0x0F
    if source[-1].name == last.name and real % 2 == 0:
        # Every pair stays together, so whole bytes can move.
        counts[last.name] = Count(real // 2, stored // 2)
        steps = derive(_in_pairs(source), _in_pairs(target), shape, counts)
        return _Plan(tuple(steps), nibble | nibble << 4)
    steps = [Unpack(values), *derive(source, target, values, counts)]
    result = cast(Shape, steps[-1].shape)
    return _Plan((*steps, Pack((*result[:-1], result[-1] // 2))), nibble)


def _in_pairs(layout: Layout) -> Layout:
    """The layout of the bytes, when values are paired along the last axis."""
    *rest, last = layout
    outer = (axis._replace(stride=axis.stride // 2) if axis.name == last.name else axis for axis in rest)
    return (*outer, LayoutAxis(last.name, 1, last.extent and last.extent // 2))
