"""Ends a TLS connection without the client's help."""

import asyncio
import contextlib
import socket


def stop_awaiting_close_notify(transport: asyncio.Transport) -> None:
    """Stops a closed TLS transport from waiting 30 s for a close_notify that an idle client never sends.

    Shutting the socket's reading half ends the wait. Unlike `abort`, it still delivers what was written.
    """
    shared = transport.get_extra_info("socket")
    if shared is None or transport.get_write_buffer_size():
        return
    with (
        contextlib.suppress(OSError, ValueError),
        socket.fromfd(shared.fileno(), shared.family, shared.type) as own,
    ):
        own.shutdown(socket.SHUT_RD)
