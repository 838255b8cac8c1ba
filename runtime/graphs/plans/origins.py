"""Ties the nodes of an optimised graph to those of the uploaded one.

The engine keeps no record of its fusions, but it keeps most node and tensor names. A fused node stands
for the nodes that lie between the tensors it reads and those it writes.
"""

from onnx import GraphProto, NodeProto

from opserve.runtime.graphs.basics.walk import reads

# The engine inserts nodes of these types, often under the name of the tensor that they convert.
_INSERTED = frozenset(
    {"ReorderInput", "ReorderOutput", "Transpose", "Cast", "MemcpyFromHost", "MemcpyToHost", "Reshape"}
)
_BLOCKED_SUFFIXES = ("_bn_nchwc", "_mul_nchwc", "_nchwc")


def trace_name(node: NodeProto, index: int) -> str:
    """What the profiler calls a node."""
    return node.name or f"{node.op_type}_{index}"


class Original:
    """One graph of the uploaded model. Its nodes are numbered as the engine does, skipping Constants."""

    def __init__(self, graph: GraphProto) -> None:
        self.nodes = [node for node in graph.node if node.op_type != "Constant"]
        self._by_name = {node.name: index for index, node in enumerate(self.nodes) if node.name}
        self._writers = {name: index for index, node in enumerate(self.nodes) for name in node.output if name}
        self._readers: dict[str, list[int]] = {}
        self._constants = {tensor.name for tensor in graph.initializer}
        self._constants.update(node.output[0] for node in graph.node if node.op_type == "Constant")
        for index, node in enumerate(self.nodes):
            for name in node.input:
                self._readers.setdefault(name, []).append(index)
            if node.input and self._constants.issuperset(reads(node)):
                self._constants.update(node.output)

    def origins(self, optimized: GraphProto) -> list[list[int]]:
        """For each optimised node, the indices of the original nodes that it replaces.

        No index appears twice.
        """
        owners: dict[int, int] = {}
        tasks = list(enumerate(optimized.node))
        for task, node in tasks:
            if node.name in self._by_name:
                owners[self._by_name[node.name]] = task
        for task, node in tasks:
            for index in self._last_nodes(node):
                owners.setdefault(index, task)
        for index, task in sorted(owners.items()):
            self._claim_upstream(index, task, optimized.node[task], owners)
        found: list[list[int]] = [[] for _ in tasks]
        for index, task in sorted(owners.items()):
            found[task].append(index)
        return found

    def _last_nodes(self, node: NodeProto) -> list[int]:
        writers = [self._writers[name] for name in node.output if name in self._writers]
        if node.op_type in _INSERTED:
            return [index for index in writers if self.nodes[index].op_type == node.op_type]
        for suffix in _BLOCKED_SUFFIXES:
            if node.name.endswith(suffix) and (tensor := node.name.removesuffix(suffix)) in self._writers:
                return self._with_later_fusions(self._writers[tensor], node)
        return writers

    def _with_later_fusions(self, first: int, node: NodeProto) -> list[int]:
        """A blocked convolution is named before it takes in the sum and the activation that follow it."""
        followers: list[tuple[str, ...]] = [("Add", "Sum")] if len(node.input) > 3 else []
        followers += [(each.s.decode(),) for each in node.attribute if each.name == "activation"]
        chain = [first]
        for op_types in followers:
            last = self.nodes[chain[-1]]
            readers = self._readers.get(last.output[0], [])
            fused_already = last.op_type in op_types and "Add" not in op_types
            if len(readers) == 1 and self.nodes[readers[0]].op_type in op_types and not fused_already:
                chain += readers
        return chain

    def _claim_upstream(self, last: int, task: int, node: NodeProto, owners: dict[int, int]) -> None:
        original = self.nodes[last]
        if (original.name, original.op_type) == (node.name, node.op_type) and node.name:
            return  # The node is unchanged, so any unclaimed node before it was removed, not fused.
        pending = list(original.input)
        while pending:
            name = pending.pop()
            index = self._writers.get(name)
            if index is None or index in owners or name in node.input or name in self._constants:
                continue
            owners[index] = task
            pending += self.nodes[index].input
