"""Limits how often something may happen."""

import time


class Allowance:
    """Allows `burst` uses at once, and earns one back every `interval_seconds`."""

    def __init__(self, burst: int, interval_seconds: float) -> None:
        self._burst, self._interval_seconds = burst, interval_seconds
        self._left, self._counted_at = float(burst), time.monotonic()

    def take(self) -> bool:
        now = time.monotonic()
        self._left = min(self._burst, self._left + (now - self._counted_at) / self._interval_seconds)
        self._counted_at = now
        if self._left < 1:
            return False
        self._left -= 1
        return True
