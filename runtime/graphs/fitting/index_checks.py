"""Makes a model refuse an index beyond its table on an accelerator, which would answer with zeros.

A check has one of two forms. A *stop* is a Reshape that fails, which every provider decides on the host.
A *flag* is computed on the device and read after the run, while the op gets a harmless index instead.
A CUDA graph cannot hold a copy to the host, so values get flags, and stops look at shapes only. A model with
subgraphs has no CUDA graph anyway, and gets stops throughout, which also end a loop at once.
"""

import copy
import functools
from collections.abc import Collection
from pathlib import Path

import msgspec
import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper

from opserve.runtime.core.copies import INDEX_CHECKS, INDEX_FLAGS, IndexChecks
from opserve.runtime.graphs.basics.builder import Builder
from opserve.runtime.graphs.basics.constants import (
    Constants,
    input_at,
    op_of,
    setting,
    values_of,
    with_constants,
)
from opserve.runtime.graphs.basics.functions import inline_if_they_use
from opserve.runtime.graphs.basics.shapes import Known, infer
from opserve.runtime.graphs.basics.walk import subgraphs
from opserve.runtime.graphs.fitting.lookups import (
    LOOKUPS,
    Lookup,
    chain_starts,
    direct_lookups,
    is_contributed_rotary,
    lookups_of,
    on_the_host,
    stored_size,
)

# The names of the added nodes begin with this.
PREFIX = "index_check"

_RANGE_OPSET, _INTEGER_COMPARISON_OPSET = 11, 9
_NUMBERS = (TensorProto.INT64, TensorProto.INT32, TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.UINT8)


def check_indices(model: ModelProto, path: Path) -> bool:
    """Adds a check to each lookup that needs one. Returns whether the model changed.

    Token ids and stored positions, as BERT has them, need no check in the graph.
    """
    checked_by_worker = {node.output[0] for node, _, _ in direct_lookups(model.graph)}
    inline_if_they_use(model, LOOKUPS)
    checks = _Checks(model, path)
    for graph, constants in with_constants(model.graph):
        checks.add_to(graph, constants, checked_by_worker if graph is model.graph else ())
    return checks.finish()


