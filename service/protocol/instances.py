"""Reads the instances of a `:predict` request. Each becomes one row of the model's inputs."""

import base64
import enum
import re
from collections.abc import Sequence
from typing import TypeVar

import msgspec
import numpy as np

from opserve.runtime.core.errors import InvalidError, TooLargeError
from opserve.runtime.core.images import ImageSettings
from opserve.runtime.core.tensors import FLOATS, Array, Buffer, Tensor, TensorSpec
from opserve.service.protocol import reading
from opserve.service.protocol.json_text import in_pieces, split_at_strings
from opserve.service.protocol.nesting import NOT_STRUCTURE, nested_sizes
from opserve.service.protocol.records import MAX_INSTANCES, columns_of, too_many_instances

T = TypeVar("T")

# A tiny file can become many pixels, so the size of the body does not bound a request's memory.
MAX_PICTURES = 1024
MAX_PIXEL_BYTES = 1 << 30

_FIRST_INSTANCE = re.compile(rb'\[\s*(\{\s*"b64"|.)', re.DOTALL)
_DATA_URL = re.compile(r"\Adata:[^,]{0,256},")
# Makes the URL-safe alphabet standard, and drops line breaks and padding.
_STANDARD_BASE64 = bytes.maketrans(b"-_", b"+/"), b"\r\n ="


class InstanceKind(enum.Enum):
    ROW = enum.auto()
    RECORD = enum.auto()
    TEXT = enum.auto()
    PICTURE = enum.auto()


class _EncodedPicture(msgspec.Struct):
    b64: str


def kind_of(instances: bytes) -> InstanceKind:
    """The kind of the first instance, which the others must share. `instances` is well-formed JSON."""
    first = _FIRST_INSTANCE.match(instances)
    if not first or first[1] == b"]":
        raise InvalidError("'instances' must be a list with at least one instance")
    if first[1].endswith(b'"b64"'):
        return InstanceKind.PICTURE
    return {b"{": InstanceKind.RECORD, b'"': InstanceKind.TEXT}.get(first[1], InstanceKind.ROW)


def read_rows(instances: bytes, specs: Sequence[TensorSpec]) -> list[Tensor]:
    required = [spec for spec in specs if not spec.optional] or specs
    if len(required) != 1:
        names = ", ".join(f"'{spec.name}'" for spec in required[:32]) or "none"
        raise InvalidError(f"each instance must be an object with the model's inputs as its keys: {names}")
    return [_read_column(required[0], instances)]


def read_records(instances: bytes, specs: Sequence[TensorSpec]) -> list[Tensor]:
    return [_read_column(spec, column) for spec, column in columns_of(instances, specs)]


def read_texts(instances: bytes) -> list[str]:
    return _decode(instances, list[str], "a text")


def read_files(instances: bytes) -> list[bytes]:
    """The files of instances that have the form {"b64": ...}."""
    if instances.count(b"{") > MAX_PICTURES:
        raise TooLargeError(f"a request may have at most {MAX_PICTURES} pictures")
    files = []
    for index, each in enumerate(_decode(instances, list[_EncodedPicture], 'a {"b64": ...} picture')):
        digits = _DATA_URL.sub("", each.b64).encode().translate(*_STANDARD_BASE64)
        try:
            files.append(base64.b64decode(digits + b"=" * (-len(digits) % 4), validate=True))
        except ValueError:
            raise InvalidError(f"instance {index}: 'b64' is not valid base64") from None
    return files


def read_pictures(files: Sequence[Buffer], settings: ImageSettings) -> Tensor:
    # Importing Pillow would slow the start of every server.
    from opserve.service.protocol.pictures import read_picture

    pictures: list[Array] = []
    for index, file in enumerate(files):
        try:
            pictures.append(read_picture(file, settings))
        except (InvalidError, TooLargeError) as error:
            raise type(error)(f"instance {index}: {error}") from None
        if pictures[-1].shape != pictures[0].shape:
            raise InvalidError(
                f"instance {index} differs in size from the first, and the model's image settings "
                "do not make sizes equal; send one picture in each request"
            )
        if pictures[0].nbytes * len(files) > MAX_PIXEL_BYTES:
            raise TooLargeError(f"the pictures' pixels exceed the limit of {MAX_PIXEL_BYTES} bytes")
    return Tensor.of(settings.input, np.stack(pictures))


def _decode(instances: bytes, kind: type[T], noun: str) -> T:
    try:
        return msgspec.json.decode(instances, type=kind)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InvalidError(f"each instance must be {noun}, like the first: {error}") from None


def _read_column(spec: TensorSpec, column: bytes) -> Tensor:
    """Reads a JSON list with one entry for each instance. A failure names the first instance at fault."""
    try:
        return _stacked(spec, column)
    except InvalidError as error:
        failure = error
    if column.count(b",") > 16 * MAX_INSTANCES:  # The search below makes an object for each instance.
        raise failure
    entries = msgspec.json.decode(column, type=list[msgspec.Raw])
    start, end = 0, len(entries)
    while True:
        middle = (start + end + 1) // 2
        try:
            # The first entry is always included, since it sets the shape.
            _stacked(spec, b"[%b]" % b",".join([entries[0], *entries[start:middle]]))
            start = middle
        except InvalidError as error:
            failure, end = error, middle
        if end - start <= 1:
            raise InvalidError(f"instance {start}: {failure}")


def _stacked(spec: TensorSpec, column: bytes) -> Tensor:
    structure = b"".join(
        b"".join(split_at_strings(piece)[::2]).translate(None, NOT_STRUCTURE) for piece in in_pieces(column)
    )
    shape = nested_sizes(spec.name, structure)
    if shape is None:
        raise InvalidError(f"input '{spec.name}' must have the same shape in every instance")
    if shape[0] > MAX_INSTANCES:
        raise too_many_instances()
    if len(shape) == 1 and spec.shape:  # A single value stands for a row such as [1].
        shape += [1] * (len(spec.shape) - 1)
    if spec.datatype in FLOATS:
        column = column.replace(b"null", b"NaN")
    return reading.read(spec.name, spec.datatype, tuple(shape), column)
