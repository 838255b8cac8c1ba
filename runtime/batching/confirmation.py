"""Checks the graph's proof by experiment: distinct rows must give the same answers alone and merged."""

from collections.abc import Callable, Hashable, Sequence

import msgspec
import numpy as np

from runtime.batching import merging
from runtime.batching.rows import PadPlan, RowPlan
from runtime.errors import InvalidError
from runtime.tensors import FLOATS, Array, StoredTensor, Tensor

Run = Callable[[dict[str, Array]], dict[str, Array]]
Row = list[Tensor]

# As a share of an output's largest value. Batched kernels sum in another order, which moves the last digits.
_TOLERANCES = {"FP64": 1e-6, "FP32": 1e-3, "FP16": 1e-2, "BF16": 5e-2}
TRIAL_ROWS = 4
_SHAPES = 32
_ROW_BYTES = 16 << 20


def confirm(run: Run, plan: RowPlan, rows: Sequence[Row]) -> RowPlan | None:
    """The plan as far as it holds, or None if these rows show nothing: invalid, or all answered alike."""
    rows = rows[: plan.fixed_rows]
    try:
        alone = [_run_together(run, plan, [row])[0] for row in rows]
    except merging.UnsplittableError as error:
        return RowPlan(False, str(error))
    except InvalidError:
        return None
    if not any(first_difference(alone[0], other) for other in alone[1:]):
        return None
    try:
        merged = _run_together(run, plan, rows)
    except InvalidError as error:
        return RowPlan(False, f"rows that ran alone failed when merged: {error}")
    if name := next(filter(None, map(first_difference, alone, merged)), None):
        reason = f"output '{name}' changed when distinct rows were merged in a trial run"
        return msgspec.structs.replace(plan, independent=False, reason=reason, padding=None)
    if plan.padding and not _padding_holds(run, plan, plan.padding, rows):
        return msgspec.structs.replace(plan, padding=None)
    return plan


class Sampler:
    """Keeps distinct rows of real requests until there are enough of one shape for `confirm`."""

    def __init__(self, plan: RowPlan) -> None:
        self._plan = plan
        self._rows: dict[Hashable, list[Row]] = {}
        self._skip = 0
        self._patience = 0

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
        if not grew or len(kept) < 2:
            return None
        self._patience += 1
        self._skip = min(1024, (1 << self._patience // 4) - 1) if self._patience < 64 else 1024
        return kept


def _run_together(
    run: Run, plan: RowPlan, rows: Sequence[Row], lengths: list[int] | None = None
) -> list[Row]:
    filled_to = plan.fixed_rows or 0
    outputs = run(merging.merge(plan, rows, max(lengths) if lengths else None, filled_to))
    return merging.split(plan, outputs, [1] * len(rows), lengths, filled_to)


def _padding_holds(run: Run, plan: RowPlan, padding: PadPlan, rows: Sequence[Row]) -> bool:
    full = merging.common_length(padding, {each.name: each.shape for each in rows[0]})
    masks = (each for row in rows for each in row if each.name == padding.mask)
    if not full or full < 2 or not all(merging.is_paddable(padding, mask) for mask in masks):
        return False
    lengths = [full, max(1, full // 2), full - 1, 1]
    shortened = [
        [
            Tensor.of(each.name, each.array().take(range(length), padding.input_axes[each.name]))
            if each.name in padding.input_axes
            else each
            for each in rows[index % len(rows)]
        ]
        for index, length in enumerate(lengths)
    ]
    try:
        alone = [_run_together(run, plan, [row])[0] for row in shortened]
        return not any(map(first_difference, alone, _run_together(run, plan, shortened, lengths)))
    except InvalidError:
        return False


def first_difference(expected: Row, actual: Row) -> str | None:
    """The name of the first output that differs by more than rounding."""
    for one, other in zip(expected, actual, strict=True):
        if one.shape != other.shape:
            return one.name
        if one.datatype in FLOATS:
            wanted, got = one.array().astype(np.float64), other.array().astype(np.float64)
            scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0.0)
            if not np.allclose(wanted, got, rtol=0, atol=scale * _TOLERANCES[one.datatype], equal_nan=True):
                return one.name
        elif bytes(one.data) != bytes(other.data):
            return one.name
    return None
