"""A request that runs in several pieces: cuts its inputs, and puts its outputs together again."""

from collections.abc import Sequence

import numpy as np

from opserve.runtime.batching import merging
from opserve.runtime.core.rows import RowPlan
from opserve.runtime.core.tensors import Array, Tensor


class Pieces:
    """With `order`, rows run in that order, and a piece's `start` is a place in it."""

    def __init__(self, plan: RowPlan, inputs: Sequence[Tensor], order: Array | None = None) -> None:
        self.rows = merging.count_rows(plan, {each.name: each.shape for each in inputs}) or 0
        # When the first piece's run began, and how long all the runs have taken.
        self.started = self.seconds = 0.0
        self._plan, self._order = plan, order
        self._arrays = {each.name: each.array() for each in inputs}
        self._outputs: dict[int, Sequence[Tensor]] = {}
        self._done_rows = 0

    def inputs(self, start: int, rows: int) -> list[Tensor]:
        if self._order is None:
            return merging.take_rows(self._plan, self._arrays, start, rows)
        chosen, axes = self._order[start : start + rows], self._plan.input_axes
        return [
            Tensor.of(name, array if axes[name] is None else array.take(chosen, axes[name]))
            for name, array in self._arrays.items()
        ]

    def add(self, start: int, rows: int, outputs: Sequence[Tensor]) -> list[Tensor] | None:
        """Notes one piece's outputs. With the last piece, returns those of the whole request."""
        self._outputs[start] = outputs
        self._done_rows += rows
        if self._done_rows < self.rows:
            return None
        joined = merging.join_rows(self._plan, [self._outputs[each] for each in sorted(self._outputs)])
        if self._order is None:
            return joined
        places, axes = np.argsort(self._order), self._plan.output_axes
        return [
            each
            if axes[each.name] is None
            else Tensor.of(each.name, each.array().take(places, axes[each.name]))
            for each in joined
        ]
