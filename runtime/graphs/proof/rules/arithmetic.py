"""The values that elementwise ops compute: on small tensors and on symbolic sizes."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from opserve.runtime.graphs.proof.facts import MAX_VALUES, TensorFact, known
from opserve.runtime.graphs.proof.sizes import (
    Product,
    Size,
    add,
    derived,
    divide,
    fresh,
    is_natural,
    quotient,
    whole,
)

_MAX_SYMBOLIC = 64


def _divide(left: Any, right: Any) -> Any:
    if np.result_type(left, right).kind == "f":
        return np.divide(left, right)
    return (left - np.fmod(left, right)) // right


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Abs": np.abs,
    "Add": np.add,
    "And": np.logical_and,
    "Ceil": np.ceil,
    "Div": _divide,
    "Equal": np.equal,
    "Floor": np.floor,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "IsNaN": np.isnan,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Max": lambda *values: reduce(np.maximum, values),
    "Min": lambda *values: reduce(np.minimum, values),
    "Mod": np.mod,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Or": np.logical_or,
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
    "Where": np.where,
}
_COMPARISONS = {"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"}


def with_symbols(tensor: TensorFact) -> TensorFact:
    """Give a short shared vector of unknown values a symbol each, so that it can join a list of sizes."""
    if tensor.values is not None or not tensor.shared or tensor.axes is None or len(tensor.axes) > 1:
        return tensor
    length = tensor.axes[0].size if tensor.axes else 1
    if not isinstance(length, int) or length > _MAX_SYMBOLIC:
        return tensor
    symbols = np.array([fresh(natural=False) for _ in range(length)], object)
    return TensorFact(tensor.axes, symbols if tensor.axes else symbols.reshape(()))


def result_type(op: str, operands: Sequence[TensorFact]) -> np.dtype[Any] | None:
    if op in _COMPARISONS or op in ("And", "Or", "Not", "IsNaN"):
        return np.dtype(bool)
    return _operand_type(op, operands) if op in FUNCTIONS else None


def _operand_type(op: str, operands: Sequence[TensorFact]) -> np.dtype[Any] | None:
    typed = operands[1:] if op == "Where" else operands
    return next((operand.dtype for operand in typed if operand.dtype is not None), None)


def fold(op: str, operands: Sequence[TensorFact]) -> TensorFact | None:
    """The result with its values, if those of all operands are known."""
    if any(operand.leak for operand in operands):
        operands = [with_symbols(operand) for operand in operands]
    arrays = [operand.values for operand in operands if operand.values is not None]
    if op not in FUNCTIONS or len(arrays) < len(operands):
        return None
    count = np.prod(np.broadcast_shapes(*(array.shape for array in arrays)))
    with np.errstate(all="ignore"):
        if all(array.dtype != object for array in arrays) and count <= MAX_VALUES:
            result = np.asarray(FUNCTIONS[op](*arrays))
            return known(result, result.dtype)
        dtype = _operand_type(op, operands)
        if dtype is None or count > _MAX_SYMBOLIC:
            return None
        each = np.frompyfunc(lambda *values: _symbolic(op, dtype, values), len(arrays), 1)
        result = np.array(each(*(array.astype(object) for array in arrays)), object)
    return known(result, np.dtype(result_type(op, operands)))


def _symbolic(op: str, dtype: np.dtype[Any], values: Sequence[Any]) -> Any:
    if op == "Where" and not isinstance(values[0], Product):
        return values[1] if values[0] else values[2]
    if not any(isinstance(value, Product) for value in values):
        return FUNCTIONS[op](*(np.array(value, dtype) for value in values)).item()
    values = list(map(whole, values))
    naturals = all(map(is_natural, values))
    if len(values) == 2 and all(isinstance(value, Size) for value in values):
        result = _binary(op, values[0], values[1], floors=naturals and dtype.kind != "f")
        if result is not None:
            return result
    if op in ("Abs", "Ceil", "Floor") and naturals:
        return values[0]
    return derived(op, str(dtype), *values, natural=naturals and op in ("Max", "Min", "Mod", "Where"))


def _binary(op: str, left: Size, right: Size, floors: bool) -> Size | None:
    if op == "Mul":
        return left * right
    if op in ("Add", "Sub"):
        return add(left, right if op == "Add" else right * -1)
    if op == "Div":
        return quotient(left, right) if floors else divide(left, right)
    if op == "Mod":
        return 0 if floors and divide(left, right) is not None else None
    if op in ("Max", "Min"):
        return left if left == right else None
    if op in _COMPARISONS:
        if left == right:
            return bool(FUNCTIONS[op](0, 0))
        if is_natural(left) and isinstance(right, int) and (right < 0 or (right == 0 and op == "Less")):
            return bool(FUNCTIONS[op](0, right))
    return None


def scalar(op: str, values: Sequence[float | None]) -> float | None:
    """The op on single values, of which some may be unknown."""
    if op == "Where" and values[0] is not None:
        return values[1] if values[0] else values[2]
    numbers = [value for value in values if value is not None]
    if len(numbers) == len(values):
        # Without the element type, an inexact division could be either kind.
        if (
            op not in FUNCTIONS
            or op == "Mod"
            or (op == "Div" and (not numbers[1] or numbers[0] % numbers[1]))
        ):
            return None
        with np.errstate(all="ignore"):
            return float(FUNCTIONS[op](*numbers))
    return None
