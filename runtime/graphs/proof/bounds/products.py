"""Bounds of matrix products, and of the scores and results of fused attention."""

import math
from dataclasses import replace

import numpy as np

from opserve.runtime.graphs.proof import spans
from opserve.runtime.graphs.proof.balls import Ball, Reader
from opserve.runtime.graphs.proof.bounds.estimates import (
    affine,
    bounded,
    count,
    estimate,
    head_length,
    length,
    of_ball,
    summed,
)
from opserve.runtime.graphs.proof.facts import Axis, Bounds, TensorFact
from opserve.runtime.graphs.proof.spans import ANY, Span
from opserve.runtime.graphs.proof.step import MICROSOFT, NodeVisit


def _product(step: NodeVisit, left: TensorFact, right: TensorFact, flips: tuple[int, int] = (0, 0)) -> Bounds:
    dtype, depths = left.bounds.dtype, []
    for tensor, is_last in ((left, not flips[0]), (right, flips[1])):
        depths.append(-1 if is_last or len(tensor.shape) == 1 else -2)
    depth, read = left.shape[-1].size, right.bounds.weight
    if not (left.bounds.span.finite and right.bounds.span.finite):
        return bounded(ANY, dtype)
    if read and len(right.shape) == 2 and not flips[0] and isinstance(depth, int):
        matrix: Reader = (lambda: read().T) if flips[1] else read
        ball = left.bounds.ball or Ball.of(length(step, left), depth)
        return of_ball(ball.through(matrix), dtype)
    limit = length(step, left, depths[0]) * length(step, right, depths[1])
    for weights, axis, values in ((left, depths[0], right), (right, depths[1], left)):
        if (norm := weights.bounds.norm) and norm.absolute and norm.axis == axis:
            limit = min(limit, norm.limit * values.bounds.span.magnitude)
    return summed(limit, dtype)


def _constant(value: float) -> TensorFact:
    return TensorFact((), bounds=Bounds(None, spans.exactly(value), weight=lambda: np.array(value)))


@estimate("MatMul FusedMatMul TransposeMatMul Gemm")
def matmul(step: NodeVisit, outputs: list[TensorFact]) -> list[Bounds]:
    if step.attr("transBatchA") or step.attr("transBatchB") or step.attr("beta", 1) != 1:
        return []
    product = _product(step, step.peek(0), step.peek(1), (step.attr("transA", 0), step.attr("transB", 0)))
    factor = None if step.attr("alpha", 1) == 1 else _constant(step.attr("alpha"))
    return [affine(product, factor, step.peek(2) if step.has(2) else None)]


@estimate("Einsum")
def einsum(step: NodeVisit, outputs: list[TensorFact]) -> list[Bounds]:
    terms, arrow, result = step.attr("equation").replace(" ", "").partition("->")
    if not arrow or ("..." in terms and "..." not in result):
        return []
    limit = 1.0
    depths: dict[str, float] = {}
    for index, term in enumerate(terms.split(",")):
        tensor, (before, _, after) = step.peek(index), term.partition("...")
        limit *= max(1, tensor.bounds.span.magnitude)
        for letter, axis in (*zip(before, tensor.shape), *zip(after[::-1], tensor.shape[::-1])):  # noqa: B905
            if letter not in result:
                depths[letter] = max(depths.get(letter, 1.0), count(step, axis))
    return [summed(limit * math.prod(depths.values()), step.peek(0).bounds.dtype)]


@estimate("MatMulInteger")
def integer_matmul(step: NodeVisit, outputs: list[TensorFact]) -> list[Bounds]:
    return [bounded(ANY, np.dtype(np.int32))]


@estimate("MatMulNBits")
def packed_matmul(step: NodeVisit, outputs: list[TensorFact]) -> list[Bounds]:
    source, zero = step.peek(0).bounds, step.peek(3).bounds.span.magnitude if step.has(3) else 0
    weight = (2 ** step.attr("bits", 4) + zero) * step.peek(2).bounds.span.magnitude
    product = summed(step.attr("K") * weight * source.span.magnitude, source.dtype)
    return [affine(product, None, step.peek(5) if step.has(5) else None)]


def _projections(step: NodeVisit) -> list[TensorFact] | None:
    """The queries, keys and values of a fused attention op, with its own weights and bias applied."""
    if step.node.domain != MICROSOFT:
        return [step.peek(index) for index in range(3)]
    if step.op == "MultiHeadAttention":
        tensors = [step.peek(index) for index in range(3)]
        if not step.has(3):
            return tensors
        bias, widths = step.peek(3).bounds, [tensor.shape[-1].size for tensor in tensors]
        if not (read := bias.weight) or any(len(tensor.shape) != 3 for tensor in tensors):
            return None
        parts = np.split(read(), np.cumsum(np.array(widths[:2])))
        shifts = [TensorFact((Axis(len(part)),), bounds=replace(bias, weight=part.view)) for part in parts]
        return [replace(t, bounds=affine(t.bounds, None, s)) for t, s in zip(tensors, shifts, strict=True)]
    if step.op != "Attention":
        return None
    packed = affine(_product(step, step.peek(0), step.peek(1)), None, step.peek(2) if step.has(2) else None)
    if (ball := packed.ball) is None:
        return None
    sizes = step.attr("qkv_hidden_sizes") or [len(ball.offset) // 3] * 3
    return [
        TensorFact((Axis(width),), bounds=of_ball(ball.part(stop - width, stop), packed.dtype))
        for width, stop in zip(sizes, np.cumsum(sizes), strict=True)
    ]


def attention_spans(step: NodeVisit) -> tuple[Span, Span]:
    """The spans of a fused attention op's scores, before any mask, and of the values that they weigh."""
    if (projections := _projections(step)) is None:
        return ANY, ANY
    query, key, value = projections
    width = query.shape[-1].size
    if not isinstance(width, int):
        return ANY, ANY
    if len(query.shape) < 4:
        width //= step.attr("num_heads") or step.attr("q_num_heads")
    product = summed(head_length(step, query, width) * head_length(step, key, width), query.bounds.dtype)
    scale = spans.exactly(step.attr("scale") or width**-0.5)
    return spans.fit(spans.multiply(product.span, scale), product.dtype), value.bounds.span
