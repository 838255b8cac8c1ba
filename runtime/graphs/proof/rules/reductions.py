"""Ops that work along some axes and treat the others apart: reductions, softmax, normalization."""

from dataclasses import replace

import numpy as np

from opserve.runtime.graphs.proof.facts import ONE, REAL_LENGTH, Axis, Edge, Refusal, Shape, TensorFact, bare
from opserve.runtime.graphs.proof.masks import is_mask, require_no_weight, require_outweighed
from opserve.runtime.graphs.proof.rules.constants import as_size
from opserve.runtime.graphs.proof.sizes import varies
from opserve.runtime.graphs.proof.spans import FRACTION, ZERO
from opserve.runtime.graphs.proof.step import (
    LEAK,
    MICROSOFT,
    NodeVisit,
    broadcast,
    by_position,
    mix,
    mixed,
    position,
    rule,
)


def _along(axes: Shape, start: int, stop: int | None = None) -> Shape:
    """The shape after work across a range of axes that keeps their sizes."""
    stop = len(axes) if stop is None else stop
    return (*axes[:start], *mixed(*axes[start:stop]), *axes[stop:])


def _reduced(step: NodeVisit, axes: Shape, indices: set[int]) -> Shape:
    if step.attr("keepdims", 1):
        return tuple(ONE if at in indices else axis for at, axis in enumerate(axes))
    return tuple(axis for at, axis in enumerate(axes) if at not in indices)


def _ignores_padding(op: str, tensor: TensorFact, axis: Axis) -> bool:
    if axis.edge is None:
        return False
    if op in ("ReduceMax", "ReduceLogSumExp"):
        require_outweighed(axis.edge, tensor.bounds.span, tensor.bounds.dtype, by_softmax=op != "ReduceMax")
        return True
    if op not in ("ReduceSum", "ReduceL1", "ReduceL2", "ReduceSumSquare"):
        return False
    if axis.edge.added.nan:
        raise Refusal("sums masked values that may be NaN, as zero times infinity is")
    return axis.edge.added == ZERO


@rule("ReduceSum ReduceMean ReduceMax ReduceMin ReduceProd ReduceL1 ReduceL2 ReduceSumSquare")
@rule("ReduceLogSum ReduceLogSumExp")
def reduce_axes(step: NodeVisit) -> list[TensorFact]:
    tensor, named = step.tensor(0), step.constants("axes", 1)
    shape = tensor.shape
    if not named and not step.attr("noop_with_empty_axes"):
        named = list(range(len(shape)))
    indices = {position(axis, len(shape)) for axis in named or ()}
    if step.op == "ReduceProd" and tensor.values is not None and np.dtype(tensor.dtype).kind == "i":
        keep = bool(step.attr("keepdims", 1))
        return [tensor.with_values(np.prod(tensor.values, tuple(indices), keepdims=keep))]
    worked = [shape[index] for index in indices]
    # The weight that a masked query gives a masked key may be anything.
    if step.goal.unsteady and sum(axis.followed for axis in worked) > 1:
        raise Refusal("reduces over two length axes at once")
    mix(
        *(axis for axis in worked if not _ignores_padding(step.op, tensor, axis)),
        why="reduces over the batch axis",
    )
    counts = step.op == "ReduceSum" and len(worked) == 1 and is_mask(tensor, worked[0])
    return [TensorFact(_reduced(step, step.axes(0), indices), mask_total=counts)]


@rule("ArgMax ArgMin")
def arg_extreme(step: NodeVisit) -> list[TensorFact]:
    axes = step.axes(0)
    index = step.axis(len(axes), 0)
    tensor = step.peek(0)
    edge = tensor.shape[index].edge if axes[index].size == step.goal.count else None
    if edge and step.op == "ArgMax" and not step.attr("select_last_index"):
        # The first of equal values wins, and the real positions come first.
        require_outweighed(edge, tensor.bounds.span, tensor.bounds.dtype, by_softmax=False)
        return [TensorFact(_reduced(step, axes, {index}), below=REAL_LENGTH)]
    mix(axes[index], why="reduces over the batch axis")
    return [TensorFact(_reduced(step, axes, {index}), below=axes[index].size)]


