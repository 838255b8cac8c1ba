"""Exports PyTorch modules the way that users do. Needs the `exports` extra."""

from collections.abc import Mapping
from pathlib import Path

import torch


def export(
    module: torch.nn.Module, sample: Mapping[str, torch.Tensor], target: Path, dynamo: bool = True
) -> None:
    """Every input gets a variable batch, and those of integers a variable length too.

    `dynamo` chooses PyTorch's default exporter over the older one, which traces.
    """
    inputs = tuple(sample.values())
    axes = {
        name: {0: "batch"} if value.is_floating_point() else {0: "batch", 1: "length"}
        for name, value in sample.items()
    }
    module.eval()
    if dynamo:
        shapes = torch.export.ShapesCollection()
        for name, value in sample.items():
            shapes[value] = dict.fromkeys(axes[name], torch.export.Dim.DYNAMIC)
        options = {"dynamic_shapes": shapes.dynamic_shapes(module, inputs), "external_data": False}
    else:
        options = {"dynamic_axes": axes, "opset_version": 17}
    torch.onnx.export(
        module, inputs, target, input_names=list(sample), dynamo=dynamo, verbose=False, **options
    )
