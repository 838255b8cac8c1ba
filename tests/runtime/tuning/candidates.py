"""Stand-ins for the sandbox's candidates, whose speed and faults do not depend on the processor.

They are real builds of `y = x / k`. The model's name lists the candidates to offer, as in "crash.clip".
"""

import os
import time
from pathlib import Path

import numpy as np
import onnx

from opserve.runtime.core.build import Build
from opserve.runtime.core.candidates import Attempt, MadeBuild, Offer, Recipe, RecipeStep, Subject
from opserve.runtime.core.comparison import Comparison
from opserve.runtime.core.tensors import Tensor
from tests import models

CLIPPED_AT = 10
SIGNATURE = "(float[N, 4] x, int32[N, 1] k) => (float[N, 4] y)"
DIVIDE = "f = Cast<to = 1>(k) q = Div(x, f)"
# For each kind: its speed-up, whether it is exact, and how it gets `y` from the quotient `q`.
KINDS = {
    "same": (1.5, True, "y = Identity(q)"),
    # Off by 1%, and far off for large values.
    "clip": (3.0, False, "c = Min(q, limit) y = Mul(c, gain)"),
    # Fails where k is 5 or more.
    "picky": (2.0, True, "g = Gather(ones, k) y = Mul(q, g)"),
    # Kills its process where k is -1.
    "fatal": (2.0, True, "d = Div(least, k) e = Cast<to = 1>(d) z = Sub(e, e) y = Add(q, z)"),
    "unopenable": (9.0, True, "y = NoSuchOp(q)"),
}


def original():
    return models.parse(f"{SIGNATURE} {{ f = Cast<to = 1>(k) y = Div(x, f) }}")


def list_candidates(subject: Subject, tolerance: float) -> list[Offer]:
    offers = [Offer(kind, kind != "clip", False) for kind in subject.model.name.split(".")]
    return [each for each in offers if each.is_exact or tolerance]


def make_build(subject: Subject, recipe: Recipe, folder: Path) -> MadeBuild:
    _, is_exact, nodes = KINDS[recipe[0].kind]
    weights = {"limit": np.float32(CLIPPED_AT), "gain": np.float32(1.01), "ones": np.ones(5, "f4")}
    model = models.parse(f"{SIGNATURE} {{ {DIVIDE} {nodes} }}", least=np.int32(-(2**31)), **weights)
    onnx.save(model, folder / "model.onnx")
    return MadeBuild(Build(str(folder / "model.onnx")), recipe, is_exact)


def try_candidate(
    subject: Subject,
    kind: str,
    base: Attempt | None,
    samples: list[list[Tensor]],
    batch_sizes: list[int],
    tolerance: float,
    folder: Path,
) -> Attempt:
    if kind == "crash":
        os.abort()
    while kind == "hang":
        time.sleep(1)
    if kind == "clip" and not samples:
        return Attempt(kind, "there are no samples")
    made, comparison = make_build(subject, (RecipeStep(kind),), folder), Comparison()
    comparison.add({"y": np.ones(1)}, {"y": np.ones(1) * (1 if made.is_exact else 1.01)})
    reason = f"tried on {len(samples)} samples at priority {os.nice(0)}"
    return Attempt(
        kind, reason, made if comparison.is_within(tolerance) else None, KINDS[kind][0], comparison
    )
