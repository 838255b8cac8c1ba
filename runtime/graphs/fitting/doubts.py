"""Prepares a model for OpenVINO, which agrees with onnxruntime on ordinary values only.

OpenVINO holds INT64 in 32 bits, turns NaN into a number in ops such as Relu, answers an index beyond a table
with zeros, and lets some ops take shapes that do not fit. The engine checks each run's inputs and outputs.
This module rules out the models for which that cannot be enough, and gives the others an extra output that
shows whether anything unusual happened inside the graph.

A *data* tensor depends on the values of the inputs. All others depend only on their shapes.
"""

import contextlib
import copy
from pathlib import Path

import msgspec
import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, version_converter

from opserve.runtime.core.copies import DOUBTS, INDEX_CHECKS, INDEX_FLAGS, IndexChecks
from opserve.runtime.core.errors import InvalidError
from opserve.runtime.graphs.basics.builder import Builder
from opserve.runtime.graphs.basics.constants import constants_in, input_at, setting, values_of
from opserve.runtime.graphs.basics.functions import inline_if_they_use
from opserve.runtime.graphs.basics.shapes import Known, infer
from opserve.runtime.graphs.basics.walk import all_nodes, subgraphs
from opserve.runtime.graphs.fitting.index_checks import check_indices


def _ops(names: str) -> frozenset[str]:
    return frozenset(names.split())


# Only the first input of these ops may be data, since the others set sizes or places.
_SHAPED = _ops(
    "CumSum Expand Pad ReduceL1 ReduceL2 ReduceMax ReduceMean ReduceMin ReduceSum ReduceSumSquare Reshape "
    "Resize Slice Split Squeeze Tile TopK Trilu Unsqueeze"
)
# These ops compute nothing, or nothing that integers can overflow.
_EXACT = _ops(
    "Abs And ArgMax ArgMin BitwiseAnd Cast Clip Concat DepthToSpace Equal Expand Flatten Gather "
    "GatherElements GatherND Greater GreaterOrEqual Identity IsNaN Less LessOrEqual Max Min Neg Not Or "
    "Pad ReduceMax ReduceMin Reshape Shape Size Slice SpaceToDepth Split Squeeze Tile TopK Transpose "
    "Trilu Unsqueeze Where"
)
_SUMS = frozenset({"Add", "CumSum", "Mul", "ReduceSum", "Sub"})
# These ops can turn ordinary numbers into NaN or infinity.
_PARTIAL = frozenset({"Div", "Exp", "Log", "Pow", "Reciprocal", "Sqrt"})
_ON_FLOATS = _ops(
    "AveragePool BatchNormalization Conv ConvTranspose Cos Elu Erf Gelu Gemm GlobalAveragePool "
    "GlobalMaxPool HardSigmoid HardSwish InstanceNormalization LayerNormalization LeakyRelu LogSoftmax "
    "MatMul MaxPool Mish PRelu Relu Sigmoid Sin Softmax Softplus Sum Tanh"
)
# The axis of the first input that must match the op's weights.
_WEIGHTED_AXES = {
    "MatMul": -1,
    "Gemm": -1,
    "LayerNormalization": -1,
    "BatchNormalization": 1,
    "InstanceNormalization": 1,
}
_KNOWN = _SHAPED | _EXACT | _SUMS | _PARTIAL | _ON_FLOATS

_INTEGERS = (TensorProto.INT64, TensorProto.INT32, TensorProto.INT8, TensorProto.UINT8)
_TYPES = (TensorProto.FLOAT, TensorProto.BOOL, *_INTEGERS)
_OLDEST_OPSET, _INFERRING_OPSET = 11, 17
# The product of two integers below this is exact even in FP32, in which OpenVINO computes some of them.
_INTEGER_LIMIT = 4096
_FLOAT_LIMIT = 1e30
# Larger constants are weights, which no rule needs to read.
_READ_VALUES = 1024


def add_doubts(model: ModelProto, path: Path) -> None:
    """Changes the model in place. Raises `InvalidError`, with the reason, if OpenVINO must not run it."""
    inline_if_they_use(model, {node.op_type for node in all_nodes(model)})
    watcher = _Watcher(model, path)
    for node in model.graph.node:
        watcher.visit(node)
    watcher.finish()


