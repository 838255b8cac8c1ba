"""Profiles for people: totals by op type and node, and a Chrome trace."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

import msgspec

from opserve.runtime.core.traces import NodeTime, RunTrace

Report = dict[str, Any]
# "live" runs were sampled from served requests. "measured" runs were made only to be profiled.
Source = Literal["live", "measured"]

_LAYOUT_OPS = frozenset({"Reorder", "ReorderInput", "ReorderOutput", "Transpose", "Reformat"})
_MICROSECONDS = 1e6
_NODE_TRACK, _SUM_TRACK = 1, 2


class Profile(msgspec.Struct):
    """The profiled runs of one version. `timing` is "compute", or on an accelerator "launch" or "device"."""

    runs: list[RunTrace]
    device: str
    timing: str
    source: Source = "live"
    # When the runs were recorded, in seconds since 1970.
    taken_at: float | None = None


def category(op_type: str) -> str:
    if op_type.startswith("Memcpy"):
        return "copy"
    return "layout" if op_type in _LAYOUT_OPS else "compute"


def duration_text(seconds: float) -> str:
    scale, unit = (1, "s") if abs(seconds) >= 1 else (1e3, "ms") if abs(seconds) >= 1e-3 else (1e6, "us")
    value = seconds * scale
    return f"{value:.{0 if abs(value) >= 100 else 1 if abs(value) >= 10 else 2}f} {unit}"


def summarize(
    runs: Sequence[RunTrace], origins: Mapping[str, list[str]] | None = None, source: Source = "live"
) -> Report:
    """Totals the runs by op type and by node.

    `calls`, `seconds` and `run_seconds` are sums over the runs, and `batch_rows` is their mean size. Shares
    are of the time spent in nodes, and shapes are those of a node's latest call. `origins` maps a node's name
    to the nodes of the uploaded file that it replaces.
    """
    by_op: dict[str, list[NodeTime]] = {}
    by_node: dict[tuple[str, str, str], list[NodeTime]] = {}
    total_us = 0
    for run in runs:
        for node in run.nodes:
            total_us += node.self_us
            by_op.setdefault(node.op_type, []).append(node)
            by_node.setdefault((node.name, node.op_type, node.provider), []).append(node)
    ops = ({"op_type": op_type, **_totals(calls, total_us)} for op_type, calls in by_op.items())
    nodes = (
        {
            "name": name,
            "op_type": op_type,
            "provider": provider,
            **_totals(calls, total_us),
            "input_shapes": [list(shape) for shape in calls[-1].input_shapes],
            "output_shapes": [list(shape) for shape in calls[-1].output_shapes],
            "original_nodes": (origins or {}).get(name, []),
        }
        for (name, op_type, provider), calls in by_node.items()
    )
    return {
        "source": source,
        "runs": len(runs),
        "ops": _slowest_first(ops),
        "nodes": _slowest_first(nodes),
        "run_seconds": sum(run.duration_us for run in runs) / _MICROSECONDS,
        "batch_rows": sum(run.rows for run in runs) / len(runs) if runs else 0.0,
    }


def _totals(calls: list[NodeTime], total_us: int) -> Report:
    self_us = sum(call.self_us for call in calls)
    return {
        "calls": sum(call.calls for call in calls),
        "seconds": self_us / _MICROSECONDS,
        "share": self_us / total_us if total_us else 0.0,
        "category": category(calls[0].op_type),
    }


def _slowest_first(rows: Iterable[Report]) -> list[Report]:
    return sorted(rows, key=lambda row: -row["seconds"])


def chrome_trace(runs: Sequence[RunTrace]) -> Report:
    """The runs in the Trace Event format."""
    events: list[Report] = [
        {"ph": "M", "name": "thread_name", "pid": 1, "tid": track, "args": {"name": name}}
        for track, name in ((_NODE_TRACK, "runs"), (_SUM_TRACK, "further calls in loops, summed"))
    ]
    free_us = 0
    for run in runs:
        # Each profile window has its own clock, so a later run can have an earlier timestamp.
        start_us = max(run.start_us, free_us)
        free_us = start_us + run.duration_us + 1
        events.append(_slice("run", "run", _NODE_TRACK, start_us, run.duration_us, {"batch_rows": run.rows}))
        events.extend(_node_slices(run.nodes, start_us - run.start_us))
    return {"traceEvents": events, "displayTimeUnit": "ms"}


def _node_slices(nodes: list[NodeTime], shift_us: int) -> Iterator[Report]:
    sums_end_us = 0
    for node in nodes:
        track, start_us, duration_us = _NODE_TRACK, node.start_us + shift_us, node.duration_us
        if node.calls > 1:
            # The summed calls of a loop's nodes would overlap, which viewers refuse. They are laid end to end
            # on a track of their own.
            track, start_us, duration_us = _SUM_TRACK, max(start_us, sums_end_us), node.self_us
            sums_end_us = start_us + duration_us
        details = {
            "op_type": node.op_type,
            "provider": node.provider,
            "calls": node.calls,
            "input_shapes": node.input_shapes,
            "output_shapes": node.output_shapes,
            "output_bytes": node.output_bytes,
        }
        yield _slice(node.name, category(node.op_type), track, start_us, duration_us, details)


def _slice(name: str, kind: str, track: int, start_us: int, duration_us: int, details: Report) -> Report:
    return {
        "ph": "X",
        "name": name,
        "cat": kind,
        "pid": 1,
        "tid": track,
        "ts": start_us,
        "dur": duration_us,
        "args": details,
    }
