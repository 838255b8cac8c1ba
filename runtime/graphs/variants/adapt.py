"""Compiles a client's pre- and post-processing into a model's graph."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
from onnx import GraphProto, TensorProto, ValueInfoProto

from opserve.runtime.core.errors import InvalidError
from opserve.runtime.core.narrowing import is_narrowing
from opserve.runtime.core.tensors import DTYPES, FLOATS
from opserve.runtime.core.variants import Adaptation, InputSteps
from opserve.runtime.graphs.basics.builder import Builder
from opserve.runtime.graphs.basics.constants import input_at, op_of, setting
from opserve.runtime.graphs.basics.files import ModelWriter, read_model
from opserve.runtime.graphs.basics.shapes import datatype_name, declared, onnx_type
from opserve.runtime.graphs.basics.walk import rename, tensor_names, unzip_map
from opserve.runtime.graphs.variants.arranging import LAYOUT_OPS, Arrangement
from opserve.runtime.graphs.variants.normalizing import Normalization, cast, needs_floats

# Earlier opsets broadcast by other rules.
_OLDEST_OPSET = 7
# The name of every added node begins with this. Loading a variant finds its nodes by it.
_PREFIX = "adapt"
_NUMERIC = [datatype for datatype in DTYPES if datatype != "BYTES"]
_NUMERIC_TYPES = frozenset(map(onnx_type, _NUMERIC))
# Scores of the other datatypes are ranked as FP32.
_RANKED_TYPES = {"FP64": "FP64", "INT32": "FP64", "UINT32": "FP64", "INT64": "INT64", "UINT64": "INT64"}


def adapt(model: Path, steps: Adaptation, target: Path) -> None:
    """Writes the adapted model to `target`.

    Inputs keep their names. A top-k output keeps its name for the values, and gains NAME_indices.
    """
    proto = read_model(model)
    graph, builder = proto.graph, Builder(proto, _PREFIX)
    if builder.opset < _OLDEST_OPSET:
        raise InvalidError(f"the model uses opset {builder.opset}; adapting needs {_OLDEST_OPSET} or later")
    weights = {tensor.name for tensor in graph.initializer}
    inputs = [value for value in graph.input if value.name not in weights]
    for name, input_steps in steps.inputs.items():
        value = _find("input", name, inputs)
        try:
            _adapt_input(builder, graph, value, input_steps)
        except InvalidError as error:
            raise InvalidError(f"input '{name}': {error}") from None
    outputs = list(graph.output)
    for name, output_steps in steps.outputs.items():
        _add_top_k(builder, graph, _find("output", name, outputs), output_steps.top_k)
    changed = steps.inputs.keys() | steps.outputs.keys()
    for stale in [value for value in graph.value_info if value.name in changed]:
        graph.value_info.remove(stale)
    ModelWriter(model, target).save(proto)


def top_k_outputs(graph: GraphProto) -> dict[str, str]:
    """Each output that `adapt` has cut to its top k, with the output that holds the indices."""
    return {
        node.output[-1].removesuffix("_indices"): node.output[-1]
        for node in graph.node
        if node.op_type == "TopK" and node.name.startswith(f"{_PREFIX}/TopK_") and node.output
    }


def narrowed_inputs(graph: GraphProto) -> dict[str, tuple[str, ...]]:
    """Each input that `adapt` casts to a narrower datatype, with the datatypes of its casts in order.

    A Cast never fails, so the server checks each request's values against these datatypes.
    """
    # For each tensor that holds an input's own values: the input, and the datatypes that they have had.
    sources = {value.name: (value.name, [declared(value).data_type]) for value in graph.input}
    cast_through: dict[str, list[int]] = {}
    for node in graph.node:
        if input_at(node, 0) not in sources or not node.output:
            continue
        name, types = sources[node.input[0]]
        if op_of(node) == "Cast" and node.name.startswith(f"{_PREFIX}/Cast_"):
            cast_through[name] = [*types, setting(node, "to")]
            sources[node.output[0]] = name, cast_through[name]
        elif op_of(node) in LAYOUT_OPS:
            sources[node.output[0]] = name, types
    return {
        name: datatypes[1:]
        for name, types in cast_through.items()
        if _NUMERIC_TYPES.issuperset(types)
        and (datatypes := tuple(map(datatype_name, types)))
        and any(map(is_narrowing, datatypes, datatypes[1:]))
    }


def _find(kind: str, name: str, values: Iterable[ValueInfoProto]) -> ValueInfoProto:
    by_name = {value.name: value for value in values}
    if name not in by_name:
        raise InvalidError(f"the model has no {kind} '{name}'; it has {', '.join(map(repr, by_name))}")
    return by_name[name]


def _adapt_input(builder: Builder, graph: GraphProto, value: ValueInfoProto, steps: InputSteps) -> None:
    model_type = datatype_name(declared(value).data_type)
    client_type = steps.datatype or model_type
    for datatype in (model_type, client_type):
        if datatype not in _NUMERIC:
            raise InvalidError(f"the datatype {datatype} cannot be adapted; expected {', '.join(_NUMERIC)}")
    if any(output.name == value.name for output in graph.output):
        raise InvalidError("it is also an output of the model, so its form cannot change")
    normalization = Normalization(steps, client_type, model_type)
    # Only a request's own values can be checked, so no formula may feed an earlier cast to integers.
    if normalization.is_needed and (integers := set(narrowed_inputs(graph).get(value.name, ())) - FLOATS):
        raise needs_floats(min(integers))
    arrangement = Arrangement(value, steps, normalization.channels)
    tensor = normalization.add_to(
        builder, arrangement.to_plain(builder, value.name), arrangement.along_channels
    )
    tensor = cast(builder, arrangement.to_model(builder, tensor), normalization.working_type, model_type)
    rename(graph, value.name, tensor)
    builder.prepend_to(graph)
    arrangement.declare(value)
    value.type.tensor_type.elem_type = onnx_type(client_type)


def _add_top_k(builder: Builder, graph: GraphProto, value: ValueInfoProto, k: int) -> None:
    name, indices = value.name, f"{value.name}_indices"
    writer = next((node for node in graph.node if name in node.output), None)
    if writer is not None and writer.op_type == "ZipMap":
        unzip_map(writer, value)
    data_type, shape = declared(value)
    datatype = datatype_name(data_type)
    if writer is None or datatype not in _NUMERIC or datatype == "BOOL" or shape == ():
        raise InvalidError(f"output '{name}' is not a computed tensor of scores, so top_k does not apply")
    if indices in tensor_names(graph):
        raise InvalidError(
            f"the model already has a tensor '{indices}', the name that top_k gives its indices"
        )
    # Some classifiers end in [N, classes, 1, 1].
    axis = max((axis for axis, size in enumerate(shape or ()) if axis and size != 1), default=-1)
    if shape and 0 <= shape[axis] < k:
        raise InvalidError(
            f"top_k is {k}, but output '{name}' of shape {list(shape)} has {shape[axis]} scores"
        )

    scores = builder.fresh("scores")
    rename(graph, name, scores)
    _rank(builder, scores, datatype, axis, k, [name, indices])
    builder.append_to(graph)
    if shape:
        value.type.tensor_type.shape.dim[axis].dim_value = k
    positions = graph.output.add(name=indices, type=value.type)
    positions.type.tensor_type.elem_type = TensorProto.INT64


def _rank(builder: Builder, scores: str, datatype: str, axis: int, k: int, outputs: list[str]) -> None:
    """Ranks in a datatype that the engine's TopK takes, and that holds every score exactly."""
    if datatype in ("INT64", "UINT64") and builder.opset < 11:
        raise InvalidError(f"top_k of {datatype} scores needs opset 11; the model uses {builder.opset}")
    ranked_type = _RANKED_TYPES.get(datatype, "FP32")

    def in_signed_order(tensor: str) -> str:
        """Flips the top bit, so that UINT64 values sort as INT64. Doing so again restores them."""
        if datatype != "UINT64":
            return tensor
        return builder.add("Add", tensor, builder.constant(np.array(-(1 << 63), np.int64)))

    scores = in_signed_order(cast(builder, scores, datatype, ranked_type))
    results = outputs if ranked_type == datatype else [builder.fresh("values"), outputs[1]]
    if builder.opset < 10:
        builder.add("TopK", scores, outputs=results, axis=axis, k=k)
    else:
        builder.add("TopK", scores, builder.constant(np.array([k], np.int64)), outputs=results, axis=axis)
    if ranked_type != datatype:
        builder.add("Cast", in_signed_order(results[0]), outputs=outputs[:1], to=onnx_type(datatype))
