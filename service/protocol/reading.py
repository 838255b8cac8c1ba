"""Reads a tensor's `data` from JSON, without a Python object for each number."""

import decimal
import math

import msgspec
import numpy as np

from opserve.runtime.core.casting import INTEGER_RANGES, misfit, narrowed
from opserve.runtime.core.errors import InvalidError
from opserve.runtime.core.tensors import DTYPES, FLOATS, Array, Shape, Tensor, checked_count, pack_strings
from opserve.service.protocol.json_text import PIECE_BYTES, STAND_INS, in_pieces, split_at_strings
from opserve.service.protocol.nesting import NOT_STRUCTURE, check_nesting, miscount
from opserve.service.protocol.numbers import WIDE, parse_numbers

_decode_strings = msgspec.json.Decoder(list[str]).decode


def read(name: str, datatype: str, shape: Shape, text: bytes) -> Tensor:
    """Reads a tensor from `text`, which is well-formed JSON: flat, or nested to match `shape`."""
    count = checked_count(name, datatype, shape)
    if datatype == "BYTES":
        return Tensor(name, datatype, shape, _read_strings(name, shape, count, text))
    if text.rfind(b"[") == 0 and len(text) <= PIECE_BYTES:
        data = _read_numbers(name, datatype, text).tobytes()
    else:
        data = _read_in_pieces(name, datatype, shape, count, text)
    if len(data) != count * DTYPES[datatype].itemsize:
        raise miscount(name, shape, len(data) // DTYPES[datatype].itemsize)
    return Tensor(name, datatype, shape, data)


def read_unchecked(
    name: str, datatype: str, shape: Shape, text: bytes | bytearray, start: int, end: int
) -> Tensor:
    """Reads a tensor from `text[start:end]`, the inside of a flat array that may not be well-formed.

    Raises unless it holds the right count of plain numbers.
    """
    size_bytes = checked_count(name, datatype, shape) * DTYPES[datatype].itemsize
    if datatype == "BYTES":
        raise InvalidError(f"input '{name}' is BYTES, but its data holds no strings")
    view, parts, missing_bytes = memoryview(text), [], size_bytes
    while start <= end and missing_bytes > 0:
        stop = text.find(b",", start + PIECE_BYTES, end)
        stop = end if stop < 0 else stop
        parts.append(
            narrowed(name, datatype, parse_numbers(datatype, b"".join((b"[", view[start:stop], b"]")))).data
        )
        missing_bytes -= parts[-1].nbytes or missing_bytes + 1  # An empty piece is a stray comma.
        start = stop + 1
    if missing_bytes or start <= end:
        raise InvalidError(f"input '{name}' does not have the values that its shape needs")
    return Tensor(name, datatype, shape, b"".join(parts))


def _read_in_pieces(name: str, datatype: str, shape: Shape, count: int, text: bytes) -> bytes:
    if b'"' in text or b"{" in text:
        raise InvalidError(f"input '{name}' is {datatype}, but its data holds a string or an object")
    if text.rfind(b"[") > 0:
        structure = b"".join(piece.translate(None, NOT_STRUCTURE) for piece in in_pieces(text))
        check_nesting(name, shape, structure, count)
    parts, size_bytes, item_bytes = [], 0, DTYPES[datatype].itemsize
    for piece in in_pieces(text):
        if piece := piece.translate(None, b"[]").strip(b", \t\r\n"):
            parts.append(_read_numbers(name, datatype, b"[%b]" % piece).tobytes())
            size_bytes += len(parts[-1])
        if size_bytes > count * item_bytes:
            raise miscount(name, shape, text.count(b",") + 1)
    return b"".join(parts)


def _read_numbers(name: str, datatype: str, text: bytes) -> Array:
    if datatype == "BOOL":
        text = text.replace(b"true", b"1").replace(b"false", b"0")
    try:
        values = parse_numbers(datatype, text)
    except ValueError:
        if datatype not in FLOATS and b".0," in text:  # Whole numbers from a float array.
            return _read_numbers(name, datatype, text.replace(b".0,", b" ,").replace(b".0]", b"]"))
        values = _read_exactly(name, datatype, text)
    return narrowed(name, datatype, values)


def _read_exactly(name: str, datatype: str, text: bytes) -> Array:
    """The slow path for what `parse_numbers` refuses: 1.0 as an integer, non-finite numbers, and errors."""
    for word, stand_in in STAND_INS.items():
        text = text.replace(stand_in, word)
    tokens, wide = text[1:-1].split(b","), WIDE[datatype]
    if datatype not in FLOATS:
        return np.array([_integer(name, datatype, token) for token in tokens], wide)
    try:
        values = np.fromiter(map(float, tokens), wide, len(tokens))
        if np.isinf(values).sum() == text.count(b"Infinity"):
            return values
    except ValueError:
        pass
    raise misfit(
        name, datatype, next(token for token in tokens if not _is_float(token)).decode(errors="replace")
    )


def _is_float(token: bytes) -> bool:
    try:
        return not math.isinf(float(token)) or b"Infinity" in token
    except ValueError:
        return False


def _integer(name: str, datatype: str, token: bytes) -> int:
    text, (lowest, highest) = token.decode(errors="replace"), INTEGER_RANGES[datatype]
    try:
        number = decimal.Decimal(text)
        if lowest <= number <= highest and number == number.to_integral_value():
            return int(number)
    except decimal.InvalidOperation:
        pass
    raise misfit(name, datatype, text)


def _read_strings(name: str, shape: Shape, count: int, text: bytes) -> bytes:
    if len(text) <= PIECE_BYTES:
        try:
            if len(flat := _decode_strings(text)) == count:
                return pack_strings([each.encode() for each in flat])
        except (msgspec.DecodeError, UnicodeDecodeError):
            pass
    packed, between, found = [], [], 0
    for piece in in_pieces(text):
        parts = split_at_strings(piece)
        between.append(b"".join(parts[::2]).translate(None, b" \t\r\n"))
        if between[-1].translate(None, b"[],"):
            raise InvalidError(f"input '{name}' is BYTES, but its data holds something other than strings")
        try:
            strings = _decode_strings(b"[%b]" % b",".join(parts[1::2]))
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise InvalidError(f"input '{name}' is BYTES, but a string cannot be read: {error}") from None
        packed.append(pack_strings([each.encode() for each in strings]))
        found += len(strings)
    if (structure := b"".join(between)).rfind(b"[") > 0:
        check_nesting(name, shape, structure, count)
    if found != count:
        raise miscount(name, shape, found)
    return b"".join(packed)