@rule("Softmax LogSoftmax Hardmax")
@rule("QLinearSoftmax", MICROSOFT)
def softmax(step: NodeVisit) -> list[Shape]:
    shape, bounds = step.data(0).shape, step.peek(0).bounds
    # Before opset 13 these ops flatten everything from `axis` on.
    flattens = step.attr("opset", step.opset) < 13
    index = step.axis(len(shape), 1 if flattens and step.op != "QLinearSoftmax" else -1)
    stop = len(shape) if flattens else index + 1
    axes = bare(shape)
    if step.op == "Softmax" and stop == index + 1 and (edge := shape[index].edge):
        scores = step.peek(0)
        is_square = scores.followed == 2 and shape[index].size == step.goal.count
        require_no_weight(
            step, edge, scores.on_diagonal if is_square else edge.first, bounds.span, bounds.dtype
        )
        first = FRACTION._replace(nan=not edge.first.finite)
        return [(*axes[:index], replace(axes[index], edge=Edge(first, ZERO)), *axes[stop:])]
    return [_along(axes, index, stop)]


@rule("CumSum CumProd")
def cumulative(step: NodeVisit) -> list[Shape]:
    axes = list(step.axes(0))
    (named,) = step.constants("axis", 1) or []
    index = position(named, len(axes))
    axes[index] = mixed(axes[index])[0] if step.attr("reverse") else by_position(step, axes[index])
    return [tuple(axes)]


@rule("TopK")
def top_k(step: NodeVisit) -> list[Shape]:
    axes = list(step.axes(0))
    index = step.axis(len(axes), -1)
    mix(axes[index], why="ranks rows against each other")
    (count,) = step.sizes(1) if step.has(1) else [step.attr("k")]
    if varies(count):
        raise Refusal(LEAK)
    axes[index] = Axis(as_size(count))
    return [tuple(axes)] * 2


@rule("LpNormalization")
def lp_normalization(step: NodeVisit) -> list[Shape]:
    axes = step.axes(0)
    index = step.axis(len(axes), -1)
    return [_along(axes, index, index + 1)]


@rule("MeanVarianceNormalization")
def mean_variance_normalization(step: NodeVisit) -> list[Shape]:
    axes = step.axes(0)
    indices = {position(axis, len(axes)) for axis in step.attr("axes") or (0, 2, 3)}
    if step.opset < 9:
        indices = set(range(len(axes)))
    return [tuple(mixed(axis)[0] if at in indices else axis for at, axis in enumerate(axes))]


@rule("LayerNormalization RMSNormalization SimplifiedLayerNormalization")
def layer_normalization(step: NodeVisit) -> list[Shape]:
    axes = step.axes(0)
    index = step.axis(len(axes), -1)
    affine = [step.axes(at) for at in (1, 2) if step.has(at)]
    statistics = (*axes[:index], *(ONE,) * (len(axes) - index))
    return [broadcast(_along(axes, index), *affine), statistics, statistics]


@rule("SkipLayerNormalization SkipSimplifiedLayerNormalization", MICROSOFT)
def skip_layer_normalization(step: NodeVisit) -> list[Shape]:
    axes = broadcast(step.axes(0), step.axes(1))
    result, statistics = _along(axes, len(axes) - 1), (*axes[:-1], ONE)
    return [result, statistics, statistics, result]


@rule("BatchNormalization")
def batch_normalization(step: NodeVisit) -> list[Shape]:
    if step.attr("training_mode") or len(step.node.output) > 1:
        raise Refusal("normalizes by the statistics of the batch, in training mode")
    axes = step.axes(0)
    return [_along(axes, 1, 2 if step.attr("spatial", 1) else None)]


@rule("InstanceNormalization GroupNormalization LRN ImageScaler")
@rule("GroupNorm", MICROSOFT)
def per_item_normalization(step: NodeVisit) -> list[Shape]:
    return [_along(step.axes(0), 1)]


@rule("Det")
def determinant(step: NodeVisit) -> list[Shape]:
    axes = step.axes(0)
    mix(*axes[-2:])
    return [axes[:-2]]
