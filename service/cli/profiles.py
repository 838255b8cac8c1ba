"""`opserve profile`: the per-op table, the slowest nodes, and a comparison."""

from pathlib import Path
from typing import Any

from opserve.runtime.core.errors import InvalidError
from opserve.runtime.profiling.report import duration_text
from opserve.service.cli import inputs, terminal, tuning
from opserve.service.cli.targets import Target

_SOURCES = {"live": "Sampled from live traffic.", "measured": "Measured now, apart from live traffic."}
_TIMINGS = {
    "compute": "Times are the CPU's compute times.",
    "launch": "Times are those of launching each node's work, not of the device doing it.",
    "device": "Times include waiting for the device after each node.",
}


def show(target: Target, request: Path | None, runs: int | None, trace: Path | None, nodes: int) -> None:
    """Without `runs`, shows the samples of live traffic, which are all that a pipeline has."""
    client, path = target.client, f"{target.path}/profile"
    is_live = runs is None or target.metadata["platform"] == "ensemble"
    method, query = ("GET", {}) if is_live else ("POST", {"runs": runs})
    body: dict[str, Any] = {}
    if request:
        if is_live:
            raise InvalidError("--request has no effect with --live, or on a pipeline")
        first = inputs.read_requests(request, target.metadata["inputs"])[0]
        body["content"], body["headers"] = inputs.binary_body(first)
    with terminal.waiting(f"Profiling {target.title}"):
        compare = {"compare": target.baseline} if target.baseline else {}
        report = client.json(method, path, params={**query, **compare}, **body)
        if not report["runs"]:
            raise InvalidError(f"{target.title} has no samples of live traffic yet; send it requests first")
        if trace:
            trace.write_bytes(client.call(method, path, params={**query, "format": "chrome"}, **body))
    mean = duration_text(report["run_seconds"] / report["runs"])
    terminal.say(
        f"{target.title} on {report['device']}: {mean} a run "
        f"(mean of {report['runs']}, batch size {report['batch_rows']:.4g})",
        "bold",
    )
    terminal.say(f"{_SOURCES[report['source']]} {_TIMINGS[report['timing']]}", "dim")
    _ops(report)
    if nodes:
        _nodes(report, nodes)
    if trace:
        terminal.say(f"Wrote {trace}, which Perfetto opens")
    if target.baseline:
        _comparison(report["comparison"], "the baseline" if target.file else f"version {target.baseline}")
    tuning.advise(target, report)


def _op_type(row: Any) -> str:
    return str(row["op_type"] if row["category"] == "compute" else f"{row['op_type']} ({row['category']})")


def _cost(row: Any, runs: int) -> list[str]:
    return [duration_text(row["seconds"] / runs), f"{row['share']:.1%}"]


def _ops(report: Any) -> None:
    runs = report["runs"]
    terminal.table(
        ["Op type", ">Calls/run", ">Time/run", ">Share", ""],
        (
            [_op_type(op), f"{op['calls'] / runs:g}", *_cost(op, runs), terminal.bar(op["share"])]
            for op in report["ops"]
        ),
    )


def _nodes(report: Any, count: int) -> None:
    terminal.table(
        ["Slowest nodes", "Op type", ">Time/run", ">Share", "Output"],
        (
            [
                " + ".join(node["original_nodes"][:3]) or node["name"],
                node["op_type"],
                *_cost(node, report["runs"]),
                " ".join("x".join(map(str, shape)) or "scalar" for shape in node["output_shapes"]),
            ]
            for node in report["nodes"][:count]
        ),
    )


def _comparison(comparison: Any, baseline: str) -> None:
    if comparison["declined"]:
        raise InvalidError(f"there is no fair comparison with {baseline}: {comparison['declined']}")
    terminal.say(f"Against {baseline} (batch size {comparison['baseline_batch_rows']:.4g})", "bold")
    terminal.say(f"Runs compared: {comparison['runs']} of each, with the same input shapes.", "dim")
    rows = [("Whole run", comparison["run"]), *((_op_type(op), op) for op in comparison["ops"])]
    terminal.table(
        ["Op type", ">Baseline", ">This", ">Change", ">Ratio"],
        (
            [
                label,
                duration_text(row["baseline_seconds"]),
                duration_text(row["seconds"]),
                ("+" if row["change_seconds"] > 0 else "") + duration_text(row["change_seconds"]),
                "new" if row["ratio"] is None else f"{row['ratio']:.2f}x",
            ]
            for label, row in rows
        ),
    )
