"""Layout conversions in a worker. They take turns with the models' batches, and each step is timed."""

import math
import time

from opserve.runtime.batching.lanes import Lane, ModelQueue, Work
from opserve.runtime.core.messages import Job
from opserve.runtime.core.tensors import Tensor
from opserve.runtime.core.traces import NodeTime, RunTrace
from opserve.runtime.layouts.conversion import convert

_KEPT_TRACES = 16


class Converter:
    def __init__(self) -> None:
        self.queue: ModelQueue[Job] = ModelQueue()
        self._traces: list[RunTrace] = []

    def admit(self, job: Job, now: float) -> tuple[Lane[Job], Work[Job]]:
        """Each conversion runs whole and alone."""
        return self.queue.lane(job.priority, job.priority or math.inf, divisible=False), Work(job, 1, now)

    def convert(self, job: Job) -> list[Tensor]:
        assert job.conversion is not None
        (tensor,) = job.inputs
        trace = RunTrace(int(time.monotonic() * 1e6), 0, 1, [])

        def record(op_type: str, seconds: float) -> None:
            start, micros = trace.start_us + trace.duration_us, math.ceil(seconds * 1e6)
            trace.nodes.append(NodeTime(op_type, op_type, "numpy", start, micros, micros, 0, (tensor.shape,)))
            trace.duration_us += micros

        converted = convert(tensor.array(), job.conversion, record)
        if len(self._traces) < _KEPT_TRACES:
            self._traces.append(trace)
        return [Tensor.of(tensor.name, converted)]

    def take_traces(self) -> list[RunTrace]:
        """The first few conversions since the last call."""
        traces, self._traces = self._traces, []
        return traces
