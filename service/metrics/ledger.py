"""One process's counts since they were last collected. Recording only appends; sums are made in bulk."""

import operator
import struct
import time
from collections import defaultdict

import numpy as np

from opserve.runtime.core.errors import OpserveError
from opserve.runtime.core.messages import Report
from opserve.runtime.core.model import Identity
from opserve.runtime.core.request import Answer
from opserve.runtime.core.tensors import Array
from opserve.service.status import status_of

Vector = list[float]
# The kind of a count, and the values of its labels.
Series = tuple[str, tuple[str, ...]]
# Counts since the last handover, each with the key of its version.
Delta = list[tuple[int, Series, Vector]]

SECONDS_BUCKETS = np.array(
    [1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60]
)
OP_BUCKETS = np.array([0.00001, 0.0001, 0.0003, 0.001, 0.003, 0.01, 0.1, 1.0])
ROW_BUCKETS = np.array([float(1 << power) for power in range(13)])
STAGES = ("request", "decode", "queue", "compute", "encode")

# A request: the seconds of each of STAGES, the moment of the reply, and the rows. A run: rows and seconds.
_pack_request, _pack_run = struct.Struct(f"{len(STAGES) + 2}d").pack, struct.Struct("2d").pack
# Summing more samples at once would visibly delay the request that triggers it.
_BACKLOG_BYTES = 48 << 10


def histograms(values: Array, buckets: Array, weights: Array | None = None) -> list[Vector]:
    """For each column: the count in each bucket and above the last, then the sum. `weights` repeats rows."""
    width, columns = len(buckets) + 2, values.shape[1]
    places = buckets.searchsorted(values) + np.arange(0, columns * width, width)
    repeats = None if weights is None else weights.repeat(columns)
    table = np.bincount(places.ravel(), repeats, columns * width).reshape(columns, width).tolist()
    sums = values.sum(0) if weights is None else weights @ values
    return [[*counts[:-1], total] for counts, total in zip(table, sums.tolist(), strict=True)]


def add(totals: dict[Series, Vector], series: Series, vector: Vector) -> None:
    if before := totals.get(series):
        vector = (
            max(before, vector) if series[0] == "last_request" else list(map(operator.add, before, vector))
        )
    totals[series] = vector


class Ledger:
    def __init__(self) -> None:
        self._requests: defaultdict[int, bytearray] = defaultdict(bytearray)
        self._runs: defaultdict[tuple[int, str], bytearray] = defaultdict(bytearray)
        self._failures: defaultdict[tuple[int, int], Vector] = defaultdict(lambda: [0.0, 0.0])
        self._sums: defaultdict[int, dict[Series, Vector]] = defaultdict(dict)

    def succeeded(
        self,
        key: int,
        rows: int,
        ended: float,
        total: float,
        decode: float,
        queue: float,
        run: float,
        encode: float,
    ) -> None:
        """`ended` is the moment of the reply; the rest are the seconds of STAGES."""
        samples = self._requests[key]
        samples += _pack_request(total, decode, queue, run, encode, ended, rows)
        if len(samples) > _BACKLOG_BYTES:
            self._fold_requests(key)

    def failed(self, key: int, status: int, seconds: float) -> None:
        counts = self._failures[key, status]
        counts[0] += 1
        counts[1] += seconds

    def stepped(self, model: Identity, rows: int, result: Answer | OpserveError) -> None:
        if isinstance(result, Answer):
            queue, run = result.queue_seconds, result.run_seconds
            self.succeeded(model.key, rows, time.monotonic(), queue + run, 0.0, queue, run, 0.0)
        else:
            self.failed(model.key, status_of(result), 0.0)

    def ran(self, device: str, report: Report) -> None:
        samples = self._runs[report.key, device]
        samples += _pack_run(report.rows, report.seconds)
        if len(samples) > _BACKLOG_BYTES:
            self._fold_runs(report.key, device)

    def take(self) -> Delta:
        for key in list(self._requests):
            self._fold_requests(key)
        for key, device in list(self._runs):
            self._fold_runs(key, device)
        for (key, status), counts in self._failures.items():
            add(self._sums[key], ("failures", (str(status),)), counts)
        self._failures.clear()
        sums, self._sums = self._sums, defaultdict(dict)
        return [(key, series, vector) for key, own in sums.items() for series, vector in own.items()]

    def _fold_requests(self, key: int) -> None:
        samples, sums = np.frombuffer(self._requests.pop(key)).reshape(-1, len(STAGES) + 2), self._sums[key]
        for stage, vector in zip(STAGES, histograms(samples[:, :-2], SECONDS_BUCKETS), strict=True):
            add(sums, (stage, ()), vector)
        add(sums, ("rows", ()), [float(samples[:, -1].sum())])
        add(sums, ("last_request", ()), [float(samples[-1, -2]) + time.time() - time.monotonic()])

    def _fold_runs(self, key: int, device: str) -> None:
        samples, sums = np.frombuffer(self._runs.pop((key, device))).reshape(-1, 2), self._sums[key]
        add(sums, ("batch_rows", (device,)), *histograms(samples[:, :1], ROW_BUCKETS))
        add(sums, ("run", (device,)), *histograms(samples[:, 1:], SECONDS_BUCKETS))
        sizes = np.minimum(samples[:, 0], ROW_BUCKETS[-1]).astype(np.intp)
        counts, seconds = np.bincount(sizes), np.bincount(sizes, samples[:, 1])
        for size in counts.nonzero()[0].tolist():
            add(sums, ("batch", (str(size),)), [int(counts[size]), float(seconds[size])])
