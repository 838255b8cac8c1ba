"""Matrix products and their fused and quantized forms."""

from collections.abc import Sequence
from functools import reduce

from opserve.runtime.graphs.proof.facts import Axis, Refusal, Shape, TensorFact, bare
from opserve.runtime.graphs.proof.masks import require_finite
from opserve.runtime.graphs.proof.spans import ZERO
from opserve.runtime.graphs.proof.step import (
    MICROSOFT,
    NodeVisit,
    broadcast,
    match,
    mix,
    mixed,
    rule,
    stretch,
)


def _contract(*axes: Axis, factors: Sequence[TensorFact] = ()) -> None:
    """Sum over paired axes. Masked positions add nothing where one factor is zero and the other finite."""
    if 0 < len(factors) == len(axes) <= 2 and any(axis.edge and axis.edge.added == ZERO for axis in axes):
        reduce(match, axes)
        for factor, axis in zip(factors, axes, strict=True):
            require_finite(factor.edge(axis).added)
    else:
        mix(*axes, why="sums over the batch axis")


def _product(left: Shape, right: Shape, factors: Sequence[TensorFact] = ()) -> Shape:
    _contract(left[-1], right[-2] if len(right) > 1 else right[0], factors=factors)
    columns = right[-1:] if len(right) > 1 else ()
    return bare((*broadcast(left[:-2], right[:-2]), *left[-2:-1], *columns))


def _swapped(shape: Shape, swap: int) -> Shape:
    return (*shape[:-2], shape[-1], shape[-2]) if swap and len(shape) > 1 else shape


@rule("MatMul")
@rule("FusedMatMul TransposeMatMul", MICROSOFT)
def matmul(step: NodeVisit) -> list[Shape]:
    operands = []
    for index, side in enumerate("AB"):
        shape = step.data(index).shape
        if step.attr(f"transBatch{side}"):
            shape = (*shape[1:-1], shape[0], shape[-1])
        operands.append(_swapped(shape, step.attr(f"trans{side}", 0)))
    return [_product(operands[0], operands[1], [step.peek(0), step.peek(1)])]


@rule("MatMulInteger QLinearMatMul")
@rule("MatMulIntegerToFloat MatMulInteger16", MICROSOFT)
def quantized_matmul(step: NodeVisit) -> list[Shape]:
    right = 3 if step.op == "QLinearMatMul" else 1
    result = _product(step.axes(0), step.axes(right))
    # Scales, zero points and the bias may hold a value for each row or column of the matrices.
    spread = [step.peek(at).shape for at in range(1, len(step.inputs)) if at != right and step.has(at)]
    of_left = {"QLinearMatMul": (1, 2, 6, 7), "MatMulInteger": (2,), "MatMulIntegerToFloat": (2, 4)}
    if any(a.size != 1 for at in of_left.get(step.op, ()) if step.has(at) for a in step.peek(at).shape):
        return [mixed(*result)]
    return [broadcast(result, *spread)]


@rule("Gemm")
@rule("FusedGemm QGemm", MICROSOFT)
def gemm(step: NodeVisit) -> list[Shape]:
    right, bias = (3, 6) if step.op == "QGemm" else (1, 2)
    result = _product(
        _swapped(step.axes(0), step.attr("transA", 0)), _swapped(step.axes(right), step.attr("transB", 0))
    )
    if step.op == "QGemm":
        result = (result[0], *mixed(result[1]))
    return [broadcast(result, step.axes(bias)) if step.has(bias) else result]


@rule("MatMulNBits MatMulBnb4", MICROSOFT)
def packed_matmul(step: NodeVisit) -> list[Shape]:
    *outer, depth = step.axes(0)
    mix(depth, why="sums over the batch axis")
    if not step.attr("transB", 1):
        raise Refusal("multiplies by an untransposed packed matrix")
    return [(*outer, Axis(step.attr("N")))]


@rule("CDist", MICROSOFT)
def distances(step: NodeVisit) -> list[Shape]:
    return [_product(step.axes(0), _swapped(step.axes(1), 1))]


@rule("Einsum")
def einsum(step: NodeVisit) -> list[Shape]:
    terms, arrow, result = step.attr("equation").replace(" ", "").replace("...", ".").partition("->")
    by_letter: dict[str, list[Axis]] = {}
    ellipses: list[Shape] = [()]
    for index, term in enumerate(terms.split(",")):
        shape = step.data(index).shape
        if "." in term:
            start = term.index(".")
            stop = start + len(shape) - len(term) + 1
            ellipses.append(shape[start:stop])
            shape, term = shape[:start] + shape[stop:], term.replace(".", "")
        for letter, axis in zip(term, shape, strict=True):
            if term.count(letter) > 1:
                mix(axis)
            by_letter.setdefault(letter, []).append(axis)
    if not arrow:
        result = "." + "".join(sorted(letter for letter, axes in by_letter.items() if len(axes) == 1))
    rest = broadcast(*ellipses)
    if "." not in result:
        mix(*rest, why="sums over the batch axis")
    summed = by_letter.keys() - set(result)
    if step.goal.unsteady and sum(any(axis.followed for axis in by_letter[each]) for each in summed) > 1:
        raise Refusal("sums over two length axes at once")
    for letter in summed:
        _contract(*by_letter[letter], factors=[step.peek(index) for index in range(len(step.inputs))])
    groups = (rest if letter == "." else (reduce(stretch, by_letter[letter]),) for letter in result)
    return [tuple(axis.bare() for group in groups for axis in group)]
