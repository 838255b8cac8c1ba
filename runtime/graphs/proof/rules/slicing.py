"""Ops that cut, join and pad along given axes."""

from functools import reduce

import numpy as np

from opserve.runtime.graphs.proof.facts import MAX_VALUES, ONE, Axis, Refusal, Shape, TensorFact, known
from opserve.runtime.graphs.proof.rules.arithmetic import with_symbols
from opserve.runtime.graphs.proof.rules.constants import as_size
from opserve.runtime.graphs.proof.sizes import Size, add, clamped, derived, is_natural, varies
from opserve.runtime.graphs.proof.step import LEAK, MICROSOFT, Goal, NodeVisit, match, mix, position, rule

# Exporters write "to the end" as the largest 32-bit or 64-bit integer, or as a round number near it.
_END = 10**9


@rule("Slice")
def slice_of(step: NodeVisit) -> list[TensorFact]:
    tensor = step.tensor(0)
    starts, ends = step.listed("starts", 1) or [], step.listed("ends", 2) or []
    named = step.constants("axes", 3) or range(len(starts))
    strides = step.listed("steps", 4) or [1] * len(starts)
    axes, values = list(tensor.shape), tensor.values
    for name, start, end, stride in zip(named, starts, ends, strides, strict=True):
        index = position(name, len(axes))
        axes[index] = _cut(axes[index], start, end, stride, step.goal)
        if values is not None and isinstance(start, int) and isinstance(end, int) and isinstance(stride, int):
            values = values.take(_picked(values.shape[index], start, end, stride), index)
        else:
            values = None
    return [tensor.moved(tuple(axes)) if values is None else tensor.with_values(values)]


def _picked(size: int, start: int, end: int, stride: int) -> range:
    if stride < 0:
        # Backwards, onnxruntime clamps a start before the beginning and reads the largest end as "all".
        start = max(start, -size)
        end = -size - 1 if end in (2**31 - 1, 2**63 - 1) else end
    return range(size)[start:end:stride]


def _cut(axis: Axis, start: Size, end: Size, stride: Size, goal: Goal) -> Axis:
    size = axis.size
    from_start = start == 0 and stride == 1
    if from_start and (end == size or (isinstance(end, int) and end >= _END)):
        return axis
    if goal.padding and from_start and end == 1 and size == goal.count:
        return Axis(1)
    mix(axis, why="picks rows by their position in the batch")
    if varies(start) or varies(stride):
        raise Refusal(LEAK)
    if from_start and isinstance(size, int) and size > 1 and is_natural(end):
        if varies(end) and not (goal.padding and end == goal.count):
            raise Refusal(LEAK)
        return Axis(clamped(end, size), 1 if varies(end) else None, axis.uniform and not varies(end))
    if isinstance(size, int) and isinstance(start, int) and isinstance(end, int) and isinstance(stride, int):
        return Axis(len(_picked(size, start, end, stride)), uniform=axis.uniform)
    if varies(end):
        raise Refusal(LEAK)
    return Axis(derived("slice", size, start, end, stride), uniform=axis.uniform)


@rule("Split")
def split(step: NodeVisit) -> list[TensorFact]:
    return _split(step, len(step.node.output), step.listed("split", 1))


@rule("SplitToSequence")
def split_to_sequence(step: NodeVisit) -> list[TensorFact]:
    shape = step.tensor(0).shape
    index = step.axis(len(shape), 0)
    size = shape[index].size
    sizes: list[Size] = step.sizes(1) if step.has(1) else [1]
    if not step.has(1) or not step.peek(1).shape:
        (each,) = sizes
        if not isinstance(size, int) or not isinstance(each, int) or size > MAX_VALUES:
            raise Refusal("makes a sequence whose length only a run can tell")
        sizes = [min(each, size - start) for start in range(0, size, each)]
    parts = _split(step, len(sizes), sizes)
    if not step.has(1) and not step.attr("keepdims", 1):
        parts = [part.with_axis(index) for part in parts]
    return [TensorFact(None, items=tuple(parts))]


