"""One version inside a worker: its queue, its engine, and how its batches become runs and results."""

from collections.abc import Callable

import numpy as np

from opserve.runtime.batching import merging, trimming
from opserve.runtime.batching.lanes import MAX_ROWS, SLICE_SECONDS, Batch, ModelQueue, Work
from opserve.runtime.batching.pieces import Pieces
from opserve.runtime.batching.policy import policy_of
from opserve.runtime.batching.sampler import Sampler
from opserve.runtime.core.errors import InvalidError, TooLargeError
from opserve.runtime.core.messages import Hosting, Job, Result
from opserve.runtime.core.tensors import Array, StoredTensor, Tensor
from opserve.runtime.engines.engine import Engine
from opserve.runtime.engines.session import StopSignal
from opserve.runtime.worker.admission import Admission
from opserve.runtime.worker.checks import Checks
from opserve.runtime.worker.samples import Samples

MAX_REPLY_BYTES = 2 << 30

# Runs a batch, and returns the outputs of each of its pieces.
Execution = Callable[[StopSignal], list[list[Tensor]]]


class Hosted:
    def __init__(self, hosting: Hosting, is_on_accelerator: bool, is_sampled: bool = False) -> None:
        self._is_on_accelerator = is_on_accelerator
        # A later verdict can withdraw the plan's permissions, but work in the queue still needs its axes.
        self.plan = hosting.model.rows
        self.queue: ModelQueue[Job] = ModelQueue()
        self.engine: Engine | None = None
        self.in_flight = 0
        self.used_at = self.opened_at = self.sampled_at = 0.0
        self.sampler: Sampler | None = None
        self.is_on_trial = False
        self.hosting = hosting
        self.samples = Samples(self.plan, is_sampled)
        # Set while the build is a narrower one.
        self.checks: Checks | None = None
        self._admission = Admission(hosting.model, self.queue, is_on_accelerator)
        self.admit = self._admission.admit
        self.update(hosting)

    @property
    def is_fresh(self) -> bool:
        """Whether the engine has not run since it was opened."""
        return self.used_at == self.opened_at

    def update(self, hosting: Hosting) -> None:
        model = hosting.model
        checks = self.checks if hosting.build == self.hosting.build else None
        self.checks = None if hosting.tolerance is None else checks or Checks()
        self.hosting = hosting
        plan = model.rows
        is_settled = model.confirmed and (plan.pads or not plan.padding)
        self.sampler = (self.sampler or Sampler(self.plan)) if plan.independent and not is_settled else None
        self._admission.update(model)
        self.use(self.engine)

    def use(self, engine: Engine | None) -> None:
        self.engine = engine
        self.queue.policy = policy = policy_of(self.hosting.model)
        policy.paused = engine is None
        policy.sizes = engine.sizes if engine else ()
        if engine and engine.row_seconds:
            policy.first_rows = max(1, min(MAX_ROWS, int(SLICE_SECONDS / engine.row_seconds)))

    def prepare(self, batch: Batch[Job]) -> Execution:
        engine, pieces, plan = self.engine, batch.pieces, self.plan
        assert engine is not None
        first = pieces[0].job
        policy, lane = self.queue.policy, batch.lane
        is_resizable = lane.divisible and policy.split
        filled_to, length = (
            engine.shape_to_run(batch.rows, batch.length) if is_resizable else (0, batch.length)
        )
        filled_to = (lane.divisible and policy.fixed_rows) or filled_to
        seconds = lane.costs.unit_seconds * batch.rows * batch.length if lane.divisible else 0.0
        is_as_it_came = (
            len(pieces) == 1 and not (pieces[0].is_cut or pieces[0].row_lengths) and filled_to <= batch.rows
        )
        if is_as_it_came and not (is_resizable and engine.is_worth_staging()):
            feeds = _feeds(first.inputs)
            return lambda stop: [_whole(engine.run(feeds, first.outputs, stop, batch.rows, seconds))]
        requests = [
            self._inputs(work) if work.is_cut or work.row_lengths else work.job.inputs for work in pieces
        ]
        rows = [work.rows for work in pieces]
        lengths = [work.length for work in pieces] if lane.padded else None
        staged = engine.stage(plan, requests, length if lengths else None, filled_to)

        def execute(stop: StopSignal) -> list[list[Tensor]]:
            try:
                outputs = _bounded(engine.run(staged, first.outputs, stop, batch.rows, seconds))
            except InvalidError:
                if not lengths or len(pieces) > 1 or (length == lengths[0] and not pieces[0].row_lengths):
                    raise
                # The model may have refused only the length that trimming, or a device's padding, gave it.
                feeds = _feeds(self._as_sent(pieces[0]))
                return [_whole(engine.run(feeds, first.outputs, stop, batch.rows, seconds))]
            return merging.split(plan, outputs, rows, lengths, filled_to)

        return execute

    def collect(
        self, work: Work[Job], outputs: list[Tensor], started: float, seconds: float
    ) -> Result | None:
        """Notes a finished piece of a job that was cut; with the last one, returns the job's result."""
        progress: Pieces = work.job.progress
        # The whole reply's size is estimated from this piece, to refuse it before it takes the memory.
        _check_size(
            sum(len(each.data) for each in outputs if self.plan.output_axes.get(each.name) is not None)
            * progress.rows
            // work.rows
        )
        # An accelerator's outputs may lie in a buffer that a later batch overwrites.
        kept = [StoredTensor.copy(each) for each in outputs] if self._is_on_accelerator else outputs
        progress.started = progress.started or started
        progress.seconds += seconds
        joined = progress.add(work.start, work.rows, kept)
        return (
            None if joined is None else Result(work.job.id, joined, None, progress.started, progress.seconds)
        )

    def _inputs(self, work: Work[Job]) -> list[Tensor]:
        inputs, padding = self._as_sent(work), self.plan.padding
        return trimming.trim(padding, inputs, work.length) if padding and work.row_lengths else inputs

    def _as_sent(self, work: Work[Job]) -> list[Tensor]:
        """The work's rows, with whatever padding the caller gave them."""
        job = work.job
        if not work.is_cut:
            return job.inputs
        if job.progress is None:
            order = np.argsort(-self._admission.row_lengths(job), kind="stable") if work.row_lengths else None
            job.progress = Pieces(self.plan, job.inputs, order)
        progress: Pieces = job.progress
        return progress.inputs(work.start, work.rows)


def _feeds(inputs: list[Tensor]) -> dict[str, Array]:
    return {each.name: each.array() for each in inputs}


def _bounded(outputs: dict[str, Array]) -> dict[str, Array]:
    size = 0
    for array in outputs.values():
        size += array.nbytes
    _check_size(size)
    return outputs


def _check_size(size_bytes: int) -> None:
    if size_bytes > MAX_REPLY_BYTES:
        raise TooLargeError(f"the outputs take {size_bytes} bytes; a reply may hold {MAX_REPLY_BYTES}")


def _whole(outputs: dict[str, Array]) -> list[Tensor]:
    return list(map(Tensor.of, outputs, _bounded(outputs).values()))
