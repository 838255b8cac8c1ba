"""Reads a stored tensor, without loading it into the model."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from opserve.runtime.graphs.basics.files import external_bytes, is_external


def read_weight(weight: onnx.TensorProto, model: Path | None) -> NDArray[Any]:
    if model is None or not is_external(weight):
        return onnx.numpy_helper.to_array(weight)
    dtype = onnx.helper.tensor_dtype_to_np_dtype(weight.data_type)
    return np.frombuffer(b"".join(external_bytes(weight, model)), dtype).reshape(weight.dims)
