"""Converts an input from the client's layout to the model's, with nodes in the graph."""

from collections.abc import Sequence
from typing import cast

from onnx import TensorShapeProto, ValueInfoProto

from opserve.runtime.core.errors import InvalidError
from opserve.runtime.core.tensors import Array
from opserve.runtime.core.variants import InputSteps
from opserve.runtime.graphs.basics.builder import Builder
from opserve.runtime.graphs.basics.shapes import declared
from opserve.runtime.layouts.axes import Layout, LayoutAxis, block_size, outer_axes, parse_pair
from opserve.runtime.layouts.steps import (
    Count,
    Dims,
    LayoutStep,
    Pad,
    Slice,
    Transpose,
    derive,
    shape_in,
    stored_sizes,
)

# The ops that a conversion is made of.
LAYOUT_OPS = ("Transpose", "Slice", "Pad", "Reshape", "Unsqueeze", "Squeeze")


class Arrangement:
    """Converts one input from the client's layout to the model's, in two halves.

    Between the halves the tensor is *plain*: in the model's axis order, but without blocks. It is
    normalised in that form, because it then holds no padding, which must stay zero.
    """

    def __init__(self, value: ValueInfoProto, steps: InputSteps, channels: int) -> None:
        self._client: Layout = ()
        self._model: Layout = ()
        self._stored: dict[str, int] = {}
        if steps.model_layout:
            self._client, self._model = parse_pair(steps.layout or steps.model_layout, steps.model_layout)
            shape = declared(value).shape
            sizes = [axis.extent or -1 for axis in self._model] if shape is None else shape
            dims = tuple("?" if size < 0 else size for size in sizes)
            self._stored = stored_sizes(self._model, steps.model_layout, dims)
        elif steps.layout or channels > 1:
            raise InvalidError("ONNX declares no layout, so give 'model_layout' (such as NCHW) as well")
        self._real = dict(self._stored)
        if channels > 1:
            self._real["C"] = self._checked_channels(channels)
        self._plain = tuple(LayoutAxis(name, 1, None) for name in outer_axes(self._model))
        for axis in self._client + self._model:
            if axis.stride > 1 and axis.name not in self._stored:
                raise InvalidError(
                    f"the model leaves the size of {axis.name} open, so it cannot be in blocks"
                )

    def _checked_channels(self, channels: int) -> int:
        if "C" not in outer_axes(self._model):
            raise InvalidError("values per channel need a 'model_layout' with the axis C")
        stored = self._stored.setdefault("C", channels)
        if not stored - block_size(self._model, "C") < channels <= stored:
            raise InvalidError(
                f"scale, mean or deviation has {channels} values, but C is {stored} in the model"
            )
        return channels

    def to_plain(self, builder: Builder, tensor: str) -> str:
        return self._convert(builder, tensor, self._client, self._plain, self._real)

    def to_model(self, builder: Builder, tensor: str) -> str:
        return self._convert(builder, tensor, self._plain, self._model, self._stored)

    def _convert(
        self, builder: Builder, tensor: str, source: Layout, target: Layout, to: dict[str, int]
    ) -> str:
        shape = shape_in(source, self._real)
        counts = {name: Count(real, to[name]) for name, real in self._real.items()}
        return _follow(builder, derive(source, target, shape, counts), tensor, shape)

    def along_channels(self, numbers: Array) -> Array:
        if numbers.size == 1:
            return numbers.reshape(())
        return numbers.reshape(-1, *[1] * (len(self._plain) - 1 - outer_axes(self._plain)["C"]))

    def declare(self, value: ValueInfoProto) -> None:
        """Gives the input the client's shape. Variable sizes keep their names."""
        if not self._client:
            return
        old, positions = value.type.tensor_type.shape.dim, outer_axes(self._model)
        shape = TensorShapeProto()
        for size in shape_in(self._client, self._real):
            if isinstance(size, int):
                shape.dim.add(dim_value=size)
            else:
                shape.dim.append(old[positions[size]] if old else TensorShapeProto.Dimension())
        value.type.tensor_type.shape.CopyFrom(shape)


def _follow(builder: Builder, steps: Sequence[LayoutStep], tensor: str, shape: Dims) -> str:
    """Adds the nodes for `steps`. New padding is zero; the steps must drop any padding of the source."""
    for step in steps:
        changed = {
            axis: (cast(int, old), cast(int, new))
            for axis, (old, new) in enumerate(zip(shape, step.shape, strict=False))
            if old != new
        }
        if isinstance(step, Transpose):
            tensor = builder.add("Transpose", tensor, perm=step.order)
        elif isinstance(step, Slice):
            starts, ends = [0] * len(changed), [new for _, new in changed.values()]
            tensor = builder.add_with_lists("Slice", tensor, 10, starts=starts, ends=ends, axes=list(changed))
        elif isinstance(step, Pad):
            pads = [0] * 2 * len(shape)
            for axis, (old, new) in changed.items():
                pads[len(shape) + axis] = new - old
            tensor = builder.add_with_lists("Pad", tensor, 11, pads=pads)
        else:
            tensor = _reshape(builder, tensor, shape, step.shape)
        shape = step.shape
    return tensor


def _reshape(builder: Builder, tensor: str, before: Dims, after: Dims) -> str:
    """Reshape can keep a variable size only at the same axis, so axes of size one first line them up."""
    added: list[int] = []
    dropped: list[int] = []
    sizes: list[int] = []
    for old, new in zip(_fixed_runs(before), _fixed_runs(after), strict=True):
        start, end = len(sizes), len(sizes) + max(len(old), len(new))
        added += range(start + len(old), end)
        dropped += range(start + len(new), end)
        sizes += [*new, *[1] * (len(old) - len(new)), 0]
    if added:
        tensor = builder.add_with_lists("Unsqueeze", tensor, 13, axes=added)
    tensor = builder.add_with_lists("Reshape", tensor, 5, shape=sizes[:-1])
    return builder.add_with_lists("Squeeze", tensor, 13, axes=dropped) if dropped else tensor


def _fixed_runs(shape: Dims) -> list[list[int]]:
    """The known sizes before, between and after the variable ones."""
    runs: list[list[int]] = [[]]
    for size in shape:
        if isinstance(size, int):
            runs[-1].append(size)
        else:
            runs.append([])
    return runs
