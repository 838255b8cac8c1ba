"""Reads the protocol's HTTP bodies: JSON, JSON followed by binary tensors, and one raw tensor."""

import codecs
import functools
import itertools
import json
import math
import struct
import threading
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import msgspec

from opserve.runtime.core.errors import InvalidError, TooLargeError
from opserve.runtime.core.model import Model
from opserve.runtime.core.tensors import (
    DTYPES,
    Buffer,
    Shape,
    Tensor,
    checked_count,
    form_of,
    from_binary,
    pack_strings,
)
from opserve.service.http.cutouts import cut_out
from opserve.service.protocol import reading
from opserve.service.protocol.json_text import with_stand_ins
from opserve.service.protocol.request import InferRequest, assemble, check_counts, refuse_shared_memory

T_co = TypeVar("T_co", covariant=True)

# A request's outline is its JSON without the tensors' data. It becomes Python objects of many times its size.
MAX_OUTLINE_BYTES = 1 << 20
_LONG_BYTES = 4096
_REMEMBERED_OUTLINES = 256
# In `struct`, a long has 32 bits.
_STRUCT_CODES = {
    datatype: dtype.char.replace("l", "q").replace("L", "Q")
    for datatype, dtype in DTYPES.items()
    if dtype.kind in "iuf"
}


class Input(msgspec.Struct, gc=False):
    name: str
    datatype: str
    shape: Shape
    data: msgspec.Raw = msgspec.field(default_factory=msgspec.Raw)
    parameters: dict[str, Any] | None = None


class Output(msgspec.Struct, gc=False):
    name: str
    parameters: dict[str, Any] | None = None


class Body(msgspec.Struct, gc=False):
    inputs: list[Input]
    id: str | None = None
    parameters: dict[str, Any] | None = None
    outputs: list[Output] | None = None


class _ShortInput(msgspec.Struct, gc=False):
    name: str
    datatype: str
    shape: Shape
    data: list[int | float]
    parameters: None = None


class _ShortBody(Body):
    inputs: list[_ShortInput]  # type: ignore[assignment]


class Decoder(Protocol[T_co]):
    def decode(self, text: Buffer, /) -> T_co: ...


_NULL = msgspec.Raw(b"null")


class _UnreadInput(msgspec.Struct, gc=False):
    name: msgspec.Raw
    datatype: msgspec.Raw
    shape: msgspec.Raw
    data: msgspec.Raw = _NULL
    parameters: msgspec.Raw = _NULL

    def __post_init__(self) -> None:
        """Counts inputs as they are parsed. msgspec would check the length only after building the list."""
        _large_decoder.inputs += 1
        check_counts(_large_decoder.inputs, 0)


class _UnreadBody(msgspec.Struct, gc=False):
    """A large body as views of its text, so that its parts can be measured before they are read."""

    inputs: list[_UnreadInput]
    id: msgspec.Raw = _NULL
    parameters: msgspec.Raw = _NULL
    outputs: msgspec.Raw = _NULL


class _LargeDecoder(threading.local):
    inputs = 0

    def decode(self, text: Buffer) -> Body:
        self.inputs = 0
        unread = msgspec.json.decode(text, type=_UnreadBody)
        data = [each.data for each in unread.inputs]
        parts = [unread.id, unread.parameters, unread.outputs]
        for each in unread.inputs:
            each.data = _NULL
            parts += each.name, each.datatype, each.shape, each.parameters
        if sum(map(len, parts)) > MAX_OUTLINE_BYTES:
            raise TooLargeError(
                f"the request's names, shapes and parameters exceed the limit of {MAX_OUTLINE_BYTES} bytes"
            )
        body = _decoder.decode(msgspec.json.encode(unread))
        for entry, own in zip(body.inputs, data, strict=True):
            entry.data = own
        return body


_decoder = msgspec.json.Decoder(Body, strict=False)
_large_decoder = _LargeDecoder()
_short_decoder = msgspec.json.Decoder(_ShortBody)
# The cache of parsed outlines. The key is the JSON and the length of the binary part. The value is the
# request without its inputs, and each input's place in the binary part.
_outlines: dict[tuple[bytes, int], tuple[InferRequest, list[tuple[str, str, Shape, slice]]]] = {}


