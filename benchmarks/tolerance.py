"""What `--tolerance` gains on real models, and its error on real inputs that the search has not seen."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import httpx
import numpy as np

from benchmarks import calls, hub_models
from benchmarks.assets import MINILM
from benchmarks.compare import PEER, Outcomes, Plan, compare, is_clean, markdown, number
from benchmarks.contenders import Cores, Measure, manage, on_opserve, on_triton, opserve_serving, tuned
from benchmarks.passages import passages, real_sentence
from benchmarks.photographs import photograph
from benchmarks.processes import Server
from benchmarks.workloads import Workload

TOLERANCE = 0.02
# The tolerance bounds the error of many rows together. One value of one answer may be further off.
_SINGLE_VALUE_TOLERANCE = 10 * TOLERANCE
_ACCURACY_HEADER = ["Serving build", "Error on fresh inputs", "Lowest cosine", "Top-1 agreement"]


def _photographs(model: str, name: str, target: float | None = None) -> Workload:
    return Workload(model, partial(photograph, name), 4, "binary", target, distinct_requests=24)


def _unseen(name: str, repository: str, kind: hub_models.Kind) -> Workload:
    if kind.startswith("image"):
        return replace(_photographs(name, "pixel_values"), distinct_requests=16)
    return Workload(name, partial(real_sentence, repository, has_types=False), 8, distinct_requests=64)


WORKLOADS = {
    "text-tolerance": Workload(
        "minilm", partial(real_sentence, MINILM), 16, target=3.0, distinct_requests=128
    ),
    "rerank-tolerance": Workload("reranker", partial(passages, 16), 2, target=4.0, distinct_requests=12),
    "image-tolerance": _photographs("resnet18", "input", 1.9),
    "resnet50-tolerance": _photographs("resnet50", "pixel_values", 1.8),
}
UNSEEN = {name: _unseen(name, *source) for name, source in hub_models.UNSEEN.items()}


@dataclass(frozen=True)
class Accuracy:
    """The figures are against onnxruntime, called directly. Some mean nothing for some outputs."""

    build: str
    error: float
    cosine: float | None
    top_1: float | None

    def cells(self) -> list[str]:
        cosine = "" if self.cosine is None else f"{self.cosine:.5f}"
        return [self.build, f"{self.error:.2g}", cosine, "" if self.top_1 is None else f"{self.top_1:.0%}"]


def accuracy_of(server: Server, workload: Workload) -> Accuracy:
    """Every workload here has one output."""
    candidates = manage(server, "GET", f"/v2/models/{workload.model}/tuning").json()["candidates"]
    fresh = calls.prepare(replace(workload, draw=partial(workload.draw, fresh=True)))
    (name,) = fresh[0].expected
    with httpx.Client(base_url=server.url, timeout=120, trust_env=False, verify=calls.TLS) as client:
        answers = [calls.call_http(client, call).as_numpy(name) for call in fresh]
    actual, expected = (
        np.concatenate([each.reshape(-1, each.shape[-1]) for each in arrays], dtype=np.float64)
        for arrays in (answers, [call.expected[name] for call in fresh])
    )
    norm = np.linalg.norm
    cosines = (actual * expected).sum(1) / norm(actual, axis=1) / norm(expected, axis=1)
    return Accuracy(
        next(each["name"] for each in candidates if each["serving"]),
        norm(actual - expected) / norm(expected),
        cosines.min() if actual.shape[1] > 1 else None,
        (actual.argmax(1) == expected.argmax(1)).mean() if _is_classifier(workload.model) else None,
    )


def _is_classifier(model: str) -> bool:
    return model.startswith("resnet") or hub_models.UNSEEN.get(model, ("", ""))[1].endswith("classifier")


@contextmanager
def _within(
    tolerance: float, accuracies: dict[float, Accuracy], workload: Workload, cores: Cores
) -> Iterator[Measure]:
    """Notes the accuracy after the measurement, so that a fall-back during it would show."""
    with opserve_serving(workload, cores, "--tolerance", str(tolerance)) as server:
        yield tuned(server, workload, cores, _SINGLE_VALUE_TOLERANCE if tolerance else calls.TOLERANCE)
        accuracies[tolerance] = accuracy_of(server, workload)


def against_triton(workloads: Iterable[tuple[str, Workload]], plan: Plan) -> bool:
    lines, clean = [], True
    for label, workload in workloads:
        accuracies: dict[float, Accuracy] = {}
        contenders = {"opserve": partial(_within, TOLERANCE, accuracies), PEER: on_triton}
        outcomes = compare(workload, contenders, plan)
        if _has_failed(label, outcomes):
            clean = False
            continue
        ours, theirs, accuracy = outcomes["opserve"].rate, outcomes[PEER].rate, accuracies[TOLERANCE]
        clean &= accuracy.error <= TOLERANCE
        is_met = ours / theirs >= workload.target and accuracy.error <= TOLERANCE
        verdict = f"{workload.target} {'met' if is_met else 'missed'}"
        lines.append(
            [label, number(ours), number(theirs), f"{ours / theirs:#.3g}", verdict, *accuracy.cells()]
        )
    _show(["Workload", "opserve: requests/s", f"{PEER}: requests/s", "Ratio", "Target"], lines)
    return clean


def against_the_original(workloads: Iterable[tuple[str, Workload]], plan: Plan) -> bool:
    """Speed-ups are of served requests, against the same server with `--no-tuning`."""
    lines, clean = [], True
    for label, workload in workloads:
        accuracies: dict[float, Accuracy] = {}
        contenders = {"original": partial(on_opserve, arguments=["--no-tuning"])}
        contenders |= {f"tolerance {each}": partial(_within, each, accuracies) for each in (0, TOLERANCE)}
        outcomes = compare(workload, contenders, plan)
        if _has_failed(label, outcomes):
            clean = False
            continue
        for tolerance, accuracy in sorted(accuracies.items()):
            clean &= accuracy.error <= (tolerance or calls.TOLERANCE)
            rate = outcomes[f"tolerance {tolerance}"].rate
            speedup = f"{rate / outcomes['original'].rate:#.3g}"
            lines.append([label, tolerance, number(rate), speedup, *accuracy.cells()])
    _show(["Model", "Tolerance", "Requests/s", "Speed-up"], lines)
    return clean


def _has_failed(label: str, outcomes: Outcomes) -> bool:
    failures = {name: each for name, each in outcomes.items() if not (is_clean(each) and each.rate)}
    if failures:
        print(f"{label}: {failures}\n")
    return bool(failures)


def _show(header: Sequence[str], lines: list[list[object]]) -> None:
    if lines:
        print(markdown([*header, *_ACCURACY_HEADER], lines), end="\n\n", flush=True)
