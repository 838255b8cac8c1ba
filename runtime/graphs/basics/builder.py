"""Adds nodes to an existing model, written for the opset that it already uses."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, helper, numpy_helper

from opserve.runtime.core.tensors import Array
from opserve.runtime.graphs.basics.walk import all_nodes, tensor_names

_DEFAULT_OPSET = 13


def opset_of(model: ModelProto) -> int:
    """The model's version of the standard ops. If it imports none, an import is added to the model."""
    for entry in model.opset_import:
        if entry.domain in ("", "ai.onnx"):
            return entry.version
    model.opset_import.add(domain="", version=_DEFAULT_OPSET)
    return _DEFAULT_OPSET


class Builder:
    """Collects new nodes until they are placed in a graph. Methods take and return tensor names.

    Every new name begins with `prefix`.
    """

    def __init__(self, model: ModelProto, prefix: str) -> None:
        self.opset = opset_of(model)
        self._prefix = prefix
        self._taken = tensor_names(model.graph) | {node.name for node in all_nodes(model)}
        self._numbers = itertools.count()
        self._nodes: list[NodeProto] = []

    def fresh(self, hint: str) -> str:
        names = (f"{self._prefix}/{hint}_{number}" for number in self._numbers)
        return next(name for name in names if name not in self._taken)

    def add(self, op_type: str, *inputs: str, outputs: Sequence[str] = (), **attributes: Any) -> str:
        name = self.fresh(op_type)
        self._nodes.append(helper.make_node(op_type, inputs, outputs or [name], name, **attributes))
        return outputs[0] if outputs else name

    def add_like(self, node: NodeProto, *inputs: str) -> str:
        """Adds a node with the op and attributes of `node`, which has one output."""
        name = self.add(node.op_type, *inputs)
        self._nodes[-1].attribute.extend(node.attribute)
        return name

    def constant(self, array: Array) -> str:
        return self.add("Constant", value=numpy_helper.from_array(array))

    def add_with_lists(self, op_type: str, tensor: str, since: int, **lists: Sequence[int]) -> str:
        """Adds an op that takes `lists` as attributes before opset `since`, and as inputs from then on."""
        if self.opset < since:
            return self.add(op_type, tensor, outputs=(), **lists)
        return self.add(
            op_type, tensor, *(self.constant(np.array(each, np.int64)) for each in lists.values())
        )

    def prepend_to(self, graph: GraphProto) -> None:
        self.insert_into(graph, 0)

    def insert_into(self, graph: GraphProto, place: int) -> None:
        for index, node in enumerate(self._nodes, place):
            graph.node.insert(index, node)
        self._nodes = []

    def append_to(self, graph: GraphProto) -> None:
        graph.node.extend(self._nodes)
        self._nodes = []
