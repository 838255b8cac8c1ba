"""One process's counts since they were last collected. Recording is a list append; sums are made in bulk."""

import time
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

from runtime.devices.messages import Report
from runtime.errors import OpserveError
from runtime.models.model import Model
from runtime.request import Answer
from service.status import status_of

Vector = npt.NDArray[np.float64]
# Model key, what is counted, and its labels.
Series = tuple[int, str, tuple[str, ...]]
Delta = list[tuple[Series, list[float]]]

SECONDS_BUCKETS = (
    0.0001,
    0.00025,
    0.0005,
    0.001,
    0.0025,
    0.005,
    0.01,
    0.025,
    0.05,
    0.1,
    0.25,
    0.5,
    1.0,
    2.5,
    10.0,
    60.0,
)
OP_BUCKETS = (0.00001, 0.0001, 0.0003, 0.001, 0.003, 0.01, 0.1, 1.0)
ROW_BUCKETS = tuple(float(1 << power) for power in range(13))
STAGES = ("request", "decode", "queue", "compute", "encode")

_BACKLOG = 1 << 14


def histogram(
    values: Sequence[float] | Vector, buckets: Sequence[float], weights: Sequence[int] | None = None
) -> Vector:
    """The count in each bucket and above the last, then the sum. `weights` repeats each value."""
    counts = np.bincount(np.searchsorted(buckets, values), weights, minlength=len(buckets) + 1)
    return np.append(counts, np.sum(values) if weights is None else np.dot(values, weights))


def add(totals: dict[Series, Vector], series: Series, vector: Vector) -> None:
    combine = np.maximum if series[1] == "last_request" else np.add
    totals[series] = combine(totals[series], vector) if series in totals else vector


def _as_array(numbers: list[float]) -> Vector:
    return np.fromiter(numbers, np.float64, len(numbers))


class Ledger:
    def __init__(self) -> None:
        self._requests: defaultdict[int, list[float]] = defaultdict(list)
        self._runs: defaultdict[tuple[int, str], list[float]] = defaultdict(list)
        self._failures: defaultdict[tuple[int, int], list[float]] = defaultdict(lambda: [0.0, 0.0])
        self._sums: dict[Series, Vector] = {}

    def succeeded(self, key: int, sample: tuple[float, ...]) -> None:
        """`sample` holds the seconds of each of STAGES, the moment of the reply, and the rows."""
        samples = self._requests[key]
        samples += sample
        if len(samples) > _BACKLOG:
            self._fold_requests(key)

    def failed(self, key: int, status: int, seconds: float) -> None:
        counts = self._failures[key, status]
        counts[0] += 1
        counts[1] += seconds

    def stepped(self, model: Model, rows: int, result: Answer | OpserveError) -> None:
        if isinstance(result, Answer):
            queue, run = result.queue_seconds, result.run_seconds
            self.succeeded(model.key, (queue + run, 0.0, queue, run, 0.0, time.monotonic(), rows))
        else:
            self.failed(model.key, status_of(result), 0.0)

    def ran(self, device: str, report: Report) -> None:
        samples = self._runs[report.key, device]
        samples += report.rows, report.seconds
        if len(samples) > _BACKLOG:
            self._fold_runs(report.key, device)

    def take(self) -> Delta:
        for key in list(self._requests):
            self._fold_requests(key)
        for key, device in list(self._runs):
            self._fold_runs(key, device)
        for (key, status), counts in self._failures.items():
            add(self._sums, (key, "failures", (str(status),)), np.array(counts))
        self._failures.clear()
        sums, self._sums = self._sums, {}
        return [(series, vector.tolist()) for series, vector in sums.items()]

    def _fold_requests(self, key: int) -> None:
        *stages, moments, rows = _as_array(self._requests.pop(key)).reshape(-1, len(STAGES) + 2).T
        for stage, seconds in zip(STAGES, stages, strict=True):
            add(self._sums, (key, stage, ()), histogram(seconds, SECONDS_BUCKETS))
        add(self._sums, (key, "rows", ()), np.array([rows.sum()]))
        add(self._sums, (key, "last_request", ()), moments[-1:] + time.time() - time.monotonic())

    def _fold_runs(self, key: int, device: str) -> None:
        rows, seconds = _as_array(self._runs.pop((key, device))).reshape(-1, 2).T
        add(self._sums, (key, "run", (device,)), histogram(seconds, SECONDS_BUCKETS))
        add(self._sums, (key, "batch_rows", (device,)), histogram(rows, ROW_BUCKETS))
        sizes, places, counts = np.unique(
            np.minimum(rows, ROW_BUCKETS[-1]), return_inverse=True, return_counts=True
        )
        for size, count, total in zip(sizes, counts, np.bincount(places, seconds), strict=True):
            add(self._sums, (key, "batch", (str(int(size)),)), np.array([count, total]))
