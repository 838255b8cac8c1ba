"""Puts each of a model's jobs into the lane of the jobs that it could share a run with."""

import hashlib
import math
from collections.abc import Hashable
from dataclasses import dataclass

from opserve.runtime.batching import merging, trimming
from opserve.runtime.batching.lanes import MAX_ROWS, Lane, ModelQueue, Work
from opserve.runtime.core.messages import Job
from opserve.runtime.core.model import Model
from opserve.runtime.core.tensors import Array, Tensor, form_of

_KNOWN_FORMS = 1024


@dataclass(slots=True, eq=False)
class _Form:
    """What follows from a job's names and shapes alone."""

    rows: int | None
    lane_key: Hashable
    # The same with the length axes left out, where the model can be padded.
    padded_key: Hashable
    shared_inputs: tuple[int, ...]
    length: int
    mask_input: int
    # False if the job asks for an output with the length axis, whose padded positions the engine must fill.
    may_trim: bool


class Admission:
    def __init__(self, model: Model, queue: ModelQueue[Job], is_on_accelerator: bool) -> None:
        self.plan, self.queue = model.rows, queue
        self._is_on_accelerator = is_on_accelerator
        self._forms: dict[Hashable, _Form] = {}
        self.update(model)

    def update(self, model: Model) -> None:
        self._padding = model.rows.padding if model.rows.pads else None
        self._trims = not trimming.refusal(model)

    def admit(self, job: Job, now: float) -> tuple[Lane[Job], Work[Job]]:
        inputs = job.inputs
        signature = (job.outputs, job.priority, *map(form_of, inputs))
        form = self._forms.get(signature) or self._learn(signature, job)
        if form.rows is None:
            return self.queue.lane(job.priority, job.priority or math.inf, divisible=False), Work(job, 1, now)
        padding = form.length and self._padding
        length = padding and merging.is_paddable(padding, inputs[form.mask_input]) and form.length
        key = form.padded_key if length else form.lane_key
        if form.shared_inputs:
            key = key, _digest(inputs, form.shared_inputs)
        lane = self.queue.lanes.get(key) or self.queue.lane(key, job.priority or math.inf, True, bool(length))
        work = Work(job, form.rows, now, length or 1, 0, 1 if job.alone else MAX_ROWS)
        if length and self._trims and form.may_trim and not merging.is_all_ones(inputs[form.mask_input]):
            work.row_lengths = sorted(self.row_lengths(job).tolist(), reverse=True)
            work.length = work.row_lengths[0]
        return lane, work

    def row_lengths(self, job: Job) -> Array:
        """The length at which each row of a trimmed job runs."""
        padding = self.plan.padding
        assert padding is not None
        mask = next(each for each in job.inputs if each.name == padding.mask)
        lengths = trimming.real_lengths(self.plan, padding, mask.array())
        sent = mask.shape[padding.input_axes[mask.name]]
        return trimming.coarsened(lengths, sent) if self._is_on_accelerator else lengths

    def _learn(self, signature: Hashable, job: Job) -> _Form:
        axes = self.plan.input_axes
        length_axes = self.plan.padding.input_axes if self.plan.padding else {}

        def key(ignored: dict[str, int]) -> Hashable:
            sizes = [
                (
                    name,
                    [size for at, size in enumerate(shape) if at not in (axes.get(name), ignored.get(name))],
                )
                for name, shape in shapes.items()
            ]
            # The key is a string because Python caches a string's hash.
            return repr((job.outputs, job.priority, bool(ignored), sizes))

        if len(self._forms) >= _KNOWN_FORMS:
            self._forms.clear()
        shapes = {each.name: each.shape for each in job.inputs}
        shared = tuple(index for index, name in enumerate(shapes) if axes.get(name) is None)
        rows, length, mask_input = merging.count_rows(self.plan, shapes), None, 0
        # A request whose lists differ in length is not padded, and merges with others of its shapes.
        if (padding := self.plan.padding) and (length := merging.common_length(padding, shapes)):
            mask_input = list(shapes).index(padding.mask)
        may_trim = padding is not None and padding.output_axes.keys().isdisjoint(
            job.outputs or self.plan.output_axes
        )
        form = _Form(rows, key({}), key(length_axes), shared, length or 0, mask_input, may_trim)
        self._forms[signature] = form
        return form


def _digest(inputs: list[Tensor], places: tuple[int, ...]) -> bytes:
    return b"".join([hashlib.blake2b(inputs[place].data).digest() for place in places])
