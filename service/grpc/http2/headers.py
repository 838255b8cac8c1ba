"""Encodes and decodes header blocks. The hpack library is slow, pure Python, so its results are cached."""

from collections.abc import Mapping

import hpack

from opserve.service.grpc.http2.frames import MAX_HEADER_BYTES, Http2Error, Reason

_CACHED_BLOCKS, _CACHED_BLOCK_BYTES = 16, 4096
# Each of these bytes is a whole field: its low bits are an index into HPACK's table.
_ONE_BYTE_FIELDS = bytes(range(0x81, 0xFF))
_MAX_LEADING_FIELDS = 16


def encode(fields: Mapping[str, str]) -> bytes:
    """Encodes a block without the dynamic table, so that every connection can reuse it."""
    encoder = hpack.Encoder()
    encoder.header_table_size = 0
    return encoder.encode([hpack.NeverIndexedHeaderTuple(*each) for each in fields.items()], huffman=False)


class HeaderReader:
    """Decodes one connection's header blocks. Their order matters, since a block can change the table."""

    def __init__(self) -> None:
        self._decoder = hpack.Decoder(MAX_HEADER_BYTES)
        self._table = self._decoder.header_table
        # Decoded blocks that did not change the table. They stay valid until another block changes it.
        self.known: dict[bytes, Mapping[str, str]] = {}

    def read(self, block: bytes) -> Mapping[str, str]:
        table = self._table
        size_before, entries_before = table.maxsize, table.dynamic_entries.copy()
        # A deadline or trace id makes each block differ, but its leading fields are the same table entries.
        # Looking those up here is faster than hpack's loop.
        leading = block[:_MAX_LEADING_FIELDS]
        count = len(leading) - len(leading.lstrip(_ONE_BYTE_FIELDS))
        try:
            fields = [table.get_by_index(byte & 0x7F) for byte in block[:count]]
            fields += self._decoder.decode(block[count:], raw=True)
        except hpack.OversizedHeaderListError:
            raise too_large() from None
        except hpack.HPACKError:
            raise Http2Error("the headers cannot be decoded", Reason.COMPRESSION_ERROR) from None
        headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in fields}
        if table.dynamic_entries != entries_before or table.maxsize != size_before:
            self.known.clear()
        elif len(block) <= _CACHED_BLOCK_BYTES:
            if len(self.known) == _CACHED_BLOCKS:
                self.known.clear()
            self.known[block] = headers
        return headers


def too_large() -> Http2Error:
    return Http2Error(f"headers may have at most {MAX_HEADER_BYTES} bytes", Reason.ENHANCE_YOUR_CALM)
