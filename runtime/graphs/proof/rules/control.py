"""If, Loop and Scan. All rows take the same path, so the path may depend on none of them."""

from collections.abc import Callable
from functools import reduce

import numpy as np
import onnx

from opserve.runtime.graphs.proof.facts import ONE, UNBOUNDED, Axis, Refusal, Shape, TensorFact, bare
from opserve.runtime.graphs.proof.sizes import Size, Trait, fresh, has
from opserve.runtime.graphs.proof.step import NodeVisit, match, mix, position, rule

_MAX_ROUNDS = 8


def _require_shared(tensor: TensorFact, what: str) -> None:
    if not tensor.shared:
        source = "the batch size" if tensor.leak else "the rows' values"
        raise Refusal(f"takes {what} from {source}")


def _either(left: TensorFact, right: TensorFact, loose: set[Size]) -> TensorFact:
    """What holds for a tensor that may be either of two. Sizes in `loose` already stand for any size."""
    if left is right:
        return left
    if left.values is not None and right.values is not None and np.array_equal(left.values, right.values):
        return left
    if left.leak or right.leak:
        raise Refusal("passes on values that depend on the batch size")
    if left.axes is None or right.axes is None or len(left.axes) != len(right.axes):
        if left.shared and right.shared:
            return TensorFact(None)
        raise Refusal("gives the rows a rank that depends on the path taken")
    axes = []
    for one, other in zip(left.axes, right.axes, strict=True):
        if one.size == other.size:
            axes.append(match(one, other))
            continue
        mix(one, other, why="puts the batch axis in a place that depends on the path taken")
        axes.append(Axis(one.size if one.size in loose else fresh(one.size, other.size)))
        loose.add(axes[-1].size)
    return TensorFact(tuple(axes))


@rule("If")
def branch(step: NodeVisit) -> list[TensorFact]:
    condition = step.tensor(0)
    _require_shared(condition, "its condition")
    if condition.numbers is not None:
        return step.run_graph(step.attr("then_branch" if condition.numbers.any() else "else_branch"), [])
    results = (step.run_graph(step.attr(name), []) for name in ("then_branch", "else_branch"))
    return [_either(left, right, set()) for left, right in zip(*results, strict=True)]


def _iterate(
    state: list[TensorFact], body: Callable[[list[TensorFact]], list[TensorFact]]
) -> list[TensorFact]:
    """Weaken the facts of a loop's state until a further round keeps them; then add the stacked outputs."""
    loose: set[Size] = set()
    for _ in range(_MAX_ROUNDS):
        results = body(state)
        merged = [_either(old, new, loose) for old, new in zip(state, results, strict=False)]
        if all(map(_same, state, merged)):
            return merged + [_outside(tensor) for tensor in results[len(state) :]]
        state = merged
    raise Refusal("has a state whose shape does not settle")


def _same(old: TensorFact, new: TensorFact) -> bool:
    facts = (old.values, old.level, old.below, old.flat)
    no_facts = all(fact is None for fact in facts) and not old.mask_total and not old.columns + old.items
    return old is new or (no_facts and old.bounds is UNBOUNDED and old.axes == new.axes)


def _outside(tensor: TensorFact) -> TensorFact:
    """One round's output as seen after the loop, where the symbols of that round mean nothing."""
    if tensor.leak:
        raise Refusal("passes on values that depend on the batch size")
    return TensorFact(
        tuple(
            Axis(fresh(axis.size)) if axis.shared and has(axis.size, Trait.UNTRACED) else axis
            for axis in bare(tensor.shape)
        )
    )


def _stacked(tensor: TensorFact, index: int, rounds: Size) -> TensorFact:
    index = position(index, len(tensor.shape) + 1)
    return TensorFact((*tensor.shape[:index], Axis(rounds), *tensor.shape[index:]))


@rule("Loop")
def loop(step: NodeVisit) -> list[TensorFact]:
    for index in (0, 1):
        if step.has(index):
            _require_shared(step.tensor(index), "its number of rounds")
    graph = step.attr("body")

    def body(state: list[TensorFact]) -> list[TensorFact]:
        counter, going = (TensorFact(_counter_shape(value)) for value in graph.input[:2])
        condition, *results = step.run_graph(graph, [counter, going, *state])
        _require_shared(condition, "its number of rounds")
        return results

    state = [step.tensor(index) for index in range(2, len(step.inputs))]
    results, rounds = _iterate(state, body), fresh()
    return results[: len(state)] + [_stacked(tensor, 0, rounds) for tensor in results[len(state) :]]


def _counter_shape(value: onnx.ValueInfoProto) -> Shape:
    """onnxruntime feeds a loop's counter and condition with the rank that the body declares."""
    return (ONE,) if value.type.tensor_type.shape.dim else ()


@rule("Scan")
def scan(step: NodeVisit) -> list[TensorFact]:
    if step.opset < 9:
        raise Refusal("has the form of an old opset")
    carried = len(step.inputs) - step.attr("num_scan_inputs")
    slices, times = [], []
    for index, named in enumerate(step.attr("scan_input_axes") or [0] * step.attr("num_scan_inputs")):
        axes = list(step.axes(carried + index))
        times.append(axes.pop(position(named, len(axes))))
        slices.append(TensorFact(tuple(axes)))
    mix(*times, why="scans along the batch axis")
    state = [step.tensor(index) for index in range(carried)]
    results = _iterate(state, lambda state: step.run_graph(step.attr("body"), state + slices))
    stacks, rounds = results[carried:], reduce(match, times).size
    places = step.attr("scan_output_axes") or [0] * len(stacks)
    return results[:carried] + [_stacked(*pair, rounds) for pair in zip(stacks, places, strict=True)]
