"""Starts the HTTP and gRPC listeners of one HTTP process."""

import asyncio
import functools
import socket
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from starlette.types import ASGIApp

from opserve.service.http.front import Front
from opserve.service.http.listener import Listener


def listen(
    front: Front,
    app: ASGIApp,
    answer_grpc: Callable[[str, bytes], Awaitable[bytes]],
    sockets: Sequence[socket.socket],
    stop: asyncio.Event,
) -> asyncio.Future[Any]:
    """Serves HTTP on the first socket and gRPC on the second, if any. The future ends once both drain."""
    listeners = [Listener(front, app)]
    if len(sockets) > 1:
        from opserve.service.grpc.calls import route
        from opserve.service.grpc.connection import GrpcConnection

        protocol = functools.partial(GrpcConnection, route=functools.partial(route, answer_grpc))
        listeners.append(Listener(front, app, protocol=protocol))
        if tls := listeners[-1].config.ssl:
            tls.set_alpn_protocols(["h2"])
    return asyncio.gather(
        *(each.serve_until(stop, listening) for each, listening in zip(listeners, sockets, strict=True))
    )
