"""Bounds of elementwise ops: over the whole tensor, and at the edges of each length axis."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from opserve.runtime.graphs.proof import spans
from opserve.runtime.graphs.proof.bounds.estimates import affine, bounded, estimate, length, summed, type_of
from opserve.runtime.graphs.proof.bounds.statistics import normalization_step
from opserve.runtime.graphs.proof.facts import Bounds, Edge, Moment, Norm, TensorFact
from opserve.runtime.graphs.proof.spans import ANY, UNIT, ZERO, Span, Type
from opserve.runtime.graphs.proof.step import NodeVisit, widen


def _mapped(
    output: TensorFact, operands: Sequence[TensorFact], function: Callable[..., Span], dtype: Type
) -> TensorFact:
    def apply(arguments: Sequence[Span]) -> Span:
        return spans.fit(function(*arguments), dtype)

    axes = list(output.shape)
    for index, axis in enumerate(axes):
        along = [widen(operand.shape, len(axes))[index] for operand in operands] if axis.followed else []
        if any(each.edge for each in along):
            firsts, added = zip(*map(TensorFact.edge, operands, along), strict=True)
            axes[index] = replace(axis, edge=Edge(apply(firsts), apply(added)))
    span = apply([operand.bounds.span for operand in operands])
    return replace(output, axes=tuple(axes), bounds=Bounds(dtype, span))


@estimate(" ".join(spans.FUNCTIONS))
def arithmetic(step: NodeVisit, outputs: list[TensorFact]) -> list[TensorFact]:
    operands = [step.peek(index) for index in range(len(step.inputs))]
    typed = {"Where": operands[1:], "Pow": operands[:1]}.get(step.op, operands)
    types = [each.bounds.dtype for each in typed if each.bounds.dtype is not None]
    dtype = np.dtype(bool) if step.op in spans.TESTS else next(iter(types), None)
    result = _mapped(outputs[0], operands, spans.FUNCTIONS[step.op], dtype)
    if step.op == "IsNaN":
        return [replace(result, bounds=replace(result.bounds, moment=Moment("is NaN", operands[0].bounds)))]
    if dtype is None or dtype.kind != "f":
        return [result]
    test = operands[0].bounds.moment
    if step.op == "Where" and test == ("is NaN", operands[2].bounds) and operands[1].bounds.span == ZERO:
        # PyTorch's attention gives zeros in place of the NaN of a query that sees no key.
        kept = operands[2].bounds
        norm = kept.norm if _sizes(operands[2]) == _sizes(result) else None
        return [replace(result, bounds=Bounds(dtype, spans.hull(kept.span._replace(nan=False), ZERO), norm))]
    bounds = normalization_step(step, operands, result.bounds) or _of_vectors(step, operands, result)
    return [replace(result, bounds=bounds)]


def _of_vectors(step: NodeVisit, operands: list[TensorFact], result: TensorFact) -> Bounds:
    """The result's bounds, with what the op keeps of the length of its operands' vectors."""
    bounds, op = result.bounds, step.op
    if not (bounds.span.finite and result.shape):
        return bounds
    whole = [each for each in operands if _sizes(each) == _sizes(result)]
    if op == "Where" and (test := operands[0].bounds.span) in (ZERO, UNIT):
        chosen = operands[1 if test == UNIT else 2]
        return chosen.bounds if chosen in whole else bounds
    if op not in ("Add", "Sub", "Mul", "Div"):
        return bounds
    for vector, other in (operands,) if op == "Div" else (operands, operands[::-1]):
        if vector not in whole:
            continue
        if vector.bounds.ball and other.bounds.weight and op in ("Add", "Mul"):
            moved = affine(vector.bounds, *((other, None) if op == "Mul" else (None, other)))
            if moved.ball:
                return moved
        if op in ("Mul", "Div") and (vector.bounds.norm or vector.bounds.ball):
            span = other.bounds.span if op == "Mul" else spans.FUNCTIONS["Reciprocal"](other.bounds.span)
            norm = vector.bounds.norm or Norm(-1, length(step, vector))
            ball = (
                vector.bounds.ball.times(np.array([span.low])) if vector.bounds.ball and span.point else None
            )
            return replace(bounds, norm=norm._replace(limit=norm.limit * span.magnitude), ball=ball)
    if op in ("Add", "Sub") and all(_sizes(each)[-1:] == _sizes(result)[-1:] for each in operands):
        return replace(bounds, norm=Norm(-1, sum(length(step, each) for each in operands)))
    return bounds


def _sizes(tensor: TensorFact) -> list[object]:
    return [axis.size for axis in tensor.shape]


@estimate("Gelu FastGelu QuickGelu BiasGelu Swish Mish HardSwish LeakyRelu Elu")
def activation(step: NodeVisit, outputs: list[TensorFact]) -> list[Bounds]:
    """None of these moves a finite value further from zero, but for the slope of the last two."""
    tensor = step.peek(0)
    inner = affine(tensor.bounds, None, step.peek(1) if step.has(1) else None)
    slope = max(1, abs(step.attr("alpha", 1))) if step.op in ("LeakyRelu", "Elu") else 1
    bounds = summed(inner.span.magnitude * slope, inner.dtype)
    if not tensor.shape:
        return [bounds]
    return [replace(bounds, norm=Norm(-1, slope * length(step, replace(tensor, bounds=inner))))]


@estimate("Cast CastLike")
def cast(step: NodeVisit, outputs: list[TensorFact]) -> list[TensorFact]:
    source = step.peek(0).bounds
    dtype = type_of(step.attr("to")) if step.op == "Cast" else step.peek(1).bounds.dtype
    result = _mapped(outputs[0], [step.peek(0)], lambda span: span, dtype)
    if dtype is None or source.dtype is None:
        return [result]
    if dtype == source.dtype:
        return [replace(result, bounds=source)]
    if dtype.kind == source.dtype.kind == "f" and result.bounds.span.finite:
        weight = source.weight if dtype.itemsize > source.dtype.itemsize else None
        return [
            replace(result, bounds=replace(result.bounds, norm=source.norm, ball=source.ball, weight=weight))
        ]
    return [result]


@estimate("Clip")
def clip(step: NodeVisit, outputs: list[TensorFact]) -> list[TensorFact]:
    low, high = (
        step.peek(index).bounds.span if step.has(index) else spans.exactly(step.attr(name, default))
        for index, name, default in ((1, "min", -np.inf), (2, "max", np.inf))
    )
    tensor = step.peek(0)

    def clipped(span: Span) -> Span:
        # Without a limit of its own, the op still clips infinities to the largest finite values.
        result = spans.minimum(spans.maximum(span, low), high)
        return result if result.finite else spans.hull(result, ZERO)

    return [_mapped(outputs[0], [tensor], clipped, tensor.bounds.dtype)]


@estimate("Trilu")
def triangle(step: NodeVisit, outputs: list[TensorFact]) -> list[TensorFact]:
    """A causal mask leaves the first column all as it was, or all zero."""
    source, (*outer, columns) = step.peek(0), outputs[0].shape
    offset = step.peek(1).bounds.span if step.has(1) else ZERO
    first, added = source.edge(source.shape[-1])
    if step.attr("upper", 1):
        first = ZERO if offset.low >= 1 else spans.hull(first, ZERO)
    elif offset.low < 0:
        first = spans.hull(first, ZERO)
    if columns.followed:
        columns = replace(columns, edge=Edge(first, spans.hull(added, ZERO)))
    bounds = bounded(spans.hull(source.bounds.span, ZERO), source.bounds.dtype)
    return [replace(outputs[0], axes=(*outer, columns), bounds=bounds)]


@estimate("DequantizeLinear GatherBlockQuantized")
def dequantize(step: NodeVisit, outputs: list[TensorFact]) -> list[Bounds]:
    place = 1 if step.op == "DequantizeLinear" else 2
    scale = step.peek(place).bounds
    # The zero point tells the type where the values do not. Four-bit types have none here.
    types = [step.peek(at).bounds.dtype for at in (0, place + 1) if step.has(at)]
    known = [dtype for dtype in types if dtype is not None and dtype.kind in "iu"]
    if not known or step.attr("output_dtype"):
        return []
    return [summed(2.0 ** (8 * known[0].itemsize) * scale.span.magnitude, scale.dtype)]


@estimate("QuantizeLinear")
def quantize(step: NodeVisit, outputs: list[TensorFact]) -> list[Bounds]:
    if step.has(2):
        return [bounded(ANY, step.peek(2).bounds.dtype)]
    return [bounded(ANY, type_of(step.attr("output_dtype")) if step.attr("output_dtype") else np.dtype("u1"))]


@estimate("RotaryEmbedding")
def rotation(step: NodeVisit, outputs: list[TensorFact]) -> list[Bounds]:
    source = step.peek(0).bounds
    tables = (2, 3) if step.node.domain == "com.microsoft" else (1, 2)
    gain = max(1, sum(step.peek(index).bounds.span.magnitude for index in tables))
    return [summed(source.span.magnitude * gain, source.dtype)]
