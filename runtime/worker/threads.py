"""Which of a worker's models are opened with threads of their own.

Each onnxruntime session starts its own threads. Its global pool cannot be used instead: it spins for tens of
milliseconds after every run, and allows no single-threaded session beside it.
"""

from dataclasses import dataclass

from opserve.runtime.worker.hosted import Hosted

# Runs shorter than this gain almost nothing from threads.
LONG_RUN_SECONDS = 0.001
# This many models get threads when they open. Small models seldom need them, so they get at most half.
FREE_PLACES = 32
_SMALL_BYTES = 2 << 20
# Any other model gets them once its long runs add up to this, and keeps them while such runs go on.
_EARNED_SECONDS = 0.05
_KEPT_SECONDS = 60.0


@dataclass(slots=True)
class _LongRuns:
    seconds: float = 0.0
    last_at: float = 0.0


class Threads:
    """Decides which models have threads, so that idle models hold few. `Residency` does the reopening."""

    def __init__(self) -> None:
        self.holders: set[Hosted] = set()
        self._long_runs: dict[Hosted, _LongRuns] = {}

    def note_long_run(self, hosted: Hosted, seconds: float, now: float) -> None:
        runs = self._long_runs.get(hosted) or self._long_runs.setdefault(hosted, _LongRuns())
        runs.seconds += seconds
        runs.last_at = now

    def forget_runs(self, hosted: Hosted) -> None:
        self._long_runs.pop(hosted, None)

    def are_due_to(self, hosted: Hosted) -> bool:
        """Whether the model should be opened with threads."""
        places = FREE_PLACES // 2 if hosted.hosting.build.size_bytes < _SMALL_BYTES else FREE_PLACES
        return hosted in self.holders or len(self.holders) < places or self._has_earned(hosted)

    def next_to_reopen(self, now: float) -> Hosted | None:
        """An open model that should gain threads, or else one that should lose them."""
        self._long_runs = {
            hosted: runs for hosted, runs in self._long_runs.items() if now - runs.last_at < _KEPT_SECONDS
        }
        for hosted in self._long_runs:
            if hosted.engine and hosted not in self.holders and self._has_earned(hosted):
                return hosted
        if len(self.holders) <= FREE_PLACES:
            return None
        return min(self.holders - self._long_runs.keys(), key=lambda each: each.used_at, default=None)

    def _has_earned(self, hosted: Hosted) -> bool:
        return hosted in self._long_runs and self._long_runs[hosted].seconds >= _EARNED_SECONDS
