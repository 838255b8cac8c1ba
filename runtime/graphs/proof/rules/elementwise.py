"""Ops that compute each element from the elements at the same index."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from opserve.runtime.graphs.proof.facts import (
    REAL_LENGTH,
    Axis,
    FlatIndex,
    Refusal,
    Shape,
    TensorFact,
    bare,
    known,
)
from opserve.runtime.graphs.proof.rules import arithmetic
from opserve.runtime.graphs.proof.sizes import Product, Size, derived, is_natural
from opserve.runtime.graphs.proof.step import (
    LEAK,
    MICROSOFT,
    NodeVisit,
    broadcast,
    by_position,
    mix,
    mixed,
    rule,
)

# Types that hold any realistic size exactly.
_WIDE = {np.dtype(kind) for kind in (np.int32, np.int64, np.float32, np.float64)}


@rule("Abs Add And Ceil Div Equal Floor Greater GreaterOrEqual IsNaN Less LessOrEqual Max Min Mod Mul Neg")
@rule("Not Or Sqrt Sub Where Acos Acosh Asin Asinh Atan Atanh BitShift BitwiseAnd BitwiseNot BitwiseOr")
@rule("BitwiseXor Celu Cos Cosh Elu Erf Exp Gelu HardSigmoid HardSwish IsInf LeakyRelu Log Mean Mish")
@rule("Pow PRelu Reciprocal RegexFullMatch Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign")
@rule("StringConcat Sum Swish Tan Tanh ThresholdedRelu Xor Affine ScaledTanh ParametricSoftplus")
@rule("Gelu FastGelu QuickGelu BiasGelu BiasAdd", MICROSOFT)
def elementwise(step: NodeVisit) -> list[TensorFact]:
    if step.opset < 7 and (step.attr("axis") is not None or step.op == "PRelu"):
        raise Refusal("uses the broadcasting of an old opset")
    operands = [step.tensor(index) for index in range(len(step.inputs)) if step.has(index)]
    op = "fmod" if step.attr("fmod") else step.op
    if (folded := arithmetic.fold(op, operands)) is not None:
        return [folded]
    axes = broadcast(*(operand.shape for operand in operands))
    if len(operands) == 2 and (index := _index_arithmetic(op, operands, axes)) is not None:
        return [index]
    if any(operand.leak for operand in operands):
        # Exporters combine index tensors only to read off their common shape.
        if op in ("Add", "Max") and all(o.shared or (o.leak and o.values is None) for o in operands):
            return [TensorFact(axes, leak=True)]
        raise Refusal(LEAK)
    level = arithmetic.scalar(op, [operand.level for operand in operands])
    return [TensorFact(axes, dtype=arithmetic.result_type(op, operands), level=level)]


def _index_arithmetic(op: str, operands: Sequence[TensorFact], axes: Shape) -> TensorFact | None:
    """Keep track of indices that are built from a Range, so that a lookup can see what they pick."""
    left, right = operands
    if op == "GreaterOrEqual" and left.below is not None and right.level == 0:
        return TensorFact(tuple(Axis(axis.size, uniform=True) for axis in axes), level=1.0)
    if left.mask_total and (op, right.level) in (("Sub", 1), ("Add", -1)):
        return TensorFact(axes, below=REAL_LENGTH)
    leak = left.leak or right.leak
    for index, other in ((left, right), (right, left)):
        is_ramp = any(axis.ramp for axis in index.shape)
        if is_ramp and (op, other.level) in (("Add", 0), ("Mul", 1)) and bare(index.shape) == axes:
            return index
        if op == "Mul" and is_ramp and other.values is not None and other.values.size == 1:
            stride = other.values.ravel().tolist()[0]
            if isinstance(stride, Size):
                return TensorFact(axes, leak=leak, flat=FlatIndex(index, stride, None))
        if op == "Add" and index.flat and not other.leak:
            minor = arithmetic.fold(op, [index.flat.minor, other]) if index.flat.minor else other
            if minor:
                return TensorFact(axes, leak=leak, flat=index.flat._replace(minor=minor))
    return None


@rule("Cast")
def cast(step: NodeVisit) -> list[TensorFact]:
    return [_cast(step.tensor(0), np.dtype(onnx.helper.tensor_dtype_to_np_dtype(step.attr("to"))))]


@rule("CastLike")
def cast_like(step: NodeVisit) -> list[TensorFact]:
    dtype = step.tensor(1).dtype
    if dtype is not None:
        return [_cast(step.tensor(0), dtype)]
    return [_converted(step.data(0), lambda value: value if value in (0, 1) else None)]


def _cast(tensor: TensorFact, dtype: np.dtype[Any]) -> TensorFact:
    if dtype.kind not in "biuf" or (dtype.kind == "f" and dtype.itemsize < 2):
        if tensor.leak:
            raise Refusal(LEAK)
        return TensorFact(bare(tensor.shape))

    def convert(value: Any) -> Any:
        if not isinstance(value, Product):
            return np.array(value).astype(dtype).item()
        if dtype in _WIDE and is_natural(value):
            return value
        return derived("Cast", str(dtype), value, natural=False)

    with np.errstate(all="ignore"):
        if tensor.numbers is not None:
            return known(tensor.numbers, dtype)
        if tensor.values is not None:
            return known(np.array(np.frompyfunc(convert, 1, 1)(tensor.values), object), dtype)
        if dtype.kind == "i" and dtype in _WIDE and (tensor.below is not None or tensor.mask_total):
            return replace(tensor, dtype=dtype)
        if tensor.leak:
            raise Refusal(LEAK)
        return replace(_converted(tensor, lambda value: float(convert(value))), dtype=dtype)


def _converted(tensor: TensorFact, convert: Callable[[float], float | None]) -> TensorFact:
    return TensorFact(bare(tensor.shape), level=None if tensor.level is None else convert(tensor.level))


@rule("Identity")
def identity(step: NodeVisit) -> list[TensorFact]:
    return [step.tensor(0)]


@rule("Clip")
def clip(step: NodeVisit) -> list[Shape]:
    return [step.axes(0)]


@rule("Dropout")
def dropout(step: NodeVisit) -> list[TensorFact | Shape]:
    if (step.has(2) and step.sizes(2) != [0]) or (step.opset < 7 and not step.attr("is_test")):
        raise Refusal("drops values at random in training mode")
    return [step.data(0), step.axes(0)]


@rule("QuantizeLinear DequantizeLinear")
@rule("QuantizeLinear DequantizeLinear", MICROSOFT)
def quantize(step: NodeVisit) -> list[Shape]:
    axes = list(step.axes(0))
    scale = step.peek(1).shape
    if step.attr("block_size"):
        return [mixed(*axes)]
    if any(axis.size != 1 for axis in scale):
        index = step.axis(len(axes), 1)
        mix(axes[index], why="has a scale for each position of the batch axis")
        axes[index] = Axis(axes[index].size)
    return [tuple(axes)]


@rule("QLinearSigmoid QLinearLeakyRelu QLinearAdd QLinearMul QLinearWhere", MICROSOFT)
def quantized_elementwise(step: NodeVisit) -> list[Shape]:
    operands = {"QLinearAdd": (0, 3), "QLinearMul": (0, 3), "QLinearWhere": (0, 1, 4)}.get(step.op, (0,))
    return [broadcast(*map(step.axes, operands))]


@rule("Trilu")
@rule("Trilu", MICROSOFT)
def triangle(step: NodeVisit) -> list[Shape]:
    *outer, rows, columns = step.axes(0)
    return [(*outer, by_position(step, rows), by_position(step, columns))]
