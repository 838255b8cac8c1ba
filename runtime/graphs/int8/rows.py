"""INT8 matrix products in which each row of the data gets its own scale when the model runs.

No scale depends on another row or position, so batching and padding stay harmless. Transformers have a few
channels with far larger values than the rest, which would leave the others only a few steps. So each
channel is first centred and scaled as the samples suggest, and the weights and bias make up for that.
"""

from collections.abc import Collection, Iterator, Mapping

import msgspec
import numpy as np
from onnx import ModelProto, NodeProto, numpy_helper

from opserve.runtime.core.device import Device
from opserve.runtime.core.errors import InvalidError
from opserve.runtime.core.tensors import Array
from opserve.runtime.graphs.basics.builder import Builder
from opserve.runtime.graphs.basics.constants import input_at, setting
from opserve.runtime.graphs.basics.walk import drop_unused_weights
from opserve.runtime.graphs.int8.choice import Scope, choose
from opserve.runtime.graphs.int8.mixing import Arrays, Lab, channel_axis, choose_wide
from opserve.runtime.graphs.int8.weights import rounded

_ENGINE_DOMAIN = "com.microsoft"
_ZERO_POINTS = np.arange(8, 249, 8)
_ZERO_POINT_SAMPLES = 8


class Balance(msgspec.Struct):
    """How a tensor's channels are evened out before it is rounded. The bytes hold FP16 values."""

    centres: bytes
    factors: bytes
    # The integer that stands for 0. It is low for a tensor that is mostly positive, such as GELU's result.
    zero_point: int = 128

    def arrays(self) -> list[Array]:
        return [np.frombuffer(each, np.float16).astype(np.float32) for each in (self.centres, self.factors)]


# By tensor name.
Balances = Mapping[str, Balance]


def search(model: ModelProto, lab: Lab) -> tuple[Balances, list[str]]:
    """For a prepared model, the arguments of `quantize_rows`: the balances, and the nodes to leave wide."""
    _, nodes = _products(model)
    if not nodes:
        raise InvalidError("there is nothing to quantize: the model multiplies by no matrix of float weights")
    _import_engine_ops(model)
    balances = _balance(model, lab)
    wide = choose_wide(
        model,
        [node.name for node in nodes],
        lambda draft, wide: quantize_rows(draft, balances, wide, lab.device),
        lambda builder, scope, node: _add_product(builder, scope, node, balances, {}, lab.device),
        lab,
    )
    used = {node.input[0] for node in nodes if node.name not in wide}
    return {name: each for name, each in balances.items() if name in used}, wide


def quantize_rows(model: ModelProto, balances: Balances, wide: Collection[str], device: Device) -> None:
    """Changes a prepared model in place. The nodes named in `wide` stay in FP32."""
    _import_engine_ops(model)
    builder, (scope, nodes) = Builder(model, "int8"), _products(model)
    narrow = {node.name for node in nodes} - set(wide)
    quantized: dict[str, tuple[str, str]] = {}
    originals = list(model.graph.node)
    del model.graph.node[:]
    for node in originals:
        if node.name in narrow:
            result = _add_product(builder, scope, node, balances, quantized, device)
            builder.add("Identity", result, outputs=list(node.output))
            builder.append_to(model.graph)
        else:
            model.graph.node.append(node)
    drop_unused_weights(model)


def _import_engine_ops(model: ModelProto) -> None:
    if all(entry.domain != _ENGINE_DOMAIN for entry in model.opset_import):
        model.opset_import.add(domain=_ENGINE_DOMAIN, version=1)


def _products(model: ModelProto) -> tuple[Scope, list[NodeProto]]:
    scope = Scope(model.graph, {tensor.name: tensor for tensor in model.graph.initializer})
    return scope, [
        node
        for node in choose(scope)
        if node.op_type in ("MatMul", "Gemm")
        and not setting(node, "transA")
        and all(each.f == 1 for each in node.attribute if each.name == "alpha")
    ]


