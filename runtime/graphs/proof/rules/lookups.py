"""Ops that read or write at indices given by a tensor."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from opserve.runtime.graphs.proof.facts import (
    REAL_LENGTH,
    Axis,
    FlatIndex,
    Refusal,
    Shape,
    TensorFact,
    bare,
    plain,
)
from opserve.runtime.graphs.proof.rules.constants import as_size
from opserve.runtime.graphs.proof.rules.layout import reshaped
from opserve.runtime.graphs.proof.sizes import Size, divide, fresh, varies
from opserve.runtime.graphs.proof.step import (
    LEAK,
    MAX_RANK,
    MICROSOFT,
    Goal,
    NodeVisit,
    broadcast,
    match,
    mix,
    mixed,
    rule,
    widen,
)

_PICKS_ROWS = "picks rows by their position in the batch"


@rule("Gather")
def gather(step: NodeVisit) -> list[TensorFact]:
    table, indices = step.tensor(0), step.tensor(1)
    index = step.axis(len(table.shape), 0)
    axis = table.shape[index]
    if table.values is not None and indices.numbers is not None:
        return [table.with_values(table.values.take(indices.numbers, index))]
    if step.goal.padding and axis.size == step.goal.count and indices.level == 0 and indices.shared:
        return [table.with_axis(index, *bare(indices.shape))]
    if not axis.shared and (flat := indices.flat or _unflattened(indices, axis)) is not None:
        return [table.with_axis(index, *widen(_flat_lookup(axis, flat, step.goal), len(indices.shape)))]
    return [table.with_axis(index, *_lookup([axis], [indices]))]


def _unflattened(indices: TensorFact, axis: Axis) -> FlatIndex | None:
    """Constant indices into an axis that holds several entries for each row, as row and entry."""
    if indices.numbers is None or not isinstance(axis.inner, int) or axis.inner < 2:
        return None
    major, minor = map(indices.with_values, divmod(indices.numbers, axis.inner))
    return FlatIndex(major, axis.inner, minor)


def _columns(indices: TensorFact) -> list[TensorFact]:
    """The indices for each axis that a GatherND or ScatterND searches."""
    *picks, depth = indices.shape
    if not isinstance(depth.size, int) or depth.followed or depth.size > MAX_RANK:
        raise Refusal("has indices of unknown depth")
    if indices.numbers is not None:
        return [indices.with_values(indices.numbers[..., at]) for at in range(depth.size)]
    if indices.columns:
        return [column.moved(column.shape[:-1]) for column in indices.columns]
    return [indices.moved(tuple(picks))] * depth.size


def _with_ramp(index: TensorFact, axis: Axis) -> TensorFact:
    """Recognise the constant 0, 1, ..., B - 1 that an export with a fixed batch has for a Range."""
    if index.numbers is None or not axis.followed:
        return index
    for at, size in enumerate(index.numbers.shape):
        if size == axis.size and (np.moveaxis(index.numbers, at, -1) == np.arange(size)).all():
            return index.with_axis(at, Axis(axis.size, inner=1, ramp=True))
    return index


def _flat_lookup(axis: Axis, index: FlatIndex, goal: Goal) -> Shape:
    major, stride, minor = index
    outer = divide(axis.size, stride)
    if minor is None or outer is None or not _stays_within(minor, stride, goal):
        raise Refusal(_PICKS_ROWS)
    return _lookup(reshaped(TensorFact((axis,)), [outer, stride], goal).shape, [major, minor])


def _stays_within(minor: TensorFact, stride: Size, goal: Goal) -> bool:
    if minor.numbers is not None and isinstance(stride, int):
        return bool(((minor.numbers >= 0) & (minor.numbers < stride)).all())
    if minor.below == stride or (minor.below, stride) == (REAL_LENGTH, goal.count):
        return True
    # A Range that overran its row would overrun the last row too, which fails the run.
    return minor.below is not None and minor.shared and any(part.ramp for part in minor.shape)


def _is_real(index: TensorFact, axis: Axis) -> bool:
    """Whether the index picks only positions that the mask leaves on, from an axis that starts with them."""
    return index.below == REAL_LENGTH and index.shared and axis.inner == 1


def _lookup(axes: Sequence[Axis], indices: Sequence[TensorFact]) -> Shape:
    """The shape of `table[i, j, ...]`. A followed axis survives only a lookup of each index in order."""
    indices = [_with_ramp(index, axis) for index, axis in zip(indices, axes, strict=True)]
    result = list(broadcast(*(index.shape for index in indices)))
    for axis, index in zip(axes, indices, strict=True):
        if axis.shared:
            if index.leak:
                raise Refusal(LEAK)
            continue
        if _is_real(index, axis):
            continue
        shape = widen(index.shape, len(result))
        at = next((at for at, along in enumerate(shape) if along.ramp and along.size == axis.size), None)
        if at is None or axis.inner not in (1, None):
            raise Refusal(_PICKS_ROWS)
        result[at] = replace(match(result[at], axis), edge=axis.edge)
    return tuple(result)


@rule("GatherND")
def gather_nd(step: NodeVisit) -> list[TensorFact]:
    table, columns, kept = step.data(0), _columns(step.tensor(1)), step.attr("batch_dims", 0)
    searched, rest = table.shape[kept : kept + len(columns)], table.shape[kept + len(columns) :]
    if not kept:
        return [table.moved(_lookup(searched, columns) + rest)]
    mix(*searched, why=_PICKS_ROWS)
    picks = step.axes(1)[:-1]
    return [table.moved((*map(match, table.shape[:kept], picks), *picks[kept:], *rest))]


def _paired(table: Shape, indices: Shape, index: int, is_real: bool = False) -> list[Axis]:
    """The axes of an op whose indices name one axis and take the others from their own position."""
    if not is_real:
        mix(table[index], why=_PICKS_ROWS)
    axes = []
    for at, (source, pick) in enumerate(zip(table, indices, strict=True)):
        if at == index:
            axes.append(pick)
        else:
            # The indices may be shorter than the table, so this is no broadcast.
            axes.append(replace(match(source, pick), size=pick.size))
    return axes


@rule("GatherElements")
def gather_elements(step: NodeVisit) -> list[Shape]:
    table = step.axes(0)
    index = step.axis(len(table), 0)
    return [tuple(_paired(table, step.axes(1), index, _is_real(step.peek(1), table[index])))]


@rule("ScatterElements Scatter")
def scatter_elements(step: NodeVisit) -> list[Shape]:
    target, writes = step.axes(0), tuple(map(match, step.axes(1), step.axes(2)))
    index = step.axis(len(target), 0)
    mix(writes[index], why="writes the values of several rows to one place")
    paired = zip(target, _paired(target, writes, index), strict=True)
    return [tuple(Axis(old.size, new.inner) for old, new in paired)]


@rule("ScatterND")
def scatter_nd(step: NodeVisit) -> list[Shape]:
    target, columns, updates = step.axes(0), _columns(step.tensor(1)), step.axes(2)
    searched, rest = target[: len(columns)], target[len(columns) :]
    written = list(map(match, _lookup(searched, columns), updates))
    # Each row must write to its own row of the target, and nothing else may vary.
    rows = [axis for axis in searched if not axis.shared]
    if step.goal.padding and rows:
        raise Refusal(_PICKS_ROWS)
    if sum(not axis.shared for axis in written) != len(rows):
        raise Refusal("writes the values of several rows to one place")
    head = [Axis(axis.size, None if axis.shared else 1) for axis in searched]
    return [(*head, *map(match, rest, updates[len(written) :]))]


@rule("OneHot")
def one_hot(step: NodeVisit) -> list[Shape]:
    axes, (depth,) = step.axes(0), step.sizes(1)
    if varies(depth):
        raise Refusal(LEAK)
    index = step.axis(len(axes) + 1, -1)
    size = as_size(depth)
    return [(*axes[:index], Axis(size), *axes[index:])]


@rule("GatherBlockQuantized", MICROSOFT)
def gather_quantized(step: NodeVisit) -> list[Shape]:
    table = mixed(*step.axes(0))
    if step.attr("gather_axis", 0) != 0:
        raise Refusal("gathers along a later axis")
    # Packed elements make the stored width differ from the result's.
    return [(*step.axes(1), *table[1:-1], *plain(fresh()))]
