"""Picks the rows for a trial out of requests."""

from collections.abc import Hashable, Sequence

from opserve.runtime.batching import merging
from opserve.runtime.batching.trial import TRIAL_ROWS, Row
from opserve.runtime.core.rows import RowPlan
from opserve.runtime.core.tensors import StoredTensor, Tensor

_SHAPES = 32
_ROW_BYTES = 16 << 20


class Sampler:
    """Keeps distinct rows of real requests until there are enough of one shape for a trial."""

    def __init__(self, plan: RowPlan) -> None:
        self._plan = plan
        self._rows: dict[Hashable, list[Row]] = {}
        self._skip = 0
        self._patience = 0
        self._is_owed = False

    def ask_again(self) -> None:
        """The last trial was cut short, so its rows are worth another even if no new ones come."""
        self._is_owed = True

    def offer(self, inputs: Sequence[Tensor]) -> list[Row] | None:
        """Rows worth a trial, once there are some. Each trial makes the next one wait longer."""
        if self._skip:
            self._skip -= 1
            return None
        count = merging.count_rows(self._plan, {each.name: each.shape for each in inputs})
        if not count or sum(len(each.data) for each in inputs) > count * _ROW_BYTES:
            return None
        arrays = {each.name: each.array() for each in inputs}
        kept: list[Row] = []
        grew = False
        for index in range(0, count, max(1, count // TRIAL_ROWS)):
            row: Row = [StoredTensor.copy(each) for each in merging.take_rows(self._plan, arrays, index, 1)]
            kind = tuple(
                each.data if self._plan.input_axes[each.name] is None else each.shape for each in row
            )
            if kind not in self._rows and len(self._rows) >= _SHAPES:
                del self._rows[next(iter(self._rows))]
            kept = self._rows.setdefault(kind, [])
            if row not in kept:
                kept[:] = [row, *kept[: TRIAL_ROWS - 1]]
                grew = True
        if not (grew or self._is_owed) or len(kept) < 2:
            return None
        self._is_owed = False
        self._patience += 1
        self._skip = min(1024, (1 << self._patience // 4) - 1) if self._patience < 64 else 1024
        return list(kept)
