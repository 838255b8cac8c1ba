"""When to profile. The engine's profiler is slow and cannot be restarted, so it runs in short windows."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from opserve.runtime.core.tensors import Array, Shape
from opserve.runtime.core.traces import shapes_of

_WINDOW_RUNS = 16
_WINDOW_SECONDS = 0.5
# Opening and harvesting windows may take this share of a device's time.
_TIME_SHARE = 0.01
_BUSY_SECONDS = 5.0


@dataclass(slots=True)
class Window:
    """The runs of a session since it was opened with the profiler on."""

    # The rows of each run; None for warm-ups, trials and failures, which are left out.
    rows: list[int | None] = field(default_factory=list)
    # The input shapes of each run that is not left out.
    input_shapes: list[dict[str, Shape]] = field(default_factory=list)
    first_sample_at: float = math.inf

    def note(self, rows: int | None, now: float, feeds: Mapping[str, Array] | None = None) -> None:
        self.rows.append(rows)
        if rows is not None:
            self.input_shapes.append(shapes_of(feeds or {}))
            self.first_sample_at = min(self.first_sample_at, now)

    def is_complete(self, now: float) -> bool:
        # Runs that are left out fill the engine's event buffer all the same.
        return (
            len(self.input_shapes) >= _WINDOW_RUNS
            or len(self.rows) >= 8 * _WINDOW_RUNS
            or now - self.first_sample_at >= _WINDOW_SECONDS
        )


@dataclass(slots=True)
class Budget:
    """One device's allowance for windows after each model's first."""

    interval_seconds: float
    _free_at: float = 0.0

    def spend(self, seconds: float, now: float) -> None:
        # Debt is capped, so that opening hundreds of models at start does not put off sampling for hours.
        self._free_at = min(max(self._free_at, now) + seconds / _TIME_SHARE, now + 10 * 60)

    def is_due(self, sampled_at: float, used_at: float, now: float) -> bool:
        """Whether a model with these last sample and last use should get a new window now."""
        return (
            now >= self._free_at
            and now - sampled_at >= self.interval_seconds
            and sampled_at < used_at > now - _BUSY_SECONDS
        )