def _matrix(scope: Scope, node: NodeProto) -> Array:
    weights = numpy_helper.to_array(scope.weights[node.input[1]])
    return weights if channel_axis(node) else weights.T


def _balance(model: ModelProto, lab: Lab) -> Balances:
    scope, nodes = _products(model)
    names = list(dict.fromkeys(node.input[0] for node in nodes))
    session = lab.watch(model, names)

    def seen(samples: list[Arrays]) -> Iterator[tuple[str, Array]]:
        for feeds in samples:
            for name, values in session.run(feeds, names).items():
                rows = values.reshape(-1, values.shape[-1])
                yield name, rows[np.isfinite(rows).all(1)].astype(np.float64)

    sums: dict[str, Array] = {}
    for name, rows in seen(lab.samples):
        sums[name] = sums.get(name, 0) + np.stack([(rows**power).sum(0) for power in range(3)])
    balances = {}
    for name, (count, total, squares) in sums.items():
        centres = total / np.maximum(count, 1)
        spread = np.sqrt(np.maximum(squares / np.maximum(count, 1) - centres**2, 0))
        reach = np.abs(np.hstack([_matrix(scope, node) for node in nodes if node.input[0] == name])).max(1)
        # The data and the weights each take half of a channel's unevenness.
        factors = np.sqrt(_floored(reach) / _floored(spread))
        halves = centres.clip(-6e4, 6e4), (factors / np.median(factors)).clip(1e-4, 1e4)
        balances[name] = Balance(*(each.astype(np.float16).tobytes() for each in halves))
    noise = {name: np.zeros(len(_ZERO_POINTS)) for name in names}
    for name, rows in seen(lab.samples[:_ZERO_POINT_SAMPLES]):
        centres, factors = balances[name].arrays()
        rows = (rows - centres) * factors
        steps = np.maximum(rows.max(1)[:, None] / (255 - _ZERO_POINTS), -rows.min(1)[:, None] / _ZERO_POINTS)
        noise[name] += np.square(steps).sum(0)
    for name, each in noise.items():
        balances[name].zero_point = int(_ZERO_POINTS[each.argmin()]) if each.any() else 128
    return balances


def _floored(sizes: Array) -> Array:
    """A channel that was nearly still in the samples may not be so in other inputs."""
    floored: Array = np.maximum(sizes, 0.5 * float(np.median(sizes)) or float(sizes.max()) or 1.0)
    return floored


def _add_product(
    builder: Builder,
    scope: Scope,
    node: NodeProto,
    balances: Balances,
    quantized: dict[str, tuple[str, str]],
    device: Device,
) -> str:
    """`quantized` remembers each tensor's integers and scales, since several products may read it."""
    add, constant, data = builder.add, builder.constant, node.input[0]
    (centre, factor), zero_point = balances[data].arrays(), balances[data].zero_point

    def number(value: float) -> str:
        return constant(np.array(value, np.float32))

    one, middle = number(1), constant(np.array(zero_point, np.uint8))
    if data not in quantized:
        balanced = add("Mul", add("Sub", data, constant(centre)), constant(factor))
        steps = (
            add("Div", builder.add_with_lists(op_type, balanced, 18, axes=[-1]), number(room))
            for op_type, room in (("ReduceMax", 255 - zero_point), ("ReduceMin", -zero_point))
        )
        # The sum keeps a row of zeros from being divided by zero.
        scale = add("Add", add("Max", *steps), number(1e-30))
        scaled = add("Mul", balanced, add("Reciprocal", scale))
        quantized[data] = add("QuantizeLinear", scaled, one, middle), scale
    matrix = _matrix(scope, node)
    integers, scales = rounded(matrix / factor[:, None], 1, device)
    operands = quantized[data][0], constant(integers), one, constant(scales[0]), middle
    product = add("MatMulIntegerToFloat", *operands, domain=_ENGINE_DOMAIN)
    bias = (centre[:, None] * matrix).sum(0)
    if name := input_at(node, 2):
        bias += numpy_helper.to_array(scope.weights[name])
    return add("Add", add("Mul", product, quantized[data][1]), constant(bias))
