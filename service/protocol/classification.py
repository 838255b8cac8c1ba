"""Triton's classification extension: an output's top classes, as strings."""

import math
from collections.abc import Mapping

import numpy as np

from runtime.errors import InvalidError
from runtime.models.binding import Binder
from runtime.tensors import FLOATS, Tensor, pack_strings


def classify(binder: Binder, outputs: list[Tensor], counts: Mapping[str, int]) -> list[Tensor]:
    return [
        top_classes(
            each, counts[each.name], binder.labels_of(each.name), binder.model.has_batch_axis_first(each)
        )
        if each.name in counts
        else each
        for each in outputs
    ]


def top_classes(tensor: Tensor, count: int, labels: tuple[str, ...], batched: bool) -> Tensor:
    if tensor.datatype in ("BYTES", "BOOL"):
        raise InvalidError(f"output '{tensor.name}' is {tensor.datatype}; classification needs numbers")
    rows = tensor.shape[:1] if batched else ()
    scores = tensor.array().reshape(math.prod(rows), math.prod(tensor.shape[len(rows) :]))
    is_float = tensor.datatype in FLOATS
    if is_float:
        scores = scores.astype(np.float64)
    # Inverting the bits reverses the order of integers, and unlike negation cannot overflow.
    best = np.argsort(-scores if is_float else ~scores, axis=1, kind="stable")[
        :, : min(count, scores.shape[1])
    ]
    values = np.take_along_axis(scores, best, axis=1)
    texts = [
        ":".join(
            [f"{value:.6f}" if is_float else str(value), str(index), *filter(None, labels[index : index + 1])]
        ).encode()
        for value, index in zip(values.ravel().tolist(), best.ravel().tolist(), strict=True)
    ]
    return Tensor(tensor.name, "BYTES", (*rows, best.shape[1]), pack_strings(texts))
