"""Triton's classification extension: an output's top classes, as strings."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from opserve.runtime.core.errors import InvalidError
from opserve.runtime.core.tensors import FLOATS, Array, Tensor, pack_strings
from opserve.runtime.serving.binding import Binder
from opserve.service.protocol.request import InferRequest


def outputs_to_compute(binder: Binder, request: InferRequest) -> tuple[str, ...]:
    """The requested outputs, and the indices of each top-k output that is to be classified."""
    outputs = request.outputs
    for name in request.classes or ():
        indices = binder.outputs[name].indices if name in binder.outputs else None
        if indices is None:
            continue
        if indices not in binder.outputs:
            raise InvalidError(
                f"output '{name}' holds only the top scores, so classification needs their indices; "
                "add those to the pipeline's outputs"
            )
        if not request.options.output_layouts.keys().isdisjoint((name, indices)):
            raise InvalidError(f"output '{name}' holds only the top scores; ask for classes or a layout")
        if indices not in outputs:
            outputs += (indices,)
    return outputs


def classify(
    binder: Binder, outputs: list[Tensor], counts: Mapping[str, int], requested: Sequence[str]
) -> list[Tensor]:
    """The `requested` outputs. Each one named in `counts` is replaced by that many top classes."""
    by_name = {each.name: each for each in outputs}

    def classes_of(tensor: Tensor) -> Tensor:
        spec = binder.outputs[tensor.name]
        indices = by_name.get(spec.indices) if spec.indices else None
        return top_classes(
            tensor, counts[tensor.name], spec.labels, binder.has_batch_axis_first(tensor), indices
        )

    return [classes_of(each) if each.name in counts else each for each in outputs if each.name in requested]


def top_classes(
    tensor: Tensor, count: int, labels: tuple[str, ...], batched: bool, indices: Tensor | None = None
) -> Tensor:
    """The `count` best scores of each row, as "score:class[:label]"."""
    values, best = ranked(tensor, count, batched, indices)
    is_float = tensor.datatype in FLOATS
    texts = [
        ":".join(
            [f"{value:.6f}" if is_float else str(value), str(index), *filter(None, labels[index : index + 1])]
        ).encode()
        for value, index in zip(values.ravel().tolist(), best.ravel().tolist(), strict=True)
    ]
    return Tensor(tensor.name, "BYTES", best.shape if batched else best.shape[1:], pack_strings(texts))


def ranked(tensor: Tensor, count: int, batched: bool, indices: Tensor | None) -> tuple[Array, Array]:
    """The `count` best scores of each row, best first, and their classes.

    A score's class is its position, or, if `indices` is given, the index at that position.
    """
    if tensor.datatype in ("BYTES", "BOOL"):
        raise InvalidError(f"output '{tensor.name}' is {tensor.datatype}; classification needs numbers")
    rows = tensor.shape[:1] if batched else ()
    scores = tensor.array().reshape(math.prod(rows), math.prod(tensor.shape[len(rows) :]))
    is_float = tensor.datatype in FLOATS
    if is_float:
        scores = scores.astype(np.float64)
    # Inverting the bits reverses the order of integers, and unlike negation cannot overflow.
    order = np.argsort(-scores if is_float else ~scores, axis=1, kind="stable")
    best = order[:, : min(count, scores.shape[1])]
    values = np.take_along_axis(scores, best, axis=1)
    if indices is not None:
        best = np.take_along_axis(indices.array().reshape(scores.shape), best, axis=1)
    return values, best
