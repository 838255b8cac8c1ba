"""Finds the padding that a caller has added, and cuts rows back to their real lengths."""

from collections.abc import Sequence

import numpy as np

from opserve.runtime.batching.merging import span
from opserve.runtime.core.model import Model
from opserve.runtime.core.rows import PadPlan, RowPlan
from opserve.runtime.core.tensors import Array, Tensor

_COARSE_STEP = 16


def refusal(model: Model) -> str:
    """Why no caller's padding is skipped; empty if it is."""
    padding = model.rows.padding
    if reason := padding_refusal(model):
        return reason
    assert padding is not None
    if padding.trim_refusal:
        return padding.trim_refusal
    if padding.output_axes.keys() >= {spec.name for spec in model.outputs}:
        return (
            "every output has the length axis, whose padded positions must keep the engine's values; "
            "export the model with its pooling, or send each text without padding"
        )
    return ""


def padding_refusal(model: Model) -> str:
    """Why requests of different lengths do not share a run; empty if they do."""
    plan, (merges, reason) = model.rows, model.merging()
    if not merges:
        return f"requests are not merged: {reason}"
    if plan.padding is None:
        return plan.padding_refusal or "rows are not shown to be independent"
    if not plan.pads:
        return "the graph shows padding to be safe; it starts once real requests, or an example, confirm it"
    return ""


def real_lengths(plan: RowPlan, padding: PadPlan, mask: Array) -> Array:
    """Each row's length without its padding. The mask must be one that `merging.is_paddable` accepts."""
    axes = plan.input_axes[padding.mask], padding.input_axes[padding.mask]
    others = tuple(axis for axis in range(mask.ndim) if axis not in axes)
    is_used = mask.any(others, keepdims=True) if others else mask != 0
    lengths: Array = is_used.sum(axes[1]).ravel()
    return lengths


def coarsened(lengths: Array, longest: int) -> Array:
    """Rounds lengths up to 16, 32, 48, 64, 96, 128, 192 and so on, since new shapes slow an accelerator."""
    steps = np.maximum(_COARSE_STEP, 1 << np.maximum(np.frexp(lengths - 1)[1] - 2, 0))
    rounded: Array = np.minimum(lengths + -lengths % steps, longest)
    return rounded


def trim(padding: PadPlan, inputs: Sequence[Tensor], length: int) -> list[Tensor]:
    return [
        Tensor.of(each.name, span(each.array(), axis, 0, length))
        if (axis := padding.input_axes.get(each.name)) is not None
        else each
        for each in inputs
    ]
