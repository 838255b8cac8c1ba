"""The series of each model, as Prometheus text.

Written from templates: for a hundred models prometheus-client takes over a tenth of a second, and it
would add `_total` to the names of Triton's counters.
"""

import functools
import itertools
import json
import time
from collections import Counter, defaultdict
from collections.abc import Iterable

from opserve.runtime.core.conversions import CONVERSIONS
from opserve.runtime.core.model import Identity, Model
from opserve.runtime.runtime import Supervisor
from opserve.runtime.serving.shadows import ShadowFigures
from opserve.service.metrics.ledger import OP_BUCKETS, ROW_BUCKETS, SECONDS_BUCKETS
from opserve.service.metrics.totals import Counts, Totals
from opserve.service.status import CLIENT_GONE

_OP = ("device", "op_type")

# For each kind of series in the ledger: the metric's name, further labels, buckets and help.
_HISTOGRAMS = {
    "op": ("opserve_op_duration_seconds", _OP, OP_BUCKETS, "Time of one node's call, in sampled runs."),
    "request": (
        "opserve_request_duration_seconds",
        (),
        SECONDS_BUCKETS,
        "From a whole request to its reply.",
    ),
    "decode": ("opserve_decode_duration_seconds", (), SECONDS_BUCKETS, "Reading and checking a request."),
    "queue": ("opserve_queue_duration_seconds", (), SECONDS_BUCKETS, "A request's wait for its run."),
    "encode": ("opserve_encode_duration_seconds", (), SECONDS_BUCKETS, "Writing a reply."),
    "run": ("opserve_run_duration_seconds", ("device",), SECONDS_BUCKETS, "Time of one batch on the device."),
    "batch_rows": ("opserve_batch_rows", ("device",), ROW_BUCKETS, "Rows in one run, padding left out."),
}
_TRITON_STAGES = {
    "request": "request",
    "queue": "queue",
    "compute_input": "decode",
    "compute_infer": "compute",
    "compute_output": "encode",
}
_TRITON_COUNTERS = (
    "request_success",
    "request_failure",
    "count",
    "exec_count",
    *(f"{stage}_duration_us" for stage in _TRITON_STAGES),
)
_FAILURE_REASONS = {"503": "REJECTED", "504": "REJECTED", str(CLIENT_GONE): "CANCELED", "500": "BACKEND"}

_FAMILIES = {
    **{name: ("histogram", text) for name, _, _, text in _HISTOGRAMS.values()},
    "opserve_requests_total": ("counter", "Inference requests, by HTTP status."),
    "opserve_op_estimated_seconds_total": ("counter", "Measured run time, shared out by the latest samples."),
    "opserve_model_ready": ("gauge", "0 for a version that is loading, failed to load or lacks a step."),
    "opserve_traffic_ratio": ("gauge", "The version's share of the requests that name no version."),
    "opserve_shadow_requests_total": ("counter", "Requests chosen for the shadow, by what became of them."),
    "opserve_shadow_run_seconds_total": ("counter", "Run time of the compared requests, on either side."),
    "opserve_shadow_error_ratio": ("gauge", "Relative L2 difference from the answers that callers got."),
    "opserve_shadow_top1_agreement_ratio": ("gauge", "Rows whose best class the shadow shares."),
    "opserve_shadow_lowest_cosine": ("gauge", "The lowest cosine between a served row and the shadow's."),
    "opserve_profile_age_seconds": ("gauge", "Age of the latest op samples."),
    "opserve_profile_info": (
        "gauge",
        "What op times measure: compute, or on an accelerator only each node's launch.",
    ),
    "opserve_cpu_fallback_nodes": (
        "gauge",
        "Nodes that run on the CPU because the device's provider lacks them.",
    ),
    "opserve_build_error_ratio": (
        "gauge",
        "Error of a narrower build against the original, on live traffic.",
    ),
    "opserve_build_tolerance_ratio": ("gauge", "The error at which that build is withdrawn."),
    "opserve_build_reverted": ("gauge", "1 if a tuned build was withdrawn because it drifted or failed."),
    "nv_inference_pending_request_count": ("gauge", "Triton's metric of this name."),
    **{f"nv_inference_{name}": ("counter", "Triton's metric of this name.") for name in _TRITON_COUNTERS},
}
_HEADERS = {
    name: f"# HELP {name} {text}\n# TYPE {name} {kind}\n".encode() for name, (kind, text) in _FAMILIES.items()
}


@functools.lru_cache(maxsize=1 << 15)
def _labels(name: str, version: int, *more: tuple[str, str]) -> str:
    def quoted(text: str) -> str:
        # For printable text, JSON's quoting is Prometheus's.
        return json.dumps("".join(filter(str.isprintable, text)), ensure_ascii=False)

    return ",".join(
        f"{label}={quoted(value)}"
        for label, value in sorted([("model", name), ("version", str(version)), *more])
    )


@functools.lru_cache(maxsize=1 << 13)
def _histogram_template(kind: str, model: str, version: int, values: tuple[str, ...]) -> str:
    name, further, buckets, _ = _HISTOGRAMS[kind]
    more = tuple(zip(further, values, strict=True))
    bounds = [*(f"{bound:g}" for bound in buckets), "+Inf"]
    starts = [
        f"{name}_bucket{{{_labels.__wrapped__(model, version, *more, ('le', bound))}}}" for bound in bounds
    ]
    starts += [f"{name}_{part}{{{_labels(model, version, *more)}}}" for part in ("count", "sum")]
    return " %d\n".join(start.replace("%", "%%") for start in starts) + " %r\n"


