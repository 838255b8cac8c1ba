"""Parses a flat JSON list of numbers into an array.

simdjson writes numbers straight into a buffer. Its binding has no wheel for Python 3.14, so there the numbers
pass through a list, which takes about twice as long.
"""

import struct
import sys
import threading
from typing import Any

import numpy as np
import orjson

from opserve.runtime.core.tensors import DTYPES, FLOATS, Array

# By datatype: the widest type of its kind.
WIDE = {each: DTYPES["FP64" if each in FLOATS else each if each == "UINT64" else "INT64"] for each in DTYPES}
_STRUCT_CODES = {"f": "d", "i": "q", "u": "Q"}


def _through_list(text: bytes, kind: str) -> bytes:
    if b"t" in text or b"f" in text:  # `struct` would take true and false for 1 and 0.
        raise ValueError("not a number")
    values = orjson.loads(text)
    return struct.Struct(f"{len(values)}{_STRUCT_CODES[kind]}").pack(*values)


if sys.version_info >= (3, 14):
    _to_buffer = _through_list
else:
    import simdjson

    class _Parsers(threading.local):
        def __init__(self) -> None:
            self.parse: Any = simdjson.Parser().parse

    _parsers = _Parsers()

    def _to_buffer(text: bytes, kind: str) -> Any:
        return _parsers.parse(text).as_buffer(of_type="d" if kind == "f" else kind)


def parse_numbers(datatype: str, text: bytes) -> Array:
    """Parses numbers into the widest type of the datatype's kind. Raises ValueError if one does not fit."""
    wide = WIDE[datatype]
    try:
        return np.frombuffer(_to_buffer(text, wide.kind), wide)
    except (TypeError, RuntimeError, struct.error) as error:
        raise ValueError(str(error)) from None
