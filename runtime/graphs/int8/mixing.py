"""Chooses the layers that stay in FP32, so that a narrower model's error is just inside the tolerance."""

import bisect
import copy
import functools
import itertools
import math
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from msgspec.structs import replace
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper

from opserve.runtime.core.build import Build
from opserve.runtime.core.comparison import Comparison
from opserve.runtime.core.device import Device
from opserve.runtime.core.tensors import Array
from opserve.runtime.engines.session import Session
from opserve.runtime.graphs.basics.builder import Builder
from opserve.runtime.graphs.basics.constants import setting
from opserve.runtime.graphs.basics.files import write_loaded
from opserve.runtime.graphs.int8.choice import Scope, scopes

Arrays = dict[str, Array]
# Adds the nodes that compute a node's output with INT8's error, and returns the name of their result.
Imitation = Callable[[Builder, Scope, NodeProto], str]

# A mix that is chosen on the samples does a little worse on other inputs.
_MARGIN = 0.8
# With more of the work in FP32, no gain would be left.
_MAX_WIDE_SHARE = 0.75
_RANKING_SECONDS = 15.0
_MIN_RANKING_SAMPLES, _MAX_RANKING_SAMPLES = 2, 32


@dataclass(frozen=True)
class Lab:
    """Calibration samples with the original's answers, and a folder in which to try drafts on them."""

    build: Build
    device: Device
    samples: list[Arrays]
    expected: list[Arrays]
    tolerance: float
    folder: Path

    def open(self, model: ModelProto) -> Session:
        """Uses `model` up. The file of an earlier draft is unlinked, so a session that mapped it is safe."""
        write_loaded(model, path := self.folder / "draft.onnx")
        return Session.of(replace(self.build, path=str(path)), self.device)

    def watch(self, model: ModelProto, names: Collection[str]) -> Session:
        """Opens a copy of `model` from which these FP32 tensors of the main graph can be fetched."""
        probe, added = copy.deepcopy(model), set(names) - {value.name for value in model.graph.output}
        probe.graph.output.extend(
            helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in added
        )
        return self.open(probe)

    def error_of(self, model: ModelProto) -> float:
        session, comparison = self.open(model), Comparison()
        for feeds, outputs in zip(self.samples, self.expected, strict=True):
            comparison.add(outputs, session.run(feeds))
        return comparison.error


def choose_wide(
    model: ModelProto,
    layers: Collection[str],
    narrow: Callable[[ModelProto, Collection[str]], None],
    imitate: Imitation,
    lab: Lab,
) -> list[str]:
    """The fewest of `layers` to leave wide, taking first those that cause the most error for their work.

    `narrow` changes a model, except for the nodes named. If no mix is close enough, the result is empty.
    """

    @functools.cache
    def error_without(*wide: str) -> float:
        narrow(draft := copy.deepcopy(model), wide)
        return lab.error_of(draft)

    target = _MARGIN * lab.tolerance
    if len(layers) < 2 or error_without() <= target:
        return []
    harm, work = _measure(model, layers, imitate, lab)
    ranked = sorted(layers, key=lambda name: -harm[name] / work[name])
    totals = list(itertools.accumulate(work[name] for name in ranked))
    most = max(1, bisect.bisect_right(totals, _MAX_WIDE_SHARE * totals[-1]))
    if (least_error := error_without(*ranked[:most])) > target:
        return ranked[:most] if least_error <= lab.tolerance < error_without() else []
    count = bisect.bisect_left(range(most), True, 1, key=lambda n: error_without(*ranked[:n]) <= target)
    return ranked[:count]


def _measure(
    model: ModelProto, layers: Collection[str], imitate: Imitation, lab: Lab
) -> tuple[dict[str, float], dict[str, float]]:
    """For each layer: the squared error when it alone is narrow, and its number of multiplications.

    One model serves for all of them. Each layer is put behind an If, and an extra input picks one.
    """
    probe = copy.deepcopy(model)
    builder, numbers = Builder(probe, "mixing"), {name: index for index, name in enumerate(layers)}
    picked = builder.fresh("picked")
    probe.graph.input.append(helper.make_tensor_value_info(picked, TensorProto.INT64, []))
    work: dict[str, float] = {}
    sizes: dict[str, str] = {}
    for scope in list(scopes(probe.graph)):
        for index, node in reversed(list(enumerate(scope.graph.node))):
            if node.name in numbers:
                work[node.name] = _work_for_each_value(node, scope.weights)
                _add_switch(builder, scope, node, imitate, picked, numbers[node.name])
                # The sizes inside a subgraph cannot be fetched, so its layers count by their weights alone.
                if scope.graph is probe.graph:
                    sizes[node.name] = builder.add("Size", node.output[0])
                    probe.graph.output.append(
                        helper.make_tensor_value_info(sizes[node.name], TensorProto.INT64, [])
                    )
                del scope.graph.node[index]
                builder.insert_into(scope.graph, index)
    session, comparisons = lab.open(probe), {name: Comparison() for name in layers}
    counts = session.run(lab.samples[0] | {picked: np.array(-1)})
    work.update({name: work[name] * max(1, int(counts[size])) for name, size in sizes.items()})
    deadline = time.process_time() + _RANKING_SECONDS * lab.device.threads
    for done, (feeds, outputs) in enumerate(zip(lab.samples, lab.expected, strict=True)):
        if done >= _MAX_RANKING_SAMPLES or (done >= _MIN_RANKING_SAMPLES and time.process_time() > deadline):
            break
        for name, number in numbers.items():
            comparisons[name].add(outputs, session.run(feeds | {picked: np.array(number)}))
    return {name: each.error**2 for name, each in comparisons.items()}, work


def _add_switch(
    builder: Builder, scope: Scope, node: NodeProto, imitate: Imitation, picked: str, number: int
) -> None:
    def branch(result: str) -> GraphProto:
        graph = helper.make_graph(
            [], result, [], [helper.make_tensor_value_info(result, TensorProto.FLOAT, None)]
        )
        builder.append_to(graph)
        return graph

    narrow, wide = branch(imitate(builder, scope, node)), branch(builder.add_like(node, *node.input))
    is_picked = builder.add("Equal", picked, builder.constant(np.array(number)))
    builder.add("If", is_picked, outputs=list(node.output), then_branch=narrow, else_branch=wide)


def channel_axis(node: NodeProto) -> int:
    """The axis of a product's weights that runs over its output channels."""
    return 0 if node.op_type == "Conv" or setting(node, "transB") else 1


def _work_for_each_value(node: NodeProto, weights: Mapping[str, TensorProto]) -> float:
    dims = weights[node.input[1]].dims
    return max(1.0, math.prod(dims) / max(1, dims[channel_axis(node)]))
