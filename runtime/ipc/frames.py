"""Length-prefixed msgpack messages on a stream socket. Messages are never pickled."""

import functools
import struct
import typing
from collections.abc import Callable, Mapping, Sequence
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
    """Collects a stream's chunks and returns each message that they complete."""

    def __init__(self) -> None:
        self._partial = bytearray()

    def feed(self, chunk: bytes) -> list[memoryview]:
        data: bytes | bytearray = chunk
        if self._partial:
            self._partial += chunk
            data = self._partial
        size = len(data)
        if size >= 8 and size == 8 + (length := _LENGTH.unpack_from(data)[0]) and data is chunk:
            return [memoryview(chunk)[8:]]
        if size < 8 or size < 8 + length:
            self._partial = self._partial or bytearray(chunk)
            return []
        view, start, messages = memoryview(data), 0, []
        while start + 8 <= size and (end := start + 8 + _LENGTH.unpack_from(data, start)[0]) <= size:
            messages.append(view[start + 8 : end])
            start = end
        self._partial = bytearray(view[start:])
        return messages


def restore(value: Any, kind: type[T]) -> T:
    """Converts a value that msgpack decoded without a schema to the type `kind`."""
    return msgspec.convert(value, kind, dec_hook=lambda _, text: Path(text))


# A function's annotations, by parameter name and under "return".
annotations_of = functools.cache(typing.get_type_hints)


def invoke(function: Callable[..., T], arguments: Sequence[Any], keywords: Mapping[str, Any]) -> T:
    """Calls `function`, after converting each decoded argument to its annotated type."""
    kinds = annotations_of(getattr(function, "__func__", function))
    named = dict(zip(kinds, arguments, strict=False)) | dict(keywords)
    return function(**{name: restore(value, kinds[name]) for name, value in named.items()})