class _Watcher:
    def __init__(self, model: ModelProto, path: Path) -> None:
        self._model, self._path, graph = model, path, model.graph
        self._builder = Builder(model, "doubt")
        self._add = self._builder.add
        if self._builder.opset < _OLDEST_OPSET:
            raise InvalidError(f"OpenVINO is not used for models older than opset {_OLDEST_OPSET}")
        inferred = _infer(model, self._builder.opset)
        self._types = {name: known.data_type for name, known in inferred.items()}
        self._shapes = {name: known.shape for name, known in inferred.items() if known.shape}
        self._values = {
            name: values_of(tensor, path)
            for name, tensor in constants_in(graph).items()
            if tensor.data_type in _TYPES and np.prod(tensor.dims) <= _READ_VALUES
        }
        self._has_infinity = any(np.isinf(values).any() for values in self._values.values())
        self._tested_for_nan = {node.input[0] for node in graph.node if node.op_type == "IsNaN"}
        self._data = {value.name for value in graph.input} - {tensor.name for tensor in graph.initializer}
        self._positive = {name for name, values in self._values.items() if (values > 0).all()}
        self._not_negative = set(self._positive)
        self._doubts: list[str] = []
        for value in (*graph.input, *graph.output):
            self._check_type(value.name)

    def visit(self, node: NodeProto) -> None:
        op = node.op_type
        if node.domain not in ("", "ai.onnx") or any(subgraphs(node)):
            raise _unknown(op)
        self._note_sign(node)
        if self._data.isdisjoint(node.input) or op in ("Shape", "Size"):
            return
        if op not in _KNOWN:
            raise _unknown(op)
        if op in _SHAPED and not self._data.isdisjoint(node.input[1:]):
            raise _unknown(f"{op} with sizes that depend on an input's values")
        self._data.update(filter(None, node.output))
        self._check_type(result := node.output[0])
        if self._types[result] in _INTEGERS:
            self._visit_integers(node)
        elif self._may_leave_the_numbers(node):
            self._watch(result, "ReduceL1", _FLOAT_LIMIT)
        self._check_constants(node)
        if op in _WEIGHTED_AXES:
            self._check_width(node)
        elif op in ("Conv", "MaxPool", "AveragePool"):
            self._watch_window(node)
        elif op == "Squeeze":
            self._watch_squeezed_axes(node)

    def finish(self) -> None:
        """Adds the index checks, and gathers their results and the other doubts in one output."""
        graph = self._model.graph
        self._builder.append_to(graph)
        if check_indices(self._model, self._path):
            text = next(each.value for each in self._model.metadata_props if each.key == INDEX_CHECKS)
            checks = msgspec.json.decode(text, type=IndexChecks)
            # OpenVINO optimizes the failing Reshape away. The size that it asks for is 1 if all is well.
            for size in [node.input[1] for node in graph.node if node.name in checks.stops]:
                self._watch(self._as_float(size), "ReduceMax", 2)
            if checks.flags:
                ends = [len(checks.flags)]
                self._doubts.append(
                    self._builder.add_with_lists("Slice", INDEX_FLAGS, 10, starts=[0], ends=ends)
                )
        if self._doubts:
            flat = self._builder.constant(np.array([-1], np.int64))
            self._add(
                "Concat",
                *(self._add("Reshape", each, flat) for each in self._doubts),
                outputs=[DOUBTS],
                axis=0,
            )
            self._builder.append_to(graph)
            graph.output.append(helper.make_tensor_value_info(DOUBTS, TensorProto.FLOAT, [None]))

    def _check_type(self, name: str) -> None:
        if self._types.get(name) not in _TYPES:
            kind = TensorProto.DataType.Name(self._types.get(name, TensorProto.UNDEFINED))
            raise InvalidError(f"OpenVINO is not used for tensors of the type {kind}, such as '{name}'")

    def _visit_integers(self, node: NodeProto) -> None:
        op, result = node.op_type, self._types[node.output[0]]
        is_wide = result in (TensorProto.INT64, TensorProto.INT32)
        if op in _SUMS and is_wide:
            for name in (*node.input[: 1 if op in _SHAPED else 2], node.output[0]):
                self._watch(self._add("Abs", self._as_float(name)), "ReduceMax", _INTEGER_LIMIT)
        elif op not in _EXACT or (op in ("Abs", "Neg") and not is_wide):
            raise _unknown(f"{op} on integers")
        elif op == "Cast":
            lossless = (result, TensorProto.BOOL, *(_INTEGERS if is_wide else ()))
            if self._types.get(node.input[0]) not in lossless:
                raise _unknown("Cast to integers that may not hold the value")

    def _check_constants(self, node: NodeProto) -> None:
        """The sizes and places that an op takes may be huge, as the end of a Slice often is."""
        for name in () if node.op_type in _SHAPED - {"Pad"} else node.input:
            values = self._values.get(name)
            if values is not None and values.dtype.kind == "i" and (np.abs(values * 1.0) >= 1 << 24).any():
                raise _unknown(f"{node.op_type} on integers of more than 24 bits")

    def _check_width(self, node: NodeProto) -> None:
        """OpenVINO does not check that data is as wide as the weights, and may read past its end."""
        data = [name for name in node.input[:2] if name in self._data]
        if len(data) == 2 and node.op_type == "MatMul":
            return
        if data == node.input[:1]:
            axis = 0 if setting(node, "transA") else _WEIGHTED_AXES[node.op_type]
        else:
            axis = -1 if setting(node, "transB") else -2
        shape = self._shapes.get(data[0], ()) if len(data) == 1 else ()
        if not (-len(shape) <= axis < len(shape) and shape[axis] > 0):
            raise _unknown(f"{node.op_type} on data of a variable width")

    def _note_sign(self, node: NodeProto) -> None:
        """Follows signs far enough to see that a layer normalization cannot divide by zero."""
        op, inputs, result = node.op_type, set(node.input), node.output[0]
        first = input_at(node, 0)
        keeps_sign = op in ("Sqrt", "ReduceMean", "ReduceSum", "Expand", "Reshape", "Unsqueeze")
        is_square = (op == "Mul" and len(inputs) == 1) or (op == "Pow" and self._exponent(node) == 2)
        if (
            (keeps_sign and first in self._positive)
            or (op == "Add" and inputs <= self._not_negative and inputs & self._positive)
            or (op == "Max" and inputs & self._positive)
            or (op == "Clip" and input_at(node, 1) in self._positive and not input_at(node, 2))
        ):
            self._positive.add(result)
            self._not_negative.add(result)
        elif is_square or (keeps_sign and first in self._not_negative):
            self._not_negative.add(result)

    def _exponent(self, node: NodeProto) -> float | None:
        values = self._values.get(node.input[1])
        return float(values.item()) if values is not None and values.size == 1 else None

    def _may_leave_the_numbers(self, node: NodeProto) -> bool:
        match node.op_type:
            case "Div" | "Reciprocal" | "Log":
                return node.input[-1] not in self._positive
            case "Sqrt":
                return node.input[0] not in self._not_negative
            case "Pow":
                return self._exponent(node) not in (1, 2, 3)
            case "Softmax" | "LogSoftmax":
                # A row that is masked throughout with minus infinity gives NaN.
                return self._has_infinity and node.output[0] not in self._tested_for_nan
        return node.op_type in _PARTIAL

    def _watch_squeezed_axes(self, node: NodeProto) -> None:
        listed = [each.ints for each in node.attribute if each.name == "axes"]
        axes = self._builder.constant(np.array(listed[0], np.int64)) if listed else input_at(node, 1)
        if axes:
            sizes = self._as_float(self._add("Gather", self._add("Shape", node.input[0]), axes))
            self._watch(sizes, "ReduceMax", 2)

    def _watch_window(self, node: NodeProto) -> None:
        """OpenVINO gives an empty result where data is smaller than the kernel. onnxruntime refuses that."""
        lists = {each.name: np.array(each.ints) for each in node.attribute}
        kernel = lists.get("kernel_shape", np.array(self._shapes.get(input_at(node, 1), ())[2:]))
        if not (kernel.size and (kernel > 0).all()):
            raise _unknown(f"{node.op_type} with a kernel of a variable size")
        pads = lists["pads"].reshape(2, -1).sum(0) if "pads" in lists else 0
        least = (kernel - 1) * lists.get("dilations", 1) + 1 - pads
        if (least > np.maximum(self._shapes.get(node.input[0], (0, 0, 0))[2:], 1)).any():
            axes = self._builder.constant(np.arange(2, 2 + kernel.size))
            sizes = self._as_float(self._add("Gather", self._add("Shape", node.input[0]), axes))
            self._watch(
                self._add("Sub", self._builder.constant(least.astype(np.float32)), sizes), "ReduceMax", 1
            )

    def _watch(self, tensor: str, reduction: str, limit: float) -> None:
        size = self._add(reduction, tensor, keepdims=0)
        self._doubts.append(self._add("Div", size, self._builder.constant(np.array(limit, np.float32))))

    def _as_float(self, tensor: str) -> str:
        return self._add("Cast", tensor, to=TensorProto.FLOAT)


def _infer(model: ModelProto, opset: int) -> dict[str, Known]:
    """Shape inference follows computed sizes through a Reshape only in newer opsets."""
    known = infer(light := copy.deepcopy(model))
    if opset < _INFERRING_OPSET:
        with contextlib.suppress(RuntimeError, version_converter.ConvertError):
            known |= infer(version_converter.convert_version(light, _INFERRING_OPSET))
    return known


def _unknown(what: str) -> InvalidError:
    return InvalidError(f"OpenVINO is not known to agree with onnxruntime on {what}")
