"""Bounds of reductions, softmax and normalization, whether it is one op or spelt out in several."""

import math
from dataclasses import replace

import numpy as np

from opserve.runtime.graphs.proof import spans
from opserve.runtime.graphs.proof.balls import Ball
from opserve.runtime.graphs.proof.bounds.estimates import affine, bounded, count, estimate, of_ball, summed
from opserve.runtime.graphs.proof.facts import Bounds, Moment, Norm, TensorFact
from opserve.runtime.graphs.proof.spans import ANY, FRACTION, SLACK, Span
from opserve.runtime.graphs.proof.step import NodeVisit, position

# Kernels sum halves as singles. Below this magnitude, a sum of their squares cannot overflow.
_SQUARABLE = 1e15


@estimate("ReduceSum ReduceMean ReduceMax ReduceMin ReduceL1 ReduceL2 ReduceSumSquare")
def reduction(step: NodeVisit, outputs: list[TensorFact]) -> list[Bounds]:
    tensor = step.peek(0)
    shape, (dtype, span) = tensor.shape, (tensor.bounds.dtype, tensor.bounds.span)
    named = step.constants("axes", 1)
    worked = [shape[position(axis, len(shape))] for axis in named] if named else shape
    terms = count(step, *worked)
    # Only a length is sure not to be zero, and nothing has a mean or an extreme.
    is_filled = all(
        axis.size == step.goal.count or (isinstance(axis.size, int) and axis.size) for axis in worked
    )
    if step.op in ("ReduceMax", "ReduceMin"):
        return [bounded(span if is_filled and not span.nan else ANY, dtype)]
    if step.op == "ReduceMean":
        is_summable = (
            is_filled and terms * span.magnitude < _SQUARABLE**2 and dtype is not None and dtype.kind == "f"
        )
        bounds = bounded(spans.multiply(span, Span(1 / SLACK, SLACK)) if is_summable else ANY, dtype)
        square, is_last = tensor.bounds.moment, named in ([-1], [len(shape) - 1])
        if square and square.stage == "square" and is_last and step.attr("keepdims", 1):
            return [replace(bounds, moment=square._replace(stage="mean"))]
        return [bounds]
    if step.op != "ReduceSum":
        return [
            bounded(Span(0, max(1, span.magnitude) * span.magnitude * terms * SLACK + 1, span.nan), dtype)
        ]
    bounds = summed(terms * span.magnitude, dtype)
    if span.low >= 0 and bounds.span.finite:
        least = tensor.edge(worked[0]).first.low if len(worked) == 1 and is_filled else 0.0
        return [bounded(bounds.span._replace(low=least), dtype)]
    return [bounds]


@estimate("CumSum")
def running_sum(step: NodeVisit, outputs: list[TensorFact]) -> list[Bounds]:
    tensor, (axis,) = step.peek(0), step.constants("axis", 1) or []
    return [summed(count(step, tensor.shape[axis]) * tensor.bounds.span.magnitude, tensor.bounds.dtype)]


@estimate("Softmax")
def softmax(step: NodeVisit, outputs: list[TensorFact]) -> list[Bounds]:
    tensor = step.peek(0)
    span, rank = tensor.bounds.span, len(tensor.shape)
    index = step.axis(rank, 1 if step.opset < 13 else -1)
    if span.nan or span.high == math.inf:
        return [bounded(ANY, tensor.bounds.dtype)]
    # Scores that are all minus infinity give NaN.
    weights = FRACTION._replace(nan=tensor.edge(tensor.shape[index]).first.low == -math.inf)
    return [Bounds(tensor.bounds.dtype, weights, Norm(index - rank, SLACK, absolute=True))]


def normalization_step(step: NodeVisit, operands: list[TensorFact], result: Bounds) -> Bounds | None:
    """Follows `x / sqrt(mean(x ** 2) + epsilon)`, which is bounded however large a finite x is."""
    op, left, right = step.op, operands[0].bounds, operands[-1].bounds
    if (op == "Pow" and right.span.point == 2) or (op == "Mul" and left is right):
        return replace(result, moment=Moment("square", left))
    for tensor, other in ((operands[0], right), (operands[-1], left)):
        moment = other.moment
        is_quotient = moment and (op, moment.stage) == ("Div", "root") and other is right
        if moment and (is_quotient or (op, moment.stage) == ("Mul", "inverse")):
            width = tensor.shape[-1].size if tensor.shape else None
            if moment.source is tensor.bounds and tensor.bounds.span.finite and isinstance(width, int):
                return of_ball(Ball.of(math.sqrt(width), width), result.dtype)
        span = tensor.bounds.span
        is_scalar = all(axis.size == 1 for axis in tensor.shape) and len(tensor.shape) < 2
        if moment and (op, moment.stage) == ("Add", "mean") and is_scalar and span.finite and span.low > 0:
            return replace(result, moment=moment._replace(stage="variance"))
        if moment and is_quotient and is_scalar and span.point == 1:
            return replace(result, moment=moment._replace(stage="inverse"))
    if left.moment and (stage := _NEXT_STAGES.get((op, left.moment.stage))):
        return replace(result, moment=left.moment._replace(stage=stage))
    return None


_NEXT_STAGES = {("Sqrt", "variance"): "root", ("Reciprocal", "root"): "inverse"}


def _normalized(step: NodeVisit, output: TensorFact, source: Bounds, scale: int, shift: int | None) -> Bounds:
    width = output.shape[-1].size
    if not (isinstance(width, int) and source.span.magnitude < _SQUARABLE and step.attr("epsilon", 1) > 0):
        return bounded(ANY, source.dtype)
    unit = of_ball(Ball.of(math.sqrt(width), width), source.dtype)
    return affine(unit, step.peek(scale), step.peek(shift) if shift and step.has(shift) else None)


def _sum_of(step: NodeVisit, *indices: int) -> Bounds:
    terms = [step.peek(index).bounds for index in indices if step.has(index)]
    return summed(sum(term.span.magnitude for term in terms), terms[0].dtype)


@estimate("LayerNormalization RMSNormalization SimplifiedLayerNormalization")
def layer_normalization(step: NodeVisit, outputs: list[TensorFact]) -> list[Bounds]:
    rank = len(outputs[0].shape)
    return (
        [_normalized(step, outputs[0], step.peek(0).bounds, 1, 2)] if step.axis(rank, -1) == rank - 1 else []
    )


@estimate("SkipLayerNormalization SkipSimplifiedLayerNormalization")
def skip_layer_normalization(step: NodeVisit, outputs: list[TensorFact]) -> list[Bounds]:
    shift, bias = (3, 4) if step.op == "SkipLayerNormalization" else (None, 3)
    source = _sum_of(step, 0, 1, bias)
    return [_normalized(step, outputs[0], source, 2, shift), Bounds(), Bounds(), source]


@estimate("EmbedLayerNormalization")
def embed_layer_normalization(step: NodeVisit, outputs: list[TensorFact]) -> list[Bounds]:
    source = _sum_of(step, 2, 3, 4)
    return [_normalized(step, outputs[0], source, 5, 6), bounded(ANY, np.dtype(np.int32)), source]


@estimate("LpNormalization")
def lp_normalization(step: NodeVisit, outputs: list[TensorFact]) -> list[Bounds]:
    source = step.peek(0).bounds
    return [summed(1 if source.span.magnitude < _SQUARABLE else math.inf, source.dtype)]
