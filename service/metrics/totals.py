"""The supervisor's totals over all HTTP processes."""

import asyncio
import contextlib
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec
import numpy as np

from opserve.runtime.core.conversions import CONVERSIONS
from opserve.runtime.core.device import Device
from opserve.runtime.core.model import Model
from opserve.runtime.core.readings import QueueReading
from opserve.runtime.core.traces import RunTrace
from opserve.runtime.ipc.peer import PeerLostError
from opserve.runtime.runtime import Supervisor
from opserve.runtime.serving.shadows import ShadowFigures
from opserve.service.metrics.ledger import OP_BUCKETS, Delta, Ledger, Series, Vector, add, histograms

# Op types come from uploaded files. Past this many in one model, the rest count as one.
_MAX_OP_TYPES = 128
_MIRROR_SECONDS = 2.0


class Handover(msgspec.Struct):
    """One process's counts since the last handover, and its view of the queues now."""

    delta: Delta
    queues: QueueReading
    # By model key.
    shadows: dict[int, ShadowFigures]


@dataclass
class Sampled:
    """Each op type's share of the time, in a version's latest profile window on one device."""

    timing: str
    at: float = 0.0
    shares: dict[str, float] = field(default_factory=dict)
    op_types: set[str] = field(default_factory=set)
    # The run time that the estimates have shared out so far.
    shared_seconds: float = 0.0


@dataclass(eq=False)
class Counts:
    """All that has been counted of one version."""

    series: dict[Series, Vector] = field(default_factory=dict)
    # By device.
    sampled: dict[str, Sampled] = field(default_factory=dict)
    shadow: ShadowFigures | None = None
    # The Prometheus text of `series` by metric name, cached until a series changes.
    text: dict[str, bytes] | None = None

    def add(self, series: Series, vector: Vector) -> None:
        add(self.series, series, vector)
        self.text = None

    def labelled(self, kind: str) -> dict[str, Vector]:
        """The series of a kind that has one label, by its value."""
        return {labels[0]: vector for (each, labels), vector in self.series.items() if each == kind}

    def sum(self, kind: str, *labels: str) -> float:
        vector = self.series.get((kind, labels))
        return 0.0 if vector is None else vector[-1]

    def count(self, kind: str, *labels: str) -> int:
        vector = self.series.get((kind, labels))
        return 0 if vector is None else int(sum(vector[:-1]))

    def executions(self, model: Model) -> int:
        """A pipeline has no runs of its own, so Triton counts its requests."""
        if model.pipeline:
            return self.count("request")
        return sum(self.count("run", device) for device in self.labelled("run"))

    def share_out_run_time(self) -> None:
        for device, sampled in self.sampled.items():
            unshared = self.sum("run", device) - sampled.shared_seconds
            sampled.shared_seconds += unshared
            for op_type, share in sampled.shares.items():
                self.add(("estimate", (device, op_type)), [share * unshared])


class Totals(Ledger):
    """The sums over all processes. It is also the supervisor's own ledger, and the runtime's observer."""

    def __init__(self) -> None:
        super().__init__()
        # By model key.
        self.counts: defaultdict[int, Counts] = defaultdict(Counts)
        self.busy_seconds: defaultdict[str, float] = defaultdict(float)
        self.handovers: list[Handover] = []
        self.ask_followers: Callable[[], list[asyncio.Future[Handover]]] = list

    def profiled(self, key: int, device: Device, runs: list[RunTrace]) -> None:
        counts = self.counts[key]
        sampled = counts.sampled.setdefault(device.name, Sampled(device.timing))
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
            table = np.array(timed)
            (vector,) = histograms(table[:, :1], OP_BUCKETS, table[:, 1])
            counts.add(("op", (device.name, op_type)), vector)
            seconds[op_type] = vector[-1]
        total = sum(seconds.values())
        sampled.at = time.monotonic()
        sampled.shares = {
            op_type: each / total if total else 1 / len(seconds) for op_type, each in seconds.items()
        }

    async def collect(self, supervisor: Supervisor) -> None:
        """Takes in every process's counts, and drops those of models that are gone."""

        async def ask(answer: asyncio.Future[Handover]) -> None:
            with contextlib.suppress(PeerLostError):
                handovers.append(self._accept(await answer))

        own = Handover(self.take(), supervisor.pool.read_queues(), supervisor.executor.shadows.take())
        handovers = [self._accept(own)]
        if asked := [asyncio.create_task(ask(answer)) for answer in self.ask_followers()]:
            # A late answer still counts, at the next scrape.
            await asyncio.wait(asked, timeout=_MIRROR_SECONDS)
        self.handovers = handovers
        for key in self.counts.keys() - {CONVERSIONS.key, *supervisor.registry.by_key}:
            del self.counts[key]
        for counts in self.counts.values():
            if counts.text is None:
                counts.share_out_run_time()

    def queue_depth(self, device: str) -> int:
        return sum(each.queues.waiting_by_device[device] for each in self.handovers)

    def pending(self) -> Counter[int]:
        return sum((Counter(each.queues.waiting_by_key) for each in self.handovers), Counter())

    def _accept(self, handover: Handover) -> Handover:
        for key, (kind, labels), vector in handover.delta:
            self.counts[key].add((kind, labels), vector)
            if kind == "run":
                self.busy_seconds[labels[0]] += vector[-1]
        for key, figures in handover.shadows.items():
            counts = self.counts[key]
            counts.shadow = counts.shadow.merged(figures) if counts.shadow else figures
        return handover
