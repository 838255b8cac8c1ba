"""Tells a client that has stalled, or gone idle, from one that is slow."""

import time

_IDLE_SECONDS = 120
# Less than this in a client timeout is no progress, so that trickling cannot hold a connection.
MIN_PROGRESS_BYTES = 4096


class Progress:
    """A connection adds what it moves to `moved_bytes`, and MIN_PROGRESS_BYTES for each reply."""

    __slots__ = ("_timeout_seconds", "moved_bytes", "since")

    def __init__(self, timeout_seconds: float) -> None:
        self._timeout_seconds = timeout_seconds
        self.moved_bytes = 0
        self.since = time.monotonic()

    def is_overdue(self, now: float, is_awaited: bool, is_excused: bool) -> bool:
        """`is_awaited`: the client owes bytes, or has some to read. `is_excused`: the clock starts anew."""
        if is_excused or self.moved_bytes >= MIN_PROGRESS_BYTES:
            self.moved_bytes, self.since = 0, now
        return now - self.since > max(self._timeout_seconds, 0 if is_awaited else _IDLE_SECONDS)
