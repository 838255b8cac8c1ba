"""Turns the arrays, lists, numbers and strings of a Python caller into the tensors that a model takes."""

import contextlib
import decimal
import reprlib
from typing import Any

import numpy as np

from opserve.runtime.core.casting import INTEGER_RANGES, misfit, narrowed
from opserve.runtime.core.errors import InvalidError
from opserve.runtime.core.tensors import DTYPES, Array, Tensor, TensorSpec, pack_strings


def to_tensor(spec: TensorSpec, value: object) -> Tensor:
    """Floats are rounded to the input's precision. Any other change of a value is an error."""
    if type(value) is np.ndarray and value.dtype is DTYPES[spec.datatype] and spec.datatype != "BYTES":
        array = value
    elif np.ma.is_masked(value):
        raise InvalidError(f"input '{spec.name}' has masked values; fill them first")
    else:
        array = _objects(spec, value) if spec.datatype == "BYTES" else _numbers(spec, value)
    if not array.ndim and spec.shape and spec.accepts(ones := (1,) * len(spec.shape)):
        array = array.reshape(ones)
    if spec.datatype == "BYTES":
        return Tensor(
            spec.name, "BYTES", array.shape, pack_strings([_utf8(spec, each) for each in array.flat])
        )
    return Tensor.of(spec.name, array)


def _numbers(spec: TensorSpec, value: object) -> Array:
    try:
        array = np.asarray(value)
    except ValueError:
        raise _ragged(spec) from None
    if array.dtype.kind in "mM":
        raise InvalidError(f"input '{spec.name}' holds dates or durations; turn them into numbers first")
    if array.dtype == DTYPES["BF16"]:
        array = array.astype(np.float32)
    # numpy reads a list that mixes integers and floats as floats, which rounds the largest integers.
    may_be_rounded = array.dtype.kind == "f" and spec.datatype in INTEGER_RANGES and array is not value
    if array.dtype.kind not in "biuf" or may_be_rounded:
        objects = _objects(spec, value)
        wide = DTYPES[spec.datatype] if spec.datatype in INTEGER_RANGES else np.float64
        array = np.array([_number(spec, each) for each in objects.flat], wide).reshape(objects.shape)
    return narrowed(spec.name, spec.datatype, array.ravel()).reshape(array.shape)


def _number(spec: TensorSpec, element: Any) -> int | float:
    if isinstance(element, np.generic):
        element = element.item()
    with contextlib.suppress(ArithmeticError, TypeError, ValueError):
        if isinstance(element, int | float | decimal.Decimal):
            if spec.datatype not in INTEGER_RANGES:
                return float(element)
            lowest, highest = INTEGER_RANGES[spec.datatype]
            if lowest <= (whole := int(element)) <= highest and whole == element:
                return whole
    raise misfit(spec.name, spec.datatype, reprlib.repr(element))


def _objects(spec: TensorSpec, value: object) -> Array:
    try:
        array = np.asarray(value, object)
    except ValueError:
        raise _ragged(spec) from None
    if any(isinstance(each, list | tuple | np.ndarray) for each in array.flat):
        raise _ragged(spec)
    return array


def _utf8(spec: TensorSpec, element: object) -> bytes:
    if isinstance(element, bytes):
        return element
    if not isinstance(element, str):
        raise InvalidError(f"input '{spec.name}' takes text, but holds {reprlib.repr(element)}")
    try:
        return element.encode()
    except UnicodeEncodeError as error:
        raise InvalidError(
            f"input '{spec.name}' holds text that UTF-8 cannot encode: {error.reason}"
        ) from None


def _ragged(spec: TensorSpec) -> InvalidError:
    return InvalidError(f"input '{spec.name}' is ragged: its nested lists differ in length")
