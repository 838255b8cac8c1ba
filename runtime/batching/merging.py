"""Joins the tensors of several requests into one run's inputs, and parts its outputs again."""

from collections.abc import Mapping, Sequence

import numpy as np

from runtime.batching.rows import PadPlan, RowPlan
from runtime.errors import InvalidError
from runtime.tensors import DTYPES, Array, Shape, Tensor

_NO_PADDING = PadPlan("", {}, {})


class UnsplittableError(InvalidError):
    """An output does not have one row for each row that went in."""


def count_rows(plan: RowPlan, shapes: Mapping[str, Shape]) -> int | None:
    """A request's rows; None where its inputs do not agree on a number, so that it must run as it is."""
    counts = set()
    for name, shape in shapes.items():
        axis = plan.input_axes.get(name, len(shape))
        if axis is not None:
            counts.add(shape[axis] if axis < len(shape) else 0)
    return counts.pop() or None if len(counts) == 1 else None


def paddable_length(padding: PadPlan, inputs: Sequence[Tensor]) -> int | None:
    """A request's length, if each row of its mask is ones and then zeros; other masks are never padded."""
    lengths = {
        each.shape[padding.input_axes[each.name]] for each in inputs if each.name in padding.input_axes
    }
    mask = next((each for each in inputs if each.name == padding.mask), None)
    if mask is None or len(lengths) != 1 or not (length := lengths.pop()):
        return None
    values = mask.array().swapaxes(padding.input_axes[padding.mask], -1)
    ones = values == 1
    if ones.all():
        return length
    well_formed = (
        ones[..., 0].all() and (ones | (values == 0)).all() and (ones[..., 1:] <= ones[..., :-1]).all()
    )
    return length if well_formed else None


def take_rows(plan: RowPlan, arrays: Mapping[str, Array], start: int, rows: int) -> list[Tensor]:
    return [
        Tensor.of(name, array if (axis := plan.input_axes[name]) is None else _span(array, axis, start, rows))
        for name, array in arrays.items()
    ]


def join_rows(plan: RowPlan, parts: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    """One request's outputs, from those of its consecutive pieces."""
    joined = []
    for column in zip(*parts, strict=True):
        axis = plan.output_axes.get(column[0].name)
        joined.append(column[0] if axis is None else Tensor.of(column[0].name, _concatenate(column, axis)))
    return joined


def merge(
    plan: RowPlan, requests: Sequence[Sequence[Tensor]], length: int | None = None, filled_to: int = 0
) -> dict[str, Array]:
    """The inputs of one run. Each request lists the same inputs in the same order.

    With `length`, shorter requests are padded with zeros. Up to `filled_to` rows, the last row is repeated:
    unlike zeros, it is known to be valid.
    """
    length_axes = (plan.padding if length and plan.padding else _NO_PADDING).input_axes
    feeds = {}
    for column in zip(*requests, strict=True):
        name = column[0].name
        axis = plan.input_axes[name]
        if axis is None:
            feeds[name] = column[0].array()
            continue
        if length and name in length_axes:
            array = _concatenate_padded(column, axis, length_axes[name], length)
        else:
            array = _concatenate(column, axis)
        if (missing := filled_to - array.shape[axis]) > 0:
            array = np.concatenate([array, np.take(array, [-1] * missing, axis)], axis)
        feeds[name] = array
    return feeds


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
        start = 0
        if axis == 0 and name not in length_axes and array.dtype.kind != "O":
            whole = Tensor.of(name, array)
            datatype, data, rest = whole.datatype, whole.data, array.shape[1:]
            row_bytes, one_row = len(data) // total, (1, *rest)
            for reply, count in zip(replies, rows, strict=True):
                end = start + count * row_bytes
                reply.append(
                    Tensor(name, datatype, one_row if count == 1 else (count, *rest), data[start:end])
                )
                start = end
            continue
        for index, count in enumerate(rows):
            part = _span(array, axis, start, count)
            if lengths and name in length_axes:
                part = _span(part, length_axes[name], 0, lengths[index])
            replies[index].append(Tensor.of(name, part))
            start += count
    return replies


def _span(array: Array, axis: int, start: int, count: int) -> Array:
    return array[(*[slice(None)] * axis, slice(start, start + count))]


def _concatenate(column: Sequence[Tensor], axis: int) -> Array:
    first = column[0]
    if len(column) == 1:
        return first.array()
    if axis or first.datatype == "BYTES":
        return np.concatenate([each.array() for each in column], axis)
    shape = (sum([each.shape[0] for each in column]), *first.shape[1:])
    return np.ndarray(shape, DTYPES[first.datatype], b"".join([each.data for each in column]))


def _concatenate_padded(column: Sequence[Tensor], axis: int, length_axis: int, length: int) -> Array:
    shape = list(column[0].shape)
    shape[axis], shape[length_axis] = sum(each.shape[axis] for each in column), length
    merged, start = np.zeros(shape, DTYPES[column[0].datatype]), 0
    for each in column:
        rows = _span(merged, axis, start, each.shape[axis])
        _span(rows, length_axis, 0, each.shape[length_axis])[...] = each.array()
        start += each.shape[axis]
    return merged
