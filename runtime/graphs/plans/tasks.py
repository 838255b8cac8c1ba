"""The optimised graph as a flat list of tasks, named as the profiler names them."""

from collections import ChainMap
from collections.abc import Mapping

import msgspec
from onnx import GraphProto, NodeProto

from opserve.runtime.core.tensors import Shape, is_fixed
from opserve.runtime.graphs.basics.shapes import Known
from opserve.runtime.graphs.basics.walk import subgraphs
from opserve.runtime.graphs.plans.origins import Original, trace_name


class PlanTask(msgspec.Struct):
    """A node as the engine runs it. The tasks of a subgraph follow their `parent` in the list.

    `after` holds the ids of the tasks whose results it needs. A shape is None where not even its rank
    is known before a run, and -1 is a variable size.
    """

    id: int
    name: str
    op_type: str
    provider: str = ""
    domain: str = ""
    inputs: list[str] = []
    outputs: list[str] = []
    input_shapes: list[Shape | None] = []
    output_shapes: list[Shape | None] = []
    shapes_known: bool = False
    original_nodes: list[str] = []
    after: list[int] = []
    parent: int | None = None
    branch: str | None = None


class TaskList:
    """Collects the tasks of a graph and its subgraphs.

    `indices` has the engine's node numbers by op type and first output. Only an .ort file records them.
    """

    def __init__(self, known: dict[str, Known], indices: Mapping[tuple[str, str], int]) -> None:
        self.tasks: list[PlanTask] = []
        self._known, self._indices = known, indices

    def add_graph(
        self,
        graph: GraphProto,
        original: GraphProto,
        writers: ChainMap[str, list[int]],
        parent: int | None = None,
        branch: str | None = None,
    ) -> None:
        """Appends the graph's tasks, and records in `writers` which of them write each tensor."""
        source = Original(original)
        for position, (node, origins) in enumerate(zip(graph.node, source.origins(graph), strict=True)):
            kept = next((index for index in origins if source.nodes[index].op_type == node.op_type), None)
            recorded = self._indices.get((node.op_type, "".join(node.output[:1])), position)
            task = self._task(node, recorded if kept is None else kept, parent, branch)
            task.original_nodes = [trace_name(source.nodes[index], index) for index in origins]
            if origins and node.domain == "com.microsoft.nchwc":
                # The engine renamed this tensor and blocked its channels. Show the original tensor's shape.
                last = source.nodes[origins[-1]].output[0]
                self._known.setdefault(node.output[0], self._known.get(last, Known(0, None)))
            self._set_shapes(task)
            task.after = sorted({writer for name in task.inputs for writer in writers.get(name, [])})
            if parent is not None and all(earlier < parent for earlier in task.after):
                task.after.append(parent)
            self.tasks.append(task)
            ends = self._add_subgraphs(node, NodeProto() if kept is None else source.nodes[kept], writers)
            writers.update(dict.fromkeys(task.outputs, ends or [task.id]))

    def _add_subgraphs(
        self, node: NodeProto, original: NodeProto, writers: ChainMap[str, list[int]]
    ) -> list[int]:
        """Returns the tasks that write the subgraphs' results."""
        parent, originals = len(self.tasks) - 1, dict(subgraphs(original))
        ends: set[int] = set()
        for branch, graph in subgraphs(node):
            inner = writers.new_child({value.name: [parent] for value in graph.input})
            self.add_graph(graph, originals.get(branch, GraphProto()), inner, parent, branch)
            ends.update(writer for value in graph.output for writer in inner.get(value.name, [parent]))
        return sorted(ends)

    def _task(self, node: NodeProto, index: int, parent: int | None, branch: str | None) -> PlanTask:
        return PlanTask(
            len(self.tasks),
            trace_name(node, index),
            node.op_type,
            domain=node.domain,
            inputs=[name for name in node.input if name],
            outputs=[name for name in node.output if name],
            parent=parent,
            branch=branch,
        )

    def _set_shapes(self, task: PlanTask) -> None:
        task.input_shapes, task.output_shapes = (
            [self._known[name].shape if name in self._known else None for name in names]
            for names in (task.inputs, task.outputs)
        )
        task.shapes_known = all(map(is_fixed, task.output_shapes))
