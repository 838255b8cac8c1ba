"""Relays a follower's request to the supervisor, streaming in both directions.

The reply is read while the body is still being sent, which HTTP client libraries do not do: a refusal must
reach the client before it has sent gigabytes.
"""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator

import h11
from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from opserve.runtime.core.errors import InvalidError, UnavailableError

_READ_BYTES = 1 << 18


class Proxy:
    def __init__(self, address: str) -> None:
        self._address = address

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = _request(scope)
        try:
            reader, writer = await asyncio.open_unix_connection(sock=self._connect())
            with contextlib.closing(writer):
                await _Relay(reader, writer).run(request, Request(scope, receive).stream(), send)
        except (OSError, h11.RemoteProtocolError):
            raise UnavailableError("the supervising process did not answer; try again") from None

    def _connect(self) -> socket.socket:
        """Connects by hand, since uvloop cannot reach an abstract address. A Unix socket never waits."""
        connection = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        try:
            connection.connect(self._address)
        except OSError:
            connection.close()
            raise
        return connection


def _request(scope: Scope) -> h11.Request:
    headers = [field for field in scope["headers"] if field[0] != b"connection"]
    if all(name != b"host" for name, _ in headers):
        headers.append((b"host", b"localhost"))
    target = scope["raw_path"] + (b"?" + scope["query_string"] if scope["query_string"] else b"")
    try:
        return h11.Request(method=scope["method"], target=target, headers=headers)
    except h11.LocalProtocolError:
        raise InvalidError("the request is not valid HTTP") from None


class _Relay:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._http = h11.Connection(h11.CLIENT)
        self._wants_body = asyncio.Event()

    async def run(self, request: h11.Request, body: AsyncIterator[bytes], send: Send) -> None:
        self._writer.write(self._http.send(request))
        if not self._http.client_is_waiting_for_100_continue:
            self._wants_body.set()
        sending = asyncio.create_task(self._send_body(body))
        try:
            await self._pass_reply(send)
        finally:
            sending.cancel()

    async def _send_body(self, body: AsyncIterator[bytes]) -> None:
        await self._wants_body.wait()
        try:
            async for chunk in body:
                if chunk:
                    self._writer.write(self._http.send(h11.Data(chunk)))
                    await self._writer.drain()
            self._writer.write(self._http.send(h11.EndOfMessage()))
        except (ClientDisconnect, OSError, RuntimeError):  # uvloop raises RuntimeError once closed.
            self._writer.transport.abort()

    async def _pass_reply(self, send: Send) -> None:
        while not isinstance(event := self._http.next_event(), h11.EndOfMessage):
            if event is h11.NEED_DATA:
                self._http.receive_data(await self._reader.read(_READ_BYTES))
            elif isinstance(event, h11.InformationalResponse):
                self._wants_body.set()
            elif isinstance(event, h11.Response):
                await send(
                    {
                        "type": "http.response.start",
                        "status": event.status_code,
                        "headers": list(event.headers),
                    }
                )
            elif isinstance(event, h11.Data):
                await send({"type": "http.response.body", "body": bytes(event.data), "more_body": True})
            else:
                raise ConnectionResetError
        await send({"type": "http.response.body"})
