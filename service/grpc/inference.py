"""An inference over gRPC: messages to tensors and back."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from tritonclient.grpc import service_pb2 as messages

from opserve.runtime.core.errors import InvalidError, OpserveError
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
from opserve.service.dataplane import LARGE_BYTES, Call, Dataplane
from opserve.service.protocol.request import (
    InferRequest,
    assemble,
    check_counts,
    parse_version,
    refuse_shared_memory,
)
from opserve.service.reporting import Timeline

# A ModelInferResponse in parts, or an error. Serialized messages merge when they are joined, so tensors
# need not be copied into a message and out again.
Reply = list[Buffer] | OpserveError
_RAW_OUTPUT_FIELD = messages.ModelInferResponse.RAW_OUTPUT_CONTENTS_FIELD_NUMBER
_RAW_INPUT_FIELD = messages.ModelInferRequest.RAW_INPUT_CONTENTS_FIELD_NUMBER
# From this size on, finding a request's tensors costs less than protobuf's two copies of them.
_UNCOPIED_FROM_BYTES = 64 << 10
_MAX_WALKED_FIELDS = 256

# The field of `contents` that holds each datatype, and that field's own type.
_CONTENTS = {
    "BOOL": ("bool_contents", "BOOL"),
    **{f"INT{bits}": ("int_contents", "INT32") for bits in (8, 16, 32)},
    **{f"UINT{bits}": ("uint_contents", "UINT32") for bits in (8, 16, 32)},
    **{
        datatype: (f"{datatype.lower()}_contents", datatype)
        for datatype in ("INT64", "UINT64", "FP32", "FP64", "BYTES")
    },
}


def parameters_of(given: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: getattr(value, kind)
        for name, value in given.items()
        if (kind := value.WhichOneof("parameter_choice"))
    }


def parse(kind: Any, payload: Buffer) -> Any:
    try:
        return kind.FromString(payload)
    except DecodeError:
        raise InvalidError(f"the message is not a {kind.__name__}") from None


def field_start(number: int, length: int) -> bytes:
    """What stands before the content of a bytes or message field with a number below 16."""
    start = bytearray([number << 3 | 2])
    while length > 127:
        start.append(length & 127 | 128)
        length >>= 7
    return bytes([*start, length])


def split_raw_inputs(request: Buffer) -> tuple[Buffer, list[memoryview]]:
    """A serialized request without its raw_input_contents, and those as views.

    A request of an unusual form, or a malformed one, comes back whole for protobuf to judge.
    """
    view, at = memoryview(request), 0
    rest: list[memoryview] = []
    raw: list[memoryview] = []
    for _ in range(_MAX_WALKED_FIELDS):
        if at == len(view):
            return b"".join(rest), raw
        # Every field of the schema has a tag of one byte, and then a length.
        if view[at] & 0x87 != 2:
            break
        length = 0
        for index, byte in enumerate(view[at + 1 : at + 6]):
            length |= (byte & 127) << 7 * index
            if byte < 128:
                break
        else:
            break
        start = at + index + 2
        if start + length > len(view):
            break
        if view[at] >> 3 == _RAW_INPUT_FIELD:
            raw.append(view[start : start + length])
        else:
            rest.append(view[at : start + length])
        at = start + length
    return request, []


@functools.lru_cache(maxsize=4096)
def _reply_start(name: str, version: int, *forms: tuple[str, str, Shape]) -> bytes:
    outputs = [{"name": output, "datatype": datatype, "shape": shape} for output, datatype, shape in forms]
    reply = messages.ModelInferResponse(model_name=name, model_version=str(version), outputs=outputs)
    return bytes(reply.SerializeToString())


class Inference(Call[list[Buffer]]):
    __slots__ = ("_is_large", "_message", "_raw", "_respond", "id")

    def __init__(
        self,
        dataplane: Dataplane,
        payload: Buffer,
        headers: Mapping[str, str],
        respond: Callable[["Inference", Reply], None],
    ) -> None:
        self._raw: Sequence[Buffer] = ()
        if len(payload) >= _UNCOPIED_FROM_BYTES:
            payload, self._raw = split_raw_inputs(payload)
        message = parse(messages.ModelInferRequest, payload)
        Call.__init__(self, dataplane, (message.model_name, None), headers)
        self._message, self.id, self._respond = message, message.id, respond
        self._is_large = len(payload) > LARGE_BYTES

    def begin(self, may_wait: bool) -> None:
        if version := self._message.model_version:
            try:
                self.target = self.target[0], parse_version(self.target[0], version)
            except OpserveError as error:
                return self.deliver(error, None)
        self.start(self._is_large and may_wait)

    def decode(self, model: Model | None) -> InferRequest:
        message, raw = self._message, self._raw or self._message.raw_input_contents
        self._message, self._raw = None, ()  # The queue's bounds count only the decoded tensors.
        check_counts(len(message.inputs), len(message.outputs))
        # Slicing one of protobuf's lists is much faster than iterating over it.
        given, inputs, input_parameters = message.inputs[:], [], {}
        for each in given:
            if each.parameters:
                input_parameters[each.name] = parameters_of(each.parameters)
                refuse_shared_memory(each.name, input_parameters[each.name])
        if raw and len(raw) != len(given):
            raise InvalidError(f"raw_input_contents has {len(raw)} entries for {len(given)} inputs")
        for index, each in enumerate(given):
            if raw and each.HasField("contents") and each.contents.ByteSize():
                raise InvalidError(
                    f"input '{each.name}' has contents, which cannot be mixed with raw_input_contents"
                )
            inputs.append(
                from_binary(
                    each.name, each.datatype, tuple(each.shape[:]), raw[index] if raw else _contents(each)
                )
            )
        if not (input_parameters or message.outputs or message.parameters):
            return InferRequest(inputs, self.id)
        outputs = [(each.name, parameters_of(each.parameters)) for each in message.outputs]
        return assemble(message.id, parameters_of(message.parameters), inputs, input_parameters, outputs)

    def encode(self, request: InferRequest, name: str, version: int, outputs: list[Tensor]) -> list[Buffer]:
        parts: list[Buffer] = [_reply_start(name, version, *map(form_of, outputs))]
        if request.id:
            parts.append(messages.ModelInferResponse(id=request.id).SerializeToString())
        for each in outputs:
            parts += field_start(_RAW_OUTPUT_FIELD, len(each.data)), each.data
        return parts

    def deliver(self, reply: Reply, timeline: Timeline | None) -> None:
        self._respond(self, reply)


def _contents(tensor: Any) -> bytes:
    name, datatype = tensor.name, tensor.datatype
    count = checked_count(name, datatype, tuple(tensor.shape))
    if datatype not in _CONTENTS:
        raise InvalidError(f"input '{name}' is {datatype}, which gRPC carries only in raw_input_contents")
    field, carrier = _CONTENTS[datatype]
    given = getattr(tensor.contents, field)
    if len(given) != count:
        raise InvalidError(
            f"input '{name}' has {len(given)} values in {field}, "
            f"but its shape {list(tensor.shape)} needs {count}"
        )
    if datatype == "BYTES":
        return pack_strings(list(given))
    values = np.array(given, DTYPES[carrier])
    narrow = values.astype(DTYPES[datatype], copy=False)
    if narrow is not values and (misfits := values[narrow != values]).size:
        raise InvalidError(f"input '{name}' is {datatype} and cannot hold {misfits[0]}")
    return narrow.tobytes()