def _as_utf8(text: bytes) -> bytes:
    encoding = json.detect_encoding(text)
    return (
        text.removeprefix(codecs.BOM_UTF8) if encoding.startswith("utf-8") else text.decode(encoding).encode()
    )


def parse_json(text: Buffer, decoder: Decoder[T_co]) -> T_co:
    """Parses JSON, also with a byte-order mark, in UTF-16, or with NaN and Infinity in tensor data."""
    try:
        try:
            return decoder.decode(text)
        except (msgspec.DecodeError, UnicodeError):
            pass
        return decoder.decode(with_stand_ins(_as_utf8(bytes(text))))
    except msgspec.ValidationError as error:
        raise InvalidError(f"the request is not valid: {error}") from None
    except RecursionError:
        raise InvalidError("the request's JSON is nested too deeply") from None
    except (msgspec.DecodeError, UnicodeError) as error:
        hint = (
            "; binary tensors need the Inference-Header-Content-Length header"
            if b"binary_data_size" in bytes(text[:4096])
            else ""
        )
        raise InvalidError(
            f"the body is not valid JSON: {error}{hint}" if text else "the body is empty"
        ) from None


def decode(body: Buffer, json_bytes: int | None, model: Model | None) -> InferRequest:
    """Decodes an inference request. `json_bytes` is the Inference-Header-Content-Length header."""
    if json_bytes is None and len(body) < _LONG_BYTES:
        return _decode_short(body) or read_body(parse_json(body, _decoder))
    if json_bytes == 0:
        return InferRequest([_raw_input(body, model)], binary=True)
    length, view = json_bytes or len(body), memoryview(body)
    if length > len(body):
        raise InvalidError(f"Inference-Header-Content-Length is {length}, but the body has {len(body)} bytes")
    if length < _LONG_BYTES:
        return _decode_binary(bytes(view[:length]), view[length:])
    if not isinstance(body, memoryview) and (request := _decode_in_one_pass(body, length)):
        return request
    decoder: Decoder[Body] = _decoder if length <= MAX_OUTLINE_BYTES else _large_decoder
    return read_body(parse_json(view[:length], decoder), view[length:])


def _decode_short(text: Buffer) -> InferRequest | None:
    """The fast path for a short request with flat numbers, where lists cost less than arrays.

    Returns None for any other request, valid or not, which the general path must then read.
    """
    inputs = []
    try:
        body = _short_decoder.decode(text)
        for each in body.inputs:
            datatype, shape = each.datatype, each.shape
            inputs.append(Tensor(each.name, datatype, shape, _packer(datatype, shape)(*each.data)))
    except (ValueError, KeyError, OverflowError, RecursionError, struct.error, InvalidError):
        return None
    return _as_request(body, inputs, {})


@functools.lru_cache(maxsize=1024)
def _packer(datatype: str, shape: Shape) -> Callable[..., bytes]:
    """A function that packs a tensor's values. It raises for a wrong count, or a value that does not fit."""
    return struct.Struct(f"<{checked_count('', datatype, shape)}{_STRUCT_CODES[datatype]}").pack


def _decode_binary(outline: bytes, binary: memoryview) -> InferRequest:
    """Decodes a request with binary tensors. Its JSON is cached, since clients repeat it."""
    if known := _outlines.get((outline, len(binary))):
        request, layout = known
        inputs = [Tensor(name, datatype, shape, binary[span]) for name, datatype, shape, span in layout]
        return msgspec.structs.replace(request, inputs=inputs)
    body = parse_json(outline, _decoder)
    request = read_body(body, binary)
    # A request with an id would seldom hit the cache, and BOOL data must be checked every time.
    if not (request.id or any(each.data or each.datatype == "BOOL" for each in body.inputs)):
        if len(_outlines) >= _REMEMBERED_OUTLINES:
            _outlines.clear()
        ends = itertools.accumulate(len(each.data) for each in request.inputs)
        layout = [
            (*form_of(each), slice(end - len(each.data), end))
            for each, end in zip(request.inputs, ends, strict=True)
        ]
        _outlines[outline, len(binary)] = msgspec.structs.replace(request, inputs=[]), layout
    return request


