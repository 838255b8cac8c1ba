"""Measures contenders in turns, so that a drift in the machine's speed falls on all alike."""

import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from statistics import median

import httpx

from benchmarks.calls import WrongAnswerError
from benchmarks.contenders import Contender, Cores
from benchmarks.load import Result
from benchmarks.workloads import Workload

WARM_UP_SECONDS = 1
# Lets a server finish the requests that the load generator left behind.
SETTLE_SECONDS = 0.5
PEER = "Triton"

# A contender's medians, or why it has none.
Outcomes = dict[str, Result | str]


@dataclass(frozen=True)
class Plan:
    cores: Cores
    seconds: int
    rounds: int


def compare(workload: Workload, contenders: Mapping[str, Contender], plan: Plan) -> Outcomes:
    outcomes: Outcomes = {}
    with ExitStack() as started:
        measures = {}
        for name, contender in contenders.items():
            try:
                measures[name] = started.enter_context(contender(workload, plan.cores))
                measures[name](WARM_UP_SECONDS)
            except (WrongAnswerError, httpx.TransportError) as error:
                outcomes[name] = f"failed: {error}"
        runs: dict[str, list[Result]] = {name: [] for name in measures}
        for _ in range(plan.rounds):
            for name, measure in measures.items():
                time.sleep(SETTLE_SECONDS)
                runs[name].append(measure(plan.seconds))
                print(f"  {name}: {number(runs[name][-1].rate)} requests/s", file=sys.stderr)
    return outcomes | {name: _medians(results) for name, results in runs.items()}


def is_clean(outcome: Result | str) -> bool:
    return isinstance(outcome, Result) and not outcome.failed


def table(names: Sequence[str], rows: Mapping[str, tuple[Workload, Outcomes]], peer: str = PEER) -> str:
    """Ratios are the first contender's rate over each other's."""
    subject, *others = names
    header = ["Workload", *(f"{name}: requests/s" for name in names)]
    header += [f"{subject} / {name}" for name in others] + [f"Target over {peer}"] * (peer in names)
    timed = [name for name in names if any(_latency(outcomes.get(name)) for _, outcomes in rows.values())]
    header += [f"{name}: p50, p99 ms" for name in timed] + ["Failed"]

    def line(label: str, workload: Workload, outcomes: Outcomes) -> list[str]:
        results = {name: result for name, result in outcomes.items() if isinstance(result, Result)}
        rates = {name: result.rate for name, result in results.items() if result.rate}
        ratios = {name: rates[subject] / rates[name] for name in others if {name, subject} <= rates.keys()}
        cells = [
            label,
            *(number(results[name].rate) if name in results else outcomes.get(name, "") for name in names),
        ]
        cells += [f"{ratios[name]:#.3g}" if name in ratios else "" for name in others]
        if peer in names:
            met = peer in ratios and ratios[peer] >= workload.target and is_clean(outcomes[subject])
            cells.append(f"{workload.target} {'met' if met else 'missed'}" if peer in ratios else "")
        cells += [_latency(outcomes.get(name)) for name in timed]
        return [*cells, ", ".join(f"{name} {r.failed}" for name, r in results.items() if r.failed) or "0"]

    return markdown(header, (line(label, *row) for label, row in rows.items()))


def markdown(header: Sequence[str], lines: Iterable[Sequence[object]]) -> str:
    return "\n".join(
        f"| {' | '.join(map(str, cells))} |" for cells in [header, ["---"] * len(header), *lines]
    )


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _latency(outcome: Result | str | None) -> str:
    if not isinstance(outcome, Result) or outcome.p50_ms is None:
        return ""
    return f"{number(outcome.p50_ms)}, {number(outcome.p99_ms)}"


def _medians(results: list[Result]) -> Result:
    rate = median(result.rate for result in results)
    if results[0].p50_ms is None:
        return Result(rate)
    p50_ms, p99_ms = median(r.p50_ms for r in results), median(r.p99_ms for r in results)
    return Result(rate, p50_ms, p99_ms, sum(result.failed for result in results))
