"""What the proof knows about a tensor.

The proof compares a request run alone with a larger run that holds it, and follows the one count that
differs: the number of rows, or the length when it checks padding. Unless a tensor has a `leak`, its
values in the larger run, cut back along its followed axes, are those of the run alone.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from opserve.runtime.graphs.proof.balls import Ball, Reader
from opserve.runtime.graphs.proof.sizes import Product, Size, derived, varies
from opserve.runtime.graphs.proof.spans import ANY, Span, Type

# Tensors up to this many elements have their values computed.
MAX_VALUES = 1 << 14
# As a tensor's `below`: its values are positions that the mask leaves on.
REAL_LENGTH = derived("real length")


class Refusal(Exception):
    """The proof cannot go on. The message completes a sentence whose subject is the node."""

    node: str | None = None
    op = ""

    def __str__(self) -> str:
        return f"{self.node} {self.args[0]}" if self.node else str(self.args[0])

    def with_cure(self, cures: Mapping[str, str]) -> str:
        return f"{self}; {cures[self.op]}" if self.op in cures else str(self)


class Edge(NamedTuple):
    """A tensor's values at the first position of a length axis, and at those that the mask turns off.

    Both hold whatever the indices along the other axes are.
    """

    first: Span
    added: Span


class Diagonal(NamedTuple):
    """The values where every length axis is at one and the same position, which the mask leaves on.

    They are `offset + slope * position`.
    """

    offset: Span
    slope: int = 0


class Norm(NamedTuple):
    """A limit on the Euclidean length of the vectors along an axis, which counts from the end."""

    axis: int
    limit: float
    # The limit also holds for the sum of absolute values, as that of a softmax does.
    absolute: bool = False


class Moment(NamedTuple):
    """What a tensor is of `source`: a stage on the way to the factor that normalizes it, or a NaN test."""

    stage: str
    source: "Bounds"


@dataclass(frozen=True, slots=True, eq=False)
class Bounds:
    """What the proof of padding knows of a tensor's values, for all inputs.

    Tensors share one such object only if they are equal.
    """

    dtype: Type = None
    span: Span = ANY
    norm: Norm | None = None
    # Holds the vectors along the last axis.
    ball: Ball | None = None
    moment: Moment | None = None
    # Set where the values are stored.
    weight: Reader | None = None


UNBOUNDED = Bounds()


@dataclass(frozen=True, slots=True)
class Axis:
    size: Size
    # Set on a followed axis: index i belongs to row (or position) `i // inner % count`.
    inner: Size | None = None
    # The values do not change along this axis, so it fits any layout of rows.
    uniform: bool = False
    # Each value equals its index along this axis.
    ramp: bool = False
    edge: Edge | None = None

    @property
    def followed(self) -> bool:
        return self.inner is not None

    @property
    def shared(self) -> bool:
        return self.inner is None and not varies(self.size)

    @property
    def alike(self) -> bool:
        return self.inner is None and (self.uniform or self.size == 1)

    def bare(self) -> "Axis":
        """This axis for a tensor of other values, computed in the same way at each index."""
        return Axis(self.size, self.inner, self.uniform) if self.ramp or self.edge else self


Shape: TypeAlias = tuple[Axis, ...]
ONE = Axis(1)


class FlatIndex(NamedTuple):
    """The values `major * stride + minor`, as exporters write `x[i, j]` on a flattened x."""

    major: "TensorFact"
    stride: Size
    minor: "TensorFact | None"


@dataclass(frozen=True, slots=True, eq=False)
class TensorFact:
    # None if even the rank is unknown, which only a tensor equal in both runs may be.
    axes: Shape | None
    # Numbers, or objects (numbers and Products) that stand for numbers of type `dtype`.
    values: NDArray[Any] | None = None
    # None where no rule needed it.
    dtype: np.dtype[Any] | None = None
    # The count or a row's index is in the values: fit for sizes and some lookups, never for data.
    leak: bool = False
    # The value of every element.
    level: float | None = None
    # The values lie in [0, below).
    below: Size | None = None
    # The values count a mask's ones.
    mask_total: bool = False
    flat: FlatIndex | None = None
    # The one-wide tensors that were joined along the last axis to make this one.
    columns: tuple["TensorFact", ...] = ()
    # The tensors of a sequence, which has no axes of its own.
    items: tuple["TensorFact", ...] = ()
    bounds: Bounds = UNBOUNDED
    diagonal: Diagonal | None = None

    @property
    def shared(self) -> bool:
        """Whether the tensor is the same alone and in the larger run."""
        return not self.leak and all(part.shared for part in self.axes or self.items)

    @property
    def shape(self) -> Shape:
        if self.axes is None:
            raise Refusal("reads a tensor of unknown rank")
        return self.axes

    @property
    def numbers(self) -> NDArray[Any] | None:
        return None if self.values is None or self.values.dtype == object else self.values

    @property
    def followed(self) -> int:
        """The number of followed axes."""
        return sum(axis.followed for axis in self.axes or ())

    @property
    def on_diagonal(self) -> Span:
        return self.diagonal.offset if self.diagonal and not self.diagonal.slope else self.bounds.span

    def edge(self, axis: Axis) -> Edge:
        """What is known at the edges of one of this tensor's axes."""
        return axis.edge or Edge(self.bounds.span, self.bounds.span)

    def moved(self, axes: Shape) -> "TensorFact":
        """A tensor of other axes that holds only elements of this one."""
        return TensorFact(axes, None, self.dtype, self.leak, self.level, self.below, self.mask_total)

    def with_values(self, values: Any) -> "TensorFact":
        assert self.dtype is not None
        return known(values, self.dtype)

    def with_axis(self, index: int, *axes: Axis) -> "TensorFact":
        return self.moved((*self.shape[:index], *axes, *self.shape[index + 1 :]))


def known(values: Any, dtype: np.dtype[Any]) -> TensorFact:
    """The tensor with these values, which may be symbolic."""
    array = np.asarray(values)
    if array.dtype == object and any(isinstance(value, Product) for value in array.flat):
        return TensorFact(plain(*array.shape), array, dtype, leak=any(map(varies, array.flat)))
    array = array.astype(dtype, copy=False)
    axes = tuple(Axis(size, uniform=_is_uniform(array, index)) for index, size in enumerate(array.shape))
    level = float(array.flat[0]) if array.size and all(axis.alike for axis in axes) else None
    return TensorFact(axes, array if array.size <= MAX_VALUES else None, dtype, level=level)


def _is_uniform(array: NDArray[Any], axis: int) -> bool:
    if array.shape[axis] < 2 or not array.size:
        return False
    slices = array.swapaxes(0, axis)
    return bool(slices[0].flat[0] == slices[1].flat[0] and (slices == slices[:1]).all())


def plain(*sizes: Size) -> Shape:
    return tuple(Axis(size) for size in sizes)


def bare(shape: Shape) -> Shape:
    return tuple(axis.bare() for axis in shape)


def volume(shape: Sequence[Axis]) -> Size:
    total: Size = 1
    for axis in shape:
        total = total * axis.size
    return total
