"""Converts between arrays and the values for which onnxruntime has no array of its own."""

from typing import Any

import numpy as np
import onnxruntime as ort

from opserve.runtime.core.errors import InvalidError
from opserve.runtime.core.tensors import Array

_ONNX_BF16 = 16


def bfloat16_value(array: Array) -> Any:
    bits = np.require(array.view(np.uint16), requirements="C")
    return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, _ONNX_BF16)


def stack(name: str, items: list[Any]) -> Array:
    """An output that is a sequence of tensors or of maps, as one tensor."""
    if not items or isinstance(items[0], dict):
        return np.array([list(row.values()) for row in items], np.float32)
    shapes = sorted({item.shape for item in items})
    if len(shapes) > 1:
        raise InvalidError(
            f"output '{name}' is a sequence of differing shapes ({list(shapes[0])}, {list(shapes[1])}), "
            "which one tensor cannot carry; request the other outputs only"
        )
    return np.stack(items)
