"""The samples of one search, and the means to run a build on them."""

import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from opserve.runtime.batching import merging, trimming
from opserve.runtime.batching.comparison import is_blank
from opserve.runtime.core import examples
from opserve.runtime.core.build import Build
from opserve.runtime.core.candidates import Subject
from opserve.runtime.core.comparison import Comparison
from opserve.runtime.core.device import Device
from opserve.runtime.core.errors import InvalidError
from opserve.runtime.core.messages import Hosting
from opserve.runtime.core.model import Model
from opserve.runtime.core.rows import RowPlan
from opserve.runtime.core.tensors import StoredTensor, Tensor, TensorSpec
from opserve.runtime.engines.engine import Engine
from opserve.runtime.engines.opening import new_engine
from opserve.runtime.graphs.int8.mixing import Arrays, Lab
from opserve.runtime.graphs.trials import as_one_run

Row = list[Tensor]

_MAX_ROWS = 512
_GENERATED_ROWS = 8
# Once the original has answered this many rows, it gets this much processor time in all for more.
_ENOUGH_ROWS, _ANSWERING_SECONDS = 32, 4.0


class Bench:
    """Splits requests into distinct rows, which go in turn to the calibration and the held-out samples.

    A request of a model whose rows are not independent counts as one row.
    """

    def __init__(
        self, subject: Subject, requests: Sequence[Sequence[Tensor]], tolerance: float, folder: Path
    ) -> None:
        self.subject, self.tolerance = subject, tolerance
        # A search may write its drafts here.
        self.folder = folder
        self._plan = subject.model.rows
        rows = self._distinct_rows(requests or self._generated())
        self.held_out, self.calibration = (rows[::2], rows[1::2]) if requests else (rows, [])

    def plan_of(self, build: Build) -> RowPlan:
        return replace(self._plan, fixed_rows=None) if build.any_batch else self._plan

    def open(self, build: Build, device: Device | None = None) -> Engine:
        model = replace(self.subject.model, rows=self.plan_of(build))
        return new_engine(Hosting(model, build), device or self.subject.device, False)

    def feeds(self, row: Row) -> Arrays:
        return as_one_run(self._plan, row)

    def expect(self, rows: Sequence[Row]) -> list[tuple[Row, Arrays]]:
        """The original's answers to as many rows as time allows. Refusals and all-NaN are left out."""
        original = self.open(self.subject.original)
        answered: list[tuple[Row, Arrays]] = []
        deadline = time.process_time() + _ANSWERING_SECONDS * self.subject.device.threads
        refusal = InvalidError("there are no samples that the model answers; send it a request or an example")
        for row in rows:
            if len(answered) >= _ENOUGH_ROWS and time.process_time() > deadline:
                break
            try:
                outputs = original.run(self.feeds(row))
            except InvalidError as error:
                refusal = error
                continue
            if not is_blank([Tensor.of(name, array) for name, array in outputs.items()]):
                answered.append((row, outputs))
        if not answered:
            raise refusal
        return answered

    def lab(self, build: Build) -> Lab:
        """The calibration samples, for a search among drafts that would be opened like `build`."""
        answered = self.expect(self.calibration)
        samples, expected = [self.feeds(row) for row, _ in answered], [outputs for _, outputs in answered]
        return Lab(build, self.subject.device, samples, expected, self.tolerance, self.folder)

    def compare(self, engine: Engine, expected: Sequence[tuple[Row, Arrays]]) -> Comparison:
        comparison = Comparison()
        for row, outputs in expected:
            comparison.add(outputs, engine.run(self.feeds(row)))
        return comparison

    def runs(self, build: Build, rows: Sequence[Row], count: int) -> list[Arrays]:
        """The runs in which `build` answers `count` rows of a middling size."""
        plan = self.plan_of(build)
        row = sorted(rows, key=lambda each: sum(len(tensor.data) for tensor in each))[len(rows) // 2]
        if not (plan.independent and _count(plan, row) == 1):
            return [self.feeds(row)]
        alike = [each for each in rows if _kind_of(plan, each) == _kind_of(plan, row)]
        chosen, step = [alike[index % len(alike)] for index in range(count)], plan.fixed_rows or count
        return [
            merging.merge(plan, chosen[start : start + step], None, step) for start in range(0, count, step)
        ]

    def _generated(self) -> list[Row]:
        """The warm-up, and generated rows of its shape. Those of other shapes are not known to run."""
        requests: list[Row] = [list(self.subject.warm_up)] if self.subject.warm_up else []
        inputs = inputs_of(self.subject.model)
        for guess in examples.guesses(inputs, self._plan, _GENERATED_ROWS if self._plan.independent else 1):
            if requests and _kind_of(self._plan, next(self._rows_of(guess))) == _kind_of(
                self._plan, next(self._rows_of(requests[0]))
            ):
                return [*requests, guess]
        return requests

    def _distinct_rows(self, requests: Sequence[Sequence[Tensor]]) -> list[Row]:
        # Each request gives a like share of the rows, so that no large one crowds out the others.
        share = max(1, _MAX_ROWS // max(1, len(requests)))
        distinct = {
            tuple((each.name, each.shape, bytes(each.data)) for each in row): row
            for request in requests
            for row in self._rows_of(request, share)
        }
        return list(distinct.values())[:_MAX_ROWS]

    def _rows_of(self, request: Sequence[Tensor], most: int = 1) -> Iterator[Row]:
        plan, count = self._plan, _count(self._plan, request)
        if not (count and plan.independent):
            yield list(request)
            return
        arrays = {each.name: each.array() for each in request}
        for index in range(0, count, -(-count // most)):
            yield [
                StoredTensor.copy(each) for each in self._trimmed(merging.take_rows(plan, arrays, index, 1))
            ]

    def _trimmed(self, row: Row) -> Row:
        """The row as a worker would run it."""
        padding = self._plan.padding
        if not padding or trimming.refusal(self.subject.model):
            return row
        mask = next(each for each in row if each.name == padding.mask)
        shapes = {each.name: each.shape for each in row}
        if not (merging.common_length(padding, shapes) and merging.is_paddable(padding, mask)):
            return row
        return trimming.trim(padding, row, int(trimming.real_lengths(self._plan, padding, mask.array())[0]))


def inputs_of(model: Model) -> tuple[TensorSpec, ...]:
    """The inputs in the shapes that the model's file takes."""
    return tuple(replace(spec, shape=spec.model_shape or spec.shape) for spec in model.inputs)


def _count(plan: RowPlan, request: Sequence[Tensor]) -> int | None:
    return merging.count_rows(plan, {each.name: each.shape for each in request})


def _kind_of(plan: RowPlan, row: Row) -> list[object]:
    """Rows of one kind can share a run without padding."""
    return [
        (each.name, each.shape, plan.input_axes.get(each.name, 0) is None and bytes(each.data))
        for each in row
    ]
