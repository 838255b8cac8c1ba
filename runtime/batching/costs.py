"""What a lane's runs have cost at each size, and what follows for the next batch."""

from dataclasses import dataclass, field

# Forming a batch and reporting its results take about this long, beside the run itself.
_HANDLING_SECONDS = 0.0001
# A larger batch must be cheaper by this factor to be worth its longer wait.
_GAIN = 1.02
# Noise only ever slows a run, so a slower run moves an estimate by just this share of the difference.
_RISE = 0.125
_CONCLUDE_EVERY_RUNS = 8
# The sizes around the one in use are each tried once in so many runs, since a measurement can be unlucky.
_RETRY_AFTER_RUNS = 256
_TRIED_FACTORS = (0.5, 2, 0.25, 4, 0.125)


@dataclass(slots=True)
class Costs:
    """A run's size is in units: its rows, times its length where lengths are padded."""

    # The recent cost of a unit, at whatever size; 0 until a run has been measured.
    unit_seconds: float = 0.0
    one_row_seconds: float = 0.0
    # The size that the next batch should not pass; 0 while the largest runs are the cheapest.
    most_units: int = 0
    # How many units cost as much as starting another run; None until runs of two sizes are known.
    overhead_units: float | None = None
    # The cost of a unit, by the power of two that the run's size rounds up to.
    _by_size: dict[int, float] = field(default_factory=dict)
    _tried_in_run: dict[int, int] = field(default_factory=dict)
    _best_units: int = 0
    _runs: int = 0

    def note(self, rows: int, length: int, seconds: float) -> None:
        units = rows * length
        measured = seconds / units
        self.unit_seconds = (self.unit_seconds + measured) / 2 if self.unit_seconds else measured
        if rows == 1:
            self.one_row_seconds = min(self.one_row_seconds or seconds, seconds)
        size, cost = 1 << (units - 1).bit_length(), measured + _HANDLING_SECONDS / units
        known = self._by_size.get(size, cost)
        self._by_size[size] = cost if cost < known else known + (cost - known) * _RISE
        self._runs += 1
        self._tried_in_run[size], self.most_units = self._runs, self._best_units
        if self._runs < _CONCLUDE_EVERY_RUNS:
            self._estimate_overhead()
        elif not self._runs % _CONCLUDE_EVERY_RUNS:
            self._estimate_overhead()
            self._choose_size()

    def _estimate_overhead(self) -> None:
        costs = self._by_size
        if len(costs) > 1:
            self.overhead_units = min(costs) * (costs[min(costs)] / min(costs.values()) - 1)

    def _choose_size(self) -> None:
        costs, enough = self._by_size, _GAIN * min(self._by_size.values())
        best = min(size for size, cost in costs.items() if cost <= enough)
        self.most_units = self._best_units = best if best < max(costs) else 0
        for size in (int(best * factor) for factor in _TRIED_FACTORS):
            if size and self._runs - self._tried_in_run.get(size, -_RETRY_AFTER_RUNS) >= _RETRY_AFTER_RUNS:
                self._tried_in_run[size], self.most_units = self._runs, size
                return
