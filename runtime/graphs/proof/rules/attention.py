"""Fused transformer ops."""

from functools import reduce

import numpy as np

from opserve.runtime.graphs.proof import spans
from opserve.runtime.graphs.proof.bounds.products import attention_spans
from opserve.runtime.graphs.proof.facts import Axis, Bounds, Edge, Refusal, Shape, TensorFact, plain
from opserve.runtime.graphs.proof.masks import is_mask, require_finite, require_no_weight
from opserve.runtime.graphs.proof.sizes import add, fresh, quotient
from opserve.runtime.graphs.proof.spans import ANY, UNIT, ZERO, Span
from opserve.runtime.graphs.proof.step import (
    MICROSOFT,
    NodeVisit,
    by_position,
    match,
    mix,
    mixed,
    rule,
    stretch,
    widen,
)

# With any other attribute, such as a window or a cap on the scores, a mask may not hide what it seems to.
_PLAIN = {
    *("num_heads", "q_num_heads", "kv_num_heads", "qkv_hidden_sizes", "scale", "mask_filter_value"),
    *("is_causal", "unidirectional", "softmax_precision", "qk_matmul_output_mode"),
}


class _Attention:
    """Gathers the axes of one attention op from its inputs, and the terms that its masks add to scores."""

    def __init__(self, step: NodeVisit, batch: Axis, queries: Axis, keys: Axis) -> None:
        self._step = step
        self._batch, self._queries, self._keys = batch, queries, keys
        # Each at the first key, at masked keys, at the query's own key, and anywhere.
        self._terms: list[tuple[Span, ...]] = []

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
        self._keys = reduce(stretch, rest[-1:], self._keys)
        low = spans.exactly(self._step.attr("mask_filter_value", -10_000.0))
        # The standard op shifts its causal mask by the count, so padding would move it.
        counts = mask.mask_total and self._step.node.domain == MICROSOFT
        if rest:
            self._switch(low, *mask.edge(rest[-1]), mask.on_diagonal)
        else:
            self._switch(low, *((UNIT, ZERO, ANY) if counts else (ANY, ANY, ANY)))

    def bias(self, index: int) -> None:
        """Terms for the scores, or a boolean mask, broadcast to [batch, heads, queries, keys]."""
        if not self._step.has(index):
            return
        mask = self._step.data(index)
        batch, heads, queries, keys = widen(mask.shape, 4)
        mix(heads)
        self._batch, self._queries = stretch(self._batch, batch), stretch(self._queries, queries)
        self._keys = stretch(self._keys, keys)
        if mask.bounds.dtype == np.bool_:
            # Kernels add minus infinity or the lowest finite value, which is this one for halves.
            is_half = self._step.peek(0).bounds.dtype == np.float16
            low = Span(-np.inf, -spans.largest(np.dtype("f2" if is_half else "f4")))
            self._switch(low, *mask.edge(keys), mask.on_diagonal)
        else:
            self._terms.append((*mask.edge(keys), mask.on_diagonal, mask.bounds.span))

    def _switch(self, low: Span, *mask: Span) -> None:
        """Adds a term that is `low` where the mask is zero."""
        self._terms.append(tuple(spans.FUNCTIONS["Where"](span, ZERO, low) for span in (*mask, ANY)))

    def finish(self, *widths: Axis, heads: Shape = ()) -> TensorFact:
        """The result, of the shape [batch, *heads, queries, *widths]."""
        step = self._step
        if not (step.goal.padding and self._terms):
            mix(self._keys, why="attends across the batch axis")
        axes = (self._batch, *heads, by_position(step, self._queries), *widths)
        if not step.goal.padding:
            return TensorFact(axes)
        is_causal = step.attr("is_causal") or step.attr("unidirectional")
        if is_causal and self._keys.size != self._queries.size:
            raise Refusal("aligns its causal mask by the length")
        dtype, (scores, values) = step.peek(0).bounds.dtype, attention_spans(step)
        if any(step.attr(name) not in (0, -1) for name in step.attributes.keys() - _PLAIN):
            scores = ANY
        terms = [(scores,) * 4, *self._terms]
        first, added, own, span = (spans.total(column, dtype) for column in zip(*terms, strict=True))
        if not self._keys.shared:
            is_square = self._keys.size == self._queries.size == step.goal.count
            require_no_weight(step, Edge(first, added), own if is_square else first, span, dtype)
            require_finite(values)
        is_defined = first.finite and not span.nan and span.high < np.inf
        return TensorFact(axes, bounds=Bounds(dtype, spans.within(values.magnitude) if is_defined else ANY))


