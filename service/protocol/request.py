"""A decoded inference request, and the parameters that HTTP and gRPC share."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, TypeVar

import msgspec

from opserve.runtime.core.errors import InvalidError, NotFoundError
from opserve.runtime.core.request import DEFAULT_OPTIONS, Options
from opserve.runtime.core.tensors import Tensor
from opserve.runtime.store.store import MAX_VERSION

T = TypeVar("T")
Parameters = Mapping[str, Any]

MAX_TENSORS = 4096
_UNSIGNED = Annotated[int, msgspec.Meta(ge=0)]
_VERSION = re.compile(r"[0-9]{1,19}")


class InferRequest(msgspec.Struct, gc=False):
    inputs: list[Tensor]
    id: str | None = None
    outputs: tuple[str, ...] = ()
    options: Options = DEFAULT_OPTIONS
    parameters: Parameters | None = None
    # By output: how many classes to return in place of the values.
    classes: dict[str, int] | None = None
    # Whether outputs are returned in binary by default, and the outputs that override that.
    binary: bool = False
    binary_by_output: dict[str, bool] | None = None

    def is_binary(self, output: str) -> bool:
        return self.binary_by_output.get(output, self.binary) if self.binary_by_output else self.binary


class _RequestParameters(msgspec.Struct):
    binary_data_output: bool | None = None
    priority: _UNSIGNED | None = None
    timeout: _UNSIGNED | None = None
    device: str | None = None
    sequence_id: _UNSIGNED | Annotated[str, msgspec.Meta(max_length=256)] | None = None
    sequence_start: bool | None = None
    sequence_end: bool | None = None


class _OutputParameters(msgspec.Struct):
    binary_data: bool | None = None
    classification: _UNSIGNED | None = None


def parse_version(name: str, text: str | None) -> int | None:
    if not text:
        return None
    if not _VERSION.fullmatch(text) or int(text) > MAX_VERSION:
        raise NotFoundError(
            f"Request for unknown model: '{name[:256]}' has no version '{text[:32]}'; "
            "a version is a whole number"
        )
    return int(text)


def refuse_shared_memory(name: str, parameters: Parameters) -> None:
    if parameters.get("shared_memory_region") is not None:
        raise InvalidError(f"tensor '{name}' is in shared memory, which this server does not support")


def sendable(parameters: Parameters) -> dict[str, Any]:
    """Copies parameters for a worker, and refuses the values that JSON can hold but msgpack cannot."""
    try:
        msgspec.msgpack.encode(parameters)
    except (OverflowError, RecursionError):
        raise InvalidError(
            "a layout parameter holds an integer beyond 64 bits, or is nested too deeply"
        ) from None
    return dict(parameters)


def check_counts(inputs: int, outputs: int) -> None:
    if inputs > MAX_TENSORS or outputs > MAX_TENSORS:
        raise InvalidError(f"a request may name at most {MAX_TENSORS} inputs, and as many outputs")


def assemble(
    request_id: str | None,
    parameters: Parameters | None,
    inputs: list[Tensor],
    input_parameters: Mapping[str, Parameters],
    outputs: Sequence[tuple[str, Parameters | None]],
) -> InferRequest:
    check_counts(len(inputs), len(outputs))
    request = InferRequest(
        inputs, request_id, tuple([name for name, _ in outputs]), DEFAULT_OPTIONS, parameters
    )
    output_layouts = {}
    for name, given in outputs:
        if not given:
            continue
        refuse_shared_memory(name, given)
        own = _convert(given, _OutputParameters, f"output '{name}'")
        if own.classification:
            request.classes = {**(request.classes or {}), name: own.classification}
        if own.binary_data is not None:
            request.binary_by_output = request.binary_by_output or {}
            request.binary_by_output[name] = own.binary_data
        if given.get("layout") is not None:
            output_layouts[name] = sendable(given)
    input_layouts = {
        name: sendable(given) for name, given in input_parameters.items() if given.get("layout") is not None
    }
    if parameters or input_layouts or output_layouts:
        common = _convert(parameters or {}, _RequestParameters, "the request")
        if (common.sequence_start or common.sequence_end) and not common.sequence_id:
            raise InvalidError("sequence_start and sequence_end need a sequence_id other than 0 or ''")
        if isinstance(common.sequence_id, int) and common.sequence_id >= 1 << 64:
            raise InvalidError("sequence_id must be a string or fit in 64 bits")
        request.binary = bool(common.binary_data_output)
        request.options = Options(
            min(common.priority or 0, 1 << 32),
            min(common.timeout or 0, 1 << 40) / 1e6,
            common.device,
            common.sequence_id or None,
            bool(common.sequence_start),
            bool(common.sequence_end),
            input_layouts,
            output_layouts,
        )
    return request


def _convert(parameters: Parameters, kind: type[T], whose: str) -> T:
    try:
        return msgspec.convert(parameters, kind, strict=False)
    except msgspec.ValidationError as error:
        raise InvalidError(f"the parameters of {whose} are not valid: {error}") from None


def load_arguments(
    parameters: Parameters, read_file: Callable[[str, Any], bytes]
) -> tuple[str | None, dict[str, bytes]]:
    """The config and the files of a repository load request."""
    config = parameters.get("config")
    if config is not None and not isinstance(config, str):
        raise InvalidError("the parameter 'config' must be a string that holds the config as JSON")
    if unknown := [name for name in parameters if name != "config" and not name.startswith("file:")]:
        raise InvalidError(f"unknown load parameter '{unknown[0]}'; expected 'config' or 'file:VERSION/NAME'")
    return config or None, {
        name.removeprefix("file:"): read_file(name, value)
        for name, value in parameters.items()
        if name != "config"
    }
