"""Length-prefixed msgpack messages on a stream socket. Nothing that crosses is ever pickled."""

import struct
import typing
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import msgspec

T = TypeVar("T")

_LENGTH = struct.Struct("<Q")
_encoder = msgspec.msgpack.Encoder(enc_hook=str)  # Paths are the only values that need the hook.


def frame(message: Any) -> bytearray:
    buffer = bytearray(_LENGTH.size)
    _encoder.encode_into(message, buffer, _LENGTH.size)
    _LENGTH.pack_into(buffer, 0, len(buffer) - _LENGTH.size)
    return buffer


class FrameReader:
    """Collects a stream's chunks and yields each message that they complete."""

    def __init__(self) -> None:
        self._partial = bytearray()

    def feed(self, chunk: bytes) -> Iterator[memoryview]:
        data: bytes | bytearray = chunk
        if self._partial:
            self._partial += chunk
            if len(self._partial) < 8 or len(self._partial) < 8 + _LENGTH.unpack_from(self._partial)[0]:
                return
            data = self._partial
        view, start, size = memoryview(data), 0, len(data)
        while start + 8 <= size and (end := start + 8 + _LENGTH.unpack_from(data, start)[0]) <= size:
            yield view[start + 8 : end]
            start = end
        self._partial = bytearray(view[start:])


def restore(value: Any, kind: type[T]) -> T:
    """Gives a decoded value its types back."""
    return msgspec.convert(value, kind, dec_hook=lambda _, text: Path(text))


def invoke(function: Callable[..., T], arguments: Sequence[Any]) -> T:
    """Calls `function` with decoded arguments, typed by its annotations."""
    kinds = [kind for name, kind in typing.get_type_hints(function).items() if name != "return"]
    return function(*(restore(value, kind) for value, kind in zip(arguments, kinds, strict=False)))
