"""Applies onnxruntime's quantizer, which reads one graph, to every graph of a model."""

from collections.abc import Collection

from onnx import ModelProto, NodeProto, TensorProto, helper

from opserve.runtime.core.device import Device
from opserve.runtime.engines import quantizer
from opserve.runtime.graphs.basics.builder import Builder
from opserve.runtime.graphs.basics.walk import drop_unused_weights, rename, sort_nodes, tensor_names
from opserve.runtime.graphs.fitting.overflow import products_saturate
from opserve.runtime.graphs.int8.calibration import Range, Ranges
from opserve.runtime.graphs.int8.choice import Scope, activations, choose, exposed_names, scopes
from opserve.runtime.graphs.int8.prepare import PER_CHANNEL_OPSET, refusals


@refusals()
def quantize_statically(proto: ModelProto, ranges: Ranges, excluded: Collection[str], device: Device) -> None:
    """Changes a prepared model in place. The nodes named in `excluded` stay in FP32."""
    builder = Builder(proto, "int8")
    for scope, measured in zip(scopes(proto.graph), ranges, strict=True):
        if nodes := choose(scope, excluded):
            _quantize_graph(proto, scope, nodes, dict(measured), builder, device)
    drop_unused_weights(proto)


def has_seven_bit_weights(device: Device) -> bool:
    """Where 8-bit weights would need a slower kernel to stay exact, 7 bits keep the fast one."""
    return not device.is_accelerator and products_saturate()


def _quantize_graph(
    model: ModelProto,
    scope: Scope,
    nodes: list[NodeProto],
    ranges: dict[str, Range],
    builder: Builder,
    device: Device,
) -> None:
    graph = scope.graph
    _read_through_copies(scope, nodes, ranges, builder)
    alone = _as_model(model, scope, nodes, builder)
    names = tensor_names(alone.graph)
    quantized = quantizer.quantize_nodes(
        alone,
        nodes,
        {name: (each.lowest, each.highest) for name, each in ranges.items() if name in names},
        device,
        per_channel=builder.opset >= PER_CHANNEL_OPSET,
        seven_bit_weights=has_seven_bit_weights(device),
    )
    if graph is not model.graph:
        # The quantizer's names are unique in this graph only.
        for name in sorted(tensor_names(quantized) - names):
            rename(quantized, name, unique := builder.fresh(name))
            for tensor in quantized.initializer:
                tensor.name = unique if tensor.name == name else tensor.name
    graph.initializer.extend(quantized.initializer)
    del graph.node[:], graph.value_info[:]
    graph.node.extend(quantized.node)
    sort_nodes(graph)


def _read_through_copies(
    scope: Scope, nodes: list[NodeProto], ranges: dict[str, Range], builder: Builder
) -> None:
    """Makes `nodes` read copies of their inputs.

    The quantizer rounds a tensor for all of its readers, including those that should stay in FP32.
    """
    rounded = {node.output[0] for node in nodes if node.op_type not in ("Gemm", "MatMul")}
    copies: dict[str, str] = {}
    for node in nodes:
        if (name := node.input[0]) not in rounded:
            if name not in copies:
                copies[name] = builder.add("Identity", name)
                ranges[copies[name]] = ranges[name]
            node.input[0] = copies[name]
    builder.append_to(scope.graph)


def _as_model(model: ModelProto, scope: Scope, nodes: list[NodeProto], builder: Builder) -> ModelProto:
    """One graph, with the weights of `nodes` and the types of their tensors."""
    alone = ModelProto(ir_version=model.ir_version, opset_import=model.opset_import)
    graph = alone.graph
    floats = activations(scope, nodes)
    # Weights are copied under new names, because other nodes and graphs may still read the originals.
    copies: dict[tuple[str, bool], str] = {}
    for node in nodes:
        # A shared weight has its channels on another axis when it is read transposed.
        transposed = any(each.name == "transB" and each.i for each in node.attribute)
        for position, name in enumerate(node.input):
            if name in scope.weights:
                if (name, transposed) not in copies:
                    graph.initializer.append(scope.weights[name])
                    graph.initializer[-1].name = copies[name, transposed] = builder.fresh(name)
                node.input[position] = copies[name, transposed]
    graph.node.extend(scope.graph.node)
    graph.value_info.extend(helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in floats)
    # The quantizer does not see what subgraphs read, but it keeps the name of every output.
    kept = exposed_names(scope.graph)
    graph.output.extend(value for value in graph.value_info if value.name in kept)
    return alone
