"""The ops that pick from a table by index, and what a graph shows about their indices without a run."""

from collections.abc import Iterator
from typing import NamedTuple

from onnx import GraphProto, NodeProto, TensorProto

from opserve.runtime.graphs.basics.constants import Constants, constants_in, input_at, op_of, setting

RESHAPES = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose")
# Every value that these ops give is one of the values of their first input.
_SELECTIONS = (*RESHAPES, "Slice", "Expand", "Tile", "Gather", "GatherElements", "GatherND")
# These ops read sizes on the host, and write their result on the device.
_FILLS = ("Range", "ConstantOfShape", "Expand", "Tile")
_INDEX_TYPES = (TensorProto.INT32, TensorProto.INT64)


class Lookup(NamedTuple):
    """The places of the indices and of the table among a node's inputs, and how the node reads them."""

    indices: int
    table: int
    # The name of the attribute that holds the table's axis; the axis is 0 without it.
    axis_setting: str = ""
    # Whether the indices' last axis holds coordinates, for the table's axes from that one on.
    has_coordinates: bool = False
    allows_negative: bool = True
    index_type: int = TensorProto.INT64


_ALONG_AN_AXIS = [Lookup(1, 0, "axis")]
_BY_COORDINATES = [Lookup(1, 0, "batch_dims", has_coordinates=True)]
# GatherBlockQuantized is not here: its definition gives zeros beyond the table, on the CPU too.
LOOKUPS = {
    "Gather": _ALONG_AN_AXIS,
    "GatherElements": _ALONG_AN_AXIS,
    "Scatter": _ALONG_AN_AXIS,
    "ScatterElements": _ALONG_AN_AXIS,
    "GatherND": _BY_COORDINATES,
    "ScatterND": _BY_COORDINATES,
    "RoiAlign": [Lookup(2, 0, allows_negative=False)],
    "RotaryEmbedding": [Lookup(3, 1, allows_negative=False)],
    "EmbedLayerNormalization": [
        Lookup(indices, table, allows_negative=False, index_type=TensorProto.INT32)
        for indices, table in ((0, 2), (1, 4), (8, 3))
    ],
}
_CONTRIBUTED_ROTARY = [Lookup(1, 2, allows_negative=False)]


def lookups_of(node: NodeProto) -> list[Lookup]:
    found = _CONTRIBUTED_ROTARY if is_contributed_rotary(node) else LOOKUPS.get(op_of(node), [])
    return [each for each in found if input_at(node, each.indices) and input_at(node, each.table)]


def is_contributed_rotary(node: NodeProto) -> bool:
    """onnxruntime's own RotaryEmbedding orders its inputs differently from the standard op."""
    return node.op_type == "RotaryEmbedding" and node.domain == "com.microsoft"


def stored_size(node: NodeProto, lookup: Lookup, constants: Constants) -> int | None:
    """The size of the table along the node's axis, if the table is a constant."""
    table, axis = constants.get(node.input[lookup.table]), setting(node, lookup.axis_setting)
    if table is None or lookup.has_coordinates or not -len(table.dims) <= axis < len(table.dims):
        return None
    return table.dims[axis]


def chain_starts(graph: GraphProto, op_types: tuple[str, ...] = _SELECTIONS) -> dict[str, str]:
    """For each tensor that these ops make, the tensor at the start of their chain."""
    found: dict[str, str] = {}
    for node in graph.node:
        widens = op_of(node) == "Cast" and setting(node, "to") == TensorProto.INT64
        if (widens or op_of(node) in op_types) and node.input and node.output:
            found[node.output[0]] = found.get(node.input[0], node.input[0])
    return found


def on_the_host(graph: GraphProto, constants: Constants) -> set[str]:
    """The tensors that are computed from sizes alone, and that the engine therefore keeps on the CPU."""
    found: set[str] = set()
    for node in graph.node:
        computed = {name for name in node.input if name and name not in constants}
        if op_of(node) in ("Shape", "Size") or (computed and computed <= found and op_of(node) not in _FILLS):
            found.update(node.output)
    return found


def direct_lookups(graph: GraphProto) -> Iterator[tuple[NodeProto, str, int]]:
    """Each Gather on a stored table whose indices are an input's values: the node, the input, the size."""
    constants, sources = constants_in(graph), chain_starts(graph, RESHAPES)
    inputs = {value.name for value in graph.input if value.type.tensor_type.elem_type in _INDEX_TYPES}
    inputs -= {tensor.name for tensor in graph.initializer}
    for node in graph.node:
        for lookup in lookups_of(node) if node.op_type == "Gather" else ():
            source, size = sources.get(node.input[1], node.input[1]), stored_size(node, lookup, constants)
            if source in inputs and size is not None:
                yield node, source, size


def index_bounds(graph: GraphProto) -> dict[str, int]:
    """For each input that holds indices, the size of its smallest table. Workers check this before a run."""
    bounds: dict[str, int] = {}
    for _, name, size in direct_lookups(graph):
        bounds[name] = min(size, bounds.get(name, size))
    return bounds
