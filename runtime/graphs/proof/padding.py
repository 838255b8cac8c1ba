"""Whether a request's answer is independent of the positions that its mask turns off.

Rows are already known to be independent, so it is enough to compare one row with a longer self. Only the
mask is taken to be zero at the added positions: the other inputs may hold any values there. So a row may
be padded with anything, and equally be cut back to the ones of its mask. Failing that, a second walk
takes the added positions to hold zeros, which allows padding but not trimming.
"""

import contextlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import msgspec

from opserve.runtime.core.rows import PadPlan, RowPlan
from opserve.runtime.graphs.proof.bounds.estimates import bounded, type_of
from opserve.runtime.graphs.proof.facts import Axis, Diagonal, Edge, Refusal, TensorFact
from opserve.runtime.graphs.proof.hypotheses import Declared
from opserve.runtime.graphs.proof.interpreter import Interpreter, TooLarge
from opserve.runtime.graphs.proof.masks import MASK
from opserve.runtime.graphs.proof.sizes import Trait, derived
from opserve.runtime.graphs.proof.spans import ANY, FRACTION, UNIT, ZERO
from opserve.runtime.graphs.proof.step import Goal

_LENGTH = derived("length", traits=Trait.VARIES)
# The rules word their refusals for a walk that follows rows.
_WORDS = {
    "batch axis": "length axis",
    "batch size": "length",
    "rows": "positions",
    "the batch": "the sequence",
}


def plan_padding(
    interpreter: Interpreter, inputs: Mapping[str, Declared], rows: RowPlan, model: Path | None
) -> PadPlan:
    """Raises a Refusal that gives the reason."""
    if rows.fixed_rows:
        raise Refusal("the model was exported with a fixed batch")
    padded = [
        name for name, declared in inputs.items() if rows.input_axes[name] == 0 and 1 in declared.dynamic
    ]
    masks = [name for name in padded if "mask" in name.lower() and len(inputs[name].sizes) == 2]
    if not masks or len(padded) < 2:
        raise Refusal("the model has no input of variable length with a mask beside it")
    mask = min(masks, key=lambda name: "attention" not in name.lower())

    def attempt(zeros: bool) -> PadPlan:
        tensors = {}
        for name, declared in inputs.items():
            index = rows.input_axes[name]
            given = {} if index is None else {index: Axis(derived("rows"))}
            bounds = bounded(FRACTION if name == mask else ANY, type_of(declared.element))
            if name in padded:
                edge = Edge(bounds.span, ZERO) if zeros and bounds.dtype is not None else None
                given[1] = Axis(_LENGTH, inner=1, edge=MASK if name == mask else edge)
            diagonal = Diagonal(UNIT) if name == mask else None
            tensors[name] = replace(declared.tensor(name, given), bounds=bounds, diagonal=diagonal)
        goal = Goal(_LENGTH, padding=True, model=model, zeros=zeros)
        trimmed = _length_axes(interpreter, goal, tensors)
        return PadPlan(
            mask, dict.fromkeys(padded, 1), trimmed, needs_full_mask=bool(goal.unsteady and trimmed)
        )

    try:
        return attempt(zeros=False)
    except Refusal as refusal:
        with contextlib.suppress(Refusal):
            reason = f"the answer may depend on the values under the mask: {refusal}"
            return msgspec.structs.replace(attempt(zeros=True), trim_refusal=reason)
        raise


def _length_axes(interpreter: Interpreter, goal: Goal, tensors: Mapping[str, TensorFact]) -> dict[str, int]:
    """Walks the graph, and returns the length axis of each output that has one."""
    try:
        outputs = interpreter.walk(goal, tensors)
    except TooLarge as error:
        raise Refusal(str(error)) from None
    except Refusal as refusal:
        for old, new in _WORDS.items():
            refusal.args = (refusal.args[0].replace(old, new),)
        raise
    trimmed = {}
    for name, tensor in outputs.items():
        lengths = {index: axis.size for index, axis in enumerate(tensor.axes or ()) if not axis.shared}
        if not tensor.shared and (tensor.leak or list(lengths.values()) != [_LENGTH]):
            raise Refusal(f"output '{name}' depends on the length other than by one entry for each position")
        if lengths:
            (trimmed[name],) = lengths
    return trimmed
