"""Ops that rearrange or repeat elements."""

from dataclasses import replace

import numpy as np

from opserve.runtime.graphs.proof.facts import ONE, Axis, Refusal, Shape, TensorFact, plain, volume
from opserve.runtime.graphs.proof.rules.constants import as_size, filled, small
from opserve.runtime.graphs.proof.sizes import Size, divide, quotient, varies
from opserve.runtime.graphs.proof.step import Goal, NodeVisit, mix, position, rule, stretch, widen

_SCRAMBLED = "reshapes to sizes that do not keep each row whole, or hard-wires the batch size"


def _relaid(tensor: TensorFact, axes: Shape) -> TensorFact:
    """The same elements in the same order."""
    if tensor.values is not None and (sizes := small(axes)) is not None:
        return tensor.with_values(tensor.values.reshape(sizes))
    return tensor.moved(axes)


def reshaped(tensor: TensorFact, sizes: list[Size], goal: Goal) -> TensorFact:
    source = tensor.shape
    if all(axis.alike for axis in source) and not any(varies(axis.size) for axis in source):
        mix(*plain(*sizes), why=_SCRAMBLED)
        return _relaid(tensor, filled(sizes))
    target = plain(*sizes)
    spans = [(volume(target[:index]), volume(target[index + 1 :])) for index in range(len(target))]
    placed: dict[int, Axis] = {}
    for index, axis in enumerate(source):
        if axis.shared and not axis.uniform and not axis.ramp:
            continue
        before, after = volume(source[:index]), volume(source[index + 1 :])
        for slot, size in enumerate(sizes):
            if slot in placed:
                continue
            if size == axis.size and (spans[slot][0] == before or spans[slot][1] == after):
                placed[slot] = axis
                break
            if not axis.shared and (moved := _refolded(axis, (before, after), size, spans[slot], goal)):
                placed[slot] = moved
                break
        else:
            mix(axis, why=_SCRAMBLED)
    mix(*(axis for slot, axis in enumerate(target) if slot not in placed), why=_SCRAMBLED)
    return _relaid(tensor, tuple(placed.get(slot, axis) for slot, axis in enumerate(target)))


def _refolded(
    axis: Axis, old: tuple[Size, Size], size: Size, new: tuple[Size, Size], goal: Goal
) -> Axis | None:
    """The new axis of `size`, if it holds all of the count that `axis` held.

    `old` and `new` are the volumes before and after each axis. In memory the tensor is
    [outer, count, inner]. A reshape keeps the total, so it is enough that either side lines up.
    """
    assert goal.count is not None
    share, old_share = divide(size, goal.count), divide(axis.size, goal.count)
    if share is None or old_share is None or varies(share) or varies(old_share):
        return None
    old_inner = old_share if axis.inner is None else axis.inner
    inner = divide(old_inner * old[1], new[1])
    if inner is None or divide(share, inner) is None:
        outer = divide(old[0] * quotient(old_share, old_inner), new[0])
        inner = None if outer is None else divide(share, outer)
    return None if inner is None else Axis(size, inner, edge=axis.edge)


@rule("Reshape")
def reshape(step: NodeVisit) -> list[TensorFact]:
    tensor = step.tensor(0)
    wanted = step.listed("shape", 1) or []
    if not step.attr("allowzero"):
        wanted = [tensor.shape[index].size if size == 0 else size for index, size in enumerate(wanted)]
    sizes = [1 if size == -1 else as_size(size) for size in wanted]
    if -1 in wanted:
        sizes[wanted.index(-1)] = quotient(volume(tensor.shape), volume(plain(*sizes)))
    return [reshaped(tensor, sizes, step.goal)]


@rule("Flatten")
def flatten(step: NodeVisit) -> list[TensorFact]:
    tensor, cut = step.tensor(0), step.attr("axis", 1)
    return [reshaped(tensor, [volume(tensor.shape[:cut]), volume(tensor.shape[cut:])], step.goal)]


@rule("Unsqueeze")
def unsqueeze(step: NodeVisit) -> list[TensorFact]:
    tensor, added = step.tensor(0), step.constants("axes", 1) or []
    result, flat = _unsqueezed(tensor, added), tensor.flat
    if flat and flat.minor is None and len(flat.major.shape) == len(tensor.shape):
        return [replace(result, flat=flat._replace(major=_unsqueezed(flat.major, added)))]
    return [result]


def _unsqueezed(tensor: TensorFact, added: list[int]) -> TensorFact:
    axes = list(tensor.shape)
    for index in sorted(position(axis, len(tensor.shape) + len(added)) for axis in added):
        axes.insert(index, ONE)
    return _relaid(tensor, tuple(axes))


@rule("Squeeze")
def squeeze(step: NodeVisit) -> list[TensorFact]:
    tensor = step.tensor(0)
    shape = tensor.shape
    if named := step.constants("axes", 1):
        dropped = {position(axis, len(shape)) for axis in named}
    elif any(not isinstance(axis.size, int) and axis.size.factor == 1 for axis in shape):
        raise Refusal("drops every axis of size 1, so its rank depends on the batch size or another size")
    else:
        dropped = {index for index, axis in enumerate(shape) if axis.size == 1}
    mix(*(shape[index] for index in dropped), why="drops the batch axis")
    return [_relaid(tensor, tuple(axis for index, axis in enumerate(shape) if index not in dropped))]


@rule("Transpose")
def transpose(step: NodeVisit) -> list[TensorFact]:
    tensor = step.tensor(0)
    order = step.attr("perm") or range(len(tensor.shape))[::-1]
    assert sorted(order) == list(range(len(tensor.shape)))
    if tensor.values is not None:
        return [tensor.with_values(tensor.values.transpose(order))]
    return [tensor.moved(tuple(tensor.shape[index] for index in order))]


@rule("Expand")
def expand(step: NodeVisit) -> list[TensorFact]:
    tensor, wanted = step.tensor(0), filled(step.sizes(1))
    rank = max(len(tensor.shape), len(wanted))
    axes = []
    for old, new in zip(widen(tensor.shape, rank), widen(wanted, rank), strict=True):
        axis = stretch(old, new)
        axes.append(replace(axis, ramp=old.ramp and axis.size == old.size, edge=old.edge))
    if tensor.values is not None and (sizes := small(tuple(axes))) is not None:
        return [tensor.with_values(np.broadcast_to(tensor.values, sizes))]
    return [tensor.moved(tuple(axes))]


@rule("Tile")
def tile(step: NodeVisit) -> list[TensorFact]:
    tensor, repeats = step.tensor(0), [as_size(count) for count in step.sizes(1)]
    axes = tuple(_repeated(*pair, step.goal) for pair in zip(tensor.shape, repeats, strict=True))
    if tensor.values is not None and (sizes := small(axes)) is not None and tensor.values.size:
        counts = [new // old for new, old in zip(sizes, tensor.values.shape, strict=True)]
        return [tensor.with_values(np.tile(tensor.values, counts))]
    return [tensor.moved(axes)]


def _repeated(axis: Axis, times: Size, goal: Goal) -> Axis:
    if times == 1:
        return axis
    if axis.alike:
        return Axis(axis.size * times, uniform=True)
    if not varies(times):
        return Axis(axis.size * times, axis.inner)
    # One copy for each row, as in `bias.repeat(batch, 1)`.
    if axis.shared and times == goal.count:
        return Axis(axis.size * times, inner=axis.size)
    raise Refusal("repeats rows as often as the batch is large")
