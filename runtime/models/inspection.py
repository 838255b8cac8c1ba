"""Opens a model for the first time, and tries it out. Runs in a sandbox."""

import json
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
from onnx import ModelProto

from runtime import host
from runtime.batching import merging
from runtime.batching.confirmation import TRIAL_ROWS, Sampler, confirm
from runtime.batching.proof import prove
from runtime.batching.rows import RowPlan
from runtime.devices.device import Device
from runtime.devices.session import Session, run_options
from runtime.errors import InvalidError
from runtime.graphs.files import is_ort_format
from runtime.models import edges, examples, intake
from runtime.models.bundle import inside
from runtime.models.facts import SERVED_SUFFIX, Facts, Trial
from runtime.models.model import Model
from runtime.profiling.trace import RunTrace, parse_trace
from runtime.tensors import Array, StoredTensor, Tensor, TensorSpec

# Made-up inputs can send a loop on for ever, so they get little time.
_GUESS_SECONDS = 2
_PROFILE_WARM_UPS = 3


def inspect(model: Path, device: Device, try_out: bool) -> Facts:
    host.keep_freed_memory()
    began = time.monotonic()
    compiled = is_ort_format(model)
    proto = ModelProto() if compiled else intake.parse(model)
    size_bytes = model.stat().st_size + _check_external_data(proto, model.parent)
    read = time.monotonic()
    unproven = "an .ort file's graph cannot be inspected, so its rows are not known to be independent"
    plan = RowPlan(False, unproven) if compiled else prove(proto)
    proved = time.monotonic()

    scalars = edges.scalars(proto)
    classes, widened = edges.unzip_maps(proto), edges.widen_bfloat16(proto)
    if classes or widened:
        model = model.with_name(model.name + SERVED_SUFFIX)
        model.write_bytes(proto.SerializeToString())
    bounds = edges.index_bounds(proto)
    del proto
    session = Session(model, device, bfloat16_outputs=widened)
    inputs, outputs = _signature(session, scalars, classes, widened)
    if compiled and all(spec.shape and spec.shape[0] == -1 for spec in (*inputs, *outputs)):
        plan = RowPlan(False, unproven, {spec.name: 0 for spec in inputs}, {spec.name: 0 for spec in outputs})
    properties = dict(session.engine.get_modelmeta().custom_metadata_map)
    for index, (name, labels) in enumerate(classes.items()):
        properties[f"classes.{name}" if index else "classes"] = json.dumps(labels, ensure_ascii=False)
    opened = time.monotonic()

    trial = _try_guesses(session, inputs, plan) if try_out else Trial()
    seconds = {"read": read - began, "proof": proved - read, "check": opened - proved}
    seconds["trial"] = time.monotonic() - opened
    return Facts(model, size_bytes, inputs, outputs, properties, tuple(widened), bounds, plan, trial, seconds)


def try_example(model: Model, device: Device, example: list[Tensor], seconds: float) -> Trial:
    """`example` is in the model's own shapes."""
    session = Session(Path(model.path), device, bfloat16_outputs=model.bfloat16_outputs)
    return _try(session, model.rows, example, seconds)


def measure(model: Model, device: Device, inputs: list[Tensor], runs: int, seconds: float) -> list[RunTrace]:
    """Profiles up to `runs` warm runs, or as many as fit in `seconds`."""
    session = Session(Path(model.path), device, profile=True)
    feeds = _feeds(model.rows, inputs)
    rows: list[int | None] = []
    count = merging.count_rows(model.rows, {name: array.shape for name, array in feeds.items()}) or 1
    deadline = time.monotonic() + seconds
    for run in range(-_PROFILE_WARM_UPS, runs):
        if time.monotonic() < deadline or run == 0:
            session.run(feeds)
            rows.append(count if run >= 0 else None)
    return parse_trace(session.end_profiling(), rows)


def _check_external_data(proto: ModelProto, folder: Path) -> int:
    sizes = intake.external_sizes(proto)
    for location, needed in sizes.items():
        path = inside(folder, location, "the external data file")
        if not path.is_file():
            raise InvalidError(
                f"the model's external data file '{location}' is missing; put both in one folder, zip or tar"
            )
        if (size := path.stat().st_size) < needed:
            raise InvalidError(f"the external data file '{location}' is cut off: {size} of {needed} bytes")
    return sum(sizes.values())


def _signature(
    session: Session, scalars: set[str], classes: dict[str, list[str]], widened: list[str]
) -> tuple[tuple[TensorSpec, ...], tuple[TensorSpec, ...]]:
    engine = session.engine
    inputs = [edges.describe(each, "input", each.name in scalars) for each in engine.get_inputs()]
    for each in engine.get_overridable_initializers():
        inputs.append(edges.describe(each, "input", each.name in scalars, optional=True))
    outputs = []
    for each in engine.get_outputs():
        spec = edges.describe(each, "output", each.name in scalars)
        datatype = "BF16" if spec.name in widened else spec.datatype
        outputs.append(
            msgspec.structs.replace(spec, datatype=datatype, labels=tuple(classes.get(spec.name, ())))
        )
    return tuple(inputs), tuple(outputs)


def _try_guesses(session: Session, inputs: tuple[TensorSpec, ...], plan: RowPlan) -> Trial:
    began = time.monotonic()
    for guess in examples.guesses(inputs, plan, TRIAL_ROWS if plan.independent else 1):
        try:
            return _try(session, plan, guess, _GUESS_SECONDS, keep_rows=1)
        except InvalidError:
            if time.monotonic() - began > _GUESS_SECONDS:
                break
    return Trial()


def _try(
    session: Session, plan: RowPlan, request: list[Tensor], seconds: float, keep_rows: int | None = None
) -> Trial:
    def run(feeds: dict[str, Array]) -> dict[str, Array]:
        with _time_limit(seconds) as options:
            return session.run(feeds, None, options)

    feeds = _feeds(plan, request, keep_rows)
    run(feeds)
    rows = Sampler(plan).offer(request) if plan.independent else None
    warm_up = [StoredTensor.copy(Tensor.of(name, array)) for name, array in feeds.items()]
    return Trial(warm_up, confirm(run, plan, rows) if rows else None)


def _feeds(plan: RowPlan, request: list[Tensor], keep_rows: int | None = None) -> dict[str, Array]:
    """The request as one run that the model can take: cut or filled to a fixed batch."""
    arrays = {each.name: each.array() for each in request}
    rows = merging.count_rows(plan, {each.name: each.shape for each in request})
    if not (rows and plan.independent):
        return arrays
    kept = merging.take_rows(plan, arrays, 0, min(rows, keep_rows or plan.fixed_rows or rows))
    return merging.merge(plan, [kept], None, plan.fixed_rows or 0)


@contextmanager
def _time_limit(seconds: float) -> Iterator[object]:
    """Stops a run between nodes, and if a single node overstays, ends the sandbox."""
    options = run_options()
    timer = threading.Timer(seconds, setattr, (options, "terminate", True))
    timer.start()
    signal.setitimer(signal.ITIMER_REAL, 3 * seconds)
    try:
        yield options
    finally:
        timer.cancel()
        signal.setitimer(signal.ITIMER_REAL, 0)
