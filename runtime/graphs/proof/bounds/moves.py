"""Bounds of ops that make, move or pick elements."""

import itertools
from dataclasses import replace

import numpy as np

from opserve.runtime.graphs.proof import spans
from opserve.runtime.graphs.proof.balls import longest_row
from opserve.runtime.graphs.proof.bounds.estimates import (
    bounded,
    count,
    estimate,
    head_length,
    length,
    of_weight,
)
from opserve.runtime.graphs.proof.facts import Bounds, Edge, Norm, TensorFact, volume
from opserve.runtime.graphs.proof.spans import ANY, ZERO, Span
from opserve.runtime.graphs.proof.step import NodeVisit


def _elements(step: NodeVisit) -> Bounds:
    source = step.peek(0).bounds
    return Bounds(source.dtype, source.span)


@estimate("Constant ConstantOfShape")
def constant(step: NodeVisit, outputs: list[TensorFact]) -> list[Bounds]:
    if (value := step.attr("value")) is None:
        return [Bounds(np.dtype(np.float32), ZERO)] if step.op == "ConstantOfShape" else []
    bounds = of_weight(value, step.goal.model)
    return [bounds if step.op == "Constant" else replace(bounds, weight=None)]


@estimate("Range")
def range_of(step: NodeVisit, outputs: list[TensorFact]) -> list[TensorFact]:
    (axis,), start, delta = outputs[0].shape, step.peek(0).bounds, step.peek(2).bounds.span
    steps = spans.multiply(Span(0, count(step, axis)), delta)
    bounds = bounded(spans.add(start.span, steps), start.dtype)
    if axis.followed:
        axis = replace(axis, edge=Edge(start.span, bounds.span))
    return [replace(outputs[0], axes=(axis,), bounds=bounds)]


@estimate("ArgMax ArgMin")
def index_of(step: NodeVisit, outputs: list[TensorFact]) -> list[Bounds]:
    return [bounded(ANY, np.dtype(np.int64))]


@estimate("Tile GatherND GatherElements TopK")
def pick(step: NodeVisit, outputs: list[TensorFact]) -> list[Bounds]:
    return [_elements(step)]


@estimate("Concat ScatterND ScatterElements OneHot")
def join(step: NodeVisit, outputs: list[TensorFact]) -> list[Bounds]:
    places = {"Concat": range(len(step.inputs)), "OneHot": (2,)}.get(step.op, (0, 2))
    parts = [step.peek(index).bounds for index in places]
    span = spans.hull(*(part.span for part in parts)) if step.attr("reduction", "none") == "none" else ANY
    return [bounded(span, parts[0].dtype)]


@estimate("Gather")
def gather(step: NodeVisit, outputs: list[TensorFact]) -> list[Bounds]:
    table, bounds = step.peek(0), _elements(step)
    searched, norm = step.axis(len(table.shape), 0) - len(table.shape), table.bounds.norm
    if table.bounds.weight and bounds.span.finite and (searched, len(table.shape)) == (-2, 2):
        norm = Norm(-1, longest_row(table.bounds.weight()))
    return [replace(bounds, norm=norm if norm and norm.axis > searched else None)]


@estimate("Slice Split")
def cut(step: NodeVisit, outputs: list[TensorFact]) -> list[Bounds]:
    source, rank = step.peek(0).bounds, len(step.peek(0).shape)
    part = replace(_elements(step), norm=source.norm)
    widths = [size for tensor in outputs if isinstance(size := tensor.shape[-1].size, int)]
    if step.op == "Split" and source.ball and step.axis(rank, 0) == rank - 1 and len(widths) == len(outputs):
        stops = itertools.accumulate(widths, initial=0)
        return [replace(part, ball=source.ball.part(*ends)) for ends in itertools.pairwise(stops)]
    return [replace(part) for _ in outputs]


@estimate("Expand")
def expand(step: NodeVisit, outputs: list[TensorFact]) -> list[Bounds]:
    source, norm = step.peek(0), step.peek(0).bounds.norm
    is_kept = norm and source.shape[norm.axis].size == outputs[0].shape[norm.axis].size
    return [replace(_elements(step), norm=norm if is_kept else None)]


@estimate("Transpose")
def transpose(step: NodeVisit, outputs: list[TensorFact]) -> list[Bounds]:
    tensor = step.peek(0)
    source, rank = tensor.bounds, len(tensor.shape)
    order = list(step.attr("perm") or range(rank)[::-1])
    bounds, norm = _elements(step), source.norm
    if source.ball:
        norm = Norm(-1, min(length(step, tensor), source.ball.head_length(len(source.ball.offset))))
        bounds = replace(bounds, ball=source.ball if order[-1] == rank - 1 else None)
    if read := source.weight:
        bounds = replace(bounds, weight=lambda: read().transpose(order))
    return [replace(bounds, norm=norm and norm._replace(axis=order.index(norm.axis % rank) - rank))]


@estimate("Reshape Flatten Squeeze Unsqueeze")
def reshape(step: NodeVisit, outputs: list[TensorFact]) -> list[Bounds]:
    tensor, new = step.peek(0), outputs[0].shape
    source, old, bounds = tensor.bounds, tensor.shape, _elements(step)
    if not (old and new):
        return [bounds]
    width, head = old[-1].size, new[-1].size
    if width == head:
        bounds = replace(bounds, ball=source.ball)
    elif isinstance(width, int) and isinstance(head, int) and head and width % head == 0 and source.ball:
        return [replace(bounds, norm=Norm(-1, head_length(step, tensor, head)))]
    if norm := source.norm:
        before = old[norm.axis].size, volume(old[norm.axis :])
        for axis in range(-len(new), 0):
            if (new[axis].size, volume(new[axis:])) == before:
                return [replace(bounds, norm=norm._replace(axis=axis))]
    return [bounds]
