"""What the plan of a model and the plan of a pipeline have in common."""

from typing import Any

from opserve.runtime.core.tensors import TensorSpec, is_fixed


def describe_end(spec: TensorSpec) -> dict[str, Any]:
    """A plan's entry for an input or an output."""
    return {
        "name": spec.name,
        "datatype": spec.datatype,
        "shape": None if spec.shape is None else list(spec.shape),
        "shape_known": is_fixed(spec.shape),
    }
