"""Convolutions and matrix products in INT8 with calibrated scales. The most sensitive ones stay in FP32."""

import msgspec

from opserve.runtime.graphs.int8 import static
from opserve.runtime.graphs.int8.choice import PRODUCTS
from opserve.runtime.graphs.int8.prepare import prepare
from opserve.runtime.graphs.tuning.bench import Bench
from opserve.runtime.graphs.tuning.kind import Choices, Kind
from opserve.runtime.graphs.tuning.workpiece import Workpiece


def _applies(piece: Workpiece) -> bool:
    return not piece.op_types.isdisjoint(PRODUCTS)


def _choose(piece: Workpiece, bench: Bench) -> Choices:
    choices: Choices = msgspec.to_builtins(
        static.search(piece.copy().rewrite(prepare), bench.lab(piece.build))
    )
    return choices


def _apply(piece: Workpiece, choices: Choices) -> None:
    static.apply_mix(piece.rewrite(prepare), msgspec.convert(choices, static.StaticMix), piece.device)


KIND = Kind(name="int8-static", order=230, is_exact=False, applies=_applies, apply=_apply, choose=_choose)
