"""What a worker notes of a version's traffic, for tuning. The samples stay in this process's memory."""

import math
import time
from collections.abc import Hashable, Iterable, Sequence

from opserve.runtime.batching import merging
from opserve.runtime.batching.lanes import Batch
from opserve.runtime.core.messages import Job
from opserve.runtime.core.rows import RowPlan
from opserve.runtime.core.tensors import StoredTensor, Tensor

MAX_REQUESTS = 64
# A larger request is cut to fewer rows, where its rows are independent.
_REQUEST_BYTES = 2 << 20
MODEL_BYTES = 16 << 20
WORKER_BYTES = 64 << 20
# The first requests are all kept. After those, copying takes at most this share of the time.
_TIME_SHARE, _MIN_PAUSE_SECONDS = 0.002, 0.02
# If a request's part of a run is shorter than this, a faster engine would hardly speed up the request.
_WORTHWHILE_SECONDS = 0.00025


class Samples:
    """The latest distinct requests that succeeded, and how much the engine has had to do."""

    def __init__(self, plan: RowPlan, is_on: bool) -> None:
        self.due_at = 0.0 if is_on else math.inf
        self.size_bytes = 0
        # The time of the runs that a faster build would noticeably shorten.
        self.engine_seconds = 0.0
        # A moving average over the batches that were sampled.
        self.batch_rows = 0.0
        self._plan = plan
        self._offers = 0
        self._requests: dict[Hashable, list[StoredTensor]] = {}

    def __len__(self) -> int:
        return len(self._requests)

    def requests(self) -> list[list[StoredTensor]]:
        """Safe from any thread."""
        return list(self._requests.values())

    def note_long_run(self, batch: Batch[Job], seconds: float) -> None:
        if seconds >= _WORTHWHILE_SECONDS * len(batch.pieces):
            self.engine_seconds += seconds

    def take(self, batch: Batch[Job]) -> None:
        began = time.thread_time()
        self.batch_rows += (batch.rows - self.batch_rows) * (0.1 if self.batch_rows else 1)
        for work in batch.pieces[: max(1, MAX_REQUESTS - self._offers)]:
            if not work.start:  # A request that was cut counts once.
                self._keep(work.job.inputs)
                self._offers += 1
        if self._offers >= MAX_REQUESTS:
            pause = max(_MIN_PAUSE_SECONDS, (time.thread_time() - began) / _TIME_SHARE)
            self.due_at = time.monotonic() + pause

    def clear(self) -> None:
        self._requests, self.size_bytes = {}, 0

    def _keep(self, inputs: Sequence[Tensor]) -> None:
        if (size_bytes := _size(inputs)) > _REQUEST_BYTES and self._plan.independent:
            rows = merging.count_rows(self._plan, {each.name: each.shape for each in inputs}) or 1
            if rows > 1:
                arrays = {each.name: each.array() for each in inputs}
                inputs = merging.take_rows(self._plan, arrays, 0, rows * _REQUEST_BYTES // size_bytes or 1)
        if not 0 < (size_bytes := _size(inputs)) <= MODEL_BYTES:
            return
        request = [StoredTensor.copy(each) for each in inputs]
        content = tuple((each.shape, each.data) for each in request)
        if self._requests.setdefault(content, request) is request:
            self.size_bytes += size_bytes
        while len(self._requests) > MAX_REQUESTS or self.size_bytes > MODEL_BYTES:
            self.size_bytes -= _size(self._requests.pop(next(iter(self._requests))))


def keep_within_bounds(most_recent_first: Iterable[Samples]) -> None:
    """Frees the samples of the models that have been idle longest, once all together take too much."""
    total_bytes = 0
    for samples in most_recent_first:
        total_bytes += samples.size_bytes
        if total_bytes > WORKER_BYTES:
            samples.clear()


def _size(request: Sequence[Tensor]) -> int:
    return sum(len(each.data) for each in request)
