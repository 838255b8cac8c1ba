"""When the positions that a mask turns off are sure to have no effect."""

import math

import numpy as np

from opserve.runtime.graphs.proof.facts import Axis, Edge, Refusal, TensorFact
from opserve.runtime.graphs.proof.spans import UNIT, ZERO, Span, Type
from opserve.runtime.graphs.proof.step import NodeVisit

MASK = Edge(UNIT, ZERO)


def is_mask(tensor: TensorFact, axis: Axis) -> bool:
    """Whether the values are from 0 to 1, with a 1 first and 0 wherever the request's mask has."""
    span = tensor.bounds.span
    return axis.edge == MASK and span.finite and span.low >= 0 and span.high <= 1


def require_outweighed(edge: Edge, span: Span, dtype: Type, by_softmax: bool = True) -> None:
    """Refuses unless the first score is so far above each masked one that the latter's weight is zero.

    Without `by_softmax`, for a maximum, it need only be no lower.
    """
    if span.nan or span.high == math.inf:
        raise Refusal("may get NaN or infinite scores, which a mask does not hide")
    if not _outweighs(edge.first, edge.added, dtype, by_softmax):
        raise Refusal(
            f"may prefer a masked position: its score can be {edge.added.high:.3g}, "
            f"and that of a real one {edge.first.low:.3g}"
        )


def require_no_weight(step: NodeVisit, edge: Edge, own: Span, span: Span, dtype: Type) -> None:
    """Like `require_outweighed`, for attention. `own` is the score that a real position gives itself.

    If only that one is sure to be high, a masked query may see no key at all. Its result then changes with
    the length, which matters only if it reaches an output.
    """
    if not step.goal.zeros and not _outweighs(edge.first, edge.added, dtype):
        edge = edge._replace(first=own)
        step.goal.unsteady.append(step.node)
    require_outweighed(edge, span, dtype)


def _outweighs(real: Span, masked: Span, dtype: Type, by_softmax: bool = True) -> bool:
    # The exponential of a larger gap underflows.
    gap = 0 if not by_softmax else 750 if dtype == np.float64 else 110
    return real.finite and real.low - masked.high >= gap


def require_finite(span: Span) -> None:
    if not span.finite:
        raise Refusal("multiplies masked values by zero, but they may be NaN or infinite")
