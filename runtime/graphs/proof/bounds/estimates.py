"""The table of estimates, and the bounds of tensors whose values are stored or known."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np
import onnx

from opserve.runtime.core.rows import MAX_PADDED_LENGTH
from opserve.runtime.graphs.basics.files import is_external
from opserve.runtime.graphs.proof import spans
from opserve.runtime.graphs.proof.balls import Array, Ball, Reader
from opserve.runtime.graphs.proof.facts import Axis, Bounds, TensorFact
from opserve.runtime.graphs.proof.sizes import MAX_SIZE, Product, is_natural
from opserve.runtime.graphs.proof.spans import ANY, Span, Type
from opserve.runtime.graphs.proof.step import NodeVisit
from opserve.runtime.graphs.proof.weights import read_weight

# Takes a node and its outputs. Returns bounds for the leading outputs, or those tensors with more facts.
Estimate: TypeAlias = Callable[[NodeVisit, list[TensorFact]], Sequence[Bounds | TensorFact]]
ESTIMATES: dict[str, Estimate] = {}

# No axis that fits in memory is longer.
_MAX_AXIS = 2.0**40


def estimate(ops: str) -> Callable[[Estimate], Estimate]:
    """Register an estimate for the ops named in a space-separated list."""

    def register(function: Estimate) -> Estimate:
        ESTIMATES.update(dict.fromkeys(ops.split(), function))
        return function

    return register


def type_of(element: int) -> Type:
    dtype = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(element))
    return dtype if issubclass(dtype.type, np.number | np.bool_) and dtype.kind in "biuf" else None


def bounded(span: Span, dtype: Type) -> Bounds:
    return Bounds(dtype, spans.fit(span, dtype))


def summed(magnitude: float, dtype: Type) -> Bounds:
    """For a sum of terms of either sign, which may be NaN wherever it may overflow."""
    span = spans.fit(spans.within(magnitude), dtype)
    return Bounds(dtype, span if span.finite else ANY)


def of_weight(weight: onnx.TensorProto, model: Path | None) -> Bounds:
    dtype = type_of(weight.data_type)
    if dtype is None or (is_external(weight) and model is None):
        return bounded(ANY, dtype)
    return _of_array(lambda: read_weight(weight, model))


def of_values(tensor: TensorFact) -> Bounds:
    assert tensor.values is not None
    if (numbers := tensor.numbers) is not None:
        return _of_array(lambda: numbers)
    values = tensor.values.ravel().tolist()
    # A symbol that is no size stands for any value of its type.
    each = [
        (Span(0, MAX_SIZE - 1) if is_natural(v) else ANY)
        if isinstance(v, Product)
        else spans.exactly(float(v))
        for v in values
    ]
    return bounded(spans.hull(*each), tensor.dtype)


def _of_array(read: Reader) -> Bounds:
    array = read()
    # Extremes of halves are slow to find.
    wide = array.astype(np.float32) if array.dtype == np.float16 else array
    ends = (wide.min(), wide.max()) if array.size else (0, 0)
    return Bounds(array.dtype, spans.hull(*(spans.exactly(float(end)) for end in ends)), weight=read)


def count(step: NodeVisit, *axes: Axis) -> float:
    """The most elements that these axes can hold together."""
    return math.prod(
        axis.size
        if isinstance(axis.size, int)
        else MAX_PADDED_LENGTH
        if axis.size == step.goal.count
        else _MAX_AXIS
        for axis in axes
    )


def length(step: NodeVisit, tensor: TensorFact, axis: int = -1) -> float:
    """A bound on the Euclidean length of the vectors along an axis, which counts from the end."""
    bounds = tensor.bounds
    limits = [math.sqrt(count(step, tensor.shape[axis])) * bounds.span.magnitude]
    if bounds.norm and bounds.norm.axis == axis:
        limits.append(bounds.norm.limit)
    if bounds.ball and axis == -1:
        limits.append(bounds.ball.length)
    return min(limits) if bounds.span.finite else math.inf


def head_length(step: NodeVisit, tensor: TensorFact, width: int) -> float:
    """Like `length`, for the last axis cut into groups of `width`."""
    bounds = tensor.bounds
    limit = min(length(step, tensor), math.sqrt(width) * bounds.span.magnitude)
    return min(limit, bounds.ball.head_length(width)) if bounds.ball else limit


def of_ball(ball: Ball, dtype: Type) -> Bounds:
    span = summed(ball.magnitude, dtype).span
    return Bounds(dtype, span, ball=ball if span.finite and dtype is not None and dtype.kind == "f" else None)


def features(tensor: TensorFact) -> Array | None:
    """The values of a stored scalar, or of a stored vector along the last axis."""
    read = tensor.bounds.weight
    if read is None or any(axis.size != 1 for axis in tensor.shape[:-1]):
        return None
    return read().astype(np.float64).ravel()


def affine(bounds: Bounds, factor: TensorFact | None, shift: TensorFact | None) -> Bounds:
    """The bounds of `x * factor + shift`, which keep a ball if both are stored."""
    for operand, on_ball, on_span in ((factor, Ball.times, spans.multiply), (shift, Ball.plus, spans.add)):
        if operand is None:
            continue
        ball, values = None, features(operand) if bounds.ball else None
        if bounds.ball and values is not None and values.size in (1, len(bounds.ball.offset)):
            ball = on_ball(bounds.ball, values)
        span = on_span(bounds.span, operand.bounds.span)
        bounds = of_ball(ball, bounds.dtype) if ball else bounded(span, bounds.dtype)
    return bounds
