"""When a process should poll for its next message instead of sleeping.

Waking an idle core takes longer than a small model's run, above all in a virtual machine. Polling spends
processor time, so it lasts only while messages keep following each other closely.
"""

_CLOSE_SECONDS = 0.0004
# Chance alone seldom brings this many close messages in a row.
_STREAK = 8


class Pace:
    """Whoever polls must yield the core between polls, to any process that has real work."""

    __slots__ = ("_streak", "expected_by")

    def __init__(self) -> None:
        self.expected_by = 0.0
        self._streak = 0

    def note(self, now: float) -> bool:
        """A message was sent or received. Returns whether to poll for the next, until `expected_by`."""
        self._streak = self._streak + 1 if now < self.expected_by else 0
        self.expected_by = now + _CLOSE_SECONDS
        return self._streak >= _STREAK
