"""Quantizes a model to static INT8, and keeps the result only if it is accurate enough and faster."""

import math
import tempfile
from pathlib import Path

from opserve.runtime.core.build import Build
from opserve.runtime.core.comparison import Comparison
from opserve.runtime.core.device import Device
from opserve.runtime.core.errors import InvalidError
from opserve.runtime.core.tensors import Tensor
from opserve.runtime.core.variants import QuantizeReport
from opserve.runtime.engines.session import Session
from opserve.runtime.graphs.basics.files import (
    ModelWriter,
    load_external_data,
    read_model,
    remove_model,
    write_loaded,
)
from opserve.runtime.graphs.fitting.locales import use_portable_locale
from opserve.runtime.graphs.int8 import static
from opserve.runtime.graphs.int8.mixing import Arrays, Lab
from opserve.runtime.graphs.int8.prepare import prepare
from opserve.runtime.graphs.tuning.timing import time_in_turns

# A smaller gain is not worth a new version.
MIN_SPEEDUP = 1.05

_HOLD_OUT_EVERY = 4
_TIMED_SAMPLES = 4


def quantize(
    model: Path, samples: list[list[Tensor]], tolerance: float, device: Device, target: Path
) -> QuantizeReport:
    """Leaves a model at `target` only if the report accepts it.

    Every fourth sample is held out: it plays no part in choosing scales or nodes, only in the verdict.
    """
    if not 0 <= tolerance < math.inf:
        raise InvalidError(f"the tolerance is {tolerance}; expected a relative error such as 0.02")
    with tempfile.TemporaryDirectory(prefix="opserve-int8-") as folder:
        model = _with_portable_locale(model, Path(folder))
        original = Session(model, device)
        calibration, held_out = _split(_as_feeds(samples, original))
        expected = [original.run(feeds) for feeds in held_out]
        answers = [original.run(feeds) for feeds in calibration]
        lab = Lab(Build(str(model)), device, calibration, answers, tolerance, Path(folder))
        quantized_nodes, float_nodes = _write_quantized(model, lab, target)
    quantized, comparison, timed = Session(target, device), Comparison(), held_out[:_TIMED_SAMPLES]
    for feeds, outputs in zip(held_out, expected, strict=True):
        comparison.add(outputs, quantized.run(feeds))
    timing = time_in_turns(
        lambda: [original.run(feeds) for feeds in timed],
        lambda: [quantized.run(feeds) for feeds in timed],
        device,
    )
    errors, before = comparison.output_errors, timing.seconds_before / len(timed)
    accepted, reason = _verdict(errors, tolerance, timing.speedup, device)
    if not accepted:
        remove_model(target)
    return QuantizeReport(
        accepted=accepted,
        reason=reason,
        error=comparison.error,
        output_errors=errors,
        tolerance=tolerance,
        speedup=timing.speedup,
        baseline_seconds=before,
        quantized_seconds=before / timing.speedup,
        calibration_samples=len(calibration),
        held_out_samples=len(held_out),
        quantized_nodes=quantized_nodes,
        float_nodes=float_nodes,
    )


def _with_portable_locale(model: Path, folder: Path) -> Path:
    proto = read_model(model)
    if not use_portable_locale(proto):
        return model
    ModelWriter(model, folder / "original.onnx").save(proto)
    return folder / "original.onnx"


def _as_feeds(samples: list[list[Tensor]], session: Session) -> list[Arrays]:
    """The inputs of each sample. A lone request is split into rows, if every input's first size is open."""
    feeds = [{tensor.name: tensor.array() for tensor in sample} for sample in samples]
    open_rows = all(each.shape and not isinstance(each.shape[0], int) for each in session.inputs)
    if len(feeds) == 1 and open_rows and len(rows := {array.shape[:1] for array in feeds[0].values()}) == 1:
        count = sum(rows.pop())
        feeds = [{name: array[row : row + 1] for name, array in feeds[0].items()} for row in range(count)]
    if len(feeds) < 2:
        raise InvalidError("quantizing needs at least 2 samples, as some are held out; 32 or more are better")
    return feeds


def _split(feeds: list[Arrays]) -> tuple[list[Arrays], list[Arrays]]:
    held = set(range(len(feeds) - 1, 0, -_HOLD_OUT_EVERY))
    return [each for index, each in enumerate(feeds) if index not in held], [feeds[i] for i in sorted(held)]


def _write_quantized(model: Path, lab: Lab, target: Path) -> tuple[int, int]:
    """Returns how many of the nodes that multiply by weights are INT8, and how many are not."""
    proto = read_model(model)
    load_external_data(proto, model)
    proto = prepare(proto)
    mix = static.search(proto, lab)
    products = set(static.products(proto))
    static.apply_mix(proto, mix, lab.device)
    write_loaded(proto, target)
    return len(products.difference(mix.wide)), len(products.intersection(mix.wide))


def _verdict(errors: dict[str, float], tolerance: float, speedup: float, device: Device) -> tuple[bool, str]:
    worst, error = max(errors.items(), key=lambda item: item[1], default=("", 0.0))
    close, fast = error <= tolerance, speedup >= MIN_SPEEDUP
    accuracy = (
        f"the error of '{worst}' is {error:.3g}, {'within' if close else 'above'} the tolerance {tolerance:g}"
    )
    speed = f"INT8 runs at {speedup:.2f} times the speed on {device.name}"
    return close and fast, f"{accuracy}; {speed}" + (
        "" if fast else f", and at least {MIN_SPEEDUP} is needed"
    )
