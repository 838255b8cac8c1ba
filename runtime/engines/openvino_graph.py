"""A model as OpenVINO has compiled it: its nodes, under the same names in all processes, and their times."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

from opserve.runtime.core.tensors import Array, Shape
from opserve.runtime.core.traces import NodeTime, RunTrace, shapes_of
from opserve.runtime.engines.openvino_library import core

PROVIDER = "OpenVINO"
_MICROSECOND = timedelta(microseconds=1)


class CompiledNode(NamedTuple):
    """A shape is that of the last run. Before the first run, -1 is a variable size."""

    name: str
    op_type: str
    # The nodes of the file that this node replaces. A node with no name goes by that of its first output.
    origins: list[str]
    # The shapes of what it reads, by the name of the node or graph input that gives it.
    reads: dict[str, Shape]
    # The graph outputs that it writes.
    writes: list[str]
    input_shapes: tuple[Shape, ...]
    output_shapes: tuple[Shape, ...]
    output_bytes: int


class CompiledGraph:
    def __init__(self, model: Any, properties: Mapping[str, Any]) -> None:
        self._origins = _name_every_op(model)
        # The file's outputs in order. A port's own names include those of tensors that were merged with it.
        self.output_names = [each.friendly_name.removesuffix("/sink_port_0") for each in model.get_results()]
        self._compiled = core().compile_model(model, "CPU", dict(properties))
        self.request = self._compiled.create_infer_request()
        self._runs = 0
        self._last_shapes: dict[str, Shape] = {}
        # By OpenVINO's name for a node: our name and its op type, and the time that has been reported for it.
        self._labels: dict[str, tuple[str, str]] = {}
        self._reported_us: Counter[str] = Counter()
        if properties["PERF_COUNT"]:
            self.nodes()

    def infer(self, feeds: Mapping[str, Array]) -> None:
        # The inputs are copied, because the request would keep them after their memory has been reused.
        self.request.start_async(feeds, share_inputs=False)
        # A plain `infer` cannot be cancelled, and on one thread it hides errors and leaves a stale answer.
        self.request.wait()
        if self._labels:
            self._runs += 1
            self._last_shapes = shapes_of(feeds)

    def times_of_last_run(self, start_us: int) -> list[NodeTime]:
        """Must be called after every run. OpenVINO only reports each node's mean time over all runs."""
        times = []
        for counter in self.request.profiling_info:
            name = counter.node_name
            if label := self._labels.get(name):
                own_us = max(counter.real_time // _MICROSECOND * self._runs - self._reported_us[name], 0)
                self._reported_us[name] += own_us
                times.append(NodeTime(*label, PROVIDER, start_us, own_us, own_us))
                start_us += own_us
        return times

    def add_shapes(self, traces: Sequence[RunTrace]) -> None:
        """OpenVINO knows the shapes of the last run only, so runs with other inputs get none."""
        alike = [trace for trace in traces if trace.input_shapes == self._last_shapes]
        nodes = {node.name: node for node in self.nodes()} if alike else {}
        for trace in alike:
            for timed in trace.nodes:
                node = nodes[timed.name]
                timed.input_shapes, timed.output_shapes = node.input_shapes, node.output_shapes
                timed.output_bytes = node.output_bytes

    def nodes(self) -> list[CompiledNode]:
        """The nodes in the order in which they run, without those that only prepare constants."""
        op_types = {counter.node_name: counter.node_type for counter in self.request.profiling_info}
        runtime_model = self._compiled.get_runtime_model()
        ops = sorted(runtime_model.get_ops(), key=lambda op: int(_detail(op, "execOrder")))
        results = (each.friendly_name for each in runtime_model.get_results())
        ends = dict(zip(results, self.output_names, strict=True))
        nodes: dict[str, CompiledNode] = {}
        names = {op.friendly_name: op.friendly_name for op in runtime_model.get_parameters()}
        written: dict[str, list[str]] = {}
        for op in ops:
            own, layer = op.friendly_name, _detail(op, "layerType")
            sources = [value.node.friendly_name for value in op.input_values()]
            if layer == "Output":
                written.setdefault(sources[0], []).append(ends[own])
            elif not names.keys().isdisjoint(sources):
                op_type = op_types.get(own, layer)
                # OpenVINO numbers the nodes that it makes with a counter that differs in each process.
                name = own if own in self._origins else f"{op_type}_{len(nodes)}"
                fused = _detail(op, "originalLayersNames").split(",")
                self._labels[own], names[own] = (name, op_type), name
                shapes = tuple(map(_shape, op.input_values()))
                nodes[own] = CompiledNode(
                    name,
                    op_type,
                    list(dict.fromkeys(self._origins[each] for each in fused if each in self._origins)),
                    {
                        names[each]: shape
                        for each, shape in zip(sources, shapes, strict=True)
                        if each in names
                    },
                    written.setdefault(own, []),
                    shapes,
                    tuple(map(_shape, op.outputs())),
                    sum(map(_size_bytes, op.outputs())),
                )
        return list(nodes.values())


def _name_every_op(model: Any) -> dict[str, str]:
    """Returns, by the name of each op, the node of the file that it comes from.

    OpenVINO reads some nodes as several ops, and gives only the last of those the node's name.
    """
    origins: dict[str, str] = {}
    parts: Counter[str] = Counter()
    for op in reversed(model.get_ordered_ops()):
        if op.get_type_name() in ("Constant", "Parameter", "Result"):
            continue
        origin = op.friendly_name
        if origin == op.name:
            readers = [
                port.get_node().friendly_name for each in op.outputs() for port in each.get_target_inputs()
            ]
            origin = min((origins[each] for each in readers if each in origins), default="")
            if not origin:
                continue
            parts[origin] += 1
            op.friendly_name = f"{origin}/{op.get_type_name()}_{parts[origin]}"
        origins[op.friendly_name] = origin
    return origins


def _detail(op: Any, key: str) -> str:
    return str(op.get_rt_info()[key].astype(str))


def _shape(value: Any) -> Shape:
    shape = value.get_partial_shape()
    return (
        tuple(size.get_length() if size.is_static else -1 for size in shape) if shape.rank.is_static else ()
    )


def _size_bytes(value: Any) -> int:
    """A variable size counts as 1."""
    return int(abs(math.prod(_shape(value))) * value.get_element_type().size)
