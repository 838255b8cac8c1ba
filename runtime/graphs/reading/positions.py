"""Finds how long a sequence a model's position table has room for, in order to explain a failed run."""

import math
from collections.abc import Iterator

from onnx import GraphProto, ModelProto, NodeProto, numpy_helper

from opserve.runtime.graphs.basics.constants import Constants, input_at, op_of, setting, with_constants
from opserve.runtime.graphs.basics.files import is_external
from opserve.runtime.graphs.fitting.lookups import RESHAPES

_KEEP_POSITIONS = (*RESHAPES, "Cast", "Expand", "Tile")
_KEEP_TABLES = ("Identity", "Cast", "DequantizeLinear")
# A shorter constant that is cut to a computed size is a list of sizes or pads, and no position table.
_FEWEST_POSITIONS = 8


def max_length(model: ModelProto) -> int | None:
    """The longest sequence that the model takes, or None if no position table is recognised.

    Positions may be counted by Range or CumSum, cut from a stored table, or left to a fused op.
    """
    limits = (limit for scope in with_constants(model.graph) for limit in _limits(*scope))
    return min((limit for limit in limits if limit >= _FEWEST_POSITIONS), default=None)


def _limits(graph: GraphProto, constants: Constants) -> Iterator[int]:
    tables = dict(constants)
    fixed = set(constants)
    # For each tensor that counts positions, the number that it gives the first one.
    firsts: dict[str, int] = {}
    for node in graph.node:
        op, data = op_of(node), input_at(node, 0)
        if op in _KEEP_TABLES and data in tables:
            tables.update(dict.fromkeys(node.output, tables[data]))
        if all(name in fixed for name in node.input if name):
            fixed.update(node.output)
        elif (first := _first_position(node, firsts, constants)) is not None:
            firsts.update(dict.fromkeys(node.output, first))
        elif op == "Gather" and data in tables and input_at(node, 1) in firsts:
            if setting(node, "axis") == 0:
                yield from (rows - firsts[node.input[1]] for rows in tables[data].dims[:1])
        elif op == "Slice" and data in tables and input_at(node, 2) not in fixed:
            axis, dims = _number(input_at(node, 3), constants) or 0, tables[data].dims
            if -len(dims) <= axis < len(dims):
                yield dims[axis] - max(0, _number(input_at(node, 1), constants) or 0)
        elif op.endswith("EmbedLayerNormalization") and input_at(node, 3) in tables:
            yield from tables[node.input[3]].dims[:1]


def _first_position(node: NodeProto, firsts: dict[str, int], constants: Constants) -> int | None:
    op = op_of(node)
    if op == "Range":
        return _number(input_at(node, 0), constants) or 0
    if op == "CumSum":
        return 1
    counted = [firsts[name] for name in node.input if name in firsts]
    if op in _KEEP_POSITIONS:
        return firsts.get(input_at(node, 0))
    if len(counted) != 1 or op not in ("Add", "Sub", "Mul", "Where"):
        return None
    # An operand that is not a constant is a mask, or the length of the past.
    numbers = [number for name in node.input if (number := _number(name, constants)) is not None]
    if op == "Where" or not numbers:
        return counted[0]
    return {"Add": counted[0] + numbers[0], "Sub": counted[0] - numbers[0]}.get(op)


def _number(name: str, constants: Constants) -> int | None:
    """The value of a constant that holds one integer."""
    tensor = constants.get(name)
    if tensor is None or math.prod(tensor.dims) != 1 or is_external(tensor):
        return None
    value = numpy_helper.to_array(tensor)
    return int(value.item()) if value.dtype.kind == "i" else None
