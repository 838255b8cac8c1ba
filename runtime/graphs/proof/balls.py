"""Bounds on whole feature vectors.

Element by element, BERT's attention scores could only be bounded far above its mask value of -10000.
But a normalized vector has a known length, and a head's weights can stretch it only so much.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
# Reads a weight anew each time, so that the proof never holds a second copy of the model.
Reader: TypeAlias = Callable[[], Array]

# Wider groups of features get a looser bound, which takes no decomposition.
_MAX_HEAD = 256


@dataclass(frozen=True, eq=False)
class Ball:
    """The vectors `(z * scale) @ matrix + offset`, for all z of length up to 1."""

    scale: Array
    offset: Array
    # How far each feature can be from its offset.
    reach: Array
    # None is the identity.
    matrix: Reader | None = None

    @classmethod
    def of(cls, radius: float, width: int) -> "Ball":
        return cls(np.full(width, radius), np.zeros(width), np.full(width, radius))

    @property
    def magnitude(self) -> float:
        return float((np.abs(self.offset) + self.reach).max())

    @property
    def length(self) -> float:
        reach = np.linalg.norm(self.reach) if self.matrix else self.reach.max()
        return float(reach + np.linalg.norm(self.offset))

    def plus(self, shift: Array) -> "Ball":
        return replace(self, offset=self.offset + shift)

    def times(self, factor: Array) -> "Ball | None":
        if self.matrix and factor.size > 1:
            return None
        return Ball(self.scale * factor, self.offset * factor, self.reach * np.abs(factor), self.matrix)

    def through(self, matrix: Reader) -> "Ball":
        """The vectors after a product with `matrix`."""
        source = Ball.of(self.length, len(self.offset)) if self.matrix else self
        weights = _floats(matrix())
        # The scale is kept out of the narrow type, where its square could overflow.
        peak = np.abs(source.scale).max() or 1.0
        shares = np.square(source.scale / peak).astype(weights.dtype)
        reach = peak * np.sqrt(shares @ np.square(weights), dtype=np.float64)
        return Ball(
            source.scale, (source.offset.astype(weights.dtype) @ weights).astype(float), reach, matrix
        )

    def part(self, start: int, stop: int) -> "Ball":
        kept, matrix = slice(start, stop), self.matrix
        if matrix is None:
            return Ball(self.scale[kept], self.offset[kept], self.reach[kept])
        return Ball(self.scale, self.offset[kept], self.reach[kept], lambda: matrix()[:, kept])

    def head_length(self, width: int) -> float:
        """The greatest length of any of the consecutive groups of `width` features."""
        offsets = np.linalg.norm(self.offset.reshape(-1, width), axis=1)
        reaches = self.reach.reshape(-1, width)
        if self.matrix is None:
            return float((reaches.max(1) + offsets).max())
        # Beyond this reach, the products below could overflow.
        if width > _MAX_HEAD or not reaches.max() < 1e15:
            return float((np.linalg.norm(reaches, axis=1) + offsets).max())
        weights = _floats(self.matrix())
        scaled = weights * self.scale.astype(weights.dtype)[:, None]
        heads = scaled.reshape(len(scaled), -1, width).swapaxes(0, 1)
        stretches = np.sqrt(np.abs(np.linalg.eigvalsh(heads.swapaxes(1, 2) @ heads)[:, -1]))
        return float((stretches + offsets).max())


def longest_row(table: Array) -> float:
    table = _floats(table)
    return float(np.sqrt(np.einsum("ij,ij->i", table, table).max()))


def _floats(array: Array) -> Array:
    return array.astype(np.result_type(array, np.float32), copy=False)
