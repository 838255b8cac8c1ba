"""Runs uvicorn on a listening socket, with this server's connection class."""

import asyncio
import contextlib
import functools
import socket
import time
from collections.abc import Callable, Generator
from typing import Any, cast

import uvicorn
from starlette.types import ASGIApp

from opserve.runtime.core.background import Background
from opserve.runtime.core.errors import InvalidError
from opserve.service.http.connection import HttpConnection
from opserve.service.http.front import Front

_GRACE_SECONDS = 5


class Listener(uvicorn.Server):
    def __init__(
        self,
        front: Front,
        app: ASGIApp,
        is_public: bool = True,
        protocol: Callable[..., asyncio.Protocol] = HttpConnection,
    ) -> None:
        """`protocol` is called with `front` and what uvicorn gives its own protocol classes."""
        settings = front.settings
        tls: dict[str, Any] = (
            {"ssl_certfile": settings.tls_cert, "ssl_keyfile": settings.tls_key} if is_public else {}
        )
        config = uvicorn.Config(
            app,
            http=cast(Any, functools.partial(protocol, front)),
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            date_header=False,
            backlog=4096,
            timeout_lame_duck=settings.drain_seconds if is_public else 0,
            timeout_graceful_shutdown=int(settings.runtime.run_timeout_seconds) + _GRACE_SECONDS,
            **tls,
        )
        try:
            config.load()
        except OSError as error:
            raise InvalidError(f"the TLS certificate or key cannot be used: {error}") from None
        super().__init__(config)

    @contextlib.contextmanager
    def capture_signals(self) -> Generator[None, None, None]:
        yield  # The process handles signals itself, since it has more to stop than uvicorn.

    async def serve_until(self, stop: asyncio.Event, listening: socket.socket) -> None:
        """Serves until `stop` is set, and returns once the requests in flight are answered."""
        self._stop, background = stop, Background()
        background.every(1, self._check_connections)
        try:
            await self.serve([listening])
        finally:
            await background.stop()

    async def main_loop(self) -> None:
        await self._stop.wait()  # uvicorn's own loop wakes ten times a second.

    async def _check_connections(self) -> None:
        now = time.monotonic()
        for connection in list(self.server_state.connections):
            cast(HttpConnection, connection).check_progress(now)
