"""Reads a node's op, inputs and attributes, and finds the constant tensors that each graph can read."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from onnx import GraphProto, NodeProto, TensorProto, numpy_helper

from opserve.runtime.core.tensors import Array
from opserve.runtime.graphs.basics.files import external_bytes, is_external
from opserve.runtime.graphs.basics.walk import constant_of, subgraphs

Constants = Mapping[str, TensorProto]

_ENGINE_DOMAINS = ("", "ai.onnx", "com.microsoft", "com.ms.internal.nhwc")


def op_of(node: NodeProto) -> str:
    """The node's op type, or "" for a call of a function, which may have the name of any op."""
    return node.op_type if node.domain in _ENGINE_DOMAINS else ""


def input_at(node: NodeProto, place: int) -> str:
    """The name of an optional input, or "" if the node leaves it out."""
    return node.input[place] if place < len(node.input) else ""


def setting(node: NodeProto, name: str, default: int = 0) -> int:
    return next((each.i for each in node.attribute if each.name == name), default)


def constants_in(graph: GraphProto, outer: Constants | None = None) -> Constants:
    """The constants that `graph` can read. An initializer that is also an input is not constant."""
    found = {**(outer or {}), **{tensor.name: tensor for tensor in graph.initializer}}
    for value in graph.input:
        found.pop(value.name, None)
    for node in graph.node:
        if (tensor := constant_of(node)) is not None:
            found[node.output[0]] = tensor
    return found


def with_constants(
    graph: GraphProto, outer: Constants | None = None
) -> Iterator[tuple[GraphProto, Constants]]:
    """`graph` and every graph inside it, inner ones first, each with the constants that it can read."""
    constants = constants_in(graph, outer)
    for node in graph.node:
        for _, inner in subgraphs(node):
            yield from with_constants(inner, constants)
    yield graph, constants


def values_of(tensor: TensorProto, model: Path) -> Array:
    if is_external(tensor):
        data = b"".join(external_bytes(tensor, model))
        tensor = TensorProto(data_type=tensor.data_type, dims=tensor.dims, raw_data=data)
    return numpy_helper.to_array(tensor)
