"""The rules of the ops that the proof can vouch for, a family to a module."""

import onnx

from opserve.runtime.graphs.proof.rules import (
    attention,  # noqa: F401  (importing a module registers its rules)
    classical,  # noqa: F401  (importing a module registers its rules)
    constants,  # noqa: F401  (importing a module registers its rules)
    control,  # noqa: F401  (importing a module registers its rules)
    elementwise,  # noqa: F401  (importing a module registers its rules)
    layout,  # noqa: F401  (importing a module registers its rules)
    lookups,  # noqa: F401  (importing a module registers its rules)
    products,  # noqa: F401  (importing a module registers its rules)
    reductions,  # noqa: F401  (importing a module registers its rules)
    refused,  # noqa: F401  (importing a module registers its rules)
    slicing,  # noqa: F401  (importing a module registers its rules)
    windows,  # noqa: F401  (importing a module registers its rules)
)
from opserve.runtime.graphs.proof.rules.refused import IMPURE
from opserve.runtime.graphs.proof.step import RULES, Rule

__all__ = ["IMPURE", "find"]


def find(node: onnx.NodeProto) -> Rule | None:
    return RULES.get(("" if node.domain == "ai.onnx" else node.domain, node.op_type))
