"""Moves array elements at close to the speed of a memory copy."""

import math

import numpy as np

from opserve.runtime.core.tensors import Array

# A piece of work whose source and result both stay in the second-level cache.
_TILE_BYTES = 1 << 18
# numpy's inner loop follows the result's last axis. Up to this length, starting it costs more than it moves.
_SHORT_AXIS = 12
_FEW_ELEMENTS = 1 << 13
# Reads this far apart compete for the same cache sets, so the tile is gathered first.
_ALIASING_STRIDE = 2048


def transposed(array: Array, order: tuple[int, ...]) -> Array:
    """A contiguous copy of `array.transpose(order)`."""
    view = np.ascontiguousarray(array).transpose(order)
    result = np.empty(view.shape, view.dtype)
    if view.size < _FEW_ELEMENTS:
        result[...] = view
        return result
    source = _widened(view.reshape(_merged_shape(view)))
    _copy(result.reshape(-1).view(source.dtype).reshape(source.shape), source)
    return result


def _merged_shape(view: Array) -> list[int]:
    """The fewest axes that walk the same memory in the same order."""
    shape: list[int] = []
    previous_stride = None
    for size, stride in zip(view.shape, view.strides, strict=True):
        if size == 1:
            continue
        if previous_stride == size * stride:
            shape[-1] *= size
        else:
            shape.append(size)
        previous_stride = stride
    return shape


def _widened(view: Array) -> Array:
    """A view whose elements are plain bytes. A last axis that does not move becomes one wide element."""
    if view.ndim > 1 and view.strides[-1] == view.itemsize:
        return view.view(_bytes_type(view.shape[-1] * view.itemsize))[..., 0]
    return view.view(_bytes_type(view.itemsize))


def _bytes_type(size: int) -> str:
    return f"u{size}" if size in (1, 2, 4, 8) else f"V{size}"


def _copy(result: Array, source: Array) -> None:
    if source.nbytes > _TILE_BYTES and source.size > _FEW_ELEMENTS // 8:
        # Halve the axis whose halves lie farthest apart on both sides, so that tiles use whole cache lines.
        axis = max(
            (axis for axis in range(source.ndim) if source.shape[axis] > 1),
            key=lambda axis: min(source.strides[axis], result.strides[axis]) * source.shape[axis],
        )
        half = math.ceil(source.shape[axis] / 2)
        for part in (slice(half), slice(half, None)):
            where = (slice(None),) * axis + (part,)
            _copy(result[where], source[where])
    elif source.shape[-1] <= _SHORT_AXIS:
        for index in range(source.shape[-1]):
            result[..., index] = source[..., index]
    elif source.strides[-1] % _ALIASING_STRIDE == 0:
        result[...] = source.copy(order="K")
    else:
        result[...] = source


def unpacked(packed: Array) -> Array:
    """One byte for each 4-bit value, low nibble first."""
    wide = np.ascontiguousarray(packed).view(np.uint8).astype("<u2")
    wide |= wide << 4
    wide &= 0x0F0F
    return wide.view(packed.dtype)


def packed(values: Array) -> Array:
    """The inverse of `unpacked`."""
    wide = np.ascontiguousarray(values).view("<u2")
    pairs: Array = (wide | wide >> 4).astype(np.uint8)
    return pairs.view(values.dtype)
