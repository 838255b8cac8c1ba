"""Brings a model into the form that the quantizer handles: FP32, folded, with named nodes and weights."""

import contextlib
import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from onnx import ModelProto, TensorProto, helper, numpy_helper

from opserve.runtime.core.errors import InvalidError, OpserveError
from opserve.runtime.engines import quantizer
from opserve.runtime.engines.session import explain
from opserve.runtime.graphs.basics.builder import Builder, opset_of
from opserve.runtime.graphs.basics.files import (
    load_external_data,
    needs_external_data,
    read_model,
    write_loaded,
)
from opserve.runtime.graphs.basics.walk import all_graphs, all_nodes, all_tensors, model_graphs, rename
from opserve.runtime.graphs.int8.choice import scopes

# The first opset with a scale for each channel, and the IR version that goes with it.
PER_CHANNEL_OPSET, _IR_VERSION = 13, 7
_OPTIONAL_BIAS_OPSET = 11


@contextlib.contextmanager
def refusals() -> Iterator[None]:
    """Turns any failure of the quantizer into InvalidError. It has no error type, and also asserts."""
    try:
        yield
    except (OpserveError, OSError, MemoryError):
        raise
    except Exception as error:
        reason = explain(error, Path(tempfile.gettempdir()))
        raise InvalidError(f"the quantizer cannot handle this model: {reason}") from None


@refusals()
def prepare(proto: ModelProto) -> ModelProto:
    """A model with the same inputs, outputs and results. `proto` must be wholly loaded, and is used up."""
    outputs = [onnx.ValueInfoProto.FromString(value.SerializeToString()) for value in proto.graph.output]
    proto = _upgraded(proto)
    _fix_weights(proto)
    _widen(proto)
    domains = {entry.domain for entry in proto.opset_import}
    proto = _folded(proto)
    domains.update(node.domain for node in all_nodes(proto))
    for unused in [entry for entry in proto.opset_import if entry.domain not in domains]:
        proto.opset_import.remove(unused)
    for value, original in zip(proto.graph.output, outputs, strict=True):
        value.CopyFrom(original)
    _detach_sums(proto)
    _name_nodes(proto)
    return proto


def _folded(model: ModelProto) -> ModelProto:
    with tempfile.TemporaryDirectory(prefix="opserve-int8-") as folder:
        is_large, plain, folded = (
            needs_external_data(model),
            Path(folder, "plain.onnx"),
            Path(folder, "model.onnx"),
        )
        write_loaded(model, plain)
        quantizer.fold(plain, folded, with_external_data=is_large)
        model = read_model(folded)
        load_external_data(model, folded)
    return model


def _upgraded(model: ModelProto) -> ModelProto:
    """The model at the per-channel opset, or unchanged if the converter refuses one of its old ops."""
    if opset_of(model) < PER_CHANNEL_OPSET:
        try:
            converted = onnx.version_converter.convert_version(model, PER_CHANNEL_OPSET)
        except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError):
            return model
        converted.functions.extend(model.functions[len(converted.functions) :])
        return converted
    return model


def _fix_weights(model: ModelProto) -> None:
    """Removes weights from the inputs. Old exports list them there, which keeps them from being constant."""
    model.ir_version = max(model.ir_version, _IR_VERSION)
    weights = {tensor.name for tensor in model.graph.initializer}
    for value in [value for value in model.graph.input if value.name in weights]:
        model.graph.input.remove(value)


def _widen(model: ModelProto) -> None:
    """Makes all FP16 work FP32, behind casts at the inputs and outputs. Integer kernels start from FP32."""
    half, full = TensorProto.FLOAT16, TensorProto.FLOAT
    for tensor in all_tensors(model):
        if tensor.data_type == half:
            tensor.CopyFrom(
                numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name)
            )
    for node in all_nodes(model):
        for attribute in node.attribute:
            if attribute.name in ("to", "dtype") and attribute.i == half:
                attribute.i = full
    graph, builder = model.graph, Builder(model, "int8")
    for each in model_graphs(model):
        del each.value_info[:]
        for value in (*each.input, *each.output) if each is not graph else ():
            if value.type.tensor_type.elem_type == half:
                value.type.tensor_type.elem_type = full
    for value in graph.input:
        if value.type.tensor_type.elem_type == half:
            rename(graph, value.name, builder.add("Cast", value.name, to=full))
    builder.prepend_to(graph)
    written = {name for node in graph.node for name in node.output}
    for value in graph.output:
        if value.type.tensor_type.elem_type == half and value.name in written:
            rename(graph, value.name, wide := builder.fresh("wide"))
            builder.add("Cast", wide, outputs=[value.name], to=half)
    builder.append_to(graph)


def _detach_sums(model: ModelProto) -> None:
    """Splits a Gemm into a product and an Add, unless it adds a constant vector, as an INT8 Gemm must."""
    builder = Builder(model, "int8")
    for graph, weights in scopes(model.graph) if builder.opset >= _OPTIONAL_BIAS_OPSET else ():
        for index, node in reversed(list(enumerate(graph.node))):
            plain = all(each.f == 1 for each in node.attribute if each.name == "beta")
            if node.op_type != "Gemm" or not plain or not any(node.input[2:]):
                continue
            dims = weights[node.input[2]].dims if node.input[2] in weights else []
            if len(dims) != 1 or dims[0] == 1:
                product = builder.fresh("product")
                graph.node.insert(
                    index + 1, helper.make_node("Add", [product, node.input.pop()], node.output)
                )
                node.output[0] = product


def _name_nodes(model: ModelProto) -> None:
    """Gives every node a unique name, because the quantizer picks nodes by name."""
    taken: set[str] = set()
    numbers = itertools.count()
    for graph in all_graphs(model.graph):
        for node in graph.node:
            while not node.name or node.name in taken:
                node.name = f"{node.op_type}_{next(numbers)}"
            taken.add(node.name)
