"""Lifts long flat arrays out of a JSON request, so that their text is parsed once instead of twice."""

import re
import secrets

_ARRAY_START = re.compile(rb'"data"\s{0,64}:\s{0,64}\[')
_WORTHWHILE_BYTES = 1024
_MAX_ARRAYS = 4096
# The placeholder for an array that was cut out. It is random, so that no client can forge it.
_MARK = b'"' + secrets.token_hex(8).encode() + b'%d"'

# By placeholder: where the array's values begin and end in the text.
Cutouts = dict[bytes, tuple[int, int]]


def cut_out(text: bytes | bytearray, length: int) -> tuple[bytes, Cutouts]:
    """Returns the first `length` bytes with placeholders for long arrays, and where those arrays lie.

    The search does not parse the JSON, so it can be wrong. The caller must check that each placeholder turns
    up as a tensor's data, and that each array is well-formed.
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
