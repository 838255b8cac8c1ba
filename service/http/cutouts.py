"""Lifts long flat arrays out of a JSON request, so that their text is parsed once instead of twice."""

import re
import secrets

_ARRAY_START = re.compile(rb'"data"\s{0,64}:\s{0,64}\[')
_WORTHWHILE_BYTES = 1024
_MAX_ARRAYS = 4096
# What stands in an array's place. No client can guess it.
_MARK = b'"' + secrets.token_hex(8).encode() + b'%d"'

# By mark: where the array's values begin and end in the text.
Cutouts = dict[bytes, tuple[int, int]]


def cut_out(text: bytes | bytearray, length: int) -> tuple[bytes, Cutouts]:
    """The first `length` bytes with marks for the arrays, and the arrays.

    This guesses. The caller must find each mark as a tensor's data, and each array well-formed.
    """
    parts: list[bytes | bytearray] = []
    kept_from = at = 0
    cutouts: Cutouts = {}
    for _ in range(_MAX_ARRAYS):
        found = _ARRAY_START.search(text, at, length)
        if not found or (at := text.find(b"]", start := found.end(), length)) < 0:
            break
        if text.find(b"[", start, at) >= 0 or text.find(b'"', start, at) >= 0:
            return b"", {}
        if at - start >= _WORTHWHILE_BYTES:
            mark = _MARK % len(cutouts)
            parts += text[kept_from : start - 1], mark
            cutouts[mark], kept_from = (start, at), at + 1
    return b"".join([*parts, text[kept_from:length]]) if cutouts else b"", cutouts
