"""Runs the model on OpenVINO in BF16, where the processor has that type."""

from opserve.runtime.engines.openvino_library import has_bfloat16
from opserve.runtime.graphs.tuning.kind import Kind
from opserve.runtime.graphs.tuning.kinds.openvino_fp32 import move_to_openvino, suits_openvino

KIND = Kind(
    name="openvino-bf16",
    order=210,
    is_exact=False,
    applies=lambda piece: suits_openvino(piece) and has_bfloat16(),
    apply=lambda piece, _: move_to_openvino(piece, "bf16"),
)
