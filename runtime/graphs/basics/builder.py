"""Adds nodes to an existing model, written for the opset that it already uses."""

import itertools
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, helper, numpy_helper

from opserve.runtime.core.tensors import Array
from opserve.runtime.graphs.basics.walk import all_nodes, tensor_names
from opserve.runtime.layouts.steps import Dims, Pad, Slice, Step, Transpose

_DEFAULT_OPSET = 13


def opset_of(model: ModelProto) -> int:
    """The version of the standard ops. A model of classical ML ops alone is given one."""
    for entry in model.opset_import:
        if entry.domain in ("", "ai.onnx"):
            return entry.version
    model.opset_import.add(domain="", version=_DEFAULT_OPSET)
    return _DEFAULT_OPSET


class Builder:
    """Collects nodes until they are placed. Methods take and return tensor names."""

    def __init__(self, model: ModelProto, scope: str) -> None:
        self.opset = opset_of(model)
        self._scope = scope
        self._taken = tensor_names(model.graph) | {node.name for node in all_nodes(model)}
        self._numbers = itertools.count()
        self._nodes: list[NodeProto] = []

    def fresh(self, hint: str) -> str:
        names = (f"{self._scope}/{hint}_{number}" for number in self._numbers)
        return next(name for name in names if name not in self._taken)

    def add(self, op_type: str, *inputs: str, outputs: Sequence[str] = (), **attributes: Any) -> str:
        name = self.fresh(op_type)
        self._nodes.append(helper.make_node(op_type, inputs, outputs or [name], name, **attributes))
        return outputs[0] if outputs else name

    def constant(self, array: Array) -> str:
        return self.add("Constant", value=numpy_helper.from_array(array))

    def add_with_lists(self, op_type: str, tensor: str, since: int, **lists: Sequence[int]) -> str:
        """For ops whose lists of integers were attributes before opset `since`, and inputs from then on."""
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

    def follow(self, steps: Sequence[Step], tensor: str, shape: Dims) -> str:
        """A layout conversion as nodes. Padding is zero, and the source's own must not be kept."""
        for step in steps:
            changed = {
                axis: (cast(int, old), cast(int, new))
                for axis, (old, new) in enumerate(zip(shape, step.shape, strict=False))
                if old != new
            }
            if isinstance(step, Transpose):
                tensor = self.add("Transpose", tensor, perm=step.order)
            elif isinstance(step, Slice):
                starts, ends = [0] * len(changed), [new for _, new in changed.values()]
                tensor = self.add_with_lists(
                    "Slice", tensor, 10, starts=starts, ends=ends, axes=list(changed)
                )
            elif isinstance(step, Pad):
                pads = [0] * 2 * len(shape)
                for axis, (old, new) in changed.items():
                    pads[len(shape) + axis] = new - old
                tensor = self.add_with_lists("Pad", tensor, 11, pads=pads)
            else:
                tensor = self._reshape(tensor, shape, step.shape)
            shape = step.shape
        return tensor

    def _reshape(self, tensor: str, before: Dims, after: Dims) -> str:
        """Reshape can copy a variable size only in place, so axes of size one first line those up."""
        added: list[int] = []
        dropped: list[int] = []
        sizes: list[int] = []
        for old, new in zip(_fixed_runs(before), _fixed_runs(after), strict=True):
            start, end = len(sizes), len(sizes) + max(len(old), len(new))
            added += range(start + len(old), end)
            dropped += range(start + len(new), end)
            sizes += [*new, *[1] * (len(old) - len(new)), 0]
        if added:
            tensor = self.add_with_lists("Unsqueeze", tensor, 13, axes=added)
        tensor = self.add_with_lists("Reshape", tensor, 5, shape=sizes[:-1])
        return self.add_with_lists("Squeeze", tensor, 13, axes=dropped) if dropped else tensor


def _fixed_runs(shape: Dims) -> list[list[int]]:
    """The known sizes before, between and after the variable ones."""
    runs: list[list[int]] = [[]]
    for size in shape:
        if isinstance(size, int):
            runs[-1].append(size)
        else:
            runs.append([])
    return runs
