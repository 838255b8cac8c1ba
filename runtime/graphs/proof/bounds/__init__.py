"""Bounds the values of each tensor, for the proof of padding.

A mask hides a position only if the values there are finite (`0 * inf` is NaN), and only if no real score
can sink as low as a masked one. Callers can send any float, but token ids only pick from stored tables,
so the weights bound all that follows. An op without an estimate here may give anything.
"""

from dataclasses import replace

import numpy as np

from opserve.runtime.graphs.proof.bounds import (
    elementwise,  # noqa: F401  (registers)
    moves,  # noqa: F401  (registers)
    products,  # noqa: F401  (registers)
    statistics,  # noqa: F401  (registers)
)
from opserve.runtime.graphs.proof.bounds.diagonals import diagonal_of
from opserve.runtime.graphs.proof.bounds.estimates import ESTIMATES, of_values
from opserve.runtime.graphs.proof.facts import TensorFact
from opserve.runtime.graphs.proof.step import NodeVisit


def with_bounds(step: NodeVisit, outputs: list[TensorFact]) -> list[TensorFact]:
    """The outputs of a node that its rule has accepted, with what is known of their values."""
    if outputs[0].values is not None:
        return [replace(tensor, bounds=of_values(tensor)) for tensor in outputs]
    if (estimate := ESTIMATES.get(step.op)) is None:
        return outputs
    with np.errstate(all="ignore"):
        found = estimate(step, outputs)
    estimated = [
        each if isinstance(each, TensorFact) else replace(tensor, bounds=each)
        for tensor, each in zip(outputs, found, strict=False)
    ]
    estimated[:1] = [replace(first, diagonal=diagonal_of(step, first)) for first in estimated[:1]]
    return estimated + outputs[len(estimated) :]
