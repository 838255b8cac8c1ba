"""Measures the range of each tensor to be quantized, in subgraphs too.

Every graph gains one output, a vector of statistics, which its If, Loop or Scan node hands outwards.
All of them combine by taking the maximum, so a branch that did not run reports minus infinity.
"""

import copy
from typing import NamedTuple

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper

from opserve.runtime.graphs.basics.builder import Builder
from opserve.runtime.graphs.basics.walk import subgraphs
from opserve.runtime.graphs.int8.choice import activations, choose, is_control_flow, scopes
from opserve.runtime.graphs.int8.mixing import Lab

_STATISTICS = 2


class Range(NamedTuple):
    lowest: float
    highest: float

    @property
    def step(self) -> float:
        return (max(self.highest, 0) - min(self.lowest, 0)) / 255 or 1.0


# For each graph of `scopes`, the ranges by tensor name. A tensor with no finite range is left out.
Ranges = list[dict[str, Range]]
_Keys = list[tuple[int, str]]


def calibrate(model: ModelProto, lab: Lab) -> Ranges:
    proto = copy.deepcopy(model)
    watched = [activations(scope, choose(scope)) for scope in scopes(proto.graph)]
    probes = _Probes(Builder(proto, "calibration"), watched)
    vector, keys = probes.measure(proto.graph)
    probes.expose(proto.graph, vector, keys)
    session, name = lab.open(proto), proto.graph.output[-1].name
    totals = np.max([session.run(feeds, [name])[name] for feeds in lab.samples], axis=0)
    ranges: Ranges = [{} for _ in watched]
    for (scope, tensor), row in zip(keys, totals.reshape(-1, _STATISTICS).tolist(), strict=True):
        if np.isfinite(row).all():
            ranges[scope][tensor] = Range(-row[0], row[1])
    return ranges


class _Probes:
    def __init__(self, builder: Builder, watched: list[list[str]]) -> None:
        self._builder = builder
        self._watched = iter(enumerate(watched))

    def measure(self, graph: GraphProto) -> tuple[list[str], _Keys]:
        """Adds the nodes that measure `graph`. Returns the parts of its vector, and what they describe."""
        parts: list[str] = []
        keys: _Keys = []
        for node in [node for node in graph.node if is_control_flow(node)]:
            inner_parts, inner_keys = self._hand_outwards(node)
            self._builder.append_to(graph)
            parts += inner_parts
            keys += inner_keys
        scope, tensors = next(self._watched)
        add = self._builder.add
        for tensor in tensors:
            flat = self._builder.add_with_lists("Reshape", tensor, 5, shape=[-1])
            parts += [add("Neg", add("ReduceMin", flat)), add("ReduceMax", flat)]
            keys.append((scope, tensor))
        self._builder.append_to(graph)
        return parts, keys

    def expose(self, graph: GraphProto, parts: list[str], keys: _Keys) -> None:
        vector = self._builder.add("Concat", *parts, axis=0)
        self._builder.append_to(graph)
        graph.output.append(
            helper.make_tensor_value_info(vector, TensorProto.FLOAT, [_STATISTICS * len(keys)])
        )

    def _hand_outwards(self, node: NodeProto) -> tuple[list[str], _Keys]:
        builder = self._builder
        measured = [(graph, *self.measure(graph)) for _, graph in subgraphs(node)]
        keys = [key for _, _, own in measured for key in own]
        if not keys:
            return [], []
        for graph, _, _ in measured:
            parts = [
                part
                for other, own_parts, own in measured
                for part in (own_parts if other is graph else [self._nothing(_STATISTICS * len(own))])
            ]
            self.expose(graph, parts, keys)
        node.output.append(vector := builder.fresh("statistics"))
        if node.op_type == "If":
            return [vector], keys
        for attribute in node.attribute:
            if attribute.name in ("scan_output_axes", "scan_output_directions"):
                attribute.ints.append(0)
        # One row for each turn of the loop, which may have none.
        turns = builder.add("Concat", vector, self._nothing(1, _STATISTICS * len(keys)), axis=0)
        highest = builder.add_with_lists("ReduceMax", turns, 18, axes=[0])
        return [builder.add_with_lists("Reshape", highest, 5, shape=[-1])], keys

    def _nothing(self, *shape: int) -> str:
        return self._builder.constant(np.full(shape, -np.inf, np.float32))
