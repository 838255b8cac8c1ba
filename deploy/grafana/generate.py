"""generate.py [FOLDER]: writes the dashboards, with Grafana's own SDK. Edit this file, not the JSON."""

import sys
from pathlib import Path
from typing import Any

from grafana_foundation_sdk.builders import bargauge, common, dashboard, prometheus, stat, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import common as options
from grafana_foundation_sdk.models import dashboard as models

SOURCE = options.DataSourceRef(type_val="prometheus", uid="${datasource}")
MODEL = 'model=~"$model"'
DEVICE = 'device=~"$device"'
BOTH = f"{MODEL}, {DEVICE}"
SAMPLED = "opserve_op_duration_seconds"
ESTIMATED = "opserve_op_estimated_seconds_total"


def rate(metric: str, selector: str, by: str = "") -> str:
    return f"sum by ({by}) (rate({metric}{{{selector}}}[$__rate_interval]))"


def mean(histogram: str, selector: str, by: str = "") -> str:
    return f"{rate(f'{histogram}_sum', selector, by)} / {rate(f'{histogram}_count', selector, by)}"


def quantile(level: float, histogram: str, selector: str, by: str = "") -> str:
    buckets = rate(f"{histogram}_bucket", selector, f"{by}, le" if by else "le")
    return f"histogram_quantile({level}, {buckets})"


def over_range(metric: str, by: str) -> str:
    return f"sum by ({by}) (increase({metric}{{{BOTH}}}[$__range]))"


def filled(panel: Any, title: str, unit: str, queries: dict[str, str], about: str, now: bool = False) -> Any:
    """`queries` maps legends to PromQL."""
    for letter, (legend, expression) in zip("ABCDEF", queries.items(), strict=False):
        query = prometheus.Dataquery().ref_id(letter).expr(expression).legend_format(legend)
        panel.with_target(query.instant() if now else query.range())
    return panel.title(title).description(about).unit(unit).datasource(SOURCE).min(0)


def lines(title: str, unit: str, queries: dict[str, str], about: str = "") -> timeseries.Panel:
    legend = common.VizLegendOptions().show_legend(True).placement(options.LegendPlacement.BOTTOM)
    tooltip = (
        common.VizTooltipOptions().mode(options.TooltipDisplayMode.MULTI).sort(options.SortOrder.DESCENDING)
    )
    panel = timeseries.Panel().legend(legend.display_mode(options.LegendDisplayMode.LIST)).tooltip(tooltip)
    return filled(panel.span(12).height(8), title, unit, queries, about)


def stacked(title: str, unit: str, queries: dict[str, str], about: str = "") -> timeseries.Panel:
    stacking = common.StackingConfig().mode(options.StackingMode.NORMAL)
    return lines(title, unit, queries, about).stacking(stacking).fill_opacity(60)


def summary(panel: Any, title: str, unit: str, queries: dict[str, str], about: str = "") -> Any:
    """A panel of present values, in one colour: Grafana's default turns anything above 80 red."""
    panel.color_scheme(dashboard.FieldColor().mode(models.FieldColorModeId.FIXED).fixed_color("blue"))
    panel.reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
    return filled(panel, title, unit, queries, about, now=True)


def figure(title: str, unit: str, query: str) -> stat.Panel:
    return summary(stat.Panel().span(6).height(4), title, unit, {title: query})


def bars(title: str, unit: str, queries: dict[str, str], about: str) -> bargauge.Panel:
    panel = bargauge.Panel().orientation(options.VizOrientation.HORIZONTAL).span(12).height(10)
    return summary(panel, title, unit, queries, about)


