"""The supervisor's totals over all HTTP processes, and Triton's statistics made from them."""

import asyncio
import contextlib
import time
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np

from runtime.devices.device import Device
from runtime.ipc.frames import restore
from runtime.ipc.peer import PeerLostError
from runtime.models.model import Model
from runtime.pool.pool import Pool
from runtime.profiling.trace import RunTrace
from runtime.runtime import Runtime
from service.metrics.ledger import OP_BUCKETS, Delta, Ledger, Series, Vector, add, histogram

# Op types come from uploaded files. Past this many in one model, the rest count as one.
_MAX_OP_TYPES = 128
_MIRROR_SECONDS = 2.0


class Handover(msgspec.Struct):
    """One process's counts since the last handover, and its view of the queues now."""

    delta: Delta
    waiting: dict[str, int]
    fill: dict[str, float]
    pending: dict[int, int]

    @classmethod
    def of(cls, ledger: Ledger, pool: Pool) -> "Handover":
        return cls(ledger.take(), pool.waiting(), pool.fill(), pool.pending_by_model())


@dataclass
class Sampled:
    """The op shares of a model's latest window on one device."""

    timing: str
    at: float = 0.0
    shares: dict[str, float] = field(default_factory=dict)
    op_types: set[str] = field(default_factory=set)
    # The run time that the estimates have shared out so far.
    shared_seconds: float = 0.0


class Totals(Ledger):
    """Also the supervisor's own ledger, and the runtime's observer."""

    def __init__(self) -> None:
        super().__init__()
        self.series: dict[Series, Vector] = {}
        self.sampled: dict[tuple[int, str], Sampled] = {}
        self.busy_seconds: defaultdict[str, float] = defaultdict(float)
        self.handovers: list[Handover] = []

    def profiled(self, key: int, device: Device, runs: list[RunTrace]) -> None:
        sampled = self.sampled.setdefault((key, device.name), Sampled(device.timing))
        calls: defaultdict[str, list[tuple[float, int]]] = defaultdict(list)
        for node in (node for run in runs for node in run.nodes):
            op_type = node.op_type[:128]
            if len(sampled.op_types) < _MAX_OP_TYPES:
                sampled.op_types.add(op_type)
            calls[op_type if op_type in sampled.op_types else "other"].append(
                (node.self_us / node.calls / 1e6, node.calls)
            )
        seconds = {}
        for op_type, timed in calls.items():
            lengths, counts = np.array(timed).T
            vector = histogram(lengths, OP_BUCKETS, counts)
            add(self.series, (key, "op", (device.name, op_type)), vector)
            seconds[op_type] = vector[-1]
        total = sum(seconds.values())
        sampled.at = time.monotonic()
        sampled.shares = {
            op_type: each / total if total else 1 / len(seconds) for op_type, each in seconds.items()
        }

    async def collect(self, runtime: Runtime) -> None:
        """Takes in every process's counts, and drops the series of models that are gone."""

        async def ask(answer: asyncio.Future[Any]) -> None:
            with contextlib.suppress(PeerLostError):
                handovers.append(self._accept(restore(await answer, Handover)))

        handovers = [self._accept(Handover.of(self, runtime.pool))]
        if asked := [
            asyncio.create_task(ask(mirror.call("hand_over"))) for mirror in runtime.registry.mirrors
        ]:
            await asyncio.wait(
                asked, timeout=_MIRROR_SECONDS
            )  # A late answer still counts, at the next scrape.
        self.handovers = handovers
        known = runtime.registry.by_key
        self.series = {series: vector for series, vector in self.series.items() if series[0] in known}
        self.sampled = {place: sampled for place, sampled in self.sampled.items() if place[0] in known}
        for (key, device), sampled in self.sampled.items():
            unshared = self.sum(key, "run", device) - sampled.shared_seconds
            sampled.shared_seconds += unshared
            for op_type, share in sampled.shares.items():
                add(self.series, (key, "estimate", (device, op_type)), np.array([share * unshared]))

    def sum(self, key: int, kind: str, *labels: str) -> float:
        vector = self.series.get((key, kind, labels))
        return 0.0 if vector is None else float(vector[-1])

    def count(self, key: int, kind: str, *labels: str) -> int:
        vector = self.series.get((key, kind, labels))
        return 0 if vector is None else int(vector[:-1].sum())

    def pending(self) -> Counter[int]:
        return sum((Counter(each.pending) for each in self.handovers), Counter())

    def statistics(self, models: Iterable[Model]) -> list[dict[str, Any]]:
        labelled: defaultdict[tuple[int, str], list[tuple[str, Vector]]] = defaultdict(list)
        for (key, kind, labels), vector in self.series.items():
            if kind in ("batch", "failures"):
                labelled[key, kind].append((labels[0], vector))
        return [
            self._statistics(each, labelled[each.key, "batch"], labelled[each.key, "failures"])
            for each in models
        ]

    def _statistics(
        self, model: Model, batches: list[tuple[str, Vector]], failures: list[tuple[str, Vector]]
    ) -> dict[str, Any]:
        def stage(kind: str) -> dict[str, int]:
            return _duration(self.count(model.key, kind), self.sum(model.key, kind))

        return {
            "name": model.name,
            "version": str(model.version),
            "last_inference": int(self.sum(model.key, "last_request") * 1000),
            "inference_count": int(self.sum(model.key, "rows")),
            "execution_count": self.count(model.key, "request")
            if model.pipeline
            else int(sum(each[0] for _, each in batches)),
            "inference_stats": {
                "success": stage("request"),
                "fail": _duration(sum(each[0] for _, each in failures), sum(each[1] for _, each in failures)),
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
                    "batch_size": int(size),
                    "compute_input": _duration(count, 0),
                    "compute_infer": _duration(count, seconds),
                    "compute_output": _duration(count, 0),
                }
                for size, (count, seconds) in sorted(batches, key=lambda batch: int(batch[0]))
            ],
            "memory_usage": [],
        }

    def _accept(self, handover: Handover) -> Handover:
        for series, vector in handover.delta:
            add(self.series, series, np.array(vector))
            if series[1] == "run":
                self.busy_seconds[series[2][0]] += vector[-1]
        return handover


def _duration(count: float, seconds: float) -> dict[str, int]:
    return {"count": int(count), "ns": int(seconds * 1e9)}
