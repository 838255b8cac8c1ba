"""The inputs and outputs of an open model, in the protocol's terms."""

import re
from collections.abc import Collection

from opserve.runtime.core.errors import InvalidError
from opserve.runtime.core.tensors import Shape, TensorSpec
from opserve.runtime.engines.session import Declaration, Session

_DATATYPES = {
    "float": "FP32",
    "double": "FP64",
    "float16": "FP16",
    "bfloat16": "BF16",
    "string": "BYTES",
    "bool": "BOOL",
    **{f"{sign}int{bits}": f"{sign}int{bits}".upper() for sign in ("", "u") for bits in (8, 16, 32, 64)},
}
_TYPE = re.compile(
    r"(?P<optional>optional\()?(?P<sequence>seq\()?(?P<map>map\(\w+,)?tensor\((?P<element>\w+)\)+"
)


def inputs_of(session: Session, scalars: Collection[str]) -> list[TensorSpec]:
    """onnxruntime reports a scalar and an unknown rank alike, so the caller names the `scalars`."""
    return [_describe(each, "input", each.name in scalars) for each in session.inputs] + [
        _describe(each, "input", each.name in scalars, optional=True) for each in session.optional_inputs
    ]


def outputs_of(session: Session, scalars: Collection[str]) -> list[TensorSpec]:
    return [_describe(each, "output", each.name in scalars) for each in session.outputs]


def _describe(value: Declaration, role: str, is_scalar: bool, optional: bool = False) -> TensorSpec:
    kind = _TYPE.fullmatch(value.type)
    datatype = kind and _DATATYPES.get(kind["element"])
    is_container = kind and (kind["sequence"] or kind["map"])
    if (
        not (kind and datatype)
        or (is_container and role == "input")
        or (datatype == "BF16" and role == "output")
    ):
        raise InvalidError(
            f"{role} '{value.name}' has the type {value.type}, which cannot be served; "
            "cast or reshape it to a plain tensor inside the model"
        )
    shape: Shape | None = tuple(size if isinstance(size, int) and size >= 0 else -1 for size in value.shape)
    if is_container:
        shape = (-1, -1) if kind["map"] else None
    elif not shape and not is_scalar:
        shape = None
    return TensorSpec(value.name, datatype, shape, optional or bool(kind["optional"]))
