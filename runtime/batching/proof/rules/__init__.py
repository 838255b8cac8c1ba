"""The rules of the ops that the proof can vouch for, a family to a module."""

import onnx

from runtime.batching.proof.rules import (  # noqa: F401  (importing a module registers its rules)
    attention,
    classical,
    constants,
    control,
    elementwise,
    layout,
    lookups,
    products,
    reductions,
    refused,
    slicing,
    windows,
)
from runtime.batching.proof.rules.refused import IMPURE
from runtime.batching.proof.step import RULES, Rule

__all__ = ["IMPURE", "find"]


def find(node: onnx.NodeProto) -> Rule | None:
    return RULES.get(("" if node.domain == "ai.onnx" else node.domain, node.op_type))