@rule("SequenceConstruct")
def sequence_construct(step: NodeVisit) -> list[TensorFact]:
    return [TensorFact(None, items=tuple(map(step.tensor, range(len(step.inputs)))))]


@rule("SequenceAt")
def sequence_at(step: NodeVisit) -> list[TensorFact]:
    (index,) = step.constants("position", 1) or []
    return [step.tensor(0).items[index]]


@rule("ConcatFromSequence")
def concat_from_sequence(step: NodeVisit) -> list[Shape]:
    items, stacks = step.tensor(0).items, step.attr("new_axis", 0)
    if any(item.leak for item in items):
        raise Refusal(LEAK)
    index = step.axis(len(items[0].shape) + stacks, 0)
    return [_joined([(*i.shape[:index], *(ONE,) * stacks, *i.shape[index:]) for i in items], index)]


def _split(step: NodeVisit, parts: int, sizes: list[Size] | None) -> list[TensorFact]:
    tensor = step.tensor(0)
    index = step.axis(len(tensor.shape), 0)
    whole = tensor.shape[index]
    mix(whole, why="splits the batch axis")
    if not sizes and isinstance(whole.size, int):
        each = -(-whole.size // parts)
        sizes = [min(each, whole.size - each * part) for part in range(parts)]
    sizes = sizes or [derived("split", whole.size, parts, part) for part in range(parts)]
    numbers = [size for size in sizes if isinstance(size, int)]
    if tensor.values is not None and len(numbers) == parts:
        return [tensor.with_values(part) for part in np.split(tensor.values, np.cumsum(numbers[:-1]), index)]
    return [tensor.with_axis(index, Axis(as_size(size))) for size in sizes]


@rule("Concat")
def concat(step: NodeVisit) -> list[TensorFact]:
    parts = [step.tensor(index) for index in range(len(step.inputs))]
    rank = len(parts[0].shape)
    index = step.axis(rank, 1)
    dtype = next((part.dtype for part in parts if part.dtype is not None), None)
    arrays = [values for part in parts if (values := with_symbols(part).values) is not None]
    if dtype is not None and len(arrays) == len(parts):
        return [known(np.concatenate(arrays, index), dtype)]
    axes = _joined([part.shape for part in parts], index)
    is_index = index == rank - 1 and all(part.shape[-1].size == 1 for part in parts)
    leak = any(part.leak for part in parts)
    if leak and not is_index:
        raise Refusal(LEAK)
    return [TensorFact(axes, leak=leak, columns=tuple(parts) if is_index else ())]


@rule("QLinearConcat", MICROSOFT)
def quantized_concat(step: NodeVisit) -> list[Shape]:
    shapes = [step.axes(index) for index in range(2, len(step.inputs), 3)]
    return [_joined(shapes, step.axis(len(shapes[0]), 1))]


def _joined(shapes: list[Shape], index: int) -> Shape:
    axes = []
    for at, column in enumerate(zip(*shapes, strict=True)):
        if at == index:
            mix(*column, why="joins tensors along the batch axis")
            axes.append(Axis(reduce(add, (axis.size for axis in column))))
        else:
            axes.append(reduce(match, column).bare())
    return tuple(axes)


@rule("Pad")
def pad(step: NodeVisit) -> list[Shape]:
    axes = list(step.axes(0))
    pads = step.listed("pads", 1) or []
    named = step.constants("axes", 3) or range(len(axes))
    for name, before, after in zip(named, pads[: len(named)], pads[len(named) :], strict=True):
        index = position(name, len(axes))
        if before != 0 or after != 0:
            mix(axes[index], why="pads the batch axis")
            if varies(before) or varies(after):
                raise Refusal(LEAK)
            axes[index] = Axis(as_size(add(add(before, after), axes[index].size)))
    return [tuple(axes)]
