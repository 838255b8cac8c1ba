"""Computes in FP16 on an NVIDIA card. The inputs and outputs keep their types."""

from onnx import ModelProto

from opserve.runtime.engines import quantizer
from opserve.runtime.graphs.basics.walk import all_nodes, sort_nodes
from opserve.runtime.graphs.fitting import index_checks
from opserve.runtime.graphs.int8.choice import PRODUCTS
from opserve.runtime.graphs.int8.prepare import prepare, refusals
from opserve.runtime.graphs.tuning.kind import Kind


@refusals()
def _halved(model: ModelProto) -> ModelProto:
    model = prepare(model)
    checks = [node.name for node in all_nodes(model) if node.name.startswith(f"{index_checks.PREFIX}/")]
    model = quantizer.to_float16(model, kept_nodes=checks)
    sort_nodes(model.graph)
    return model


KIND = Kind(
    name="fp16",
    order=250,
    is_exact=False,
    applies=lambda piece: piece.device.kind == "cuda" and not piece.op_types.isdisjoint(PRODUCTS),
    apply=lambda piece, _: piece.rewrite(_halved),
)
