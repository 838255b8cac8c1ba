"""Writes a tensor's `data` as JSON, without a Python object for each number."""

import itertools

import msgspec
import numpy as np
import orjson

from opserve.runtime.core.tensors import DTYPES, Array, Tensor

_PIECE_ELEMENTS = 1 << 17
_N = ord("n")


def write(tensor: Tensor) -> bytes:
    """Flat JSON, with NaN and Infinity spelt as Triton does."""
    datatype = tensor.datatype
    if datatype == "BYTES":
        return msgspec.json.encode([element.decode() for element in tensor.strings()])
    array = np.frombuffer(tensor.data, DTYPES[datatype])
    if len(array) > _PIECE_ELEMENTS:
        return _write_in_pieces(array)
    if datatype == "BF16":
        array = array.astype(np.float32)
    text = orjson.dumps(array, None, orjson.OPT_SERIALIZE_NUMPY)
    return _spell_non_finite(text, array) if _N in text else text


def _write_in_pieces(array: Array) -> bytes:
    pieces = (array[start : start + _PIECE_ELEMENTS] for start in range(0, len(array), _PIECE_ELEMENTS))
    return b"[%b]" % b",".join([memoryview(write(Tensor.of("", piece)))[1:-1] for piece in pieces])


def _spell_non_finite(text: bytes, array: Array) -> bytes:
    """Replaces each null, which orjson writes for a non-finite number, with NaN, Infinity or -Infinity."""
    odd = array[~np.isfinite(array)]
    words = np.where(np.isnan(odd), b"NaN", np.where(odd > 0, b"Infinity", b"-Infinity")).tolist()
    return b"".join(itertools.chain.from_iterable(zip(text.split(b"null"), [*words, b""], strict=True)))