def model_series(supervisor: Supervisor, totals: Totals) -> list[bytes]:
    """The text of every version's series, as parts to be joined."""
    served: list[Identity] = [*supervisor.catalog, CONVERSIONS]
    texts = [_states(supervisor, totals, served)]
    for model in served:
        counts = totals.counts[model.key]
        if counts.text is None:
            counts.text = _counted(model, counts)
        texts.append(counts.text)
    return [
        part
        for name, header in _HEADERS.items()
        for part in (header, *[each[name] for each in texts if name in each])
    ]


class _Lines(defaultdict[str, list[str]]):
    """Lines of Prometheus text, by metric name."""

    def __init__(self) -> None:
        super().__init__(list)

    def add(self, name: str, model: str, version: int, value: float, *more: tuple[str, str]) -> None:
        self[name].append(f"{name}{{{_labels(model, version, *more)}}} {value}\n")

    def joined(self) -> dict[str, bytes]:
        return {name: "".join(lines).encode() for name, lines in self.items()}


def _states(supervisor: Supervisor, totals: Totals, served: Iterable[Identity]) -> dict[str, bytes]:
    """The gauges. They can change while nothing is counted, so their text is never cached."""
    lines, pending, now = _Lines(), totals.pending(), time.monotonic()
    for version in supervisor.read_versions():
        own = version.name, version.number
        lines.add("opserve_model_ready", *own, int(version.is_ready))
        for device, opened in version.opened.items():
            lines.add("opserve_cpu_fallback_nodes", *own, opened.cpu_fallback_nodes, ("device", device))
    for build in supervisor.tuner.read():
        own, place = (build.name, build.number), ("device", build.device)
        lines.add("opserve_build_reverted", *own, int(build.is_reverted), place)
        if build.live_error is not None:
            lines.add("opserve_build_error_ratio", *own, build.live_error, place)
            lines.add("opserve_build_tolerance_ratio", *own, build.tolerance, place)
    shares_of = functools.cache(supervisor.catalog.shares)
    for model in served:
        own = model.name, model.version
        if isinstance(model, Model):
            lines.add("nv_inference_pending_request_count", *own, pending[model.key])
            lines.add("opserve_traffic_ratio", *own, shares_of(model.name).get(model.version, 0))
            shadow, figures = supervisor.catalog.shadows.get(model.name), totals.counts[model.key].shadow
            if shadow and shadow.version == model.version:
                _add_shadow(lines, model, figures or ShadowFigures())
        for device, sampled in totals.counts[model.key].sampled.items():
            lines.add("opserve_profile_age_seconds", *own, round(now - sampled.at, 3), ("device", device))
    return lines.joined()


def _add_shadow(lines: _Lines, model: Model, figures: ShadowFigures) -> None:
    own, compared = (model.name, model.version), figures.comparison
    counts = {"compared": compared.answers, "failed": figures.failures, "dropped": figures.dropped}
    for result, count in counts.items():
        lines.add("opserve_shadow_requests_total", *own, count, ("result", result))
    for side, seconds in (("serving", figures.serving_seconds), ("candidate", figures.candidate_seconds)):
        lines.add("opserve_shadow_run_seconds_total", *own, seconds, ("side", side))
    gauges = {
        "error_ratio": compared.error if compared.answers else None,
        "top1_agreement_ratio": compared.top1_agreement,
        "lowest_cosine": compared.lowest_cosine,
    }
    for name, value in gauges.items():
        if value is not None:
            lines.add(f"opserve_shadow_{name}", *own, value)


def _counted(model: Identity, counts: Counts) -> dict[str, bytes]:
    lines, own = _Lines(), (model.name, model.version)
    for (kind, values), vector in counts.series.items():
        if kind in _HISTOGRAMS:
            buckets = list(itertools.accumulate(vector[:-1]))
            template = _histogram_template(kind, *own, values)
            lines[_HISTOGRAMS[kind][0]].append(template % (*buckets, buckets[-1], vector[-1]))
            if kind == "request":
                lines.add("opserve_requests_total", *own, int(buckets[-1]), ("status", "200"))
        elif kind == "failures":
            lines.add("opserve_requests_total", *own, int(vector[0]), ("status", values[0]))
        elif kind == "estimate":
            labels = zip(_OP, values, strict=True)
            lines.add("opserve_op_estimated_seconds_total", *own, vector[0], *labels)
    for device, sampled in counts.sampled.items():
        lines.add("opserve_profile_info", *own, 1, ("device", device), ("timing", sampled.timing))
    if isinstance(model, Model):
        _add_tritons(lines, model, counts)
    return lines.joined()


def _add_tritons(lines: _Lines, model: Model, counts: Counts) -> None:
    own, failures = (model.name, model.version), Counter[str]()
    values = {
        "request_success": counts.count("request"),
        "count": int(counts.sum("rows")),
        "exec_count": counts.executions(model),
        **{f"{name}_duration_us": int(1e6 * counts.sum(stage)) for name, stage in _TRITON_STAGES.items()},
    }
    for name, value in values.items():
        lines.add(f"nv_inference_{name}", *own, value)
    for status, vector in counts.labelled("failures").items():
        failures[_FAILURE_REASONS.get(status, "OTHER")] += int(vector[0])
    for reason in ("REJECTED", "CANCELED", "BACKEND", "OTHER"):
        lines.add("nv_inference_request_failure", *own, failures[reason], ("reason", reason))
