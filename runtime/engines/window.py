"""A window is the short time for which an engine is profiled. The profiler is too slow to leave on."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from opserve.runtime.core.tensors import Array, Shape
from opserve.runtime.core.traces import shapes_of

_WINDOW_RUNS = 16
_WINDOW_SECONDS = 0.5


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
