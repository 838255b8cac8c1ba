"""Writes the reply to a `:predict` request, with one prediction for each instance."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import msgspec
import numpy as np

from opserve.runtime.core.errors import InvalidError
from opserve.runtime.core.tensors import Array, Tensor
from opserve.service.protocol.classification import ranked
from opserve.service.protocol.writing import write_nested

_ELEMENTS_AT_ONCE = 1 << 14


def write_outputs(outputs: Sequence[Tensor], count: int, row_axes: Mapping[str, int | None]) -> bytes:
    """A prediction is the instance's row of the only output, or an object with its row of each."""
    arrays = [_by_instance(each, count, row_axes.get(each.name, 0)) for each in outputs]
    if len(arrays) == 1:
        return b'{"predictions":%b}' % write_nested(arrays[0])
    keys = [msgspec.json.encode(each.name).replace(b"%", b"%%") for each in outputs]
    template = b"{%b}" % b",".join(key + b":%b" for key in keys)
    return _reply(template % rows for rows in zip(*map(_rows, arrays), strict=True))


def _rows(array: Array) -> Iterator[bytes]:
    """The JSON of each row."""
    if array.dtype.hasobject or not array.size:
        yield from (msgspec.json.encode(row) for row in array.tolist())
        return
    closing, opening = b"]" * (array.ndim - 1), b"[" * (array.ndim - 1)
    step = 1 + _ELEMENTS_AT_ONCE // array[0].size
    for start in range(0, len(array), step):
        text = write_nested(array[start : start + step])[1:-1]
        yield from text.replace(b"%b,%b" % (closing, opening), b"%b\n%b" % (closing, opening)).split(b"\n")


def write_classes(
    scores: Tensor, indices: Tensor | None, labels: Sequence[str], count: int, top_k: int
) -> bytes:
    """A prediction is a list of labels with their scores. A class without a label is named by its number."""
    if scores.shape[:1] != (count,) or sum(size != 1 for size in scores.shape[1:]) > 1:
        raise InvalidError(
            f"top_k needs one list of scores for each instance, but output '{scores.name}' "
            f"has shape {list(scores.shape)}"
        )

    def entry(score: float, index: int) -> dict[str, object]:
        return {"label": (0 <= index < len(labels) and labels[index]) or str(index), "score": score}

    values, classes = ranked(scores, top_k, True, indices)
    return _reply(
        msgspec.json.encode(list(map(entry, best.tolist(), their_classes.tolist())))
        for best, their_classes in zip(values, classes, strict=True)
    )


def _reply(predictions: Iterable[bytes]) -> bytes:
    return b'{"predictions":[%b]}' % b",".join(predictions)


def _by_instance(output: Tensor, count: int, axis: int | None) -> Array:
    """The output with one entry for each instance along its first axis."""
    array = output.array()
    if axis is not None and array.shape[axis : axis + 1] == (count,):
        return np.ascontiguousarray(np.moveaxis(array, axis, 0))
    if count == 1:
        return array[np.newaxis]
    raise InvalidError(
        f"output '{output.name}' has shape {list(output.shape)}, which has no row for each of the "
        f"{count} instances; send one instance in each request"
    )
