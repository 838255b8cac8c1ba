"""Compiles the model for an NVIDIA card with TensorRT, which may compute in FP16."""

from opserve.runtime.engines.tensorrt import has_tensorrt
from opserve.runtime.graphs.tuning.kind import Kind

KIND = Kind(
    name="tensorrt",
    order=260,
    is_exact=False,
    applies=lambda piece: piece.device.kind == "cuda" and has_tensorrt(),
    apply=lambda piece, _: piece.change_build(engine="tensorrt", reduced_precision=True),
)
