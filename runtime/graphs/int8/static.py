"""Static INT8: every tensor has one scale, which is measured on samples."""

from collections import defaultdict
from collections.abc import Collection

import msgspec
import numpy as np
from onnx import ModelProto, NodeProto, numpy_helper

from opserve.runtime.core.device import Device
from opserve.runtime.core.errors import InvalidError
from opserve.runtime.core.tensors import Array
from opserve.runtime.graphs.basics.builder import Builder
from opserve.runtime.graphs.basics.constants import input_at, setting
from opserve.runtime.graphs.int8.calibration import Ranges, calibrate
from opserve.runtime.graphs.int8.choice import PRODUCTS, Scope, activations, choose, scopes
from opserve.runtime.graphs.int8.mixing import Lab, channel_axis, choose_wide
from opserve.runtime.graphs.int8.rewrite import quantize_statically
from opserve.runtime.graphs.int8.weights import rounded

_MEAN_SAMPLES = 16


class StaticMix(msgspec.Struct, frozen=True):
    ranges: Ranges
    # For the input of each convolution in the main graph: the mean of each channel, as FP16 values.
    means: dict[str, bytes]
    # The names of the nodes that stay in FP32.
    wide: list[str]


def products(model: ModelProto) -> list[str]:
    """The names of the nodes of a prepared model that multiply by weights."""
    return [node.name for scope in scopes(model.graph) for node in choose(scope) if node.op_type in PRODUCTS]


def apply_mix(model: ModelProto, mix: StaticMix, device: Device) -> None:
    """Changes a prepared model in place."""
    builder, scope = Builder(model, "rounded"), list(scopes(model.graph))[-1]
    # The quantizer keeps weights that already lie on its steps. Other nodes may share the old ones.
    for node in choose(scope, mix.wide):
        if node.op_type == "Conv":
            tensors = [
                numpy_helper.from_array(each, builder.fresh("weights"))
                for each in _rounded(scope, node, mix, device)
            ]
            model.graph.initializer.extend(tensors)
            node.input[1:] = [tensor.name for tensor in tensors]
    quantize_statically(model, mix.ranges, mix.wide, device)


def search(model: ModelProto, lab: Lab) -> StaticMix:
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
    layers = {node.name: each for node, each, is_reached in chosen if is_reached and node.op_type in PRODUCTS}
    if not layers:
        raise InvalidError("the samples bring no finite values to any node that could be quantized")
    mix = StaticMix(
        ranges, _means(model, lab), [node.name for node, _, is_reached in chosen if not is_reached]
    )

    def with_wide(names: Collection[str]) -> StaticMix:
        return msgspec.structs.replace(mix, wide=[*mix.wide, *names])

    def imitate(builder: Builder, scope: Scope, node: NodeProto) -> str:
        def coarse(tensor: str, like: str) -> str:
            step, half = (
                builder.constant(np.array(n, np.float32)) for n in (layers[node.name][like].step, 0.5)
            )
            steps = builder.add("Floor", builder.add("Add", builder.add("Div", tensor, step), half))
            return builder.add("Mul", steps, step)

        weights = map(builder.constant, _rounded(scope, node, mix, lab.device))
        result = builder.add_like(node, coarse(node.input[0], node.input[0]), *weights)
        return coarse(result, node.output[0]) if node.op_type == "Conv" else result

    return with_wide(
        choose_wide(
            model, layers, lambda draft, wide: apply_mix(draft, with_wide(wide), lab.device), imitate, lab
        )
    )


def _means(model: ModelProto, lab: Lab) -> dict[str, bytes]:
    nodes = choose(list(scopes(model.graph))[-1])
    names = list(dict.fromkeys(node.input[0] for node in nodes if node.op_type == "Conv"))
    if not names:
        return {}
    session, seen = lab.watch(model, names), defaultdict(list)
    for feeds in lab.samples[:_MEAN_SAMPLES]:
        for name, values in session.run(feeds, names).items():
            seen[name].append(values.mean((0, *range(2, values.ndim))))
    means = {name: np.nan_to_num(np.mean(each, 0)).clip(-6e4, 6e4) for name, each in seen.items()}
    return {name: each.astype(np.float16).tobytes() for name, each in means.items()}


def _rounded(scope: Scope, node: NodeProto, mix: StaticMix, device: Device) -> list[Array]:
    """A product's weights as INT8 holds them, and its bias, which makes up for the mean error of those."""
    weights = numpy_helper.to_array(scope.weights[node.input[1]])
    biases = [numpy_helper.to_array(scope.weights[name])] if (name := input_at(node, 2)) else []
    coarse = np.multiply(*rounded(weights, channel_axis(node), device))
    if node.op_type == "Conv" and node.input[0] in mix.means:
        groups, width = setting(node, "group", 1), weights.shape[1]
        means = np.frombuffer(mix.means[node.input[0]], np.float16).reshape(groups, 1, width)
        lost = (weights - coarse).reshape(groups, len(weights) // groups, width, -1).sum(-1)
        biases = [sum(biases, (lost * means).sum(-1).ravel())]
    return [coarse, *biases]