def _decode_in_one_pass(body: bytes | bytearray, length: int) -> InferRequest | None:
    """The fast path for a long request with flat numbers, which parses each number once.

    Returns None for any other request, valid or not, which the general path must then read.
    """
    outline, cutouts = cut_out(body, length)
    if not cutouts or len(outline) > MAX_OUTLINE_BYTES:
        return None

    def read_data(name: str, datatype: str, shape: Shape, text: bytes) -> Tensor:
        if span := cutouts.pop(text, None):
            return reading.read_unchecked(name, datatype, shape, body, *span)
        return reading.read(name, datatype, shape, text)

    try:
        request = read_body(_decoder.decode(outline), memoryview(body)[length:], read_data)
    except (InvalidError, msgspec.DecodeError, ValueError, RecursionError):
        return None
    return None if cutouts else request


def read_body(
    body: Body,
    binary: Buffer = b"",
    read_data: Callable[[str, str, Shape, bytes], Tensor] = reading.read,
) -> InferRequest:
    inputs, start = [], 0
    input_parameters = {}
    for each in body.inputs:
        size = None
        if each.parameters:
            refuse_shared_memory(each.name, each.parameters)
            input_parameters[each.name] = each.parameters
            size = each.parameters.get("binary_data_size")
        text = bytes(each.data)
        if (len(text) < 5 and text in (b"", b"null")) == (size is None):
            raise InvalidError(f"input '{each.name}' needs either 'data' or the parameter 'binary_data_size'")
        if size is None:
            inputs.append(read_data(each.name, each.datatype, each.shape, text))
            continue
        if type(size) not in (int, float) or not 0 <= size <= len(binary) - start or size % 1:
            raise InvalidError(
                f"input '{each.name}' has a binary_data_size of {str(size)[:32]}, "
                f"but {len(binary) - start} bytes are left after the JSON"
            )
        inputs.append(from_binary(each.name, each.datatype, each.shape, binary[start : start + int(size)]))
        start += int(size)
    if start != len(binary):
        raise InvalidError(
            f"{len(binary) - start} bytes follow the JSON that no input's binary_data_size claims"
        )
    return _as_request(body, inputs, input_parameters)


def _as_request(body: Body, inputs: list[Tensor], input_parameters: dict[str, Any]) -> InferRequest:
    if not (input_parameters or body.parameters or body.outputs):
        return InferRequest(inputs, body.id)
    outputs = [(each.name, each.parameters) for each in body.outputs or ()]
    return assemble(body.id, body.parameters, inputs, input_parameters, outputs)


def _raw_input(body: Buffer, model: Model | None) -> Tensor:
    if model is None:
        raise InvalidError("a raw binary request needs a model, whose input gives its datatype and shape")
    required = [spec for spec in model.inputs if not spec.optional]
    if len(required) != 1:
        raise InvalidError(f"a raw binary request needs a model with one input; this one has {len(required)}")
    (spec,) = required
    shape = [-1] if spec.shape is None else list(spec.shape)
    if model.batched and (spec.datatype == "BYTES" or shape.count(-1) > 1):
        shape[0] = 1
    if spec.datatype == "BYTES":
        return Tensor(spec.name, "BYTES", tuple(map(abs, shape)), pack_strings([bytes(body)]))
    if shape.count(-1) > 1:
        raise InvalidError(
            f"input '{spec.name}' has shape {shape}; a raw request's size can settle only one variable size"
        )
    if -1 in shape:
        shape[shape.index(-1)] = len(body) // max(1, -math.prod(shape) * DTYPES[spec.datatype].itemsize)
    return from_binary(spec.name, spec.datatype, tuple(shape), body)
