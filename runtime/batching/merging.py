"""Joins the tensors of several requests into one run's inputs, and parts its outputs again."""

from collections.abc import Mapping, Sequence

import numpy as np

from opserve.runtime.core.errors import InvalidError
from opserve.runtime.core.rows import MAX_PADDED_LENGTH, PadPlan, RowPlan
from opserve.runtime.core.tensors import DTYPES, Array, Shape, Tensor

_NO_PADDING = PadPlan("", {}, {})
_ONES = {datatype: np.ones(1, dtype).tobytes() for datatype, dtype in DTYPES.items() if datatype != "BYTES"}
# Copying small tensors twice costs less than making an array of each.
_JOINED_BELOW_BYTES = 8192


class UnsplittableError(InvalidError):
    """An output does not have one row for each row that went in."""


def count_rows(plan: RowPlan, shapes: Mapping[str, Shape]) -> int | None:
    """A request's rows; None where its inputs do not agree on a number, so that it must run as it is."""
    if plan.same_length and len({shapes.get(name, ())[1:2] for name in plan.same_length}) > 1:
        return None
    counts = set()
    for name, shape in shapes.items():
        axis = plan.input_axes.get(name, len(shape))
        if axis is not None:
            # Empty rows cost nothing to send, so there could be a trillion of them to split.
            counts.add(shape[axis] if axis < len(shape) and 0 not in shape else 0)
    return counts.pop() or None if len(counts) == 1 else None


