"""Triton's statistics extension."""

from collections.abc import Iterable
from typing import Any

from opserve.runtime.core.model import Model
from opserve.service.metrics.totals import Counts, Totals


def statistics(totals: Totals, models: Iterable[Model]) -> list[dict[str, Any]]:
    return [_of_model(each, totals.counts[each.key]) for each in models]


def _of_model(model: Model, counts: Counts) -> dict[str, Any]:
    def stage(kind: str) -> dict[str, int]:
        return _duration(counts.count(kind), counts.sum(kind))

    failures = counts.labelled("failures").values()
    batches = {int(size): vector for size, vector in counts.labelled("batch").items()}
    return {
        "name": model.name,
        "version": str(model.version),
        "last_inference": int(counts.sum("last_request") * 1000),
        "inference_count": int(counts.sum("rows")),
        "execution_count": counts.executions(model),
        "inference_stats": {
            "success": stage("request"),
            "fail": _duration(sum(each[0] for each in failures), sum(each[1] for each in failures)),
            "queue": stage("queue"),
            "compute_input": stage("decode"),
            "compute_infer": stage("compute"),
            "compute_output": stage("encode"),
            "cache_hit": _duration(0, 0),
            "cache_miss": _duration(0, 0),
        },
        "response_stats": {},
        "batch_stats": [
            {
                "batch_size": size,
                "compute_input": _duration(count, 0),
                "compute_infer": _duration(count, seconds),
                "compute_output": _duration(count, 0),
            }
            for size, (count, seconds) in sorted(batches.items())
        ],
        "memory_usage": [],
    }


def _duration(count: float, seconds: float) -> dict[str, int]:
    return {"count": int(count), "ns": int(seconds * 1e9)}
