"""Rounds weights to INT8, with a scale for each output channel."""

import numpy as np

from opserve.runtime.core.device import Device
from opserve.runtime.core.tensors import Array
from opserve.runtime.graphs.int8.rewrite import has_seven_bit_weights


def rounded(weights: Array, channel_axis: int, device: Device) -> tuple[Array, Array]:
    """The integers, and the scales to multiply them by, which have the same rank."""
    others = tuple(axis for axis in range(weights.ndim) if axis != channel_axis)
    largest = np.abs(weights).max(others, keepdims=True, initial=1e-30)
    scales = (largest / (64 if has_seven_bit_weights(device) else 127)).astype(np.float32)
    steps = weights / scales
    return (_keeping_sums(steps) if weights.ndim > 2 else np.rint(steps)).astype(np.int8), scales


def _keeping_sums(steps: Array) -> Array:
    """Rounds a convolution's weights so that each kernel keeps its sum.

    Neighbouring pixels are alike, so the errors within a kernel then cancel.
    """
    kernels = steps.reshape(*steps.shape[:2], -1)
    integers = np.rint(kernels)
    missing = np.rint((kernels - integers).sum(-1, keepdims=True))
    # The values that were rounded furthest the other way make up for what is missing.
    places = ((integers - kernels) * np.sign(missing)).argsort(-1).argsort(-1)
    kept: Array = integers + np.sign(missing) * (places < np.abs(missing))
    return kept.reshape(steps.shape)
