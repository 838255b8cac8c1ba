"""Layout conversions inside a worker, served like a model."""

import math
import time
from typing import Any

from opserve.runtime.batching.scheduler import Batch
from opserve.runtime.core.messages import Hosting, Job
from opserve.runtime.core.tensors import Tensor
from opserve.runtime.core.traces import NodeTime, RunTrace
from opserve.runtime.layouts import conversion as layouts
from opserve.runtime.worker.hosted import Execution, Hosted

_REFORMAT_SAMPLES = 16


class HostedReformat(Hosted):
    """Layout conversions: numpy in place of an engine, timed step by step."""

    def __init__(self, hosting: Hosting) -> None:
        super().__init__(hosting)
        self.traces: list[RunTrace] = []

    @property
    def is_ready(self) -> bool:
        return True

    def prepare(self, batch: Batch[Job]) -> Execution:
        job = batch.pieces[0].job
        (tensor,), conversion = job.inputs, job.conversion
        assert conversion is not None

        def execute(_: Any) -> list[list[Tensor]]:
            trace = RunTrace(int(time.monotonic() * 1e6), 0, 1, [])

            def record(op_type: str, seconds: float) -> None:
                start, micros = trace.start_us + trace.duration_us, math.ceil(seconds * 1e6)
                trace.nodes.append(
                    NodeTime(op_type, op_type, "numpy", start, micros, micros, 0, (tensor.shape,))
                )
                trace.duration_us += micros

            converted = layouts.convert(tensor.array(), conversion, record)
            if len(self.traces) < _REFORMAT_SAMPLES:
                self.traces.append(trace)
            return [[Tensor.of(tensor.name, converted)]]

        return execute
