"""Tells a client that has stalled, or gone idle, from one that is slow."""

import time

_IDLE_SECONDS = 120
# A client must move this many bytes in each client timeout, so that it cannot hold a connection by trickling.
MIN_PROGRESS_BYTES = 4096


class Progress:
    """Times a client's silence.

    The connection adds each byte that it moves to `moved_bytes`, and MIN_PROGRESS_BYTES for each reply.
    """

    __slots__ = ("_timeout_seconds", "moved_bytes", "since")

    def __init__(self, timeout_seconds: float) -> None:
        self._timeout_seconds = timeout_seconds
        self.moved_bytes = 0
        self.since = time.monotonic()

    def is_overdue(self, now: float, is_awaited: bool, is_excused: bool) -> bool:
        """Whether the client has been silent for too long.

        `is_awaited` means that the server waits for it to send or read; otherwise the longer idle limit
        applies. `is_excused` restarts the clock.
        """
        if is_excused or self.moved_bytes >= MIN_PROGRESS_BYTES:
            self.moved_bytes, self.since = 0, now
        return now - self.since > max(self._timeout_seconds, 0 if is_awaited else _IDLE_SECONDS)
