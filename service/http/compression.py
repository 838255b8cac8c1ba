"""gzip and deflate for request and reply bodies."""

from collections.abc import Iterable

from isal import isal_zlib as zlib

from opserve.runtime.core.errors import InvalidError, TooLargeError
from opserve.runtime.core.tensors import Buffer

_WINDOW_BITS = {"gzip": 31, "deflate": 15}
_PIECE_BYTES = 1 << 22


def request_coding(header: str) -> str | None:
    coding = header.strip().lower().removeprefix("x-")
    if coding not in ("", "identity", *_WINDOW_BITS):
        raise InvalidError(f"Content-Encoding '{header[:64]}' is not supported; use gzip or deflate")
    return coding if coding in _WINDOW_BITS else None


def reply_coding(header: str) -> str | None:
    """The coding for a reply, or None unless the client states a preference.

    Compressing tensors takes longer than sending them over most networks, so the plain list of codings that
    HTTP libraries send by default does not count as a preference.
    """
    return None if "," in header and "q=" not in header else accepted_coding(header)


def accepted_coding(header: str) -> str | None:
    """The best coding that an Accept-Encoding header allows."""
    weights = {}
    for offer in header.lower().replace(" ", "").split(","):
        coding, _, weight = offer.partition(";q=")
        try:
            weights[coding] = float(weight or 1)
        except ValueError:
            continue
    best = max(("gzip", "deflate", "identity"), key=lambda coding: weights.get(coding, 0))
    return best if best in _WINDOW_BITS and weights.get(best, 0) > 0 else None


def inflate(body: Buffer, coding: str, max_bytes: int) -> bytes:
    """Decompresses `body`. A large one is measured in a first pass, so that a zip bomb takes no memory."""
    size, kept = 0, []
    for piece in _inflated(body, coding):
        size += len(piece)
        if size > max_bytes:
            raise TooLargeError(f"the body inflates to more than the limit of {max_bytes} bytes")
        if size <= 8 * _PIECE_BYTES:
            kept.append(piece)
    return b"".join(kept if size <= 8 * _PIECE_BYTES else _inflated(body, coding))


def _inflated(body: Buffer, coding: str) -> Iterable[bytes]:
    bits, view = _WINDOW_BITS[coding], memoryview(body)
    if coding == "deflate" and (int.from_bytes(view[:2]) % 31 or (view and view[0] & 15 != 8)):
        bits = -bits  # Some clients, .NET's among them, leave the zlib wrapper out.
    inflater = zlib.decompressobj(bits)
    try:
        for start in range(0, len(view), 1 << 16):
            rest: Buffer = view[start : start + (1 << 16)]
            while rest:
                if inflater.eof:  # gzip files may be joined end to end.
                    inflater = zlib.decompressobj(bits)
                yield inflater.decompress(rest, _PIECE_BYTES)
                rest = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
        yield inflater.flush()
    except zlib.IsalError as error:  # type: ignore[misc]
        raise InvalidError(f"the body is not valid {coding} data: {error}") from None
    if not inflater.eof:
        raise InvalidError(f"the body's {coding} data is cut off")


def deflate(parts: Iterable[Buffer], coding: str) -> list[Buffer]:
    deflater = zlib.compressobj(1, zlib.DEFLATED, _WINDOW_BITS[coding])
    return [*map(deflater.compress, parts), deflater.flush()]
