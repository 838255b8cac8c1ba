"""Ops that read or write at indices given by a tensor."""

from collections.abc import Sequence
from dataclasses import replace

from runtime.batching.proof.facts import Axis, FlatIndex, Refusal, Shape, Tensor, bare, plain
from runtime.batching.proof.rules.constants import as_size
from runtime.batching.proof.rules.layout import reshaped
from runtime.batching.proof.sizes import divide, fresh, varies
from runtime.batching.proof.step import (
    LEAK,
    MICROSOFT,
    Goal,
    Step,
    broadcast,
    match,
    mix,
    mixed,
    rule,
    widen,
)

_PICKS_ROWS = "picks rows by their position in the batch"


@rule("Gather")
def gather(step: Step) -> list[Tensor]:
    table, indices = step.tensor(0), step.tensor(1)
    index = step.axis(len(table.shape), 0)
    axis = table.shape[index]
    if table.values is not None and indices.numbers is not None:
        return [table.with_values(table.values.take(indices.numbers, index))]
    if step.goal.padding and axis.size == step.goal.count and indices.level == 0 and indices.shared:
        return [table.with_axis(index, *bare(indices.shape))]
    if indices.flat is not None and not axis.shared:
        return [table.with_axis(index, *_flat_lookup(axis, indices.flat, step.goal))]
    return [table.with_axis(index, *_lookup([axis], [indices]))]


def _flat_lookup(axis: Axis, index: FlatIndex, goal: Goal) -> Shape:
    major, stride, minor = index
    outer = divide(axis.size, stride)
    if minor is None or minor.below is None or outer is None:
        raise Refusal(_PICKS_ROWS)
    # A Range that overran its row would overrun the last row too, which fails the run.
    if minor.below != stride and not (minor.shared and any(part.ramp for part in minor.shape)):
        raise Refusal(_PICKS_ROWS)
    return _lookup(reshaped(Tensor((axis,)), [outer, stride], goal).shape, [major, minor])


def _lookup(axes: Sequence[Axis], indices: Sequence[Tensor]) -> Shape:
    """The shape of `table[i, j, ...]`. A followed axis survives only a lookup of each index in order."""
    result = list(broadcast(*(index.shape for index in indices)))
    for axis, index in zip(axes, indices, strict=True):
        if axis.shared:
            if index.leak:
                raise Refusal(LEAK)
            continue
        shape = widen(index.shape, len(result))
        at = next((at for at, along in enumerate(shape) if along.ramp and along.size == axis.size), None)
        if at is None or axis.inner not in (1, None):
            raise Refusal(_PICKS_ROWS)
        result[at] = replace(match(result[at], axis), edge=axis.edge)
    return tuple(result)


@rule("GatherND")
def gather_nd(step: Step) -> list[Tensor]:
    table, indices = step.data(0), step.tensor(1)
    *picks, depth = indices.shape
    kept = step.attr("batch_dims", 0)
    if not isinstance(depth.size, int) or depth.followed:
        raise Refusal("has indices of unknown depth")
    searched, rest = table.shape[kept : kept + depth.size], table.shape[kept + depth.size :]
    if not kept and (columns := indices.columns or (indices,) * (depth.size == 1)):
        return [table.moved(_lookup(searched, [c.moved(c.shape[:-1]) for c in columns]) + rest)]
    mix(*searched, why=_PICKS_ROWS)
    paired = map(match, table.shape[:kept], step.axes(1))
    return [table.moved((*paired, *bare(tuple(picks[kept:])), *rest))]


def _paired(table: Shape, indices: Shape, index: int) -> list[Axis]:
    """The axes of an op whose indices name one axis and take the others from their own position."""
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
def gather_elements(step: Step) -> list[Shape]:
    table = step.axes(0)
    return [tuple(_paired(table, step.axes(1), step.axis(len(table), 0)))]


@rule("ScatterElements Scatter")
def scatter_elements(step: Step) -> list[Shape]:
    target, writes = step.axes(0), tuple(map(match, step.axes(1), step.axes(2)))
    index = step.axis(len(target), 0)
    mix(writes[index], why="writes the values of several rows to one place")
    paired = zip(target, _paired(target, writes, index), strict=True)
    return [tuple(Axis(old.size, new.inner) for old, new in paired)]


@rule("ScatterND")
def scatter_nd(step: Step) -> list[Shape]:
    target, indices, updates = step.axes(0), step.tensor(1), step.axes(2)
    *picks, depth = indices.shape
    if not isinstance(depth.size, int) or depth.followed:
        raise Refusal("has indices of unknown depth")
    searched, rest = target[: depth.size], target[depth.size :]
    columns = [column.moved(column.shape[:-1]) for column in indices.columns]
    if not columns:
        columns = [indices.moved(tuple(picks) if depth.size == 1 else bare(tuple(picks)))] * depth.size
    written = list(map(match, _lookup(searched, columns), updates))
    # Each row must write to its own row of the target, and nothing else may vary.
    rows = [axis for axis in searched if not axis.shared]
    if step.goal.padding and rows:
        raise Refusal(_PICKS_ROWS)
    if sum(not axis.shared for axis in written) != len(rows):
        raise Refusal("writes the values of several rows to one place")
    head = [Axis(axis.size, None if axis.shared else 1) for axis in searched]
    return [(*head, *map(match, rest, updates[len(picks) :]))]


@rule("OneHot")
def one_hot(step: Step) -> list[Shape]:
    axes, (depth,) = step.axes(0), step.sizes(1)
    if varies(depth):
        raise Refusal(LEAK)
    index = step.axis(len(axes) + 1, -1)
    size = int(depth) if isinstance(depth, float) else as_size(depth)
    return [(*axes[:index], Axis(size), *axes[index:])]


@rule("GatherBlockQuantized", MICROSOFT)
def gather_quantized(step: Step) -> list[Shape]:
    table = mixed(*step.axes(0))
    if step.attr("gather_axis", 0) != 0:
        raise Refusal("gathers along a later axis")
    # Packed elements make the stored width differ from the result's.
    return [(*step.axes(1), *table[1:-1], *plain(fresh()))]
