"""Matrix products in INT8 with a scale for each row. The most sensitive ones stay in FP32."""

import msgspec

from opserve.runtime.graphs.int8 import rows
from opserve.runtime.graphs.int8.prepare import prepare
from opserve.runtime.graphs.tuning.bench import Bench
from opserve.runtime.graphs.tuning.kind import Choices, Kind
from opserve.runtime.graphs.tuning.workpiece import Workpiece


def _applies(piece: Workpiece) -> bool:
    # A convolutional network spends little in its matrix products. One Conv may be a transformer's stem.
    ops = [node.op_type for node in piece.model.graph.node]
    return not piece.device.is_accelerator and ops.count("MatMul") + ops.count("Gemm") > ops.count("Conv")


def _choose(piece: Workpiece, bench: Bench) -> Choices:
    balances, wide = rows.search(piece.copy().rewrite(prepare), bench.lab(piece.build))
    return {"balances": msgspec.to_builtins(balances), "wide": wide}


def _apply(piece: Workpiece, choices: Choices) -> None:
    balances = msgspec.convert(choices["balances"], dict[str, rows.Balance])
    rows.quantize_rows(piece.rewrite(prepare), balances, choices["wide"], piece.device)


KIND = Kind(name="int8-rows", order=220, is_exact=False, applies=_applies, apply=_apply, choose=_choose)
