"""Tries each hypothesis and turns what the walk found at the outputs into a plan."""

import itertools
from collections.abc import Mapping
from pathlib import Path

import onnx
from msgspec.structs import replace

from opserve.runtime.core.rows import RowPlan
from opserve.runtime.graphs.proof import cures
from opserve.runtime.graphs.proof.facts import Axis, Refusal, TensorFact
from opserve.runtime.graphs.proof.hypotheses import Declared, Hypothesis, hypotheses, request_inputs
from opserve.runtime.graphs.proof.interpreter import Interpreter, TooLarge, describe
from opserve.runtime.graphs.proof.padding import plan_padding
from opserve.runtime.graphs.proof.sizes import Size, Trait, derived, divide, has, operands_of
from opserve.runtime.graphs.proof.step import LEAK, Goal

_ROWS = derived("rows", traits=Trait.VARIES)
_MAX_HYPOTHESES = 32
# No further hypothesis is started after this many nodes in all.
_SEARCH_VISITS = 10_000


def prove(model: onnx.ModelProto, path: Path | None = None) -> RowPlan:
    """Decide from the graph alone whether requests may share a run. Never raises.

    `path` is the model's file, beside which the proof finds weights that are not loaded.
    """
    try:
        return _search(model, path)
    except (Refusal, TooLarge) as refusal:
        return RowPlan(False, str(refusal))
    except Exception as error:
        return RowPlan(False, f"the graph could not be followed ({type(error).__name__})")


def _search(model: onnx.ModelProto, path: Path | None) -> RowPlan:
    inputs, interpreter = request_inputs(model.graph), Interpreter(model)
    refused: list[tuple[Hypothesis, Refusal]] = []
    for hypothesis in itertools.islice(hypotheses(model, inputs), _MAX_HYPOTHESES):
        count = hypothesis.fixed_rows or _ROWS
        try:
            outputs = interpreter.walk(
                Goal(count, model=path), hypothesis.tensors(inputs, Axis(count, inner=1))
            )
            axes = _output_axes(model.graph, outputs, count)
        except Refusal as refusal:
            refused.append((hypothesis, refusal))
            if interpreter.visits > _SEARCH_VISITS:
                break
        else:
            plan = RowPlan(True, "every node keeps rows apart", hypothesis.axes, axes, hypothesis.fixed_rows)
            plan = replace(plan, same_length=hypothesis.same_length)
            try:
                return replace(plan, padding=plan_padding(interpreter, inputs, plan, path))
            except Refusal as refusal:
                return replace(plan, padding_refusal=refusal.with_cure(cures.FOR_PADDING))
    if not refused:
        raise Refusal("no input has a batch axis")
    hypothesis, first = refused[0]
    # With the lengths taken as equal, the walk gets past what is only the exporter's shorthand.
    tied = (refusal for tried, refusal in refused if tried.same_length and tried.axes == hypothesis.axes)
    reason = next(tied, first).with_cure(cures.FOR_ROWS)
    rows = hypothesis.fixed_rows or derived("rows")
    shapes = interpreter.walk(Goal(None), hypothesis.tensors(inputs, Axis(rows)))
    declared = {value.name: Declared.of(value) for value in model.graph.output}
    if rows == 1 and all(_is_one_row(shapes[name], declared[name]) for name in shapes):
        reason_alone = "the model takes one row, so each row runs alone"
        return RowPlan(True, reason_alone, hypothesis.axes, dict.fromkeys(shapes, 0), fixed_rows=1)
    # An output of unknown shape is taken to be laid out like the inputs of its rank, as a state is.
    by_rank = {
        len(inputs[name].sizes): axis for name, axis in reversed(hypothesis.axes.items()) if axis is not None
    }
    guesses = {
        name: _declared_axis(declared[name], by_rank, rows)
        if _is_untold(tensor)
        else _guess_axis(tensor, rows)
        for name, tensor in shapes.items()
    }
    if None in guesses.values():
        return RowPlan(False, reason, fixed_rows=hypothesis.fixed_rows)
    return RowPlan(False, reason, hypothesis.axes, guesses, hypothesis.fixed_rows)


def _output_axes(
    graph: onnx.GraphProto, outputs: Mapping[str, TensorFact], count: Size
) -> dict[str, int | None]:
    axes: dict[str, int | None] = {}
    for name, tensor in outputs.items():
        found = {index: axis for index, axis in enumerate(tensor.axes or ()) if not axis.shared}
        if tensor.leak:
            raise _blame(graph, name, f"{LEAK} of output '{name}'")
        if not tensor.shared and [axis.size for axis in found.values()] != [count]:
            raise _blame(graph, name, f"gives output '{name}' no axis with exactly one entry for each row")
        axes[name] = next(iter(found), None)
        # Under a fixed batch, an output that copies a constant for each row is a constant itself.
        if not found and tensor.axes and tensor.axes[0].size == count:
            if tensor.axes[0].alike and (count != 1 or tensor.axes[0].uniform):
                axes[name] = 0
            elif count != 1:
                raise _blame(graph, name, f"gives output '{name}' values that depend on a row's position")
    if all(axis is None for axis in axes.values()):
        raise Refusal("no output has a batch axis")
    return axes


def _blame(graph: onnx.GraphProto, output: str, why: str) -> Refusal:
    refusal = Refusal(why)
    refusal.node = next((describe(node) for node in graph.node if output in node.output), "the graph")
    return refusal


def _is_one_row(tensor: TensorFact, declared: Declared | None) -> bool:
    """Whether the results of single-row runs can be stacked along the output's first axis."""
    sizes = [axis.size for axis in tensor.axes or ()]
    if any(has(size, Trait.BY_DATA) for size in sizes):
        return False
    if tensor.axes is not None and not any(has(size, Trait.UNTRACED) for size in sizes):
        return sizes[:1] == [1]
    fits = not sizes or sizes[0] == 1 or not isinstance(sizes[0], int)
    return fits and declared is not None and declared.sizes[:1] == (1,) and not declared.dynamic


def _is_untold(tensor: TensorFact) -> bool:
    return tensor.axes is None and not tensor.items


def _declared_axis(declared: Declared | None, by_rank: Mapping[int, int], rows: Size) -> int | None:
    if declared is None:
        return 0
    axis = (declared.labelled or [by_rank.get(len(declared.sizes), 0)])[0]
    return axis if declared.sizes[axis : axis + 1] in ((None,), (rows,)) else None


def _guess_axis(tensor: TensorFact, rows: Size) -> int | None:
    """The axis along which `mode: on` would split an output; None if it is known to have none."""
    sizes = [axis.size for axis in tensor.axes or ()]
    if any(has(size, Trait.BY_DATA) for size in sizes):
        return None
    if rows in sizes:
        return sizes.index(rows) if isinstance(rows, int) or sizes.count(rows) == 1 else None
    first = sizes[0] if sizes else 1
    cut_by_value = operands_of(first, "slice") and has(first, Trait.UNTRACED)
    other = isinstance(first, int) or divide(first, rows) is not None or operands_of(first, "input")
    return None if cut_by_value or other else 0
