"""Checks the graph's proof by experiment: rows must give the same answers alone, merged and padded."""

import re
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import TypeAlias, TypeVar

import numpy as np
from msgspec.structs import replace

from opserve.runtime.batching import merging
from opserve.runtime.batching.comparison import are_distinct, first_difference, is_blank
from opserve.runtime.core.errors import InvalidError, UnavailableError
from opserve.runtime.core.rows import PadPlan, RowPlan
from opserve.runtime.core.tensors import DTYPES, FLOATS, Array, Tensor

T = TypeVar("T")
Row = list[Tensor]
Run = Callable[[dict[str, Array]], dict[str, Array]]
# Yields the inputs of each run that it needs, and is sent the outputs or thrown the error.
Runs: TypeAlias = Generator[dict[str, Array], dict[str, Array], T]

TRIAL_ROWS = 3
_NO_MEMORY = re.compile("memory|alloc", re.IGNORECASE)


def confirm(run: Run, plan: RowPlan, rows: Sequence[Row]) -> RowPlan | None:
    """Makes all the runs of a `trial` at once, and returns its verdict."""
    runs = trial(plan, rows)
    try:
        feeds = next(runs)
        while True:
            try:
                outputs = run(feeds)
            except InvalidError as error:
                feeds = runs.throw(error)
            else:
                feeds = runs.send(outputs)
    except StopIteration as end:
        verdict: RowPlan | None = end.value
        return verdict


def trial(plan: RowPlan, rows: Sequence[Row], merges: bool = False) -> Runs[RowPlan | None]:
    """The plan as far as it holds, or None if these rows show nothing: invalid, NaN, or answered alike.

    `merges` says that an earlier trial has left only the padding open. Only an InvalidError counts as the
    model's own. Any other error, such as a time-out, passes through and decides nothing.
    """
    verdict = plan if merges else (yield from _try_merging(plan, rows[: plan.fixed_rows]))
    if verdict and verdict.padding and not verdict.pads:
        return (yield from _try_padding(verdict, verdict.padding, rows))
    return verdict


def _try_merging(plan: RowPlan, rows: Sequence[Row]) -> Runs[RowPlan | None]:
    try:
        rows, alone = yield from _telling(plan, rows)
    except merging.UnsplittableError as error:
        return RowPlan(False, str(error))
    if not any(are_distinct(alone[0], other) for other in alone[1:]):
        return None
    try:
        merged = yield from _run(plan, rows)
    except InvalidError as error:
        return RowPlan(False, f"rows that ran alone failed when merged: {error}")
    if name := _changed(alone, merged):
        reason = f"output '{name}' changed when distinct rows were merged in a trial run"
    elif name := (yield from _try_hostile_neighbours(plan, rows, alone)):
        reason = f"output '{name}' changed in a trial run beside a row of NaN, infinite or huge values"
    else:
        return plan
    return replace(plan, independent=False, reason=reason, padding=None)


def _try_hostile_neighbours(plan: RowPlan, rows: Sequence[Row], alone: Sequence[Row]) -> Runs[str | None]:
    """The output that a hostile row changes for its neighbours, if any. The model may refuse such rows."""
    nan, huge, infinite = hostile = list(_hostile_rows(plan, rows[0]))
    if nan == rows[0]:
        return None
    # A number stands for that one of the ordinary rows.
    together: list[list[Row | int]] = [[nan, 0, huge, 1, infinite]]
    apart: list[list[Row | int]] = [[row, 0] for row in hostile]
    apart += [[1, row] for row in hostile]
    fits = (plan.fixed_rows or len(together[0])) >= len(together[0])
    for batch in together + apart if fits else apart:
        try:
            answers = yield from _run(plan, [rows[each] if isinstance(each, int) else each for each in batch])
        except InvalidError:
            continue
        for each, answer in zip(batch, answers, strict=True):
            if isinstance(each, int) and (name := first_difference(alone[each], answer)):
                return name
        if batch is together[0]:
            break
    return None


