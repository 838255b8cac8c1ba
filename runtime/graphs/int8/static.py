"""Static INT8: every tensor has one scale, which is measured on samples."""

import numpy as np
from onnx import ModelProto, NodeProto, numpy_helper

from opserve.runtime.core.errors import InvalidError
from opserve.runtime.graphs.basics.builder import Builder
from opserve.runtime.graphs.int8.calibration import Ranges, calibrate
from opserve.runtime.graphs.int8.choice import PRODUCTS, Scope, activations, choose, scopes
from opserve.runtime.graphs.int8.mixing import Lab, channel_axis, choose_wide
from opserve.runtime.graphs.int8.rewrite import quantize_statically
from opserve.runtime.graphs.int8.weights import rounded


def products(model: ModelProto) -> list[str]:
    """The names of the nodes of a prepared model that multiply by weights."""
    return [node.name for scope in scopes(model.graph) for node in choose(scope) if node.op_type in PRODUCTS]


def search(model: ModelProto, lab: Lab) -> tuple[Ranges, list[str]]:
    """The arguments for `quantize_statically`: the ranges, and the nodes to leave in FP32."""
    if not products(model):
        raise InvalidError(
            f"there is nothing to quantize: the model has no {', '.join(PRODUCTS)} node with float weights"
        )
    ranges = calibrate(model, lab)
    chosen = [
        (node, measured, measured.keys() >= set(activations(scope, [node])))
        for scope, measured in zip(scopes(model.graph), ranges, strict=True)
        for node in choose(scope)
    ]
    unreached = [node.name for node, _, is_reached in chosen if not is_reached]
    layers = {node.name: each for node, each, is_reached in chosen if is_reached and node.op_type in PRODUCTS}
    if not layers:
        raise InvalidError("the samples bring no finite values to any node that could be quantized")

    def imitate(builder: Builder, scope: Scope, node: NodeProto) -> str:
        def coarse(tensor: str, like: str) -> str:
            step = builder.constant(np.array(layers[node.name][like].step, np.float32))
            steps = builder.add(
                "Add", builder.add("Div", tensor, step), builder.constant(np.array(0.5, np.float32))
            )
            return builder.add("Mul", builder.add("Floor", steps), step)

        weights = numpy_helper.to_array(scope.weights[node.input[1]])
        integers, scales = rounded(weights, channel_axis(node), lab.device)
        data = coarse(node.input[0], node.input[0])
        result = builder.add_like(node, data, builder.constant(integers * scales), *node.input[2:])
        return coarse(result, node.output[0]) if node.op_type == "Conv" else result

    wide = choose_wide(
        model,
        layers,
        lambda draft, wide: quantize_statically(draft, ranges, {*unreached, *wide}, lab.device),
        imitate,
        lab,
    )
    return ranges, [*unreached, *wide]
