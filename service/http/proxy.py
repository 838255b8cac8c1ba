"""Passes a request that only the supervisor can answer on to it, streaming both ways."""

import httpx
from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from runtime.errors import UnavailableError


class Proxy:
    def __init__(self, address: str) -> None:
        limits = httpx.Limits(max_connections=None, keepalive_expiry=30)
        self._transport = httpx.AsyncHTTPTransport(uds=address, limits=limits, verify=False)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = [
            (name, value)
            for name, value in scope["headers"]
            if name not in (b"expect", b"connection", b"upgrade")
        ]
        names = {name for name, _ in headers}
        if b"host" not in names:
            headers.append((b"host", b"localhost"))
        has_body = not names.isdisjoint((b"content-length", b"transfer-encoding"))
        target = scope["raw_path"] + (b"?" + scope["query_string"] if scope["query_string"] else b"")
        request = httpx.Request(
            scope["method"],
            "http://supervisor",
            headers=headers,
            content=Request(scope, receive).stream() if has_body else None,
            extensions={"target": target},
        )
        try:
            response = await self._transport.handle_async_request(request)
        except (httpx.TransportError, ClientDisconnect):
            raise UnavailableError("the supervising process did not answer; try again") from None
        try:
            await send(
                {
                    "type": "http.response.start",
                    "status": response.status_code,
                    "headers": response.headers.raw,
                }
            )
            async for chunk in response.aiter_raw():
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
            await send({"type": "http.response.body"})
        finally:
            await response.aclose()