def _hostile_rows(plan: RowPlan, row: Row) -> Iterator[Row]:
    """The row with its floats made NaN, huge and infinite. Wild integers would only be refused."""
    for size in (np.nan, None, np.inf):
        yield [
            _with_magnitude(each, size)
            if each.datatype in FLOATS and plan.input_axes[each.name] is not None
            else each
            for each in row
        ]


def _with_magnitude(tensor: Tensor, size: float | None) -> Tensor:
    """The signs stay. A `size` of None is the largest of the tensor's type."""
    dtype = DTYPES[tensor.datatype]
    size = size or float(np.nextafter(dtype.type(np.inf), dtype.type(0)))
    return Tensor.of(tensor.name, np.where(np.signbit(tensor.array()), -size, size).astype(dtype))


def _try_padding(plan: RowPlan, padding: PadPlan, rows: Sequence[Row]) -> Runs[RowPlan]:
    """Confirms or withdraws the padding, or leaves it open if these rows cannot tell."""
    full = merging.common_length(padding, {each.name: each.shape for each in rows[0]}) or 0
    if full < 2:
        return plan
    cuts = [
        (rows[index % len(rows)], cut) for index, cut in enumerate(dict.fromkeys((full - 1, full // 2, 1)))
    ]
    # Each row as it is padded, its length, and its answer alone.
    batch: list[Row] = []
    lengths, alone = [], []
    try:
        for row, length in ((rows[-1], full), *cuts):
            short, answers = yield from _telling(plan, [_cut(padding, row, length)])
            # Trimming relies on more than padding does, so one row keeps its own values under the mask.
            is_kept = len(batch) == 1 and not padding.trim_refusal
            batch += [_cut(padding, row, full, length) if is_kept else each for each in short]
            lengths += [length] * len(short)
            alone += answers
        # Without a row of the full length, a failure could be due to that length rather than to padding.
        if len(batch) < 2 or lengths[0] != full:
            return plan
        padded = yield from _run(plan, batch, lengths)
    except InvalidError as error:
        return replace(plan, padding=None, padding_refusal=f"rows that ran alone failed when padded: {error}")
    if name := _changed(alone, padded):
        reason = f"output '{name}' changed when rows were padded in a trial run"
        return replace(plan, padding=None, padding_refusal=reason)
    return replace(plan, padding=replace(padding, confirmed=True))


def _cut(padding: PadPlan, row: Row, length: int, ones: int | None = None) -> Row:
    """The row's first positions, under a mask that starts with `ones` ones, or is all ones."""
    cut = []
    for each in row:
        if each.name in padding.input_axes:
            array = each.array().take(range(length), padding.input_axes[each.name])
            if each.name == padding.mask:
                array = (np.arange(length)[None] < (ones or length)).astype(array.dtype)
            each = Tensor.of(each.name, array)
        cut.append(each)
    return cut


def _telling(plan: RowPlan, rows: Sequence[Row]) -> Runs[tuple[list[Row], list[Row]]]:
    """Runs each row alone. Returns those whose answers are worth comparing, and the answers."""
    kept, answers = [], []
    for row in rows:
        try:
            (answer,) = yield from _run(plan, [row])
        except merging.UnsplittableError:
            raise
        except InvalidError:
            continue
        if not is_blank(answer):
            kept.append(row)
            answers.append(answer)
    return kept, answers


def _run(plan: RowPlan, rows: Sequence[Row], lengths: list[int] | None = None) -> Runs[list[Row]]:
    filled_to = plan.fixed_rows or 0
    try:
        outputs = yield merging.merge(plan, rows, max(lengths) if lengths else None, filled_to)
    except InvalidError as error:
        # The engine reports a lack of memory like bad input, but that depends on what else is running.
        if _NO_MEMORY.search(str(error).rpartition("Status Message:")[2]):
            raise UnavailableError(str(error)) from None
        raise
    return merging.split(plan, outputs, [1] * len(rows), lengths, filled_to)


def _changed(expected: Sequence[Row], actual: Sequence[Row]) -> str | None:
    return next(filter(None, map(first_difference, expected, actual)), None)
