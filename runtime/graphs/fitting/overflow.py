"""Keeps INT8 products exact on x86 processors without VNNI.

Such processors multiply unsigned data by signed weights, and add each pair of products in 16 bits, which
can overflow. Unsigned weights take an exact kernel, and adding 128 to a weight and to its zero point
changes no result. The engine's `session.x64quantprecision` has the same aim, but it misses subgraphs and
newer opsets, and with it a model with shared weights or signed data does not load.
"""

import copy
import functools
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, TensorProto, numpy_helper

from opserve.runtime.core.device import Device
from opserve.runtime.engines.session import Session
from opserve.runtime.graphs.basics.builder import Builder
from opserve.runtime.graphs.basics.constants import Constants, input_at, op_of, values_of, with_constants
from opserve.runtime.graphs.basics.functions import inline_if_they_use
from opserve.runtime.graphs.basics.shapes import Known, infer
from opserve.runtime.graphs.basics.walk import all_nodes


class _Operand(NamedTuple):
    """The places of a quantized tensor, its zero point and its scale among a node's inputs."""

    values: int
    zero_point: int
    scale: int | None = None


# For each op, its data operand and its weight operands. The data is None if the op itself quantizes it.
_INTEGER_OPS: dict[str, tuple[_Operand | None, list[_Operand]]] = {
    "MatMulInteger": (_Operand(0, 2), [_Operand(1, 3)]),
    "ConvInteger": (_Operand(0, 2), [_Operand(1, 3)]),
    "QLinearMatMul": (_Operand(0, 2), [_Operand(3, 5, 4)]),
    "QLinearConv": (_Operand(0, 2), [_Operand(3, 5, 4)]),
    "QGemm": (_Operand(0, 2), [_Operand(3, 5, 4)]),
    "MatMulIntegerToFloat": (_Operand(0, 4), [_Operand(1, 5, 3)]),
    "QAttention": (_Operand(0, 6), [_Operand(1, 7, 4)]),
    "DynamicQuantizeMatMul": (None, [_Operand(1, 3, 2)]),
    "DynamicQuantizeLSTM": (None, [_Operand(1, 9, 8), _Operand(2, 11, 10)]),
}
_DEQUANTIZED = _Operand(0, 2, 1)
# On the CPU, the engine fuses these ops with the DequantizeLinear before them, even across `_MOVES`.
_FUSED_PRODUCTS = ("MatMul", "Gemm", "Conv", "FusedMatMul", "FusedGemm", "FusedConv", "Einsum")
_MOVES = ("Identity", "Cast", "Transpose", "Reshape", "Squeeze", "Unsqueeze", "Slice", "MaxPool")
# With weights no larger than this, the sum of two products with 255 still fits in 16 bits.
_SAFE_MAGNITUDE = 64

OPS = (*_INTEGER_OPS, "DequantizeLinear")

_PROBE = """<ir_version: 7, opset_import: ["" : 13]>
probe (uint8[4, 64] data, int8[64, 16] weights) => (int32[4, 16] sums) { sums = MatMulInteger(data, weights) }
"""


@functools.cache
def products_saturate() -> bool:
    """Whether INT8 products overflow here. It runs one, as no processor flag tells the engine's kernel."""
    with tempfile.NamedTemporaryFile(prefix="opserve-probe-") as file:
        onnx.save(onnx.parser.parse_model(_PROBE), file.name, format="protobuf")
        session = Session(Path(file.name), Device())
    feeds = {"data": np.full((4, 64), 255, np.uint8), "weights": np.full((64, 16), 127, np.int8)}
    return bool((session.run(feeds)["sums"] != 64 * 255 * 127).any())


def prevent_overflow(model: ModelProto, path: Path, device: Device) -> bool:
    """Makes signed weights unsigned where a product could overflow. Returns whether the model changed.

    An accelerator needs this too, because it leaves most integer ops to the CPU.
    The added nodes read constants only, as a rule, so the engine computes them once, when it loads the model.
    """
    if not (any(op_of(node) in OPS for node in all_nodes(model)) and products_saturate()):
        return False
    inline_if_they_use(model, OPS)
    fused = set() if device.is_accelerator else _second_factors(model)
    builder, types = Builder(model, "unsigned"), _Types(model)
    changed = False
    for graph, constants in with_constants(model.graph):
        for place, node in reversed(list(enumerate(graph.node))):
            data, weights = _INTEGER_OPS.get(op_of(node), (None, []))
            if op_of(node) == "DequantizeLinear" and not fused.isdisjoint(node.output):
                weights = [_DEQUANTIZED]
            if (
                all(types.is_signed(node, each, constants) for each in weights)
                and not all(_is_small(constants.get(node.input[each.values]), path) for each in weights)
                and not (data and types.is_signed(node, data, constants))
            ):
                for each in weights:
                    _make_unsigned(builder, node, each)
                builder.insert_into(graph, place)
                changed = True
    return changed


def _second_factors(model: ModelProto) -> set[str]:
    """The tensors that reach a product as its weights."""
    found: set[str] = set()
    for node in reversed(list(all_nodes(model))):
        if op_of(node) in _FUSED_PRODUCTS:
            found.update(node.input[1:2])
        elif op_of(node) in _MOVES and not found.isdisjoint(node.output):
            found.update(node.input[:1])
    return found


class _Types:
    def __init__(self, model: ModelProto) -> None:
        self._model = model

    @functools.cached_property
    def _inferred(self) -> dict[str, Known]:
        return infer(copy.deepcopy(self._model))

    def is_signed(self, node: NodeProto, operand: _Operand, constants: Constants) -> bool:
        """A tensor and its zero point have the same type, so either can tell."""
        names = input_at(node, operand.values), input_at(node, operand.zero_point)
        types = [constants[name].data_type for name in names if name in constants]
        types = types or [self._inferred[name].data_type for name in names if name in self._inferred]
        return TensorProto.INT8 in types


def _is_small(weights: TensorProto | None, path: Path) -> bool:
    if weights is None:
        return False
    values = values_of(weights, path)
    return bool(values.min(initial=0) >= -_SAFE_MAGNITUDE and values.max(initial=0) <= _SAFE_MAGNITUDE)


def _make_unsigned(builder: Builder, node: NodeProto, operand: _Operand) -> None:
    def shifted(name: str) -> str:
        wide = builder.add("Cast", name, to=TensorProto.INT32)
        moved = builder.add("Add", wide, builder.constant(np.array(128, np.int32)))
        return builder.add("Cast", moved, to=TensorProto.UINT8)

    node.input.extend([""] * (operand.zero_point + 1 - len(node.input)))
    node.input[operand.values] = shifted(node.input[operand.values])
    if zero_point := node.input[operand.zero_point]:
        zero_point = shifted(zero_point)
    elif operand.scale is None:
        zero_point = builder.constant(np.array(128, np.uint8))
    else:
        shape = builder.add("Shape", node.input[operand.scale])
        value = numpy_helper.from_array(np.array([128], np.uint8))
        zero_point = builder.add("ConstantOfShape", shape, value=value)
    node.input[operand.zero_point] = zero_point
