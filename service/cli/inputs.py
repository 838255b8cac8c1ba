"""Reads a user's sample inputs, and writes them as request bodies."""

import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from opserve.runtime.core.errors import InvalidError
from opserve.runtime.core.tensors import DATATYPES, DTYPES, FLOATS, Array, Tensor
from opserve.service.cli import terminal
from opserve.service.http import decoding, encoding

Request = list[Tensor]

_decoder = msgspec.json.Decoder(decoding.Body | list[decoding.Body], strict=False)


def read_requests(path: Path, specs: Sequence[Any]) -> list[Request]:
    """`specs` are the model's inputs, as its metadata gives them."""
    with path.open("rb") as file:
        is_numpy = file.read(6).startswith((b"PK", b"\x93NUMPY"))
    try:
        requests = _split(_arrays(path, specs), specs) if is_numpy else parse_requests(path.read_bytes())
    except InvalidError as error:
        raise InvalidError(f"'{path}': {error}") from None
    if not requests:
        raise InvalidError(f"'{path}' holds no request")
    return requests


def parse_requests(text: bytes) -> list[Request]:
    parsed = decoding.parse_json(text, _decoder)
    return [decoding.read_body(body).inputs for body in (parsed if isinstance(parsed, list) else [parsed])]


def binary_body(request: Request) -> tuple[bytes, dict[str, str]]:
    """The body and headers of a request that sends binary tensors and asks for them."""
    described = [
        {
            "name": each.name,
            "datatype": each.datatype,
            "shape": each.shape,
            "parameters": {"binary_data_size": len(each.data)},
        }
        for each in request
    ]
    head = msgspec.json.encode({"inputs": described, "parameters": {"binary_data_output": True}})
    headers = {"inference-header-content-length": str(len(head))}
    return b"".join([head, *(each.data for each in request)]), headers


def _arrays(path: Path, specs: Sequence[Any]) -> dict[str, Array]:
    try:
        loaded = np.load(path, allow_pickle=False)
        arrays = {"": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InvalidError(f"numpy cannot read it: {error}") from None
    datatypes = {spec["name"]: spec["datatype"] for spec in specs}
    required = [spec["name"] for spec in specs if not spec.get("optional")]
    if len(arrays) == len(required) == 1:
        arrays = dict(zip(required, arrays.values(), strict=True))
    if not set(required) <= arrays.keys() <= datatypes.keys():
        raise InvalidError(f"it holds the arrays {list(arrays)}, but the model's inputs are {required}")
    return {name: _cast(name, np.asarray(array), datatypes[name]) for name, array in arrays.items()}


def _cast(name: str, array: Array, datatype: str) -> Array:
    """Converts to the model's width, since numpy defaults to 64 bits. Floats never become integers."""
    wanted, kind = DTYPES[datatype], array.dtype.kind
    if kind == "U" and datatype == "BYTES":
        return array
    if kind == "f" and datatype in FLOATS:
        return array.astype(wanted)
    if kind in "iub" and wanted.kind in "iub" and np.array_equal(cast := array.astype(wanted), array):
        return cast
    found = DATATYPES.get(array.dtype, array.dtype)
    raise InvalidError(f"the array for '{name}' is {found}, which does not fit the model's {datatype}")


def _split(arrays: dict[str, Array], specs: Sequence[Any]) -> list[Request]:
    """Splits arrays into several requests if they have an extra first axis or a multiple of a fixed batch."""
    shapes = {spec["name"]: spec["shape"] for spec in specs}

    def pieces(array: Array, shape: list[int]) -> list[Array]:
        # The metadata writes an unknown rank as [-1].
        if array.ndim == len(shape) + 1 and shape != [-1]:
            return [array[index, ...] for index in range(len(array))]
        if shape and array.ndim and 0 < shape[0] < len(array) and not len(array) % shape[0]:
            return np.split(array, len(array) // shape[0])
        return [array]

    columns = {name: pieces(array, shapes[name]) for name, array in arrays.items()}
    counts = {len(column) for column in columns.values()} - {1}
    if len(counts) > 1:
        raise InvalidError(f"its arrays hold different numbers of samples: {sorted(counts)}")
    return [
        [Tensor.of(name, column[index % len(column)]) for name, column in columns.items()]
        for index in range(max(counts, default=1))
    ]


def as_json_requests(paths: Sequence[Path], specs: Sequence[Any]) -> bytes:
    """The requests in the files, as one JSON array."""
    requests: list[bytes] = []
    with terminal.steps() as progress:
        for path in progress.track(paths, description="Reading samples"):
            requests += map(encoding.encode_request, read_requests(path, specs))
    return b"[%b]" % b",".join(requests)
