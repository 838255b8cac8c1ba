"""Writes the protocol's HTTP bodies: JSON, and JSON followed by binary tensors."""

import functools
from collections.abc import Sequence

import msgspec

from opserve.runtime.core.tensors import Buffer, Shape, Tensor
from opserve.service.protocol import writing
from opserve.service.protocol.request import InferRequest


def encode(
    request: InferRequest, name: str, version: int, outputs: Sequence[Tensor]
) -> tuple[bytes, list[Buffer]]:
    """The reply's JSON, and the binary tensors that follow it."""
    entries, tail = [], []
    for each in outputs:
        start = _tensor_start(each.name, each.datatype, each.shape)
        if (request.binary or request.binary_by_output) and request.is_binary(each.name):
            entries.append(b'%b"parameters":{"binary_data_size":%d}}' % (start, len(each.data)))
            tail.append(each.data)
        else:
            entries.append(b'%b"data":%b}' % (start, writing.write(each)))
    request_id = b'"id":%b,' % msgspec.json.encode(request.id) if request.id else b""
    return b"{%b%b%b]}" % (request_id, _reply_start(name, version), b",".join(entries)), tail


def encode_request(inputs: Sequence[Tensor]) -> bytes:
    entries = (
        b'%b"data":%b}' % (_tensor_start(each.name, each.datatype, each.shape), writing.write(each))
        for each in inputs
    )
    return b'{"inputs":[%b]}' % b",".join(entries)


@functools.lru_cache(maxsize=4096)
def _tensor_start(name: str, datatype: str, shape: Shape) -> bytes:
    return msgspec.json.encode({"name": name, "datatype": datatype, "shape": shape})[:-1] + b","


@functools.lru_cache(maxsize=4096)
def _reply_start(name: str, version: int) -> bytes:
    return b'"model_name":%b,"model_version":"%d","outputs":[' % (msgspec.json.encode(name), version)
