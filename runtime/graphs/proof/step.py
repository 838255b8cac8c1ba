"""One node as its rule sees it, and the table of rules.

A rule builds its outputs from the inputs' axes. Handing an axis on to an output vouches that the op
treats every index along it apart and alike; every other axis must go through `mix`. An input that the
rule never reads must be the same for all requests, which the interpreter checks.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import reduce
from pathlib import Path
from typing import Any, Protocol, TypeAlias

import onnx

from opserve.runtime.graphs.proof.facts import ONE, Axis, Refusal, Shape, TensorFact, bare
from opserve.runtime.graphs.proof.sizes import Size, fresh, stretched, varies, whole

LEAK = "uses the batch size or a row's position as a value"
MAX_RANK = 64


@dataclass(frozen=True)
class Goal:
    """What a walk over the graph follows."""

    # The number of rows or the length. None follows nothing: the walk only works out shapes.
    count: Size | None
    padding: bool = False
    # The model's file, for weights that are stored beside it.
    model: Path | None = None
    # The added positions hold zeros in every input. Otherwise they hold anything, and may be a caller's own.
    zeros: bool = False
    # Gathers the nodes whose results at masked positions change with the length.
    unsteady: list[onnx.NodeProto] = field(default_factory=list)


class GraphRunner(Protocol):
    def __call__(self, graph: onnx.GraphProto, inputs: Sequence[TensorFact]) -> list[TensorFact]: ...


@dataclass(slots=True)
class NodeVisit:
    node: onnx.NodeProto
    inputs: list[TensorFact | None]
    attributes: dict[str, onnx.AttributeProto]
    opset: int
    goal: Goal
    run_graph: GraphRunner
    read: set[int] = field(default_factory=set)

    @property
    def op(self) -> str:
        return self.node.op_type

    def attr(self, name: str, default: Any = None) -> Any:
        if name not in self.attributes:
            return default
        value = onnx.helper.get_attribute_value(self.attributes[name])
        return value.decode() if isinstance(value, bytes) else value

    def has(self, index: int) -> bool:
        return index < len(self.inputs) and self.inputs[index] is not None

    def wants(self, index: int) -> bool:
        return index < len(self.node.output) and bool(self.node.output[index])

    def peek(self, index: int) -> TensorFact:
        """An input, without taking responsibility for it."""
        tensor = self.inputs[index]
        assert tensor is not None
        return tensor

    def tensor(self, index: int) -> TensorFact:
        """An input with all its facts, for a rule that deals with its leak and its values."""
        self.read.add(index)
        return self.peek(index)

    def data(self, index: int) -> TensorFact:
        tensor = self.tensor(index)
        if tensor.leak:
            raise Refusal(LEAK)
        return tensor

    def axes(self, index: int) -> Shape:
        return bare(self.data(index).shape)

    def sizes(self, index: int) -> list[Size]:
        """The values of an input that holds sizes or indices."""
        tensor = self.tensor(index)
        if tensor.values is not None:
            return [whole(value) for value in tensor.values.ravel().tolist()]
        if not tensor.shared:
            raise Refusal("takes a size from the rows' values")
        length = tensor.shape[0].size if tensor.shape else 1
        if len(tensor.shape) > 1 or not isinstance(length, int) or length > MAX_RANK:
            raise Refusal("takes a list of sizes of unknown length")
        return [fresh(natural=False) for _ in range(length)]

    def listed(self, name: str, index: int) -> list[Size] | None:
        """A list that old opsets give as an attribute and new ones as an input."""
        return self.sizes(index) if self.has(index) else self.attr(name)

    def constants(self, name: str, index: int) -> list[int] | None:
        values = self.listed(name, index)
        if values is None:
            return None
        numbers = [value for value in values if isinstance(value, int)]
        if len(numbers) != len(values):
            raise Refusal(f"has {name} that only a run can tell")
        return numbers

    def axis(self, rank: int, default: int) -> int:
        return position(self.attr("axis", default), rank)


def position(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise Refusal(f"names axis {axis} of a tensor of rank {rank}")
    return axis % rank


def mix(*axes: Axis, why: str = "works across the batch axis") -> None:
    """Declare that the op combines, picks or tells apart the indices along these axes."""
    if not all(axis.shared for axis in axes):
        raise Refusal(why)


def mixed(*axes: Axis) -> Shape:
    """Axes that keep their size while the op works across them."""
    mix(*axes)
    return tuple(Axis(axis.size) for axis in axes)


def by_position(step: NodeVisit, axis: Axis) -> Axis:
    """An axis whose values depend on the index and on earlier ones, which padding leaves alone."""
    if step.goal.padding and axis.size == step.goal.count:
        return Axis(axis.size, inner=1)
    return mixed(axis)[0]


def match(left: Axis, right: Axis) -> Axis:
    """The axis along which an op pairs equal indices of two tensors."""
    size = stretched(left.size, right.size)
    if left.shared and right.shared:
        return Axis(size, uniform=left.alike and right.alike)
    fits = left.size == right.size or (
        varies(left.size) and varies(right.size) and size in (left.size, right.size)
    )
    inners = {axis.inner for axis in (left, right) if not axis.alike}
    if not fits or None in inners:
        raise Refusal("pairs the batch axis with an axis that is not the batch axis")
    if len(inners) > 1:
        raise Refusal("pairs tensors whose rows are laid out differently")
    return Axis(size, inners.pop()) if inners else Axis(size, uniform=True)


def stretch(left: Axis, right: Axis) -> Axis:
    """Like `match`, where an axis of one is broadcast."""
    if right.size == 1 and not right.followed:
        return left.bare()
    if left.size == 1 and not left.followed:
        return right.bare()
    return match(left, right)


def widen(shape: Shape, rank: int) -> Shape:
    return (ONE,) * (rank - len(shape)) + shape


def broadcast(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    columns = zip(*(widen(shape, rank) for shape in shapes), strict=True)
    return tuple(reduce(stretch, column).bare() for column in columns)


Rule: TypeAlias = Callable[[NodeVisit], Sequence[TensorFact | Shape]]
MICROSOFT = "com.microsoft"
ML = "ai.onnx.ml"
RULES: dict[tuple[str, str], Rule] = {}


def rule(ops: str, domain: str = "") -> Callable[[Rule], Rule]:
    """Register a rule for the ops named in a space-separated list."""

    def register(function: Rule) -> Rule:
        RULES.update({(domain, op): function for op in ops.split()})
        return function

    return register
