"""Whether zeros may be added to a request's length axis without changing its answer.

Rows are already known to be independent, so it is enough to compare one request with its padded self.
"""

from collections.abc import Mapping

from opserve.runtime.core.rows import PadPlan, RowPlan
from opserve.runtime.graphs.proof.facts import Axis, Edge, Refusal
from opserve.runtime.graphs.proof.hypotheses import Declared
from opserve.runtime.graphs.proof.interpreter import Interpreter
from opserve.runtime.graphs.proof.sizes import Trait, derived
from opserve.runtime.graphs.proof.step import Goal

_LENGTH = derived("length", traits=Trait.VARIES)


def plan_padding(interpreter: Interpreter, inputs: Mapping[str, Declared], rows: RowPlan) -> PadPlan | None:
    padded = [
        name for name, declared in inputs.items() if rows.input_axes[name] == 0 and 1 in declared.dynamic
    ]
    masks = [name for name in padded if "mask" in name.lower() and len(inputs[name].sizes) == 2]
    if not masks or len(padded) < 2:
        return None
    mask = min(masks, key=lambda name: "attention" not in name.lower())
    batch = Axis(rows.fixed_rows or derived("rows"))
    tensors = {}
    for name, declared in inputs.items():
        index = rows.input_axes[name]
        given = {} if index is None else {index: batch}
        if name in padded:
            given[1] = Axis(_LENGTH, inner=1, edge=Edge(1.0, 0.0) if name == mask else None)
        tensors[name] = declared.tensor(name, given)
    try:
        outputs = interpreter.walk(Goal(_LENGTH, padding=True), tensors)
    except Refusal:
        return None
    trimmed = {}
    for name, tensor in outputs.items():
        lengths = {index: axis.size for index, axis in enumerate(tensor.axes or ()) if not axis.shared}
        if not tensor.shared and (tensor.leak or list(lengths.values()) != [_LENGTH]):
            return None
        if lengths:
            (trimmed[name],) = lengths
    return PadPlan(mask, dict.fromkeys(padded, 1), trimmed)