def is_all_ones(mask: Tensor) -> bool:
    one = _ONES.get(mask.datatype, b"")
    return bool(len(mask.data) and one and mask.data == one * (len(mask.data) // len(one)))


def is_paddable(padding: PadPlan, mask: Tensor) -> bool:
    """Whether each row of a request's mask is ones and then zeros. Other masks are never padded."""
    if is_all_ones(mask):
        return True
    if padding.needs_full_mask:
        return False
    values = mask.array().swapaxes(padding.input_axes[padding.mask], -1)
    ones = values == 1
    return bool(
        ones.size
        and ones[..., 0].all()
        and (ones | (values == 0)).all()
        and (ones[..., 1:] <= ones[..., :-1]).all()
    )


def common_length(padding: PadPlan, shapes: Mapping[str, Shape]) -> int | None:
    """A request's length, if all its inputs agree on one and the proof of padding covers it."""
    lengths = {
        shapes[name][axis] if axis < len(shapes.get(name, ())) else None
        for name, axis in padding.input_axes.items()
    }
    length = lengths.pop()
    return length if length and not lengths and length <= MAX_PADDED_LENGTH else None


def take_rows(plan: RowPlan, arrays: Mapping[str, Array], start: int, rows: int) -> list[Tensor]:
    return [
        Tensor.of(name, array if (axis := plan.input_axes[name]) is None else span(array, axis, start, rows))
        for name, array in arrays.items()
    ]


def join_rows(plan: RowPlan, parts: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    """One request's outputs, from those of its consecutive pieces."""
    joined = []
    for column in zip(*parts, strict=True):
        axis = plan.output_axes.get(column[0].name)
        joined.append(
            column[0]
            if axis is None
            else Tensor.of(column[0].name, np.concatenate([each.array() for each in column], axis))
        )
    return joined


def merged_shapes(
    plan: RowPlan, requests: Sequence[Sequence[Tensor]], length: int | None, filled_to: int
) -> dict[str, Shape]:
    length_axes = (plan.padding if length and plan.padding else _NO_PADDING).input_axes
    shapes, rows = {}, 0
    for index, first in enumerate(requests[0]):
        shape = list(first.shape)
        if (axis := plan.input_axes[first.name]) is not None:
            shape[axis] = rows = rows or max(filled_to, sum([each[index].shape[axis] for each in requests]))
        if length and first.name in length_axes:
            shape[length_axes[first.name]] = length
        shapes[first.name] = tuple(shape)
    return shapes


def merge(
    plan: RowPlan, requests: Sequence[Sequence[Tensor]], length: int | None = None, filled_to: int = 0
) -> dict[str, Array]:
    """The inputs of one run. Each request lists the same inputs in the same order.

    With `length`, shorter requests are padded with zeros or empty strings. Up to `filled_to` rows, the last
    row is repeated: unlike zeros, it is known to be valid.
    """
    shapes = merged_shapes(plan, requests, length, filled_to)
    feeds = {each.name: np.empty(shapes[each.name], DTYPES[each.datatype]) for each in requests[0]}
    merge_into(feeds, plan, requests, length)
    return feeds


def merge_into(
    feeds: Mapping[str, Array], plan: RowPlan, requests: Sequence[Sequence[Tensor]], length: int | None
) -> None:
    """Fills arrays of the `merged_shapes`."""
    length_axes = (plan.padding if length and plan.padding else _NO_PADDING).input_axes
    for column in zip(*requests, strict=True):
        name = column[0].name
        merged, axis = feeds[name], plan.input_axes[name]
        if axis is None:
            merged[...] = column[0].array()
            continue
        rows = sum([each.shape[axis] for each in column])
        real = span(merged, axis, 0, rows)
        if name in length_axes:
            _copy_padded(real, column, axis, length_axes[name])
        elif axis == 0 and merged.dtype.kind != "O" and len(column[0].data) < _JOINED_BELOW_BYTES:
            real[...] = np.ndarray(real.shape, real.dtype, b"".join([each.data for each in column]))
        else:
            np.concatenate([each.array() for each in column], axis, real)
        if merged.shape[axis] > rows:
            span(merged, axis, rows, merged.shape[axis] - rows)[...] = span(real, axis, rows - 1, 1)


def split(
    plan: RowPlan,
    outputs: Mapping[str, Array],
    rows: Sequence[int],
    lengths: Sequence[int] | None = None,
    filled_to: int = 0,
) -> list[list[Tensor]]:
    """Each request's outputs: the reverse of `merge`."""
    length_axes = (plan.padding if lengths and plan.padding else _NO_PADDING).output_axes
    total = max(sum(rows), filled_to)
    replies: list[list[Tensor]] = [[] for _ in rows]
    for name, array in outputs.items():
        axis = plan.output_axes.get(name, array.ndim)
        if axis is None:
            shared = Tensor.of(name, array)
            for reply in replies:
                reply.append(shared)
            continue
        if axis >= array.ndim or array.shape[axis] != total:
            raise UnsplittableError(
                f"output '{name}' had shape {list(array.shape)} for {total} rows, so replies cannot be split"
            )
        length_axis = length_axes.get(name)
        if (
            axis == 0
            and array.dtype.kind != "O"
            and (length_axis is None or (length_axis == 1 and max(rows) == 1))
        ):
            _slice_bytes(Tensor.of(name, array), rows, lengths if length_axis else None, replies)
            continue
        start = 0
        for index, count in enumerate(rows):
            part = span(array, axis, start, count)
            if lengths and name in length_axes:
                part = span(part, length_axes[name], 0, lengths[index])
            replies[index].append(Tensor.of(name, part))
            start += count
    return replies


def _slice_bytes(
    whole: Tensor, rows: Sequence[int], lengths: Sequence[int] | None, replies: list[list[Tensor]]
) -> None:
    """The usual split, in which each request's part is one stretch of memory."""
    name, datatype, data, rest = whole.name, whole.datatype, whole.data, whole.shape[1:]
    row_bytes, one_row, start = len(data) // whole.shape[0], (1, *rest), 0
    if lengths:
        for reply, length in zip(replies, lengths, strict=True):
            kept = min(length, rest[0])
            reply.append(
                Tensor(
                    name,
                    datatype,
                    (1, kept, *rest[1:]),
                    data[start : start + row_bytes * kept // (rest[0] or 1)],
                )
            )
            start += row_bytes
        return
    for reply, count in zip(replies, rows, strict=True):
        end = start + count * row_bytes
        reply.append(Tensor(name, datatype, one_row if count == 1 else (count, *rest), data[start:end]))
        start = end


def span(array: Array, axis: int, start: int, count: int) -> Array:
    return array[(*[slice(None)] * axis, slice(start, start + count))]


def _copy_padded(merged: Array, column: Sequence[Tensor], axis: int, length_axis: int) -> None:
    is_text = merged.dtype.kind == "O"
    merged[...] = "" if is_text else 0
    if (axis, length_axis) == (0, 1) and not is_text:
        lengths = np.repeat([each.shape[1] for each in column], [each.shape[0] for each in column])
        values = np.frombuffer(b"".join([each.data for each in column]), merged.dtype)
        merged[np.arange(merged.shape[1]) < lengths[:, None]] = values.reshape(
            lengths.sum(), *merged.shape[2:]
        )
        return
    start = 0
    for each in column:
        rows = span(merged, axis, start, each.shape[axis])
        span(rows, length_axis, 0, each.shape[length_axis])[...] = each.array()
        start += each.shape[axis]
