"""Fused transformer ops."""

from functools import reduce

import numpy as np

from opserve.runtime.graphs.proof.facts import Axis, Edge, Refusal, Shape, Tensor
from opserve.runtime.graphs.proof.rules.arithmetic import SUPPRESSED, suppresses
from opserve.runtime.graphs.proof.sizes import add, fresh, quotient
from opserve.runtime.graphs.proof.step import (
    MICROSOFT,
    Step,
    by_position,
    match,
    mix,
    mixed,
    rule,
    stretch,
    widen,
)

_MASK = Edge(1, 0)


class _Attention:
    """Gathers the axes of one attention op from its inputs."""

    def __init__(self, step: Step, batch: Axis, queries: Axis, keys: Axis) -> None:
        self._step = step
        self._batch, self._queries, self._keys = batch, queries, keys
        self._guarded = False

    def pair(self, batch: Axis, *others: Axis) -> None:
        self._batch = match(self._batch, batch)
        mix(*others)

    def key_mask(self, index: int) -> None:
        """A count of keys for each row, or ones and zeros as [batch, keys] or [batch, queries, keys]."""
        if not self._step.has(index):
            return
        mask = self._step.data(index)
        batch, *rest = mask.shape
        self.pair(batch, *rest[:-2])
        if len(rest) > 1:
            self._queries = match(self._queries, rest[-2])
        is_mask = rest[-1].edge == _MASK if rest else mask.mask_total
        self._along_keys(
            rest[-1:], is_mask and self._step.attr("mask_filter_value", SUPPRESSED) <= SUPPRESSED
        )

    def bias(self, index: int) -> None:
        """Terms for the scores, or a boolean mask, broadcast to [batch, heads, queries, keys]."""
        if not self._step.has(index):
            return
        mask = self._step.data(index)
        batch, heads, queries, keys = widen(mask.shape, 4)
        mix(heads)
        self._batch, self._queries = stretch(self._batch, batch), stretch(self._queries, queries)
        self._along_keys([keys], suppresses(keys.edge) or (keys.edge == _MASK and mask.dtype == np.bool_))

    def _along_keys(self, axes: list[Axis], guards: bool) -> None:
        self._keys = reduce(stretch, axes, self._keys)
        self._guarded |= guards

    def finish(self) -> tuple[Axis, Axis]:
        """The batch and query axes of the result."""
        if not self._guarded:
            mix(self._keys, why="attends across the batch axis")
        return self._batch, by_position(self._step, self._queries)


def _with_cache(step: Step, attention: _Attention, indices: tuple[int, int], keys: Axis) -> Axis:
    """Take in the past keys and values; returns the length axis of the present ones."""
    if not step.has(indices[0]):
        return Axis(keys.size, keys.inner)
    for index in indices:
        attention.pair(*step.axes(index), keys)
    return Axis(add(step.axes(indices[0])[2].size, keys.size))


@rule("Attention QAttention", MICROSOFT)
def packed_attention(step: Step) -> list[Shape]:
    mask, past = (5, 8) if step.op == "QAttention" else (3, 4)
    if step.has(past):
        raise Refusal("has a packed cache, which is not followed")
    batch, length, width = step.axes(0)
    attention = _Attention(step, batch, length, length)
    mix(width)
    attention.key_mask(mask)
    if step.op == "Attention":
        attention.bias(5)
    sizes = step.attr("qkv_hidden_sizes")
    return [(*attention.finish(), Axis(sizes[2] if sizes else quotient(step.peek(1).shape[1].size, 3)))]


@rule("MultiHeadAttention", MICROSOFT)
@rule("Attention")
def separate_attention(step: Step) -> list[Shape]:
    standard = step.node.domain != MICROSOFT
    query, key, value = (step.axes(index) for index in range(3))
    if not all(len(shape) in (3, 4) for shape in (query, key, value)):
        raise Refusal("has packed inputs, which are not followed")
    # The length is the axis before the last, with the heads either folded into the last or before it.
    keys = match(key[-2], value[-2])
    attention = _Attention(step, query[0], query[-2], keys)
    for shape in (query, key, value):
        attention.pair(shape[0], *shape[1:-2], shape[-1])
    present = _with_cache(step, attention, (4, 5) if standard else (6, 7), keys)
    if not standard:
        attention.key_mask(4)
    elif step.has(6):
        attention.key_mask(6)
    attention.bias(3 if standard else 5)
    batch, queries = attention.finish()
    cache = (batch, Axis(fresh()), present, Axis(fresh()))
    if len(query) == 4:
        return [(batch, Axis(query[1].size), queries, Axis(value[-1].size)), cache, cache]
    same_heads = len(value) == 3 and step.attr("q_num_heads") == step.attr("kv_num_heads")
    return [(batch, queries, Axis(value[-1].size if same_heads else fresh())), cache, cache]


@rule("EmbedLayerNormalization", MICROSOFT)
def embed_layer_normalization(step: Step) -> list[Shape | Tensor]:
    batch, length = step.axes(0)
    for index in (1, 7, 8):
        if step.has(index):
            rows, positions = step.axes(index)
            batch, length = (stretch if index == 8 else match)(batch, rows), match(length, positions)
    result = (batch, by_position(step, length), Axis(step.peek(2).shape[1].size))
    counted = step.has(7) and step.peek(7).shape[1].edge == _MASK
    if step.has(7) and not counted:
        mix(length)
    return [result, Tensor((batch,), mask_total=counted), result]


@rule("RotaryEmbedding")
@rule("RotaryEmbedding", MICROSOFT)
def rotary_embedding(step: Step) -> list[Shape]:
    batch, *heads, length, width = step.axes(0)
    positions = 1 if step.node.domain == MICROSOFT else 3
    for index in (positions,) if step.has(positions) else (1, 2):
        shape = step.axes(index)
        if len(shape) > 1:
            batch, length = stretch(batch, shape[0]), match(length, shape[1])
        mix(*(shape[2:] if len(shape) > 1 else shape))
    return [(batch, *mixed(*heads), by_position(step, length), *mixed(width))]
