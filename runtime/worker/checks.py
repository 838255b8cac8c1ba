"""The live checks of one narrower build: when the next is due, and what the latest ones add up to."""

from collections import deque

from opserve.runtime.core.comparison import Comparison

# The live error is that of this many checks together. Fewer than the minimum decide nothing.
POOLED_CHECKS, MIN_CHECKS = 32, 8
# The checks of all builds together may take this share of a device's time.
TIME_SHARE = 0.02


class Checks:
    """It has no clock or engine. The caller makes a check when `due_at` has come, and `note`s the result."""

    def __init__(self) -> None:
        self.due_at = 0.0
        self.pooled = Comparison()
        self._latest: deque[Comparison] = deque(maxlen=POOLED_CHECKS)
        # The moment by which the time of all checks so far is within their share.
        self._paid_at = 0.0

    def has_drifted(self, tolerance: float) -> bool:
        return len(self._latest) >= MIN_CHECKS and not self.pooled.is_within(tolerance)

    def note(self, comparison: Comparison, tolerance: float, seconds: float, now: float) -> None:
        """After a check above the tolerance, the next is due at once. That time is paid back later."""
        self._latest.append(comparison)
        pooled = Comparison()
        for each in self._latest:
            pooled.merge(each)
        self.pooled = pooled
        self.spend(seconds, now)
        if not (comparison.is_within(tolerance) and pooled.is_within(tolerance)):
            self.due_at -= POOLED_CHECKS * seconds / TIME_SHARE

    def spend(self, seconds: float, now: float) -> None:
        self.due_at = self._paid_at = max(self._paid_at, now) + seconds / TIME_SHARE
