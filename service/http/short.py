"""Reads a short JSON request in one pass. For a few numbers, a list costs less than an array does."""

import functools
import struct
from collections.abc import Callable
from typing import Any

import msgspec

from runtime.errors import InvalidError
from runtime.tensors import DTYPES, Buffer, Shape, Tensor, checked_count
from service.protocol.request import InferRequest, assemble

# In `struct`, a long has 32 bits.
_CODES = {
    datatype: dtype.char.replace("l", "q").replace("L", "Q")
    for datatype, dtype in DTYPES.items()
    if dtype.kind in "iuf"
}


class _Input(msgspec.Struct, gc=False):
    name: str
    datatype: str
    shape: Shape
    data: list[int | float]
    parameters: None = None


class Output(msgspec.Struct, gc=False):
    name: str
    parameters: dict[str, Any] | None = None


class _Body(msgspec.Struct, gc=False):
    inputs: list[_Input]
    id: str | None = None
    parameters: dict[str, Any] | None = None
    outputs: list[Output] | None = None


_parse = msgspec.json.Decoder(_Body).decode


@functools.lru_cache(maxsize=1024)
def _packer(datatype: str, shape: Shape) -> Callable[..., bytes]:
    """It refuses too few or too many values, and those that the datatype cannot hold."""
    return struct.Struct(f"<{checked_count('', datatype, shape)}{_CODES[datatype]}").pack


def decode_short(text: Buffer) -> InferRequest | None:
    """None for all but a right request with flat numbers: what is wrong or odd is left to the usual way."""
    inputs = []
    try:
        body = _parse(text)
        for each in body.inputs:
            datatype, shape = each.datatype, each.shape
            inputs.append(Tensor(each.name, datatype, shape, _packer(datatype, shape)(*each.data)))
    except (ValueError, KeyError, OverflowError, RecursionError, struct.error, InvalidError):
        return None
    if not (body.parameters or body.outputs):
        return InferRequest(inputs, body.id)
    return assemble(
        body.id, body.parameters, inputs, {}, [(each.name, each.parameters) for each in body.outputs or ()]
    )
