"""Walks a graph, its subgraphs and its functions, applying each node's rule to what is known."""

from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import onnx

from opserve.runtime.graphs.proof import rules
from opserve.runtime.graphs.proof.bounds import with_bounds
from opserve.runtime.graphs.proof.bounds.estimates import of_weight
from opserve.runtime.graphs.proof.facts import Refusal, TensorFact
from opserve.runtime.graphs.proof.idioms import simplified
from opserve.runtime.graphs.proof.rules.constants import stored
from opserve.runtime.graphs.proof.sizes import MAX_SIZE, varies
from opserve.runtime.graphs.proof.step import LEAK, MAX_RANK, ML, Goal, NodeVisit

# Nested loops and functions multiply the work, so a small file could otherwise take for ever.
_MAX_VISITS = 200_000


class TooLarge(Exception):
    """The walk was given up."""


@dataclass(frozen=True)
class _Scope:
    tensors: ChainMap[str, TensorFact]
    opset: int
    # The attributes that the enclosing function was called with.
    arguments: Mapping[str, onnx.AttributeProto]


def describe(node: onnx.NodeProto) -> str:
    name = node.name or next(filter(None, node.output), "")
    return f"node '{name}' ({node.op_type})"


class Interpreter:
    """Walks one model as often as asked; `visits` counts the nodes of all walks."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._model = model
        self._functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        self._goal = Goal(None)
        self._nodes = simplified(model.graph)
        self.visits = 0

    def walk(self, goal: Goal, inputs: Mapping[str, TensorFact]) -> dict[str, TensorFact]:
        """The facts of the model's outputs. Raises Refusal, unless the goal follows nothing."""
        self._goal = goal
        graph = self._model.graph
        scope = _Scope(ChainMap(), _default_opset(self._model.opset_import, 1), {})
        outputs = self._run_body(scope, graph, self._nodes, inputs)
        return {value.name: tensor for value, tensor in zip(graph.output, outputs, strict=True)}

    def _run_subgraph(
        self, outer: _Scope, graph: onnx.GraphProto, inputs: Sequence[TensorFact]
    ) -> list[TensorFact]:
        names = [value.name for value in graph.input]
        return self._run_body(outer, graph, graph.node, dict(zip(names, inputs, strict=True)))

    def _run_body(
        self,
        outer: _Scope,
        graph: onnx.GraphProto,
        nodes: Iterable[onnx.NodeProto],
        inputs: Mapping[str, TensorFact],
    ) -> list[TensorFact]:
        tensors = {weight.name: self._weight(weight) for weight in graph.initializer}
        for sparse in graph.sparse_initializer:
            tensors[sparse.values.name] = stored(onnx.TensorProto(dims=sparse.dims), self._goal)
        scope = replace(outer, tensors=outer.tensors.new_child({**tensors, **inputs}))
        self._run_nodes(scope, nodes)
        return [scope.tensors[value.name] for value in graph.output]

    def _weight(self, weight: onnx.TensorProto) -> TensorFact:
        tensor = stored(weight, self._goal)
        return replace(tensor, bounds=of_weight(weight, self._goal.model)) if self._goal.padding else tensor

    def _run_nodes(self, scope: _Scope, nodes: Iterable[onnx.NodeProto]) -> None:
        """Run the nodes in file order, holding back any that is listed before what it reads."""
        waiting = list(nodes)
        while waiting:
            held = [node for node in waiting if not self._try_node(scope, node)]
            if len(held) == len(waiting):
                raise Refusal(f"{describe(held[0])} reads a tensor that nothing produces")
            waiting = held

    def _try_node(self, scope: _Scope, node: onnx.NodeProto) -> bool:
        self.visits += 1
        if self.visits > _MAX_VISITS:
            raise TooLarge("the graph is too large to follow")
        try:
            inputs = [scope.tensors[name] if name else None for name in node.input]
        except KeyError:
            return False
        run_graph = partial(self._run_subgraph, scope)
        step = NodeVisit(node, inputs, _attributes(node, scope), scope.opset, self._goal, run_graph)
        try:
            outputs = self._apply(step)
        except (Refusal, ArithmeticError, AssertionError, LookupError, TypeError, ValueError) as error:
            outputs = self._recover(step, error)
        scope.tensors.maps[0].update(zip(node.output, outputs, strict=False))
        return True

    def _apply(self, step: NodeVisit) -> list[TensorFact]:
        node = step.node
        rule, function = rules.find(node), self._function(node)
        if function is not None:
            if rule is not None or onnx.defs.has(node.op_type, node.domain):
                raise Refusal("is both a built-in op and a function of the model")
            return self._call(function, step)
        if rule is None:
            raise Refusal("is not an op that is known to keep rows apart")
        outputs = [output if isinstance(output, TensorFact) else TensorFact(output) for output in rule(step)]
        if any(node.output[len(outputs) :]):
            raise Refusal("has an output that is not known to keep rows apart")
        for index, tensor in enumerate(step.inputs):
            if tensor is not None and index not in step.read and not tensor.shared:
                raise Refusal(LEAK if tensor.leak else f"applies its input {index} to all rows at once")
        for tensor in outputs:
            self._check(tensor)
        return with_bounds(step, outputs) if self._goal.padding else outputs

    def _function(self, node: onnx.NodeProto) -> onnx.FunctionProto | None:
        return self._functions.get((node.domain, node.op_type, node.overload))

    def _check(self, tensor: TensorFact) -> None:
        followed = 0
        for index, axis in enumerate(tensor.axes or ()):
            if index >= MAX_RANK or (isinstance(axis.size, int) and axis.size > MAX_SIZE):
                raise Refusal("makes a tensor too large to exist")
            followed += axis.followed
            if not axis.followed and not axis.uniform and varies(axis.size):
                raise Refusal("makes an axis that depends on the batch size and does not hold the rows")
        if followed > 1 and not self._goal.padding:
            raise Refusal("pairs every row with every other row")

    def _call(self, function: onnx.FunctionProto, step: NodeVisit) -> list[TensorFact]:
        given = {
            name: tensor
            for name, tensor in zip(function.input, step.inputs, strict=False)
            if tensor is not None
        }
        absent = set(function.input) - set(given)
        defaults = {attribute.name: attribute for attribute in function.attribute_proto}
        opset = _default_opset(function.opset_import, step.opset)
        scope = _Scope(ChainMap(given), opset, defaults | step.attributes)
        self._run_nodes(scope, (_without(node, absent) for node in function.node))
        return [scope.tensors[name] for name in function.output]

    def _recover(self, step: NodeVisit, error: Exception) -> list[TensorFact]:
        """Go on past a node without its shapes, where no shape can matter to the verdict."""
        node = step.node
        inputs = [tensor for tensor in step.inputs if tensor is not None]
        same_for_all = all(tensor.shared for tensor in inputs) and _is_pure(node) and not self._function(node)
        if self._goal.count is None or same_for_all:
            return [TensorFact(None)] * len(node.output)
        refusal = error if isinstance(error, Refusal) else Refusal("has a form that could not be followed")
        if not refusal.node:
            refusal.node, refusal.op = describe(node), node.op_type
        raise refusal


