"""When a process should poll for its next message instead of sleeping.

Waking an idle core takes longer than a small model's run, above all in a virtual machine. Polling spends
processor time, so it lasts only while messages keep following each other closely.
"""

_CLOSE_SECONDS = 0.0004
# Polling starts after this many close messages in a row, which random traffic seldom produces.
_STREAK = 8


class Pace:
    """Tracks the gaps between messages. A process that polls must yield its core between polls."""

    __slots__ = ("_streak", "expected_by")

    def __init__(self) -> None:
        self.expected_by = 0.0
        self._streak = 0

    def note(self, now: float) -> bool:
        """Records a message, sent or received. Returns whether to poll for the next until `expected_by`."""
        self._streak = self._streak + 1 if now < self.expected_by else 0
        self.expected_by = now + _CLOSE_SECONDS
        return self._streak >= _STREAK
