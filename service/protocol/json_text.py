"""Works on JSON text without parsing it: cuts it into pieces, and replaces NaN and Infinity."""

import re
from collections.abc import Iterator

# No fast parser reads NaN or Infinity, so they are replaced by these numbers, which are too large for a
# float.
STAND_INS = {b"NaN": b"7e77777770", b"Infinity": b"7e77777779"}
_REST_OF_STRING = re.compile(rb'(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_STRING = re.compile(rb'("%b)' % _REST_OF_STRING.pattern, re.DOTALL)
# The parsers hold the interpreter lock, so large data is parsed in pieces and other threads run in between.
PIECE_BYTES = 1 << 18


def with_stand_ins(document: bytes) -> bytes:
    if not any(word in document for word in STAND_INS):
        return document
    pieces = []
    for piece in in_pieces(document):
        parts = split_at_strings(piece)
        for word, stand_in in STAND_INS.items():
            parts[::2] = [part.replace(word, stand_in) for part in parts[::2]]
        pieces.append(b"".join(parts))
    return b"".join(pieces)


def in_pieces(text: bytes) -> Iterator[bytes]:
    """Cuts `text` into pieces. Each ends before a comma or after a string, so no value is cut in two."""
    start = 0
    while (end := text.find(b",", start + PIECE_BYTES)) > 0:
        piece = text[start:end]
        if b'"' in piece and piece.replace(b"\\\\", b"").replace(b'\\"', b"").count(b'"') % 2:
            rest = _REST_OF_STRING.match(text, end)
            assert rest is not None
            piece = text[start : rest.end()]
        yield piece
        start += len(piece)
    yield text[start:]


def split_at_strings(piece: bytes) -> list[bytes]:
    """Splits `piece` into a list that has its JSON strings at the odd indices."""
    return _STRING.split(piece) if b'"' in piece else [piece]
