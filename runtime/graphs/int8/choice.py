"""Which nodes to compute in INT8."""

from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from onnx import GraphProto, NodeProto, TensorProto

from opserve.runtime.graphs.basics.walk import reads, subgraphs

# These ops multiply by weights. INT8 gains its speed in them.
PRODUCTS = ("Conv", "Gemm", "MatMul")
# These ops are quantized only between convolutions. Anywhere else, INT8 would cost accuracy for no gain.
_BETWEEN_CONVOLUTIONS = ("Add", "Concat", "MaxPool", "AveragePool", "GlobalAveragePool", "Relu", "Clip")


class Scope(NamedTuple):
    """A graph, and the weights that its nodes can read: its own and those of the graphs around it."""

    graph: GraphProto
    weights: Mapping[str, TensorProto]


def scopes(graph: GraphProto, outer: Mapping[str, TensorProto] | None = None) -> Iterator[Scope]:
    """The graphs that calibration can reach, inner ones first."""
    hidden = {value.name for value in graph.input}
    weights = {name: tensor for name, tensor in (outer or {}).items() if name not in hidden}
    weights.update((tensor.name, tensor) for tensor in graph.initializer)
    for node in graph.node:
        for _, inner in subgraphs(node) if is_control_flow(node) else ():
            yield from scopes(inner, weights)
    yield Scope(graph, weights)


def is_control_flow(node: NodeProto) -> bool:
    return node.op_type in ("If", "Loop", "Scan") and not node.domain


def choose(scope: Scope, excluded: Collection[str] = ()) -> list[NodeProto]:
    chosen = []
    integer: set[str] = set()
    # The quantizer clips the input of a Relu or Clip, and does not see who reads it outside the graph.
    exposed = exposed_names(scope.graph)
    for node in scope.graph.node:
        clips_exposed = node.op_type in ("Relu", "Clip") and node.input[0] in exposed
        if node.domain or node.name in excluded or clips_exposed:
            continue
        if node.op_type in PRODUCTS and _has_float_weights(node, scope.weights):
            chosen.append(node)
            integer.update(node.output if node.op_type == "Conv" else ())
        elif node.op_type in _BETWEEN_CONVOLUTIONS and len(node.output) == 1 and integer >= set(_data(node)):
            chosen.append(node)
            integer.update(node.output)
    return chosen


def exposed_names(graph: GraphProto) -> set[str]:
    """The graph's outputs, and what its subgraphs read."""
    inside = (name for node in graph.node if any(subgraphs(node)) for name in reads(node))
    return {*inside, *(value.name for value in graph.output)}


def _data(node: NodeProto) -> list[str]:
    return list(node.input[:1] if node.op_type == "Clip" else node.input)


def _has_float_weights(node: NodeProto, weights: Mapping[str, TensorProto]) -> bool:
    data, weight, *bias = filter(None, node.input)
    return (
        data not in weights
        and weight in weights
        and all(each.f == 1 for each in node.attribute if bias and each.name in ("alpha", "beta"))
        and all(name in weights and len(weights[name].dims) == 1 for name in bias)
        and weights[weight].data_type == TensorProto.FLOAT
        and (node.op_type == "Conv" or len(weights[weight].dims) == 2)
    )


def activations(scope: Scope, nodes: list[NodeProto]) -> list[str]:
    """The computed tensors that these nodes read or write."""
    names = (name for node in nodes for name in (*_data(node), *node.output))
    return [name for name in dict.fromkeys(names) if name and name not in scope.weights]
