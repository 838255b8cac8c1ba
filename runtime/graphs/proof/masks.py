"""When the positions that a mask turns off are sure to have no effect."""

import math

import numpy as np

from opserve.runtime.graphs.proof.facts import Axis, Edge, Refusal, TensorFact
from opserve.runtime.graphs.proof.spans import UNIT, ZERO, Span, Type

MASK = Edge(UNIT, ZERO)


def is_mask(tensor: TensorFact, axis: Axis) -> bool:
    """Whether the values are from 0 to 1, with a 1 first and 0 wherever the request's mask has."""
    span = tensor.bounds.span
    return axis.edge == MASK and span.finite and span.low >= 0 and span.high <= 1


def require_outweighed(edge: Edge, span: Span, dtype: Type, by_softmax: bool = True) -> None:
    """Refuses unless the first score is so far above each masked one that the latter's weight is zero.

    Without `by_softmax`, for a maximum, it need only be no lower.
    """
    # The exponential of a larger gap underflows.
    gap = 0 if not by_softmax else 750 if dtype == np.float64 else 110
    if span.nan or span.high == math.inf:
        raise Refusal("may get NaN or infinite scores, which a mask does not hide")
    if not (edge.first.finite and edge.first.low - edge.added.high >= gap):
        raise Refusal(
            f"may prefer a masked position: its score can be {edge.added.high:.3g}, "
            f"and that of the first position {edge.first.low:.3g}"
        )


def require_finite(span: Span) -> None:
    if not span.finite:
        raise Refusal("multiplies masked values by zero, but they may be NaN or infinite")
