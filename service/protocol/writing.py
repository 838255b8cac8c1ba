"""Writes a tensor's `data` as JSON, without a Python object for each number."""

import itertools

import msgspec
import numpy as np
import orjson

from opserve.runtime.core.tensors import DTYPES, Array, Tensor

_PIECE_ELEMENTS = 1 << 17
_N = ord("n")
_BF16, _STRINGS = DTYPES["BF16"], DTYPES["BYTES"]


def write(tensor: Tensor) -> bytes:
    """The tensor's values as one flat list."""
    if tensor.datatype == "BYTES":
        return msgspec.json.encode([element.decode() for element in tensor.strings()])
    return write_nested(np.frombuffer(tensor.data, DTYPES[tensor.datatype]))


def write_nested(array: Array) -> bytes:
    """Lists nested like the contiguous `array`, with NaN and Infinity spelt as Triton does."""
    if array.size > _PIECE_ELEMENTS:
        return _write_in_pieces(array)
    if array.dtype is _BF16:
        array = array.astype(np.float32)
    elif array.dtype is _STRINGS:
        return msgspec.json.encode(array.tolist())
    text = orjson.dumps(array, None, orjson.OPT_SERIALIZE_NUMPY)
    return _spell_non_finite(text, array) if _N in text else text


def _write_in_pieces(array: Array) -> bytes:
    if not (step := _PIECE_ELEMENTS // (array.size // len(array))):
        return b"[%b]" % b",".join([write_nested(row) for row in array])
    pieces = (array[start : start + step] for start in range(0, len(array), step))
    return b"[%b]" % b",".join([memoryview(write_nested(piece))[1:-1] for piece in pieces])


def _spell_non_finite(text: bytes, array: Array) -> bytes:
    """Replaces each null, which orjson writes for a non-finite number, with NaN, Infinity or -Infinity."""
    odd = array[~np.isfinite(array)]
    words = np.where(np.isnan(odd), b"NaN", np.where(odd > 0, b"Infinity", b"-Infinity")).tolist()
    return b"".join(itertools.chain.from_iterable(zip(text.split(b"null"), [*words, b""], strict=True)))
