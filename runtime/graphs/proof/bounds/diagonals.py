"""Follows the values where a real position meets itself.

A sliding window hides the first position from later ones, but no window hides a position from itself.
"""

from opserve.runtime.graphs.proof import spans
from opserve.runtime.graphs.proof.facts import Diagonal, TensorFact
from opserve.runtime.graphs.proof.spans import ZERO
from opserve.runtime.graphs.proof.step import NodeVisit

_LAYOUTS = {"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand"}
_PICKS = {"Gather", "GatherND", "Slice"}
_COMPARISONS = {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"}
# Integers of this size, plus a position, cannot overflow.
_MAX_OFFSET = 1 << 29


def diagonal_of(step: NodeVisit, result: TensorFact) -> Diagonal | None:
    dtype = result.bounds.dtype
    if dtype is None or not result.followed:
        return None
    is_integer = dtype.kind == "i" and dtype.itemsize >= 4
    if step.op == "Range":
        return Diagonal(ZERO, 1) if is_integer and result.shape[0].ramp else None
    if step.op in _LAYOUTS:
        return step.peek(0).diagonal
    if step.op in _PICKS:
        # Of two length axes, one could be cut to a position that is not the other's.
        source = step.peek(0)
        return Diagonal(source.on_diagonal) if source.followed == 1 else None
    if step.op == "Cast":
        kept = step.peek(0).diagonal
        if kept and kept.slope and is_integer:
            return kept
        return Diagonal(spans.fit(step.peek(0).on_diagonal, dtype))
    if (function := spans.FUNCTIONS.get(step.op)) is None:
        return None
    operands = [step.peek(index) for index in range(len(step.inputs))]
    lines = [each.diagonal or Diagonal(each.bounds.span) for each in operands]
    if any(line.slope for line in lines) and all(line.offset.magnitude < _MAX_OFFSET for line in lines):
        offset, left, right = function(*(line.offset for line in lines)), lines[0].slope, lines[-1].slope
        if step.op in _COMPARISONS and left == right:
            return Diagonal(offset)
        if step.op in ("Add", "Sub") and abs(slope := left + (right if step.op == "Add" else -right)) <= 1:
            return Diagonal(offset, slope)
    return Diagonal(spans.fit(function(*(each.on_diagonal for each in operands)), dtype))
