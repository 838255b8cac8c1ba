"""Lets an NVIDIA card multiply in TF32, which keeps the range of FP32 and 10 bits of its precision."""

from opserve.runtime.graphs.tuning.kind import Kind

KIND = Kind(
    name="tf32",
    order=240,
    is_exact=False,
    applies=lambda piece: piece.device.kind == "cuda" and not piece.device.reduced_precision,
    apply=lambda piece, _: piece.change_build(reduced_precision=True),
)