def _is_pure(node: onnx.NodeProto) -> bool:
    """Whether the node's outputs follow from its listed inputs alone."""
    if node.op_type in rules.IMPURE or any(attribute.HasField("g") for attribute in node.attribute):
        return False
    return rules.find(node) is not None or (
        node.domain in ("", ML) and onnx.defs.has(node.op_type, node.domain)
    )


def _attributes(node: onnx.NodeProto, scope: _Scope) -> dict[str, onnx.AttributeProto]:
    attributes = {}
    for attribute in node.attribute:
        if not attribute.ref_attr_name:
            attributes[attribute.name] = attribute
        elif attribute.ref_attr_name in scope.arguments:
            attributes[attribute.name] = scope.arguments[attribute.ref_attr_name]
    return attributes


def _without(node: onnx.NodeProto, absent: set[str]) -> onnx.NodeProto:
    """The node with the optional inputs that its function's caller left out made empty."""
    if absent.isdisjoint(node.input):
        return node
    copy = onnx.NodeProto()
    copy.CopyFrom(node)
    copy.input[:] = ["" if name in absent else name for name in node.input]
    return copy


def _default_opset(imports: Iterable[onnx.OperatorSetIdProto], otherwise: int) -> int:
    return next((entry.version for entry in imports if entry.domain in ("", "ai.onnx")), otherwise)
