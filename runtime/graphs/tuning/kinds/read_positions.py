"""Computes the end of a model only for the one position that is read, such as a classifier's first token.

The node that picks the position stays, and picks from an axis of length 1. The nodes before it that treat
positions apart get shorter inputs, back to where other positions are needed too.
"""

import copy
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from onnx import ModelProto, NodeProto

from opserve.runtime.graphs.basics.builder import Builder, opset_of
from opserve.runtime.graphs.basics.constants import constants_in, input_at, op_of, setting, values_of
from opserve.runtime.graphs.basics.shapes import infer
from opserve.runtime.graphs.basics.walk import reads
from opserve.runtime.graphs.tuning.kind import Choices, Kind
from opserve.runtime.graphs.tuning.workpiece import Workpiece

_ELEMENTWISE = (
    *("Abs", "Add", "Cast", "Clip", "Div", "Erf", "Exp", "Identity", "Log", "Max", "Min", "Mul", "Neg"),
    *("Pow", "Reciprocal", "Sqrt", "Sub", "Where", "Elu", "Gelu", "FastGelu", "BiasGelu", "QuickGelu"),
    *("HardSigmoid", "HardSwish", "LeakyRelu", "Mish", "Relu", "Sigmoid", "Softplus", "Swish", "Tanh"),
)
_NORMALIZATIONS = ("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
_REDUCTIONS = ("ReduceMean", "ReduceSum", "ReduceL2", "ReduceMax")
# Before this opset, some ops broadcast by other rules.
_MIN_OPSET = 7
_END = (1 << 63) - 1


class _Position(NamedTuple):
    # The axis counts from the end, as broadcasting does.
    axis: int
    # Only the first and the last position are also right for an input that is broadcast along the axis.
    is_last: bool


class _Readers:
    """Finds, from the outputs backwards, the tensors of which only one position is read."""

    def __init__(self, model: ModelProto, source: Path) -> None:
        self._constants, self._source = constants_in(model.graph), source
        known = infer(copy.deepcopy(model))
        self._ranks = {name: len(each.shape) for name, each in known.items() if each.shape is not None}
        # For each node that is shortened, by its index: the inputs that it needs one position of.
        self.shortened: dict[int, Mapping[int, _Position]] = {}
        # What each reader needs of a tensor. None stands for all of it.
        needs: dict[str, set[_Position | None]] = defaultdict(set)
        needs.update((value.name, {None}) for value in model.graph.output)
        for index, node in reversed(list(enumerate(model.graph.node))):
            wanted = needs[node.output[0]] if node.output and not any(node.output[1:]) else set()
            position = next(iter(wanted)) if len(wanted) == 1 else None
            if position and (passed := self._passed_on(node, position)):
                self.shortened[index] = passed
            partly = self.shortened.get(index) or self._picked(node)
            for place, name in enumerate(node.input if partly else reads(node)):
                needs[name].add(partly.get(place))

    def _integers(self, node: NodeProto, place: int, attribute: str = "") -> list[int] | None:
        if (name := input_at(node, place)) in self._constants:
            return [int(each) for each in values_of(self._constants[name], self._source).flat]
        return next((list(each.ints) for each in node.attribute if each.name == attribute), None)

    def _from_end(self, axis: int, node: NodeProto) -> int:
        """The axis of the node's first input, counted from the end. It is not negative if that is unknown."""
        return axis if axis < 0 else axis - self._ranks.get(node.input[0], 0)

    def _picked(self, node: NodeProto) -> dict[int, _Position]:
        axes: list[int] | None = None
        if op_of(node) == "Gather" and (start := self._integers(node, 1)) in ([0], [-1]):
            axes = [setting(node, "axis")]
        elif op_of(node) == "Slice" and (not input_at(node, 4) or self._integers(node, 4) == [1]):
            start, end = self._integers(node, 1, "starts"), self._integers(node, 2, "ends")
            if (start, end) in (([0], [1]), ([-1], [_END])):
                axes = self._integers(node, 3, "axes")
        if not axes or (axis := self._from_end(axes[0], node)) >= -1:
            return {}
        return {0: _Position(axis, start == [-1])}

    def _passed_on(self, node: NodeProto, position: _Position) -> dict[int, _Position]:
        """The inputs to shorten so that the node computes only `position`. Empty if it cannot do that."""
        op, ranks = op_of(node), [self._ranks.get(name, -1) if name else 0 for name in node.input]
        if -1 in ranks:
            return {}
        is_normalized_later = op in _NORMALIZATIONS and self._from_end(setting(node, "axis", -1), node) == -1
        if op in _ELEMENTWISE or is_normalized_later:
            return {place: position for place, rank in enumerate(ranks) if rank >= -position.axis}
        if op == "MatMul" and ranks[1] == 2:
            return {0: position}
        is_kept = op in _REDUCTIONS and setting(node, "keepdims", 1)
        axes = self._integers(node, 1, "axes") if is_kept else None
        if op == "Slice":
            axes = self._integers(node, 3, "axes")
        return {0: position} if axes and position.axis not in [self._from_end(a, node) for a in axes] else {}


def _applies(piece: Workpiece) -> bool:
    model = piece.model
    if not ("MatMul" in piece.op_types and opset_of(model) >= _MIN_OPSET):
        return False
    return any(
        model.graph.node[index].op_type == "MatMul" for index in _Readers(model, piece.source).shortened
    )


def _apply(piece: Workpiece, _: Choices) -> None:
    model = piece.edit()
    graph, builder = model.graph, Builder(model, "read_positions")
    shortened = _Readers(model, piece.source).shortened
    is_short = {graph.node[index].output[0] for index in shortened}
    for index in sorted(shortened, reverse=True):
        node = graph.node[index]
        for place, (axis, is_last) in shortened[index].items():
            if node.input[place] not in is_short:
                starts, ends = ([-1], [_END]) if is_last else ([0], [1])
                node.input[place] = builder.add_with_lists(
                    "Slice", node.input[place], 10, starts=starts, ends=ends, axes=[axis]
                )
        builder.insert_into(graph, index)
    for index in reversed(range(len(graph.value_info))):
        if graph.value_info[index].name in is_short:
            del graph.value_info[index]


KIND = Kind(name="read-positions", order=20, is_exact=True, is_base=True, applies=_applies, apply=_apply)
