"""The series of each model, as Prometheus text.

Written from templates: for a hundred models prometheus-client takes over a tenth of a second, and it
would add `_total` to the names of Triton's counters.
"""

import functools
import itertools
import json
import time
from collections import Counter, defaultdict
from collections.abc import Sequence

from runtime.models.model import REFORMAT, Model
from runtime.runtime import Runtime
from service.metrics.ledger import OP_BUCKETS, ROW_BUCKETS, SECONDS_BUCKETS
from service.metrics.totals import Totals
from service.status import CLIENT_GONE

_OP = ("device", "op_type")

# By what the ledger calls it: the name, further labels, buckets and help.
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
    "opserve_model_ready": ("gauge", "0 for a version that is loading or failed to load."),
    "opserve_profile_age_seconds": ("gauge", "Age of the latest op samples."),
    "opserve_profile_info": (
        "gauge",
        "What op times measure: compute, or on an accelerator only each node's launch.",
    ),
    "opserve_cpu_fallback_nodes": (
        "gauge",
        "Nodes that run on the CPU because the device's provider lacks them.",
    ),
    "nv_inference_pending_request_count": ("gauge", "Triton's metric of this name."),
    **{f"nv_inference_{name}": ("counter", "Triton's metric of this name.") for name in _TRITON_COUNTERS},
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


class ModelSeries:
    def __init__(self, runtime: Runtime, totals: Totals) -> None:
        self._lines: defaultdict[str, list[str]] = defaultdict(list)
        models = {each.key: each for each in runtime.executor.catalog}
        self._add_counts(models | {REFORMAT.key: REFORMAT}, totals)
        self._add_states(runtime)
        self._add_tritons(list(models.values()), totals)

    def text(self) -> str:
        return "".join(
            f"# HELP {name} {text}\n# TYPE {name} {kind}\n{''.join(self._lines[name])}"
            for name, (kind, text) in _FAMILIES.items()
        )

    def _add(self, name: str, model: str, version: int, value: float, *more: tuple[str, str]) -> None:
        self._lines[name].append(f"{name}{{{_labels(model, version, *more)}}} {value}\n")

    def _add_counts(self, models: dict[int, Model], totals: Totals) -> None:
        for (key, kind, values), vector in totals.series.items():
            if not (model := models.get(key)):
                continue
            own = model.name, model.version
            if kind in _HISTOGRAMS:
                *counts, total = vector.tolist()
                counts = list(itertools.accumulate(counts))
                self._lines[_HISTOGRAMS[kind][0]].append(
                    _histogram_template(kind, *own, values) % (*counts, counts[-1], total)
                )
                if kind == "request":
                    self._add("opserve_requests_total", *own, int(counts[-1]), ("status", "200"))
            elif kind == "failures":
                self._add("opserve_requests_total", *own, int(vector[0]), ("status", values[0]))
            elif kind == "estimate":
                self._add(
                    "opserve_op_estimated_seconds_total",
                    *own,
                    float(vector[0]),
                    *zip(_OP, values, strict=True),
                )
        now = time.monotonic()
        for (key, device), sampled in totals.sampled.items():
            if model := models.get(key):
                own = model.name, model.version
                self._add("opserve_profile_age_seconds", *own, now - sampled.at, ("device", device))
                self._add("opserve_profile_info", *own, 1, ("device", device), ("timing", sampled.timing))

    def _add_states(self, runtime: Runtime) -> None:
        for entry in runtime.registry:
            if entry.loaded or entry.failure or entry.is_loading:
                self._add("opserve_model_ready", entry.name, entry.number, int(bool(entry.loaded)))
            for device, opened in entry.loaded.opened.items() if entry.loaded else ():
                self._add(
                    "opserve_cpu_fallback_nodes",
                    entry.name,
                    entry.number,
                    opened.cpu_fallback_nodes,
                    ("device", device),
                )

    def _add_tritons(self, models: Sequence[Model], totals: Totals) -> None:
        pending, failures, runs = totals.pending(), Counter[tuple[int, str]](), Counter[int]()
        for (key, kind, labels), vector in totals.series.items():
            if kind == "failures":
                failures[key, _FAILURE_REASONS.get(labels[0], "OTHER")] += int(vector[0])
            elif kind == "run":
                runs[key] += totals.count(key, kind, *labels)
        for model in models:
            key, own = model.key, (model.name, model.version)
            successes = totals.count(key, "request")
            values = {
                "request_success": successes,
                "count": int(totals.sum(key, "rows")),
                "exec_count": successes if model.pipeline else runs[key],
                "pending_request_count": pending[key],
                **{
                    f"{name}_duration_us": int(1e6 * totals.sum(key, stage))
                    for name, stage in _TRITON_STAGES.items()
                },
            }
            for name, value in values.items():
                self._add(f"nv_inference_{name}", *own, value)
            for reason in ("REJECTED", "CANCELED", "BACKEND", "OTHER"):
                self._add("nv_inference_request_failure", *own, failures[key, reason], ("reason", reason))
