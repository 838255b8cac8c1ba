"""Quantizes a model to static INT8, and keeps the result only if it is accurate enough and faster."""

import math
import tempfile
from collections.abc import Iterator
from pathlib import Path

from opserve.runtime.core.device import Device
from opserve.runtime.core.errors import InvalidError, OpserveError
from opserve.runtime.core.tensors import Tensor
from opserve.runtime.core.variants import QuantizeReport
from opserve.runtime.engines.session import Session, explain
from opserve.runtime.graphs.basics.files import ModelWriter, read_model, remove_model
from opserve.runtime.graphs.fitting.locales import use_portable_locale
from opserve.runtime.graphs.variants.int8.calibration import Ranges, calibrate
from opserve.runtime.graphs.variants.int8.choice import PRODUCTS, activations, choose, scopes
from opserve.runtime.graphs.variants.int8.measures import Arrays, best_seconds, output_errors
from opserve.runtime.graphs.variants.int8.prepare import prepare
from opserve.runtime.graphs.variants.int8.rewrite import write_quantized

# A smaller gain cannot be told from noise.
MIN_SPEEDUP = 1.05

_HOLD_OUT_EVERY = 4
# The shares of weighted nodes left in FP32, tried in turn until the error is within the tolerance.
_FLOAT_SHARES = (0.0, 0.1, 0.25, 0.5)
_TRIAL_SAMPLES = 16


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
        try:
            prepared = prepare(model, Path(folder))
            quantized_nodes, float_nodes = _search(prepared, original, calibration, tolerance, device, target)
        except (OpserveError, OSError, MemoryError):
            raise
        except Exception as error:
            # The quantizer has no error type of its own, and refuses models by assertion too.
            raise InvalidError(
                f"the quantizer cannot handle this model: {explain(error, Path(folder))}"
            ) from None
    quantized = Session(target, device)
    errors = output_errors(expected, [quantized.run(feeds) for feeds in held_out])
    before, after = best_seconds([original, quantized], held_out)
    accepted, reason = _verdict(errors, tolerance, before / after, device)
    if not accepted:
        remove_model(target)
    return QuantizeReport(
        accepted=accepted,
        reason=reason,
        error=max(errors.values(), default=0.0),
        output_errors=errors,
        tolerance=tolerance,
        speedup=before / after,
        baseline_seconds=before,
        quantized_seconds=after,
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


def _search(
    model: Path, original: Session, samples: list[Arrays], tolerance: float, device: Device, target: Path
) -> tuple[int, int]:
    """Writes the most quantized model that is within the tolerance, or failing that the fully quantized one.

    Returns how many of its weighted nodes are INT8, and how many are not.
    """
    trials = samples[:_TRIAL_SAMPLES]
    expected = [original.run(feeds) for feeds in trials]
    if not any(choose(scope) for scope in scopes(read_model(model).graph)):
        raise InvalidError(
            f"there is nothing to quantize: the model has no {', '.join(PRODUCTS)} node with float weights"
        )
    ranges = calibrate(model, samples, device)
    unmeasured, ranked = _rank(model, ranges)
    if not ranked:
        raise InvalidError("the samples bring no finite values to any node that could be quantized")
    for kept in _float_counts(len(ranked)):
        write_quantized(model, ranges, unmeasured | set(ranked[:kept]), device, target)
        candidate = Session(target, device)
        errors = output_errors(expected, [candidate.run(feeds) for feeds in trials])
        del candidate  # The session may have mapped the file that is about to be replaced.
        if max(errors.values(), default=0.0) <= tolerance:
            break
    else:
        kept = 0
        write_quantized(model, ranges, unmeasured, device, target)
    weighted = sum(
        node.op_type in PRODUCTS for scope in scopes(read_model(model).graph) for node in choose(scope)
    )
    return len(ranked) - kept, weighted - len(ranked) + kept


def _float_counts(nodes: int) -> Iterator[int]:
    yield from sorted({math.ceil(share * nodes) for share in _FLOAT_SHARES} - {nodes})


def _rank(model: Path, ranges: Ranges) -> tuple[set[str], list[str]]:
    """The nodes that no sample reached, and the other weighted nodes, most harmed by INT8 first."""
    unmeasured: set[str] = set()
    loss: dict[str, float] = {}
    for scope, measured in zip(scopes(read_model(model).graph), ranges, strict=True):
        for node in choose(scope):
            if not measured.keys() >= set(activations(scope, [node])):
                unmeasured.add(node.name)
            elif node.op_type in PRODUCTS:
                rounded = [node.input[0], *(node.output if node.op_type == "Conv" else ())]
                loss[node.name] = max(measured[name].coarseness for name in rounded)
    return unmeasured, sorted(loss, key=lambda name: -loss[name])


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