def _with_cache(step: NodeVisit, attention: _Attention, indices: tuple[int, int], keys: Axis) -> Axis:
    """Take in the past keys and values; returns the length axis of the present ones."""
    if not step.has(indices[0]):
        return Axis(keys.size, keys.inner)
    for index in indices:
        attention.pair(*step.axes(index), keys)
    return Axis(add(step.axes(indices[0])[2].size, keys.size))


@rule("Attention QAttention", MICROSOFT)
def packed_attention(step: NodeVisit) -> list[TensorFact]:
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
    return [attention.finish(Axis(sizes[2] if sizes else quotient(step.peek(1).shape[1].size, 3)))]


@rule("MultiHeadAttention", MICROSOFT)
@rule("Attention")
def separate_attention(step: NodeVisit) -> list[TensorFact | Shape]:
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
    if len(query) == 4:
        result = attention.finish(Axis(value[-1].size), heads=(Axis(query[1].size),))
    else:
        same_heads = len(value) == 3 and step.attr("q_num_heads") == step.attr("kv_num_heads")
        result = attention.finish(Axis(value[-1].size if same_heads else fresh()))
    cache = (result.shape[0], Axis(fresh()), present, Axis(fresh()))
    return [result, cache, cache]


@rule("GroupQueryAttention", MICROSOFT)
def grouped_query_attention(step: NodeVisit) -> list[Shape]:
    batch, length, width = step.axes(0)
    mix(length, width, why="attends across the batch axis")
    # The keys, values, their caches, each row's count of keys and its positions.
    for index in (1, 2, 3, 4, 5, 9):
        if step.has(index):
            rows, *rest = step.axes(index)
            batch = match(batch, rows)
            mix(*rest)
    cache = (batch, *plain(fresh(), fresh(), fresh()))
    return [(batch, Axis(length.size), Axis(width.size if step.has(1) else fresh())), cache, cache]


@rule("EmbedLayerNormalization", MICROSOFT)
def embed_layer_normalization(step: NodeVisit) -> list[Shape | TensorFact]:
    batch, length = step.axes(0)
    for index in (1, 7, 8):
        if step.has(index):
            rows, positions = step.axes(index)
            batch, length = (stretch if index == 8 else match)(batch, rows), match(length, positions)
    result = (batch, by_position(step, length), Axis(step.peek(2).shape[1].size))
    counted = step.has(7) and is_mask(step.peek(7), step.peek(7).shape[1])
    if step.has(7) and not counted:
        mix(length)
    return [result, TensorFact((batch,), mask_total=counted), result]


@rule("RotaryEmbedding")
@rule("RotaryEmbedding", MICROSOFT)
def rotary_embedding(step: NodeVisit) -> list[Shape]:
    batch, *heads, length, width = step.axes(0)
    positions = 1 if step.node.domain == MICROSOFT else 3
    for index in (positions,) if step.has(positions) else (1, 2):
        shape = step.axes(index)
        if len(shape) > 1:
            batch, length = stretch(batch, shape[0]), match(length, shape[1])
        mix(*(shape[2:] if len(shape) > 1 else shape))
    return [(batch, *mixed(*heads), by_position(step, length), *mixed(width))]
