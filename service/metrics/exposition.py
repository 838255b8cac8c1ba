"""The text at /metrics. Series exist only for models that serve, so no client can make one up."""

import json
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from runtime.models.model import REFORMAT, Model
from runtime.runtime import Runtime
from service.metrics.ledger import OP_BUCKETS, ROW_BUCKETS, SECONDS_BUCKETS
from service.metrics.totals import Totals
from service.status import CLIENT_GONE

_MODEL = ("model", "version")
_OP = ("device", "op_type")

# By what the ledger calls it: the name, further labels, buckets and help.
_HISTOGRAMS = {
    "op": ("op_duration_seconds", _OP, OP_BUCKETS, "Time of one node's call, in sampled runs."),
    "request": ("request_duration_seconds", (), SECONDS_BUCKETS, "From a whole request to its reply."),
    "decode": ("decode_duration_seconds", (), SECONDS_BUCKETS, "Reading and checking a request."),
    "queue": ("queue_duration_seconds", (), SECONDS_BUCKETS, "A request's wait for its run."),
    "encode": ("encode_duration_seconds", (), SECONDS_BUCKETS, "Writing a reply."),
    "run": ("run_duration_seconds", ("device",), SECONDS_BUCKETS, "Time of one batch on the device."),
    "batch_rows": ("batch_rows", ("device",), ROW_BUCKETS, "Rows in one run, padding left out."),
}
_FAILURE_REASONS = {"503": "REJECTED", "504": "REJECTED", str(CLIENT_GONE): "CANCELED", "500": "BACKEND"}
_TRITON_STAGES = {
    "request": "success",
    **{name: name for name in ("queue", "compute_input", "compute_infer", "compute_output")},
}


class Scrape(Collector):
    """Made on the event loop from totals that were just collected; `render` may then run on any thread."""

    def __init__(self, runtime: Runtime, totals: Totals) -> None:
        models = [*runtime.executor.catalog]
        self._series = dict(totals.series)
        self._labels = {each.key: [each.name, str(each.version)] for each in (*models, REFORMAT)}
        self._gauges = [*_device_families(runtime, totals), *_model_families(runtime, totals, self._labels)]
        self._triton = "".join(_triton_lines(models, totals))

    def render(self) -> bytes:
        return generate_latest(self) + self._triton.encode()

    def collect(self) -> Iterator[Metric]:
        histograms = {
            kind: HistogramMetricFamily(f"opserve_{name}", text, labels=[*_MODEL, *labels])
            for kind, (name, labels, _, text) in _HISTOGRAMS.items()
        }
        bounds = {kind: [*(f"{bound:g}" for bound in each[2]), "+Inf"] for kind, each in _HISTOGRAMS.items()}
        requests = CounterMetricFamily(
            "opserve_requests", "Inference requests, by HTTP status.", labels=[*_MODEL, "status"]
        )
        estimates = CounterMetricFamily(
            "opserve_op_estimated_seconds",
            "Measured run time, shared out by the latest samples.",
            labels=[*_MODEL, *_OP],
        )
        for (key, kind, labels), vector in self._series.items():
            if key not in self._labels:
                continue
            values = [*self._labels[key], *labels]
            if kind in histograms:
                buckets = list(zip(bounds[kind], np.cumsum(vector[:-1]).tolist(), strict=True))
                histograms[kind].add_metric(values, buckets, vector[-1])
            if kind == "request":
                requests.add_metric([*values, "200"], vector[:-1].sum())
            elif kind == "failures":
                requests.add_metric(values, vector[0])
            elif kind == "estimate":
                estimates.add_metric(values, vector[0])
        yield from (requests, estimates, *histograms.values(), *self._gauges)


def _family(
    name: str, text: str, labels: Sequence[str], samples: Iterable[tuple[Sequence[str], float | None]]
) -> Metric:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"opserve_{name}", text, labels=labels)
    for values, value in samples:
        if value is not None:
            family.add_metric(values, value)
    return family