def board(name: str, title: str, panels: list[Any]) -> dashboard.Dashboard:
    result = dashboard.Dashboard(title).uid(f"opserve-{name}").tags(["opserve"]).refresh("10s")
    result.time("now-30m", "now").tooltip(models.DashboardCursorSync.CROSSHAIR)
    others = dashboard.DashboardLink("opserve").type(models.DashboardLinkType.DASHBOARDS).tags(["opserve"])
    result.link(others.include_vars(True).keep_time(True))
    result.with_variable(dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus"))
    for label, metric in {"model": "opserve_model_ready", "device": "opserve_device_up"}.items():
        variable = dashboard.QueryVariable(label).label(label.title()).datasource(SOURCE)
        variable.query(f"label_values({metric}, {label})").refresh(
            models.VariableRefresh.ON_TIME_RANGE_CHANGED
        )
        variable.current(models.VariableOption(selected=True, text="All", value="$__all"))
        result.with_variable(variable.multi(True).include_all(True).all_value(".*"))
    for number, panel in enumerate(panels, start=1):
        result.with_panel(panel.id(number))
    return result


def overview() -> list[Any]:
    requests, latency = "opserve_requests_total", "opserve_request_duration_seconds"
    failing = rate(requests, f'{MODEL}, status=~"5.."')
    on_device = "{{instance}} {{device}}"
    return [
        figure("Requests", "reqps", rate(requests, MODEL)),
        figure("Failing (5xx)", "percentunit", f"({failing} or vector(0)) / {rate(requests, MODEL)}"),
        figure("Latency, p99", "s", quantile(0.99, latency, MODEL)),
        figure("Devices up", "none", f"sum(opserve_device_up{{{DEVICE}}})"),
        stacked("Requests", "reqps", {"{{model}} v{{version}}": rate(requests, MODEL, "model, version")}),
        stacked(
            "Errors",
            "reqps",
            {"{{model}} {{status}}": rate(requests, f'{MODEL}, status!="200"', "model, status")},
            "400: a bad request. 503: a full queue. 504: past its deadline. 500: the engine crashed.",
        ),
        lines(
            "Latency",
            "s",
            {f"{{{{model}}}} p{level}": quantile(level / 100, latency, MODEL, "model") for level in (50, 99)},
        ),
        stacked(
            "Queue against run time",
            "s",
            {
                "decode": mean("opserve_decode_duration_seconds", MODEL),
                "queue": mean("opserve_queue_duration_seconds", MODEL),
                "run": mean("opserve_run_duration_seconds", BOTH),
                "encode": mean("opserve_encode_duration_seconds", MODEL),
            },
            "Means. When the queue dominates, add devices or replicas; when the run does, look at the ops.",
        ),
        lines(
            "Batch size, rows",
            "none",
            {
                "{{model}} mean": mean("opserve_batch_rows", BOTH, "model"),
                "{{model}} p95": quantile(0.95, "opserve_batch_rows", BOTH, "model"),
            },
            "If this stays at one request's rows under load, GET /v2/models/NAME/batching says why.",
        ),
        lines("Queue depth", "none", {on_device: f"opserve_queue_depth{{{DEVICE}}}"}),
        lines(
            "Device use",
            "percentunit",
            {on_device: rate("opserve_device_busy_seconds_total", DEVICE, "instance, device")},
            "The share of the time in which the device was running a model.",
        ),
        lines(
            "Worker restarts",
            "none",
            {on_device: f"round(increase(opserve_worker_restarts_total{{{DEVICE}}}[5m]))"},
            "In the last five minutes.",
        ),
        lines(
            "Error of tuned builds",
            "none",
            {
                f"{{{{model}}}} v{{{{version}}}} {kind}": (
                    f"max by (model, version) (opserve_build_{kind}_ratio{{{BOTH}}})"
                )
                for kind in ("error", "tolerance")
            },
            "Narrower builds against the original, on live traffic. Above its tolerance, one is withdrawn.",
        ),
        lines("Device memory", "bytes", {on_device: f"opserve_device_memory_bytes{{{DEVICE}}}"}),
        lines("GPU utilization", "percentunit", {on_device: f"opserve_device_utilization_ratio{{{DEVICE}}}"}),
        *rollouts(),
    ]


def rollouts() -> list[Any]:
    named, by = "{{model}} v{{version}}", "model, version"
    seconds = rate("opserve_shadow_run_seconds_total", MODEL, f"{by}, side")
    compared = rate("opserve_shadow_requests_total", f'{MODEL}, result="compared"', by)
    return [
        lines(
            "Traffic shares",
            "percentunit",
            {named: f"avg by ({by}) (opserve_traffic_ratio{{{MODEL}}})"},
            "Each version's share of the requests that name no version.",
        ),
        lines(
            "Shadow: difference",
            "percentunit",
            {
                f"{named} error": f"max by ({by}) (opserve_shadow_error_ratio{{{MODEL}}})",
                f"{named} other top-1": f"1 - min by ({by}) (opserve_shadow_top1_agreement_ratio{{{MODEL}}})",
            },
            "How far the shadow's answers are from those that callers got, on the worst replica.",
        ),
        lines(
            "Shadow: run time",
            "s",
            {f"{named} {{{{side}}}}": f"{seconds} / ignoring (side) group_left () ({compared} > 0)"},
            "Means over the compared requests. The shadow runs each alone; the serving version, in batches.",
        ),
        stacked(
            "Shadow: requests",
            "reqps",
            {f"{named} {{{{result}}}}": rate("opserve_shadow_requests_total", MODEL, f"{by}, result")},
            "Shadow runs are dropped first under load.",
        ),
    ]


def ops() -> list[Any]:
    by_op, by_version = rate(ESTIMATED, BOTH, "op_type"), "model, version"
    estimate = "All run time, divided among op types as it was in the profiled runs."
    rows = over_range("opserve_batch_rows_sum", by_version)
    seconds = over_range(ESTIMATED, f"{by_version}, op_type")
    per_row = f"{seconds} / ignoring (op_type) group_left () ({rows} > 0)"
    return [
        bars(
            "Top op types",
            "s",
            {"{{op_type}}": f"sort_desc(topk(12, {over_range(ESTIMATED, 'op_type')}))"},
            estimate,
        ),
        bars(
            "Version against version: op time per row",
            "s",
            {"{{op_type}}, {{model}} v{{version}}": f"sort_desc(topk(12, {per_row}))"},
            "Choose one model to see what a new version changed.",
        ),
        stacked(
            "Share over time",
            "percentunit",
            {"{{op_type}}": f"{by_op} / ignoring (op_type) group_left {rate(ESTIMATED, BOTH)}"},
            estimate,
        ),
        lines(
            "Version against version: run time",
            "s",
            {"{{model}} v{{version}}": mean("opserve_run_duration_seconds", BOTH, by_version)},
        ),
        lines(
            "Mean time in profiled runs",
            "s",
            {
                "{{op_type}}": " / ".join(
                    f"sum by (op_type) ({SAMPLED}_{part}{{{BOTH}}})" for part in ("sum", "count")
                )
            },
            "Since the model was loaded. On a GPU this is mostly the time to launch a kernel.",
        ),
        lines(
            "Age of the profile",
            "s",
            {"{{model}} v{{version}}": f"max by ({by_version}) (opserve_profile_age_seconds{{{BOTH}}})"},
            "How old the shares on this page are.",
        ),
        lines(
            "Nodes of GPU models that run on the CPU",
            "none",
            {"{{model}} v{{version}}": f"max by ({by_version}) (opserve_cpu_fallback_nodes{{{BOTH}}})"},
            "Each may cost a copy to the host and back.",
        ),
    ]


if __name__ == "__main__":
    folder = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).with_name("dashboards")
    encoder = JSONEncoder(sort_keys=True, indent=1)
    for name, title, panels in [
        ("overview", "opserve: overview", overview()),
        ("ops", "opserve: ops", ops()),
    ]:
        (folder / f"{name}.json").write_text(encoder.encode(board(name, title, panels).build()) + "\n")
