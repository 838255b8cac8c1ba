"""Reaches every part of an ONNX model: subgraphs, functions, and weights wherever they are kept."""

import itertools
import math
from collections.abc import Iterator
from graphlib import TopologicalSorter

import onnx
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto

_NARROW_BITS = {"INT2": 2, "UINT2": 2, "INT4": 4, "UINT4": 4, "FLOAT4E2M1": 4}
_PLAIN_CONSTANTS = {
    "value_float": TensorProto.FLOAT,
    "value_floats": TensorProto.FLOAT,
    "value_int": TensorProto.INT64,
    "value_ints": TensorProto.INT64,
}


def subgraphs(node: NodeProto) -> Iterator[tuple[str, GraphProto]]:
    """The graphs directly inside a node, each with its attribute's name."""
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.name, attribute.g
        for graph in attribute.graphs:
            yield attribute.name, graph


def all_graphs(graph: GraphProto) -> Iterator[GraphProto]:
    """`graph` and every graph inside it, outer ones first."""
    yield graph
    for node in graph.node:
        for _, inner in subgraphs(node):
            yield from all_graphs(inner)


def model_graphs(model: ModelProto) -> Iterator[GraphProto]:
    """Every graph of the model, those inside its functions included."""
    yield from all_graphs(model.graph)
    for function in model.functions:
        for node in function.node:
            for _, inner in subgraphs(node):
                yield from all_graphs(inner)


def all_nodes(model: ModelProto) -> Iterator[NodeProto]:
    for graph in model_graphs(model):
        yield from graph.node
    for function in model.functions:
        yield from function.node


def reads(node: NodeProto) -> list[str]:
    """A node's inputs, and the names that nodes of its subgraphs read."""
    inside = (name for _, graph in subgraphs(node) for inner in graph.node for name in reads(inner))
    return [name for name in (*node.input, *inside) if name]


def tensor_names(graph: GraphProto) -> set[str]:
    """Every name defined in `graph` or below it."""
    names: set[str] = set()
    for each in all_graphs(graph):
        names.update(value.name for value in each.input)
        names.update(tensor.name for tensor in each.initializer)
        names.update(name for node in each.node for name in node.output)
    return names


def rename(graph: GraphProto, old: str, new: str) -> None:
    """Renames a tensor in all nodes, at any depth. The inputs and outputs of `graph` keep their names."""
    for node in graph.node:
        for names in (node.input, node.output):
            if old in names:
                names[:] = [new if name == old else name for name in names]
        for _, inner in subgraphs(node):
            if all(
                own != old for own in (*(v.name for v in inner.input), *(t.name for t in inner.initializer))
            ):
                rename(inner, old, new)
                for value in inner.output:
                    value.name = new if value.name == old else value.name


def sort_nodes(graph: GraphProto) -> None:
    """Puts each node after those whose outputs it reads."""
    nodes = list(graph.node)
    writers = {name: index for index, node in enumerate(nodes) for name in node.output}
    needs = {
        index: [writers[name] for name in reads(node) if name in writers] for index, node in enumerate(nodes)
    }
    del graph.node[:]
    graph.node.extend(nodes[index] for index in TopologicalSorter(needs).static_order())


def drop_unused_weights(model: ModelProto) -> None:
    used = {name for node in model.graph.node for name in reads(node)}
    used.update(value.name for graph in all_graphs(model.graph) for value in (*graph.input, *graph.output))
    for graph in all_graphs(model.graph):
        for index in reversed(range(len(graph.initializer))):
            if graph.initializer[index].name not in used:
                del graph.initializer[index]


def unzip_map(node: NodeProto, output: ValueInfoProto) -> list[str]:
    """Turns a ZipMap into an Identity, so that `output` is a tensor of scores. Returns the class names."""
    labels = [each for attribute in node.attribute for each in (*attribute.strings, *attribute.ints)]
    node.op_type, node.domain = "Identity", ""
    del node.attribute[:]
    output.type.CopyFrom(onnx.helper.make_tensor_type_proto(TensorProto.FLOAT, [None, len(labels)]))
    return [each.decode(errors="replace") if isinstance(each, bytes) else str(each) for each in labels]


def all_weights(model: ModelProto) -> Iterator[tuple[str, TensorProto]]:
    """Initializers and Constant nodes by the name that nodes read. Sibling subgraphs may repeat a name.

    The tensors are the model's own, so changing one changes the model. To make that possible, a Constant
    that holds plain numbers is rewritten to hold a tensor.
    """
    for graph in model_graphs(model):
        yield from ((tensor.name, tensor) for tensor in graph.initializer)
    for node in all_nodes(model):
        if (tensor := constant_of(node)) is not None:
            yield node.output[0], tensor


def constant_of(node: NodeProto) -> TensorProto | None:
    """The tensor that a Constant node holds. One held as plain numbers is first rewritten as a tensor."""
    if node.op_type != "Constant" or len(node.attribute) != 1 or node.attribute[0].ref_attr_name:
        return None
    attribute = node.attribute[0]
    if attribute.name in _PLAIN_CONSTANTS:
        value = onnx.helper.get_attribute_value(attribute)
        dims, values = ([len(value)], value) if isinstance(value, list) else ([], [value])
        tensor = onnx.helper.make_tensor("", _PLAIN_CONSTANTS[attribute.name], dims, values)
        attribute.CopyFrom(onnx.helper.make_attribute("value", tensor))
    return attribute.t if attribute.HasField("t") and node.output else None


def all_tensors(model: ModelProto) -> Iterator[TensorProto]:
    """Every stored tensor, named or not. Any of them may keep its values in external data."""
    sparse = []
    for graph in model_graphs(model):
        yield from graph.initializer
        sparse += list(graph.sparse_initializer)
    defaults = (attribute for function in model.functions for attribute in function.attribute_proto)
    for attribute in itertools.chain(
        (each for node in all_nodes(model) for each in node.attribute), defaults
    ):
        yield from (attribute.t,) if attribute.HasField("t") else attribute.tensors
        sparse += (
            [attribute.sparse_tensor] if attribute.HasField("sparse_tensor") else attribute.sparse_tensors
        )
    for tensor in sparse:
        yield from (tensor.values, tensor.indices)


def element_bytes(data_type: int, count: int) -> int:
    bits = _NARROW_BITS.get(TensorProto.DataType.Name(data_type))
    return math.ceil(count * (bits or 8 * onnx.helper.tensor_dtype_to_np_dtype(data_type).itemsize) / 8)


def tensor_bytes(tensor: TensorProto) -> int:
    """The tensor's size, computed from its shape so that external data need not be loaded."""
    if tensor.data_type == TensorProto.STRING:
        return sum(map(len, tensor.string_data))
    return element_bytes(tensor.data_type, math.prod(tensor.dims))


def weight_bytes(model: ModelProto) -> int:
    """The size of the model's parameters, including those that nodes keep as plain numbers in attributes."""
    listed = sum(
        4 * (len(attribute.floats) + attribute.HasField("f"))
        + 8 * (len(attribute.ints) + attribute.HasField("i"))
        for node in all_nodes(model)
        if node.op_type == "Constant" or node.domain == "ai.onnx.ml"
        for attribute in node.attribute
    )
    return listed + sum(map(tensor_bytes, all_tensors(model)))
