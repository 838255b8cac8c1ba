"""For FastAPI routes: reads bodies within their limits, whatever their Content-Type, and writes replies."""

import asyncio
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np
from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from opserve.runtime.core import errors
from opserve.runtime.core.tensors import Buffer
from opserve.service.http import compression, decoding
from opserve.service.http.exchange import LENGTH_HEADER, Reply
from opserve.service.http.front import Front

T = TypeVar("T")

MAX_SETTING_BYTES = 1 << 20
# For the settings that hold tensors.
MAX_EXAMPLE_BYTES = 64 << 20
_WRITE_BYTES = 1 << 20
# A binary body over the first size gets a buffer of its own, once the second size has really arrived. A
# smaller body fits in memory that the allocator reuses.
_HUGE_BYTES, _EARNEST_BYTES = 32 << 20, 4 << 20


class ReplyResponse(Response):
    def __init__(self, reply: Reply) -> None:
        super().__init__(status_code=reply.status)
        self.raw_headers = [*reply.headers, (b"content-length", b"%d" % sum(map(len, reply.body)))]
        self._parts = reply.body

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        for index, part in enumerate(self._parts, 1):
            await send({"type": "http.response.body", "body": part, "more_body": index < len(self._parts)})


class Buffering:
    """Middleware that counts a body as buffered until it is answered, since it may wait long."""

    def __init__(self, app: ASGIApp, front: Front) -> None:
        self._app, self._front = app, front

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        state = scope["state"]
        state["body_owner"], state["buffered_bytes"] = None, 0
        try:
            await self._app(scope, receive, send)
        finally:
            self._front.count_body(state["body_owner"], -state["buffered_bytes"])


def json_response(content: Any, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, media_type="application/json")


async def compressed_response(request: Request, text: bytes, media_type: str) -> Response:
    """Compresses for any client that accepts it. Only for text that shrinks manyfold, as metrics do."""
    headers = {"vary": "accept-encoding"}
    if coding := compression.accepted_coding(request.headers.get("accept-encoding", "")):
        headers["content-encoding"] = coding
        text = b"".join(await asyncio.to_thread(compression.deflate, [text], coding))
    return Response(text, headers=headers, media_type=media_type)


def front_of(request: Request) -> Front:
    front: Front = request.app.state.front
    return front


def limit_of(request: Request, max_bytes: int | None) -> int:
    limit = front_of(request).settings.max_request_bytes
    return min(limit, max_bytes or limit)


async def read(request: Request, max_bytes: int | None = None) -> Buffer:
    front, limit, size = front_of(request), limit_of(request, max_bytes), 0
    declared = int(request.headers.get("content-length", 0)) if LENGTH_HEADER in request.headers else 0
    owner = request.state.body_owner = request.path_params.get("name")
    body: bytearray | memoryview = bytearray()
    async for chunk in _chunks(request, limit):
        if declared > _HUGE_BYTES and declared > len(body) > _EARNEST_BYTES:
            # numpy asks for huge pages, which fill far faster. They cost nothing until they are written.
            begun, body = body, np.empty(declared, np.uint8).data
            body[:size] = begun
        body[size : size + len(chunk)] = chunk
        size += len(chunk)
        request.state.buffered_bytes += len(chunk)
        front.count_body(owner, len(chunk), size)
    return body


async def read_json(request: Request, kind: type[T], max_bytes: int | None = MAX_SETTING_BYTES) -> T:
    """An empty body counts as an empty object."""
    coding = compression.request_coding(request.headers.get("content-encoding", ""))
    body: Buffer = await read(request, max_bytes)
    if coding:
        body = await asyncio.to_thread(compression.inflate, body, coding, limit_of(request, max_bytes))
    return await asyncio.to_thread(
        decoding.parse_json, b"{}" if is_blank(body) else body, msgspec.json.Decoder(kind, strict=False)
    )


def is_blank(body: Buffer) -> bool:
    return len(body) < 64 and bytes(body).strip() in (b"", b"{}")


async def save(request: Request, target: Path) -> None:
    pending = bytearray()
    with target.open("wb") as file:
        async for chunk in _chunks(request, front_of(request).settings.runtime.max_model_bytes):
            pending += chunk
            if len(pending) >= _WRITE_BYTES:
                await asyncio.to_thread(file.write, pending)
                pending = bytearray()
        file.write(pending)


async def _chunks(request: Request, max_bytes: int) -> AsyncIterator[bytes]:
    too_large = errors.TooLargeError(f"the body is larger than the limit of {max_bytes} bytes")
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise too_large
    size = 0
    try:
        async for chunk in request.stream():
            size += len(chunk)
            if size > max_bytes:
                raise too_large
            yield chunk
    except ClientDisconnect:
        raise errors.InvalidError("the client left before it had sent its body") from None
