"""Convolutions and matrix products in INT8 with calibrated scales. The most sensitive ones stay in FP32."""

import msgspec

from opserve.runtime.graphs.int8 import static
from opserve.runtime.graphs.int8.choice import PRODUCTS
from opserve.runtime.graphs.int8.prepare import prepare
from opserve.runtime.graphs.tuning.bench import Bench
from opserve.runtime.graphs.tuning.kind import Choices, Kind
from opserve.runtime.graphs.tuning.workpiece import Workpiece

# This optimizer would quantize an FP32 layer between two INT8 ones, with weights that can overflow.
_QUANTIZES_WIDE_LAYERS = "WeightBiasQuantization"


def _applies(piece: Workpiece) -> bool:
    return not piece.op_types.isdisjoint(PRODUCTS)


def _choose(piece: Workpiece, bench: Bench) -> Choices:
    draft = piece.copy()
    draft.disable_optimizer(_QUANTIZES_WIDE_LAYERS)
    choices: Choices = msgspec.to_builtins(static.search(draft.rewrite(prepare), bench.lab(draft.build)))
    return choices


def _apply(piece: Workpiece, choices: Choices) -> None:
    piece.disable_optimizer(_QUANTIZES_WIDE_LAYERS)
    static.apply_mix(piece.rewrite(prepare), msgspec.convert(choices, static.StaticMix), piece.device)


KIND = Kind(name="int8-static", order=230, is_exact=False, applies=_applies, apply=_apply, choose=_choose)