def _device_families(runtime: Runtime, totals: Totals) -> Iterator[Metric]:
    handovers = totals.handovers
    readings = {
        each.device.name: {
            ("queue_depth", "Requests that wait for the device."): sum(
                one.waiting[each.device.name] for one in handovers
            ),
            ("queue_fill_ratio", "At 1 the queue refuses work."): max(
                one.fill[each.device.name] for one in handovers
            ),
            ("device_busy_seconds_total", "Time spent in runs."): totals.busy_seconds[each.device.name],
            ("worker_restarts_total", "Workers that died or hung."): each.restarts,
            ("device_up", "Whether the worker runs."): each.main.is_up,
            (
                "device_memory_bytes",
                "A GPU's used memory, or a CPU worker's resident memory.",
            ): each.main.status.memory_bytes,
            (
                "device_memory_limit_bytes",
                "The memory that the device has.",
            ): each.main.status.memory_total_bytes,
            ("device_utilization_ratio", "A GPU's own figure for its load."): each.main.status.utilization,
            ("device_resident_models", "Versions that are open on the device."): len(
                each.main.status.resident
            ),
        }
        for each in runtime.devices
    }
    for metric in next(iter(readings.values())):
        yield _family(
            *metric, ["device"], (([device], values[metric]) for device, values in readings.items())
        )
    yield _family("store_up", "Whether the store answered the last poll.", [], [([], runtime.library.is_up)])


def _model_families(runtime: Runtime, totals: Totals, labels: dict[int, list[str]]) -> Iterator[Metric]:
    now, placed = time.monotonic(), [*_MODEL, "device"]
    sampled = [
        ([*labels[key], device], each) for (key, device), each in totals.sampled.items() if key in labels
    ]
    entries = list(runtime.registry)
    yield _family(
        "model_ready",
        "0 for a version that is loading or failed to load.",
        _MODEL,
        (
            ([entry.name, str(entry.number)], bool(entry.loaded))
            for entry in entries
            if entry.loaded or entry.failure or entry.is_loading
        ),
    )
    yield _family(
        "profile_age_seconds",
        "Age of the latest op samples.",
        placed,
        ((values, now - each.at) for values, each in sampled),
    )
    yield _family(
        "profile_info",
        "What op times measure: compute, or on an accelerator only each node's launch.",
        [*placed, "timing"],
        (([*values, each.timing], 1) for values, each in sampled),
    )
    yield _family(
        "cpu_fallback_nodes",
        "Nodes that run on the CPU because the device's provider lacks them.",
        placed,
        (
            ([entry.name, str(entry.number), device], opened.cpu_fallback_nodes)
            for entry in entries
            if entry.loaded
            for device, opened in entry.loaded.opened.items()
        ),
    )


def _triton_lines(models: Sequence[Model], totals: Totals) -> Iterator[str]:
    """Written by hand, because prometheus-client would add `_total` to each counter's name."""
    pending, failures = totals.pending(), Counter[tuple[int, str]]()
    for (key, kind, labels), vector in totals.series.items():
        if kind == "failures":
            failures[key, _FAILURE_REASONS.get(labels[0], "OTHER")] += int(vector[0])
    families: dict[str, list[str]] = {}
    for model, stats in zip(models, totals.statistics(models), strict=True):
        # Names are printable, and for such text JSON's quoting is Prometheus's.
        own = f'model={json.dumps(model.name, ensure_ascii=False)},version="{model.version}"'
        stages = stats["inference_stats"]
        values = {
            "request_success": stages["success"]["count"],
            "count": stats["inference_count"],
            "exec_count": stats["execution_count"],
            "pending_request_count": pending[model.key],
            **{f"{name}_duration_us": stages[stage]["ns"] // 1000 for name, stage in _TRITON_STAGES.items()},
        }
        for name, value in values.items():
            families.setdefault(name, []).append(f"{{{own}}} {value}")
        for reason in ("REJECTED", "CANCELED", "BACKEND", "OTHER"):
            families.setdefault("request_failure", []).append(
                f'{{{own},reason="{reason}"}} {failures[model.key, reason]}'
            )
    for name, samples in families.items():
        yield f"# HELP nv_inference_{name} Triton's metric of this name.\n"
        yield f"# TYPE nv_inference_{name} {'gauge' if name == 'pending_request_count' else 'counter'}\n"
        yield from (f"nv_inference_{name}{sample}\n" for sample in samples)
