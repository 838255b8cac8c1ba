"""Turns a classifier's logits into scores."""

import numpy as np

from opserve.runtime.core.tensors import Array


def scores_of(logits: Array, activation: str) -> Array:
    """Applies "softmax" or "sigmoid" along the last axis. Any other activation leaves the values alone.

    This is not left to the engine, whose sigmoid is too coarse near 0 and 1 to rank documents by.
    """
    values = logits.astype(np.float64)
    if activation == "sigmoid":
        values = np.exp(-np.logaddexp(0, -values))
    elif activation == "softmax":
        values = np.exp(values - values.max(-1, keepdims=True))
        values /= values.sum(-1, keepdims=True)
    return values
