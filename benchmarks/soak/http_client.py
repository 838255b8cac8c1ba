"""Bare HTTP, since a client library is too slow to overload the server from one core."""

import asyncio
import json
from collections import deque
from typing import Any

import numpy as np
from tritonclient.utils import np_to_triton_dtype, triton_to_np_dtype

from benchmarks.soak.calls import ANSWER_SECONDS, Case, Reply, UnansweredError
from tests.harness import request

_BINARY_FROM_BYTES = 4096
_LENGTH_HEADER = "inference-header-content-length"
# Few connections outlive an overload, so the server's count of descriptors should stay flat.
_MAX_IDLE = 32


class HttpClient:
    def __init__(self, port: int) -> None:
        self._port = port
        self._idle: deque[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = deque()

    async def infer(self, case: Case) -> Reply:
        status, head, body = await self._exchange(_inference(case))
        if status != 200:
            return Reply(status, body[:1000].decode(errors="replace"))
        json_bytes = _header(head, _LENGTH_HEADER) or len(body)
        reply = json.loads(body[:json_bytes])
        (output,) = reply["outputs"]
        dtype = triton_to_np_dtype(output["datatype"])
        y = np.array(output["data"], dtype) if "data" in output else np.frombuffer(body[json_bytes:], dtype)
        return Reply(200, version=int(reply["model_version"]), y=y.reshape(output["shape"]))

    async def abandon(self, case: Case, seconds: float, share_sent: float = 1) -> None:
        """Sends the request, or the first part of it, and hangs up after `seconds` without reading."""
        try:
            _, writer = await asyncio.open_connection("127.0.0.1", self._port)
        except OSError:
            return  # The callers that wait for answers report a server that cannot be reached.
        message = _inference(case)
        writer.write(message[: int(share_sent * len(message))])
        await asyncio.sleep(seconds)
        writer.transport.abort()

    async def manage(self, method: str, path: str, body: bytes = b"") -> Reply:
        status, _, reply = await self._exchange(_message(method, path, body))
        return Reply(status, reply.decode())

    async def _exchange(self, message: bytes) -> tuple[int, bytes, bytes]:
        try:
            async with asyncio.timeout(ANSWER_SECONDS):
                reader, writer = (
                    self._idle.popleft()
                    if self._idle
                    else await asyncio.open_connection("127.0.0.1", self._port)
                )
                writer.write(message)
                head = (await reader.readuntil(b"\r\n\r\n")).lower()
                body = await reader.readexactly(_header(head, "content-length"))
        except (OSError, EOFError) as error:
            raise UnansweredError(repr(error)) from None
        if len(self._idle) < _MAX_IDLE and b"connection: close" not in head:
            self._idle.append((reader, writer))
        else:
            writer.close()
        return int(head.split()[1]), head, body


def _header(head: bytes, name: str) -> int:
    return int(head.partition(f"\r\n{name}:".encode())[2].partition(b"\r\n")[0] or 0)


def _message(method: str, path: str, body: bytes, more_headers: str = "") -> bytes:
    head = f"{method} {path} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {len(body)}\r\n{more_headers}\r\n"
    return head.encode() + body


def _inference(case: Case) -> bytes:
    if "http" not in case.encoded:
        case.encoded["http"] = _message("POST", f"/v2/models/{case.model}/infer", *_body(case))
    return case.encoded["http"]


def _body(case: Case) -> tuple[bytes, str]:
    """JSON, or for large tensors the binary form, and the header that it needs."""
    if "body" in case.encoded:
        return case.encoded["body"], ""
    if sum(array.nbytes for array in case.inputs.values()) < _BINARY_FROM_BYTES:
        return json.dumps(request(case.inputs, parameters=case.parameters)).encode(), ""
    inputs: list[dict[str, Any]] = [
        {
            "name": name,
            "datatype": np_to_triton_dtype(array.dtype),
            "shape": array.shape,
            "parameters": {"binary_data_size": array.nbytes},
        }
        for name, array in case.inputs.items()
    ]
    text = json.dumps(
        {"inputs": inputs, "parameters": case.parameters | {"binary_data_output": True}}
    ).encode()
    tensors = b"".join(array.tobytes() for array in case.inputs.values())
    return text + tensors, f"{_LENGTH_HEADER}: {len(text)}\r\n"
