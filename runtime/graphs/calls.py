"""What the supervisor may run in a sandbox, as `sandbox.call(calls.unpack, ...)`.

This is the only module of its folder that the supervisor imports. Each function imports the real one when
it is called, which keeps onnx and the engine out of the supervisor.
"""

from pathlib import Path
from typing import Any

from opserve.runtime.core.build import Build
from opserve.runtime.core.bundle import Bundle
from opserve.runtime.core.candidates import Attempt, MadeBuild, Offer, Recipe, Subject
from opserve.runtime.core.device import Device
from opserve.runtime.core.errors import InvalidError
from opserve.runtime.core.facts import Facts, Trial
from opserve.runtime.core.model import Model
from opserve.runtime.core.tensors import Tensor, TensorSpec
from opserve.runtime.core.traces import RunTrace
from opserve.runtime.core.variants import Adaptation, QuantizeReport

# A sandbox's template imports this module once, and with it the libraries that are slow to import.
PRELOADED = "opserve.runtime.graphs.reading.inspection"


def unpack(upload: Path, folder: Path, max_bytes: int) -> Bundle:
    from opserve.runtime.graphs.reading.intake import unpack

    return unpack(upload, folder, max_bytes)


def collect(model: Path | None, extras: dict[str, Path], folder: Path) -> tuple[Bundle, list[Path]]:
    from opserve.runtime.graphs.reading.intake import collect

    return collect(model, extras, folder)


def external_locations(model: Path) -> list[str]:
    """The external data files that a model names. A damaged file names none; loading it gives the reason."""
    from opserve.runtime.graphs.reading.formats import may_have_external_data

    # This check comes before the import, because onnx is slow to import and most models need no parse.
    if not may_have_external_data(model):
        return []
    from opserve.runtime.graphs.reading.parsing import external_sizes, parse

    try:
        proto = parse(model)
    except InvalidError:
        return []
    return list(external_sizes(proto))


def extract_model(export: Path, folder: Path, target: Path) -> None:
    from opserve.runtime.graphs.reading.intake import extract_model

    extract_model(export, folder, target)


def inspect(model: Path, device: Device, try_out: bool, others: tuple[Device, ...]) -> Facts:
    from opserve.runtime.graphs.reading.inspection import inspect

    return inspect(model, device, try_out, others)


def try_example(model: Model, build: Build, device: Device, example: list[Tensor], seconds: float) -> Trial:
    from opserve.runtime.graphs.trials import try_example

    return try_example(model, build, device, example, seconds)


def measure(
    model: Model, build: Build, device: Device, inputs: list[Tensor], runs: int, seconds: float
) -> list[RunTrace]:
    from opserve.runtime.graphs.plans.measuring import measure

    return measure(model, device, inputs, runs, seconds, build)


def build_plan(
    build: Build,
    device: Device,
    taken: list[TensorSpec],
    given: list[TensorSpec],
    example: list[Tensor] | None,
) -> dict[str, Any]:
    from opserve.runtime.graphs.plans.plan import build_plan

    return build_plan(build, device, taken, given, example)


def replace_weights(model: Path, weights: Path, target: Path) -> None:
    from opserve.runtime.graphs.variants.weights import replace_weights

    replace_weights(model, weights, target)


def adapt(model: Path, steps: Adaptation, target: Path) -> None:
    from opserve.runtime.graphs.variants.adapt import adapt

    adapt(model, steps, target)


def quantize(
    model: Path, samples: list[list[Tensor]], tolerance: float, device: Device, target: Path
) -> QuantizeReport:
    from opserve.runtime.graphs.variants.quantize import quantize

    return quantize(model, samples, tolerance, device, target)


def list_candidates(subject: Subject, tolerance: float) -> list[Offer]:
    """The kinds of candidate that apply, in the order in which to try them."""
    from opserve.runtime.graphs.tuning.attempts import list_candidates

    return list_candidates(subject, tolerance)


def try_candidate(
    subject: Subject,
    kind: str,
    base: Attempt | None,
    samples: list[list[Tensor]],
    batch_sizes: list[int],
    tolerance: float,
    folder: Path,
) -> Attempt:
    """Makes one candidate in the empty `folder`, compares it with the original, and times it.

    `base` is the last accepted attempt whose offer `is_base`. The new build includes that one's steps, but
    needs none of its files afterwards. `samples` are real requests in the model's own shapes; without
    any, an exact candidate is tried on generated ones. `batch_sizes` are the rows of typical runs.
    """
    from opserve.runtime.graphs.tuning.attempts import try_candidate

    return try_candidate(subject, kind, base, samples, batch_sizes, tolerance, folder)


def make_build(subject: Subject, recipe: Recipe, folder: Path) -> MadeBuild:
    """Makes an accepted candidate again in the empty `folder`, with no samples and no measuring."""
    from opserve.runtime.graphs.tuning.attempts import make_build

    return make_build(subject, recipe, folder)


def write_demo(path: Path) -> None:
    from opserve.runtime.graphs.demo import write_demo

    write_demo(path)
