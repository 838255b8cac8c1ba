"""What is sent to which model, and how."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np

from benchmarks.models import FIELDS, MODELS
from benchmarks.passages import passages

Tensors = dict[str, np.ndarray]
Encoding = Literal["json", "nested", "gzip", "binary", "grpc"]
SEQUENCES = 128


@dataclass(frozen=True)
class Workload:
    model: str
    # Takes a random generator. One that draws real inputs also takes `fresh`.
    draw: Callable[..., Tensors]
    connections: int
    encoding: Encoding = "json"
    # opserve's rate over its peer's that is aimed at; None where Triton cannot do the work.
    target: float | None = 1.0
    distinct_requests: int = 4
    copies: int = 1
    key: str = ""
    # A model that runs before `model`, in a pipeline.
    first_step: str = ""
    # Inputs that the server feeds from these outputs, within a sequence.
    state: Mapping[str, str] = field(default_factory=dict)
    path: str = ""
    parameters: Mapping[str, Any] = field(default_factory=dict)

    def files(self) -> dict[str, Path]:
        """The models that a server needs, by the name they are served under."""
        if self.copies > 1:
            return dict.fromkeys(self.called_names(), MODELS[self.model]())
        return {name: MODELS[name]() for name in (self.first_step, self.model) if name}

    def called_names(self) -> list[str]:
        if self.copies > 1:
            return [f"{self.model}{index}" for index in range(self.copies)]
        return ["pipeline" if self.first_step else self.model]

    def steps(self) -> list[dict[str, Any]]:
        return [
            {"model": self.first_step, "inputs": {"x": "x"}, "outputs": {"y": "between"}},
            {"model": self.model, "inputs": {"x": "between"}, "outputs": {"y": "y"}},
        ]

    def inputs(self) -> list[Tensors]:
        random = np.random.default_rng(1)
        return [self.draw(random) for _ in range(self.distinct_requests)]


def noise(*shape: int, dtype: type = np.float32, name: str = "x") -> Callable[[np.random.Generator], Tensors]:
    return lambda random: {name: random.standard_normal(shape, np.float32).astype(dtype)}


def sentence(random: np.random.Generator) -> Tensors:
    mean_tokens, sigma = 15, 0.6
    length = max(3, round(random.lognormal(np.log(mean_tokens) - sigma**2 / 2, sigma)))
    ids = random.integers(1000, 30000, (1, length))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def words(random: np.random.Generator) -> Tensors:
    return {"x": np.array([[f"wörd number {number}" for number in random.integers(10**6, size=16)]], object)}


def integers(random: np.random.Generator) -> Tensors:
    return {"x": random.integers(-(2**60), 2**60, (1, 512))}


def fields(random: np.random.Generator) -> Tensors:
    return {name: random.standard_normal((1, 1), np.float32) for name in FIELDS}


SMALL = Workload("mlp", noise(1, 30), 64, distinct_requests=128)
TABLE = Workload("mlp", noise(256, 30), 8)
IMAGE = Workload("resnet18", noise(1, 3, 224, 224, name="input"), 4, "binary")
CONV = Workload("conv", noise(1, 64, 32, 32, dtype=np.float16), 8, "binary")
TEXT = Workload("minilm", sentence, 16, distinct_requests=128)

CORE = {
    "rerank": Workload("reranker", partial(passages, 16), 2, target=2.2, distinct_requests=12),
    "max-length": Workload(
        "reranker", partial(passages, 1, padded_to=256), 8, target=4.0, distinct_requests=128
    ),
    "small": replace(SMALL, target=4.0),
    "single": replace(SMALL, connections=1, target=1.6),
    "table": replace(TABLE, target=2.4),
    "conv": replace(CONV, target=1.6),
    "text": replace(TEXT, target=1.9),
    "image-json": replace(IMAGE, encoding="json", target=1.5),
    "image": IMAGE,
}

WIDE = {
    "small-binary": replace(SMALL, encoding="binary"),
    "strings": Workload("strings", words, 16),
    "strings-binary": Workload("strings", words, 16, "binary"),
    "int64": Workload("int64", integers, 16),
    "fp16-json": Workload("fp16", noise(1, 1024, dtype=np.float16), 16, target=None),
    "nested": replace(TABLE, encoding="nested"),
    "many-inputs": Workload("fields", fields, 16),
    "large-output": Workload("widen", noise(4, 4), 4, "binary"),
    "large-output-json": Workload("widen", noise(1, 4), 4),
    "100mb": Workload("peak", noise(1, 25_000_000), 1, "binary", distinct_requests=1),
    "grpc-small": replace(SMALL, encoding="grpc"),
    "grpc-conv": replace(CONV, encoding="grpc"),
    "gzip": replace(TABLE, encoding="gzip"),
    "keys": replace(SMALL, key="key-for-the-benchmark"),
    "pipeline": replace(SMALL, first_step="scale"),
    "sequences": Workload(
        "recurrent", noise(1, 30), 16, distinct_requests=SEQUENCES * 8, state={"state": "next"}
    ),
    "100-models": replace(SMALL, copies=100, distinct_requests=100),
}