class _Checks:
    def __init__(self, model: ModelProto, path: Path) -> None:
        self._model, self._path = model, path
        self._builder = Builder(model, PREFIX)
        self._add = self._builder.add
        has_subgraphs = any(any(subgraphs(node)) for node in model.graph.node)
        self._uses_flags = not has_subgraphs and self._builder.opset >= _RANGE_OPSET
        # What to say when a check fails, by the name of its last node.
        self._flags: dict[str, str] = {}
        self._stops: dict[str, str] = {}
        self._hosted: set[str] = set()

    def add_to(self, graph: GraphProto, constants: Constants, skipped: Collection[str]) -> None:
        sources, self._hosted = chain_starts(graph), on_the_host(graph, constants)
        shapes = {name for node in graph.node if op_of(node) == "Shape" for name in node.output}
        for place, node in reversed(list(enumerate(graph.node))):
            if not lookups_of(node) or node.output[0] in skipped:
                continue
            for lookup in lookups_of(node):
                indices, size = node.input[lookup.indices], stored_size(node, lookup, constants)
                source = constants.get(sources.get(indices, indices))
                needed = None if source is None else self._rows_needed(source, lookup)
                if needed is not None and size is not None and needed <= size:
                    continue
                if needed is None or indices not in constants or node.op_type != "Gather":
                    is_flag = self._uses_flags and self._hosted.isdisjoint((indices, node.output[0]))
                    self._check_values(node, lookup, size, is_flag)
                elif node.input[lookup.table] not in shapes:
                    self._check_size(node, lookup, self._integers(needed))
            self._check_implied_positions(node)
            self._builder.insert_into(graph, place)

    def finish(self) -> bool:
        if not (self._flags or self._stops):
            return False
        graph = self._model.graph
        if self._flags:
            self._add("Concat", *self._flags, *self._anchor(), outputs=[INDEX_FLAGS], axis=0)
            self._builder.append_to(graph)
            graph.output.append(helper.make_tensor_value_info(INDEX_FLAGS, TensorProto.FLOAT, [None]))
        messages = IndexChecks(list(self._flags.values()), self._stops)
        self._model.metadata_props.add(key=INDEX_CHECKS, value=msgspec.json.encode(messages).decode())
        return True

    def _anchor(self) -> list[str]:
        """One value of an input, to append to the flags.

        Without it the engine could fold the flags into a constant, which a run cannot bind as an output.
        """
        inputs = [
            each.name for each in self._model.graph.input if each.type.tensor_type.elem_type in _NUMBERS
        ]
        if not inputs:
            return []
        first = self._builder.add_with_lists("Slice", self._flat(inputs[0]), 10, starts=[0], ends=[1])
        return [self._add("Cast", first, to=TensorProto.FLOAT)]

    def _rows_needed(self, indices: TensorProto, lookup: Lookup) -> int | None:
        values = values_of(indices, self._path)
        if values.dtype.kind != "i" or not values.size or (values.min() < 0 and not lookup.allows_negative):
            return None
        return min(max(int(values.max()) + 1, -int(values.min())), np.iinfo(np.int64).max)

    def _check_implied_positions(self, node: NodeProto) -> None:
        """Without position ids, a fused embedding counts the positions itself."""
        if node.op_type == "EmbedLayerNormalization" and not input_at(node, 8):
            positions = Lookup(0, 3, index_type=TensorProto.INT32)
            self._check_size(node, positions, self._size(node.input[0], 1))

    def _check_size(self, node: NodeProto, lookup: Lookup, needed: str) -> None:
        size = self._size(node.input[lookup.table], setting(node, lookup.axis_setting))
        # The quotient is 0 exactly if the size is enough. A comparison would draw the check onto WebGPU.
        zero = self._stop(self._add("Div", needed, self._add("Add", size, self._integer(1))), _message(node))
        # A Gather keeps its constant index, so that the engine still fuses it or keeps it on the host.
        if node.op_type != "Gather":
            self._run_after(zero, node, lookup)

    def _check_values(self, node: NodeProto, lookup: Lookup, stored_rows: int | None, is_flag: bool) -> None:
        add = self._add
        indices = add("Cast", node.input[lookup.indices], to=TensorProto.INT64)
        size = self._limit(node, lookup, stored_rows, is_flag)
        lowest = add("Neg", size) if lookup.allows_negative else self._integer(0)
        is_wrong = add("Or", self._less(indices, lowest), add("Not", self._less(indices, size)))
        # The zero gives an empty tensor a maximum.
        marks = self._flat(add("Cast", is_wrong, to=TensorProto.FLOAT))
        flag = add("ReduceMax", add("Concat", marks, self._builder.constant(np.zeros(1, np.float32)), axis=0))
        if is_flag:
            self._flags[flag] = _message(node, stored_rows)
            harmless = add("Where", is_wrong, self._integer(0), indices)
            node.input[lookup.indices] = add("Cast", harmless, to=lookup.index_type)
            return
        zero = self._stop(add("Cast", flag, to=TensorProto.INT64), _message(node, stored_rows))
        # The zero lies on the device, and would take a node that runs on the host there too.
        if node.output[0] not in self._hosted:
            self._run_after(zero, node, lookup)

    def _limit(self, node: NodeProto, lookup: Lookup, stored_rows: int | None, is_flag: bool) -> str:
        """What the indices must stay below: a scalar, or one size for each coordinate."""
        add, table, axis = self._add, node.input[lookup.table], setting(node, lookup.axis_setting)
        indices = node.input[lookup.indices]
        if lookup.has_coordinates:
            shape = self._known[indices].shape if is_flag and indices in self._known else None
            if shape and shape[-1] > 0:
                sizes = [self._on_device(self._size(table, axis + each)) for each in range(shape[-1])]
                return add("Concat", *sizes, axis=0)
            end = add("Add", self._size(indices, -1), self._integers(axis))
            return add("Slice", add("Shape", table), self._integers(axis), end)
        if stored_rows is not None and not is_contributed_rotary(node):
            return self._integer(stored_rows)
        size = self._size(table, axis)
        if is_contributed_rotary(node):
            # A lone position is that of the first token, and the others follow it.
            is_lone = add("Cast", self._less(add("Size", indices), self._integer(2)), to=TensorProto.INT64)
            others = add("Sub", self._size(node.input[0], -2), self._integer(1))
            size = add("Sub", size, add("Mul", is_lone, others))
        return self._scalar(self._on_device(size) if is_flag else size)

    @functools.cached_property
    def _known(self) -> dict[str, Known]:
        return infer(copy.deepcopy(self._model))

    def _on_device(self, size: str) -> str:
        """Moves a size to the device without a copying node: Range reads its limits on the host."""
        start, one = self._scalar(size), self._integer(1)
        return self._add("Range", start, self._add("Add", start, one), one)

    def _stop(self, excess: str, message: str) -> str:
        """Adds a Reshape that fails unless `excess` is [0]. Its result is a tensor of one zero."""
        shape = self._add("Add", excess, self._integer(1))
        zero = self._add("Reshape", self._builder.constant(np.zeros((1, 1), np.float32)), shape)
        self._stops[zero] = message
        return zero

    def _run_after(self, zero: str, node: NodeProto, lookup: Lookup) -> None:
        """Adds the stop's zero to the indices, so that the node never runs with wrong ones."""
        add = self._add
        indices = add("Cast", node.input[lookup.indices], to=lookup.index_type)
        scalar = add("Cast", add("ReduceMax", zero, keepdims=0), to=lookup.index_type)
        node.input[lookup.indices] = add("Add", indices, scalar)

    def _less(self, *pair: str) -> str:
        if self._builder.opset < _INTEGER_COMPARISON_OPSET:
            return self._add("Less", *(self._add("Cast", each, to=TensorProto.DOUBLE) for each in pair))
        return self._add("Less", *pair)

    def _size(self, tensor: str, axis: int) -> str:
        return self._add("Gather", self._add("Shape", tensor), self._integers(axis))

    def _flat(self, tensor: str) -> str:
        return self._add("Reshape", tensor, self._integers(-1))

    def _scalar(self, tensor: str) -> str:
        return self._add("Squeeze", tensor)

    def _integer(self, value: int) -> str:
        return self._builder.constant(np.array(value, np.int64))

    def _integers(self, *values: int) -> str:
        return self._builder.constant(np.array(values, np.int64))


def _message(node: NodeProto, rows: int | None = None) -> str:
    table = "its table" if rows is None else f"its table of {rows} rows"
    return f"the {node.op_type} node '{node.name or node.output[0]}' got an index beyond {table}"
