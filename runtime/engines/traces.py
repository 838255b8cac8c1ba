"""Reads the Chrome trace that onnxruntime's profiler writes, into one record for each run."""

import functools
from collections.abc import Iterator, Sequence

import msgspec

from opserve.runtime.core.errors import OpserveError
from opserve.runtime.core.tensors import Shape
from opserve.runtime.core.traces import NodeTime, RunTrace

# Subgraph nodes kept one by one in a run. Later calls are summed into one record per node.
MAX_NESTED_NODES = 2000

_ENGINE_EVENT_CAP = 1_000_000
_NODE_SUFFIX = "_kernel_time"
_NO_SHAPES = msgspec.Raw(b"[]")


class _Arguments(msgspec.Struct, frozen=True, gc=False):
    op_name: str = ""
    provider: str = ""
    output_size: str = "0"
    input_type_shape: msgspec.Raw = _NO_SHAPES
    output_type_shape: msgspec.Raw = _NO_SHAPES


class _Event(msgspec.Struct, gc=False):
    name: str
    ts: int = 0
    dur: int = 0
    args: _Arguments = _Arguments()


# A run's own event, and those of its nodes in the order they ended.
_Run = tuple[_Event, list[_Event]]

_decode_events = msgspec.json.Decoder(list[_Event]).decode
_decode_shapes = msgspec.json.Decoder(list[dict[str, Shape]]).decode


def parse_trace(
    trace: bytes, rows: Sequence[int | None], input_shapes: Sequence[dict[str, Shape]] = ()
) -> list[RunTrace]:
    """`rows` has an entry for each run attempted: its batch size, or None for a warm-up or a failure.

    `input_shapes` has an entry for each run that has a batch size.
    """
    try:
        events = _decode_events(trace)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise OpserveError(f"the engine wrote a trace that cannot be read: {error}") from None
    runs = list(_split_runs(events))
    if len(runs) < len(rows) and len(events) < _ENGINE_EVENT_CAP:
        rows = _without_refused(rows, runs)
    shapes = iter(input_shapes)
    return [
        RunTrace(run.ts, run.dur, size, _node_times(nodes), next(shapes, {}))
        for (run, nodes), size in zip(runs, rows, strict=False)
        if size is not None
    ]


def _split_runs(events: list[_Event]) -> Iterator[_Run]:
    nodes: list[_Event] = []
    for event in events:
        if event.name.endswith(_NODE_SUFFIX):
            nodes.append(event)
        elif event.name == "model_run":
            yield event, [node for node in nodes if node.ts >= event.ts]
            nodes = []


def _without_refused(rows: Sequence[int | None], runs: list[_Run]) -> list[int | None]:
    """Drops the entries of runs that the engine refused before they began, which leave no event.

    A run that fails in a node does leave one, with fewer nodes than a whole run. Warm-ups come first,
    so the match is made from the end.
    """
    lengths = [_nesting(nodes)[0].count(0) for _, nodes in runs]
    whole = max(lengths, default=0)
    refused = len(rows) - len(runs)
    kept: list[int | None] = []
    for size in reversed(rows):
        if not lengths:
            break
        if size is None and refused and lengths[-1] == whole:
            refused -= 1
        else:
            kept.append(size)
            lengths.pop()
    return kept[::-1]


def _nesting(events: list[_Event]) -> tuple[list[int], list[int]]:
    """The depth and own time of each event. Read backwards, a node comes before those inside it."""
    depths, own_us = [0] * len(events), [event.dur for event in events]
    parents: list[int] = []
    for index in reversed(range(len(events))):
        event = events[index]
        # Clocks tick in whole microseconds: a node that ends as the next begins is not inside it.
        while parents and not _contains(events[parents[-1]], event):
            parents.pop()
        if parents:
            depths[index] = len(parents)
            own_us[parents[-1]] -= event.dur
        parents.append(index)
    return depths, own_us


def _contains(outer: _Event, inner: _Event) -> bool:
    return inner.ts > outer.ts or (inner.ts == outer.ts and 0 < inner.dur <= outer.dur)


def _node_times(events: list[_Event]) -> list[NodeTime]:
    nodes: list[NodeTime] = []
    sums: dict[tuple[str, str, int], NodeTime] = {}
    nested = 0
    for event, depth, own_us in zip(events, *_nesting(events), strict=True):
        args, self_us = event.args, max(own_us, 0)
        nested += depth > 0
        summed = depth > 0 and nested > MAX_NESTED_NODES
        if summed and (node := sums.get((event.name, args.op_name, depth))):
            node.calls += 1
            node.duration_us += event.dur
            node.self_us += self_us
            continue
        node = NodeTime(
            event.name.removesuffix(_NODE_SUFFIX),
            args.op_name,
            args.provider,
            event.ts,
            event.dur,
            self_us,
            depth,
            _shapes(bytes(args.input_type_shape)),
            _shapes(bytes(args.output_type_shape)),
            int(args.output_size),
        )
        nodes.append(node)
        if summed:
            sums[event.name, args.op_name, depth] = node
    nodes.sort(key=lambda node: (node.start_us, node.depth))
    return nodes


@functools.lru_cache(maxsize=4096)
def _shapes(text: bytes) -> tuple[Shape, ...]:
    return tuple(shape for typed in _decode_shapes(text) for shape in typed.values())
