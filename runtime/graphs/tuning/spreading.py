"""Rewrites the nodes in which an exporter has spelled out a batch of one row.

Each rewrite leaves a run of one row as it was, and guesses where further rows would lie.
"""

from pathlib import Path

import numpy as np
from onnx import ModelProto, NodeProto, helper

from opserve.runtime.core.rows import RowPlan
from opserve.runtime.core.tensors import Array
from opserve.runtime.graphs.basics.builder import Builder
from opserve.runtime.graphs.basics.constants import constants_in, op_of, setting, values_of
from opserve.runtime.graphs.basics.walk import reads

_BATCH_DIMS_OPSET = 12


def spread_over_rows(model: ModelProto, plan: RowPlan, path: Path) -> None:
    """Some input must have its rows along the first axis."""
    _Spreader(model, plan, path).rewrite()


class _Spreader:
    def __init__(self, model: ModelProto, plan: RowPlan, path: Path) -> None:
        self._graph, self._path = model.graph, path
        self._builder = builder = Builder(model, "any_batch")
        self._constants = constants_in(model.graph)
        self._writers = {name: node for node in model.graph.node for name in node.output}
        first = next(name for name, axis in plan.input_axes.items() if axis == 0)
        self._rows = builder.add_with_lists("Slice", builder.add("Shape", first), 10, starts=[0], ends=[1])
        builder.prepend_to(model.graph)
        self._has_rows = {name for name, axis in plan.input_axes.items() if axis is not None}
        for node in model.graph.node:
            if op_of(node) not in ("Shape", "Size") and self._has_rows.intersection(reads(node)):
                self._has_rows.update(filter(None, node.output))

    def rewrite(self) -> None:
        rules = {"Reshape": self._reshape, "Concat": self._concat, "GatherND": self._lookup}
        rules |= dict.fromkeys(("RNN", "GRU", "LSTM"), self._first_states)
        for index, node in reversed(list(enumerate(self._graph.node))):
            if op_of(node) in rules and self._has_rows.intersection(node.input):
                rules[node.op_type](node)
                self._builder.insert_into(self._graph, index)

    def _values(self, name: str) -> Array:
        """A constant's values, or none."""
        return values_of(self._constants[name], self._path) if name in self._constants else np.empty(0)

    def _sizes(self, *parts: str | list[int]) -> str:
        names = (
            each if isinstance(each, str) else self._builder.constant(np.array(each))
            for each in parts
            if each
        )
        return self._builder.add("Concat", *names, axis=0)

    def _reshape(self, node: NodeProto) -> None:
        """The first size of the new shape grows with the rows."""
        shape = node.input[-1]
        writer = self._writers.get(shape)
        head, *rest = writer.input if writer and op_of(writer) == "Concat" else [shape]
        if (sizes := self._values(head).tolist()) and sizes[0] > 0:
            first = (
                self._rows if sizes[0] == 1 else self._builder.add("Mul", self._rows, self._sizes(sizes[:1]))
            )
            node.input[-1] = self._sizes(first, sizes[1:], *rest)

    def _concat(self, node: NodeProto) -> None:
        """A tensor that joins the row, such as a class token, is repeated for each row."""
        add = self._builder.add
        for place, name in enumerate(node.input if setting(node, "axis") else ()):
            if name not in self._has_rows:
                rest = self._builder.add_with_lists(
                    "Slice", add("Shape", name), 10, starts=[1], ends=[1 << 30]
                )
                node.input[place] = add("Expand", name, self._sizes(self._rows, rest))

    def _lookup(self, node: NodeProto) -> None:
        """A lookup in row 0 becomes a lookup within each row."""
        indices = self._values(node.input[1])
        is_in_first_row = (
            indices.ndim > 1 and len(indices) == 1 < indices.shape[-1] and not indices[..., 0].any()
        )
        if is_in_first_row and not setting(node, "batch_dims") and self._builder.opset >= _BATCH_DIMS_OPSET:
            within = indices[..., 1:]
            shape = self._sizes(self._rows, list(within.shape[1:]))
            node.input[1] = self._builder.add("Expand", self._builder.constant(within), shape)
            del node.attribute[:]
            node.attribute.append(helper.make_attribute("batch_dims", 1))

    def _first_states(self, node: NodeProto) -> None:
        for place, name in list(enumerate(node.input))[5:7]:
            if name and name not in self._has_rows and not setting(node, "layout"):
                node.input[place] = self._builder.add("Expand", name, self._sizes([1], self._rows, [1]))
