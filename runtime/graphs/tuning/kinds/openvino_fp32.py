"""Runs the model on OpenVINO in FP32, if the `openvino` extra is installed."""

from opserve.runtime.engines import openvino_library
from opserve.runtime.graphs.fitting.doubts import add_doubts
from opserve.runtime.graphs.tuning.kind import Kind
from opserve.runtime.graphs.tuning.workpiece import Workpiece

# OpenVINO can only gain on these ops.
_PRODUCTS = frozenset({"Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul"})


def suits_openvino(piece: Workpiece) -> bool:
    is_usable = not piece.device.is_accelerator and openvino_library.is_installed()
    return is_usable and not _PRODUCTS.isdisjoint(piece.op_types)


def move_to_openvino(piece: Workpiece, precision: str) -> None:
    add_doubts(piece.edit(), piece.source)
    piece.change_build(engine="openvino", options={"INFERENCE_PRECISION_HINT": precision})


KIND = Kind(
    name="openvino",
    order=110,
    is_exact=True,
    applies=suits_openvino,
    apply=lambda piece, _: move_to_openvino(piece, "f32"),
)
