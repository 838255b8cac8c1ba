"""Runs one request as several jobs, for rows that differ in shape, and joins the answers in order."""

import functools
from collections.abc import Callable, Sequence

import msgspec
import numpy as np

from opserve.runtime.core.errors import InvalidError, OpserveError
from opserve.runtime.core.request import Answer, Cancellable, Done
from opserve.runtime.core.tensors import DTYPES, Array, Tensor

# Starts a job, and returns it with its number of rows.
Submit = Callable[[list[Tensor], Done], tuple[Cancellable, int]]


class Part(msgspec.Struct):
    """Rows of one shape. `places` has the position of each of them in the request."""

    places: list[int]
    inputs: list[Tensor]


class Gathering:
    """The jobs of one request. The first failure cancels the others.

    Each output must have one entry for each row on its first axis, of the same shape in every part.
    """

    def __init__(self, parts: Sequence[Part], submit: Submit, done: Done) -> None:
        self.rows = sum(len(part.places) for part in parts)
        self._done: Done | None = done
        self._missing_rows = self.rows
        self._jobs: list[Cancellable] = []
        self._outputs: dict[str, Array] = {}
        self._answer = Answer([], queue_seconds=float("inf"))
        try:
            for part in parts:
                self._jobs.append(submit(part.inputs, functools.partial(self._collect, part.places))[0])
        except BaseException:
            self.cancel()
            raise

    def cancel(self) -> None:
        jobs, self._jobs, self._done = self._jobs, [], None
        for job in jobs:
            job.cancel()

    def _collect(self, places: list[int], result: Answer | OpserveError) -> None:
        if (done := self._done) is None:
            return
        if failure := self._keep(places, result) if isinstance(result, Answer) else result:
            self.cancel()
            done(failure)
        elif not self._missing_rows:
            self._jobs, self._done = [], None
            self._answer.outputs = [Tensor.of(name, array) for name, array in self._outputs.items()]
            done(self._answer)

    def _keep(self, places: list[int], result: Answer) -> OpserveError | None:
        for each in result.outputs:
            if each.name not in self._outputs:
                self._outputs[each.name] = np.empty((self.rows, *each.shape[1:]), DTYPES[each.datatype])
            whole = self._outputs[each.name]
            if each.shape != (len(places), *whole.shape[1:]):
                return InvalidError(f"output '{each.name}' does not have entries of one shape for all rows")
            whole[places] = each.array()
        self._missing_rows -= len(places)
        # Jobs may share a run, so their times cannot be added. The request runs from its first job's start
        # to its last job's end.
        answer, ended = self._answer, result.queue_seconds + result.run_seconds
        answer.queue_seconds = min(answer.queue_seconds, result.queue_seconds)
        answer.run_seconds = max(answer.run_seconds, ended - answer.queue_seconds)
        return None
