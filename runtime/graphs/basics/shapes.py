"""What can be known of a model's tensors without running it."""

import contextlib
import math
from typing import NamedTuple

import onnx
from onnx import ModelProto, TensorProto, ValueInfoProto

from opserve.runtime.core.tensors import DATATYPES, DTYPES, Shape
from opserve.runtime.graphs.basics.walk import all_graphs, all_tensors, all_weights

# Shape inference reads the values of small tensors only: shapes, axes and bounds.
_READ_ELEMENTS = 1024


class Known(NamedTuple):
    """A tensor's element type and shape. -1 is a variable size, and a `shape` of None an unknown rank."""

    data_type: int
    shape: Shape | None


def datatype_name(data_type: int) -> str:
    """The protocol's name for an ONNX element type, or ONNX's own where the protocol has none."""
    dtype = onnx.helper.tensor_dtype_to_np_dtype(data_type) if data_type else None
    return DATATYPES[dtype] if dtype in DATATYPES else TensorProto.DataType.Name(data_type)


def onnx_type(datatype: str) -> int:
    return onnx.helper.np_dtype_to_tensor_dtype(DTYPES[datatype])


def declared(value: ValueInfoProto) -> Known:
    tensor = value.type.tensor_type
    sizes = (max(dim.dim_value, -1) if dim.HasField("dim_value") else -1 for dim in tensor.shape.dim)
    return Known(tensor.elem_type, tuple(sizes) if tensor.HasField("shape") else None)


def infer(model: ModelProto) -> dict[str, Known]:
    """The type and shape of each tensor, by name, in subgraphs too.

    This empties the large weights of `model`, because shape inference would copy them.
    """
    known = {name: Known(tensor.data_type, tuple(tensor.dims)) for name, tensor in all_weights(model)}
    for tensor in all_tensors(model):
        if math.prod(tensor.dims) > _READ_ELEMENTS:
            tensor.CopyFrom(TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims))
    with contextlib.suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        model = onnx.shape_inference.infer_shapes(model, data_prop=True)
    for graph in all_graphs(model.graph):
        for value in (*graph.input, *graph.output, *graph.value_info):
            if value.type.tensor_type.elem_type:
                known.setdefault(value.name, declared(value))
    return known
