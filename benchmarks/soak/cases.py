"""The soak's models and requests. Expected answers come from arithmetic, or from onnxruntime run here."""

import itertools
import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from benchmarks.soak.calls import Array, Case, equals
from tests import models

# Only this device's worker is killed, so that a restart cannot hide a leak in the other.
VICTIM = "cpu:1"
# The budget holds the small models and two of the evicted ones.
MEMORY_BUDGET = "24MB"
EVICTED = [f"evicted{index}" for index in range(4)]
_EVICTED_WEIGHTS = 2_000_000
_LARGE_VALUES = 1_000_000
_SLOW_TURNS = 4000
_SEQUENCE_IDLE_SECONDS = 20

Inputs = dict[str, Array]


class Cases:
    def __init__(self) -> None:
        self._rng = np.random.default_rng(0)
        self._crashes = itertools.count()
        # The path and body of each PUT that prepares the server, in order.
        self.uploads: list[tuple[str, bytes]] = []
        self.heavy = self._serve("heavy", models.heavy(), lambda: self._rows(32))
        self.ordinary = self._ordinary()
        self.evicted = self._evicted()
        self.large = self._serve("large", models.plus(1), lambda: self._rows(1, _LARGE_VALUES), count=3)
        self.slow = self._serve("slow", models.spin(), lambda: {"turns": np.array(_SLOW_TURNS)}, count=1)
        self.pipelines, self.large_pipelines = self._pipelines()
        self.bad, self.malformed = self._bad()
        self._put("models/sum", models.accumulator())
        link = {"input": "before", "output": "after"}
        self._put("models/sum/state", {"state": [link], "idle_seconds": _SEQUENCE_IDLE_SECONDS})

    def crash(self) -> Case:
        """Each is new, since the server refuses a request that it knows to crash."""
        inputs = {"a": np.int32([-(2**31), next(self._crashes)]), "b": np.int32([-1, 1])}
        return Case("divide", inputs, (400, 500), {"device": VICTIM})

    def _rows(self, count: int = 0, width: int = 4) -> Inputs:
        return {"x": self._rng.standard_normal((count or self._rng.integers(1, 5), width), np.float32)}

    def _put(self, path: str, content: Any) -> None:
        body = json.dumps(content).encode() if isinstance(content, dict) else content.SerializeToString()
        self.uploads.append((f"/v2/{path}", body))

    def _serve(self, name: str, model: Any, inputs: Callable[[], Inputs], count: int = 64) -> list[Case]:
        """Uploads the model. The reference is given each request alone."""
        self._put(f"models/{name}", model)
        requests = [inputs() for _ in range(count)]
        answers = models.reference(model, requests)
        return [Case(name, each, equals(answer["y"])) for each, answer in zip(requests, answers, strict=True)]

    def _ordinary(self) -> list[Case]:
        rng = self._rng
        mixing = models.parse("(float[N, 4] x) => (float[N, 4] y) { y = Softmax<axis = 0>(x) }")
        self._put("models/swapped/versions/1", models.plus(1))
        return [
            *self._serve("mlp", models.mlp(), self._rows),
            *self._serve("fixed", models.mlp(rows=2), lambda: self._rows(2)),
            *self._serve("mixing", mixing, self._rows),
            *self._serve("gather", models.gather(), lambda: {"x": rng.integers(0, 10, rng.integers(1, 5))}),
            *self._serve(
                "divide", models.divide(), lambda: {k: rng.integers(1, 999, 1, np.int32) for k in "ab"}
            ),
            # Version v of this model adds v.
            *(
                Case("swapped", each, lambda y, v, x=each["x"]: equals(x + np.float32(v))(y, v))
                for each in (self._rows() for _ in range(64))
            ),
        ]

    def _evicted(self) -> list[Case]:
        def indices() -> Inputs:
            return {"x": self._rng.integers(0, _EVICTED_WEIGHTS, 2)}

        cases = []
        for seed, name in enumerate(EVICTED):
            table = models.floats(_EVICTED_WEIGHTS, seed=seed)
            model = models.parse("(int64[N] x) => (float[N] y) { y = Gather(table, x) }", table=table)
            cases += self._serve(name, model, indices, count=8)
        return cases

    def _pipelines(self) -> tuple[list[Case], list[Case]]:
        def step(model: str, source: str, target: str) -> dict[str, Any]:
            return {"model": model, "inputs": {"x": source}, "outputs": {"y": target}}

        self._put(
            "models/join", models.parse("(float[N, 4] a, float[N, 4] b) => (float[N, 4] y) { y = Sub(a, b) }")
        )
        join = {"model": "join", "inputs": {"a": "left", "b": "right"}, "outputs": {"y": "joined"}}
        fork = [step("large", "x", "left"), step("mixing", "x", "right"), join, step("mlp", "joined", "y")]
        self._put("pipelines/fork", {"steps": fork, "outputs": ["y"]})
        twice = [step("large", "x", "once"), step("large", "once", "y")]
        self._put("pipelines/twice", {"steps": twice, "outputs": ["y"]})
        requests = [self._rows() for _ in range(64)]
        joined = [{"x": x + 1 - np.exp(x) / np.exp(x).sum(axis=0)} for x in (each["x"] for each in requests)]
        answers = models.reference(models.mlp(), joined)
        return (
            [Case("fork", each, equals(answer["y"])) for each, answer in zip(requests, answers, strict=True)],
            [Case("twice", each.inputs, equals(each.inputs["x"] + 1 + 1)) for each in self.large],
        )

    def _bad(self) -> tuple[list[Case], list[Case]]:
        """Requests that no model can answer, and HTTP bodies that are no request at all."""
        good = Case("mlp", self._rows(), (400,))
        bad = [
            Case("gather", {"x": np.int64([1, 999])}, (400,)),
            Case("mlp", self._rows(1, 5), (400,)),
            Case("mlp", {"z": good.inputs["x"]}, (400,)),
            Case("fork", self._rows(1, 5), (400,)),
            Case("sum", self._rows(1, 2), (400,), {"sequence_id": "never begun"}),
            Case("absent", good.inputs, (404,)),
        ]
        bodies = b'{"inputs": [{"name": "x", "shape": [1, 4], "data": [1, 2', self._rng.bytes(300)
        return bad, [replace(good, encoded={"body": body}) for body in bodies]
