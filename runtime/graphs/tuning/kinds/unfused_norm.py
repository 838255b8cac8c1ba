"""Turns off onnxruntime's fusion of a sum with a layer normalization, whose CPU kernel is slow."""

from opserve.runtime.graphs.tuning.kind import Choices, Kind
from opserve.runtime.graphs.tuning.workpiece import Workpiece


def _applies(piece: Workpiece) -> bool:
    # Older exports spell the normalization out, and the engine puts it together.
    ops = piece.op_types
    return not piece.device.is_accelerator and ("LayerNormalization" in ops or {"ReduceMean", "Sqrt"} <= ops)


def _apply(piece: Workpiece, _: Choices) -> None:
    piece.disable_optimizer("SkipLayerNormFusion")


KIND = Kind(name="unfused-norm", order=30, is_exact=True, is_base=True, applies=_applies, apply=_apply)
