"""Applies a Triton config to a model."""

import logging
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
from msgspec.structs import replace

from opserve.runtime.core.bundle import inside
from opserve.runtime.core.errors import InvalidError
from opserve.runtime.core.model import Batching, Control, Model, Pipeline, PipelineStep, State, StateLink
from opserve.runtime.core.tensors import (
    DTYPES,
    FLOATS,
    MAX_RANK,
    Shape,
    StoredTensor,
    Tensor,
    TensorSpec,
    from_binary,
    has_batch_axis,
    shapes_agree,
)
from opserve.runtime.files.labels import read_labels
from opserve.runtime.serving.sequences import zeros
from opserve.runtime.triton.description import REPORTED_BATCH_SIZE
from opserve.runtime.triton.schema import Config

log = logging.getLogger(__name__)

_MAX_FILLED_ELEMENTS = 1 << 28
_LAYOUTS = {1: "NHWC", 2: "NCHW"}
_CONTROLS: tuple[Literal["start", "ready", "end", "id"], ...] = ("start", "ready", "end", "id")
_KIND_GPU, _KIND_CPU = 1, 2


def pipeline_of(config: Config) -> Pipeline | None:
    steps = tuple(
        PipelineStep(
            each.model_name,
            dict(each.input_map),
            dict(each.output_map),
            each.model_version if each.model_version > 0 else None,
        )
        for each in config.ensemble_scheduling.step
    )
    return Pipeline(steps, tuple(each.name for each in config.output)) if steps else None


def referenced_files(config: Config) -> set[str]:
    """Returns the files that the config names, as paths from its folder."""
    warm_ups = (each.input_data_file for sample in config.model_warmup for each in sample.inputs.values())
    states = (each.data_file for state in config.sequence_batching.state for each in state.initial_state)
    return {
        *(each.label_filename for each in config.output if each.label_filename),
        *(f"warmup/{name}" for name in warm_ups if name),
        *(f"initial_state/{name}" for name in states if name),
    }


def lead_with_batch(specs: Iterable[TensorSpec]) -> bool:
    return all(has_batch_axis(spec) for spec in specs if not (spec.optional or spec.hidden))


def apply(config: Config, model: Model, folder: Path, devices: Sequence[str]) -> Model:
    batch: Shape = (-1,) if config.max_batch_size > 0 or _implies_batch(config, model) else ()
    inputs = {
        each.name: replace(_declared(each, "input", model.inputs, batch), layout=_LAYOUTS.get(each.format))
        for each in config.input
    }
    outputs = {each.name: _declared(each, "output", model.outputs, batch) for each in config.output}
    for each in config.output:
        if each.label_filename:
            labels = read_labels(_file(folder, each.label_filename))
            outputs[each.name] = replace(outputs[each.name], labels=labels)
    for spec in model.inputs:
        # A config with a batch axis has no way to show an input that lacks one.
        is_unlisted = bool(config.input) or (bool(batch) and not has_batch_axis(spec))
        inputs.setdefault(spec.name, replace(spec, hidden=spec.optional and is_unlisted))
    for spec in model.outputs:
        outputs.setdefault(spec.name, replace(spec, hidden=spec.hidden or bool(config.output)))
    state = _state(config, batch, folder) if config.HasField("sequence_batching") else None
    for name in state.provided_inputs if state else ():
        if name not in inputs:
            raise InvalidError(
                f"the config's sequence_batching names '{name}', which the model does not take"
            )
        inputs[name] = replace(inputs[name], hidden=True)
    delay_ms = min(60_000, config.dynamic_batching.max_queue_delay_microseconds / 1000)
    return replace(
        model,
        inputs=tuple(inputs.values()),
        outputs=tuple(outputs.values()),
        batching=Batching(min(max(0, config.max_batch_size), 1 << 20) or None, delay_ms),
        batched=bool(batch) and lead_with_batch([*inputs.values(), *outputs.values()]),
        devices=_devices(config, model, devices),
        state=state,
    )


def warm_up(sample: Any, batched: bool, folder: Path) -> list[Tensor]:
    """Turns one of a config's `model_warmup` samples into a request."""
    batch: Shape = (min(max(1, sample.batch_size), REPORTED_BATCH_SIZE),) if batched else ()
    tensors = []
    for name, each in sample.inputs.items():
        file = _file(folder, f"warmup/{each.input_data_file}") if each.input_data_file else None
        row = _filled(name, each, file).array()
        _check_size(name, shape := (*batch, *row.shape))
        is_random = each.random_data and _datatype(each) in FLOATS
        values = np.random.default_rng(0).random(shape, np.float32) if is_random else row
        tensors.append(Tensor.of(name, np.broadcast_to(values, shape).astype(row.dtype, order="C")))
    return tensors


def _datatype(entry: Any) -> str:
    value = entry.DESCRIPTOR.fields_by_name["data_type"].enum_type.values_by_number.get(entry.data_type)
    return str(value.name if value else "INVALID").removeprefix("TYPE_").replace("STRING", "BYTES")


