"""Rounds weights to INT8, with a scale for each output channel."""

import numpy as np

from opserve.runtime.core.device import Device
from opserve.runtime.core.tensors import Array
from opserve.runtime.graphs.int8.rewrite import has_seven_bit_weights


def rounded(weights: Array, channel_axis: int, device: Device) -> tuple[Array, Array]:
    """The integers, and the scales to multiply them by, which have the same rank."""
    others = tuple(axis for axis in range(weights.ndim) if axis != channel_axis)
    largest = np.abs(weights).max(others, keepdims=True, initial=1e-30)
    scales = largest / (64 if has_seven_bit_weights(device) else 127)
    return np.rint(weights / scales).astype(np.int8), scales.astype(np.float32)