def _implies_batch(config: Config, model: Model) -> bool:
    """Triton completes a config that leaves out its inputs or outputs, and then gives it a batch axis."""
    if not model.batched or (config.input and config.output):
        return False
    ranks = {spec.name: len(spec.shape or ()) for spec in (*model.inputs, *model.outputs)}
    return all(
        len(each.reshape.shape if each.HasField("reshape") else each.dims) != ranks.get(each.name)
        for each in (*config.input, *config.output)
    )


def _declared(entry: Any, role: str, specs: Sequence[TensorSpec], batch: Shape) -> TensorSpec:
    spec = next((each for each in specs if each.name == entry.name), None)
    if spec is None:
        names = ", ".join(each.name for each in specs[:32])
        raise InvalidError(f"the config's {role} '{entry.name}' is not one of the model's: {names}")
    if entry.data_type and _datatype(entry) != spec.datatype:
        raise InvalidError(
            f"the config's {role} '{entry.name}' is {_datatype(entry)}, but the model's is {spec.datatype}"
        )
    if not entry.dims:
        return spec
    shape = (*batch, *entry.dims)
    model_shape = (*batch, *entry.reshape.shape) if entry.HasField("reshape") else None
    if model_shape is not None and (shape.count(-1), abs(math.prod(shape))) != (
        model_shape.count(-1),
        abs(math.prod(model_shape)),
    ):
        raise InvalidError(f"the config's {role} '{entry.name}' has dims and a reshape of different sizes")
    seen = shape if model_shape is None else model_shape
    # Triton's configs list a scalar with sizes of 1. An output of unknown rank may turn out to be one.
    if set(seen) == {1} and (spec.shape == () or (spec.shape is None and role == "output")):
        return replace(spec, shape=shape, model_shape=())
    if min((*shape, *seen)) < -1 or not shapes_agree(seen, spec.shape):
        raise InvalidError(
            f"the config gives {role} '{entry.name}' the shape {list(seen)} "
            f"(max_batch_size above 0 adds the first size), but the model's is {list(spec.shape or ())}"
        )
    return replace(spec, shape=shape, model_shape=model_shape)


def _file(folder: Path, name: str) -> Path:
    path = inside(folder, name, "the config's file")
    if not path.is_file():
        raise InvalidError(f"the config names the file '{name}', which is missing")
    return path


def _check_size(name: str, shape: Shape) -> None:
    if len(shape) > MAX_RANK or math.prod(size or 1 for size in shape) > _MAX_FILLED_ELEMENTS:
        raise InvalidError(f"the config's data for '{name}' would have the shape {list(shape)}: too large")


def _filled(name: str, entry: Any, file: Path | None, batch: Shape = ()) -> StoredTensor:
    datatype, shape = _datatype(entry), tuple(abs(size) for size in (*batch, *entry.dims))
    if datatype not in DTYPES:
        raise InvalidError(f"the config's data for '{name}' needs a data_type")
    _check_size(name, shape)
    if file:
        return StoredTensor.copy(from_binary(name, datatype, shape, file.read_bytes()))
    return zeros(TensorSpec(name, datatype, shape))


def _state(config: Config, batch: Shape, folder: Path) -> State:
    sequences = config.sequence_batching
    links, controls = [], []
    for each in sequences.state:
        initial = each.initial_state[0] if each.initial_state else None
        file = _file(folder, f"initial_state/{initial.data_file}") if initial and initial.data_file else None
        links.append(
            StateLink(
                each.input_name, each.output_name, _filled(each.input_name, initial or each, file, batch)
            )
        )
    for each in sequences.control_input:
        for control in each.control:
            if not 0 <= control.kind < len(_CONTROLS):
                raise InvalidError(f"the config's control_input '{each.name}' has an unknown kind")
            values = [*control.int32_false_true, *control.fp32_false_true, *control.bool_false_true, 0, 1]
            controls.append(Control(each.name, _CONTROLS[control.kind], (float(values[0]), float(values[1]))))
    idle_seconds = (sequences.max_sequence_idle_microseconds or 1_000_000) / 1e6
    return State(tuple(links), tuple(controls), idle_seconds, tuple(each.name for each in config.output))


def _devices(config: Config, model: Model, devices: Sequence[str]) -> tuple[str, ...]:
    def admits(group: Any, device: str) -> bool:
        kind, _, index = device.partition(":")
        if group.kind == _KIND_CPU:
            return kind == "cpu"
        if group.kind == _KIND_GPU or group.gpus:
            return kind != "cpu" and (not group.gpus or int(index) in group.gpus)
        return True

    chosen = tuple(name for name in devices if any(admits(group, name) for group in config.instance_group))
    if config.instance_group and not chosen:
        log.warning(
            "%s: no device matches its instance_group; it runs on %s", model.title, ", ".join(devices)
        )
    return chosen
