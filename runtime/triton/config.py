"""Applies a Triton config to a model, and describes any model as such a config."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np

from runtime.errors import InvalidError
from runtime.graphs.state import zeros
from runtime.models.bundle import inside
from runtime.models.model import Batching, Control, Model, Pipeline, State, StateLink, Step
from runtime.tensors import DTYPES, FLOATS, Shape, StoredTensor, Tensor, TensorSpec, from_binary, shapes_agree
from runtime.triton.schema import Config, new_config_class

log = logging.getLogger(__name__)

# What clients are told where the limit follows the measured cost.
_REPORTED_BATCH_SIZE = 256
_MAX_FILLED_ELEMENTS = 1 << 28
_LAYOUTS = {1: "NHWC", 2: "NCHW"}
_CONTROLS: tuple[Literal["start", "ready", "end", "id"], ...] = ("start", "ready", "end", "id")
_KIND_GPU, _KIND_CPU = 1, 2


def pipeline_of(config: Config) -> Pipeline | None:
    steps = tuple(
        Step(
            each.model_name,
            dict(each.input_map),
            dict(each.output_map),
            each.model_version if each.model_version > 0 else None,
        )
        for each in config.ensemble_scheduling.step
    )
    return Pipeline(steps, tuple(each.name for each in config.output)) if steps else None


def referenced_files(config: Config) -> set[str]:
    """The files that the config names, as paths from its folder."""
    warm_ups = (each.input_data_file for sample in config.model_warmup for each in sample.inputs.values())
    states = (each.data_file for state in config.sequence_batching.state for each in state.initial_state)
    return {
        *(each.label_filename for each in config.output if each.label_filename),
        *(f"warmup/{name}" for name in warm_ups if name),
        *(f"initial_state/{name}" for name in states if name),
    }


def apply(config: Config, model: Model, folder: Path, devices: Sequence[str]) -> Model:
    batch: Shape = (-1,) if config.max_batch_size > 0 else ()
    inputs, outputs = {spec.name: spec for spec in model.inputs}, {spec.name: spec for spec in model.outputs}
    if config.output:
        outputs = {name: msgspec.structs.replace(spec, hidden=True) for name, spec in outputs.items()}
    for each in config.input:
        spec = _declared(each, "input", inputs, batch)
        inputs[each.name] = msgspec.structs.replace(spec, layout=_LAYOUTS.get(each.format))
    for each in config.output:
        spec = _declared(each, "output", outputs, batch)
        labels = read_labels(_file(folder, each.label_filename)) if each.label_filename else spec.labels
        outputs[each.name] = msgspec.structs.replace(spec, labels=labels, hidden=False)
    state = _state(config, batch, folder) if config.HasField("sequence_batching") else None
    for name in state.provided_inputs if state else ():
        if name not in inputs:
            raise InvalidError(
                f"the config's sequence_batching names '{name}', which the model does not take"
            )
        inputs[name] = msgspec.structs.replace(inputs[name], hidden=True)
    delay_ms = min(60_000, config.dynamic_batching.max_queue_delay_microseconds / 1000)
    return msgspec.structs.replace(
        model,
        inputs=tuple(inputs.values()),
        outputs=tuple(outputs.values()),
        batching=Batching(min(config.max_batch_size, 1 << 20) if batch else None, delay_ms),
        batched=bool(batch) or (model.batched and not config.input),
        is_configured=bool(config.input),
        devices=_devices(config, model, devices),
        state=state,
    )


def warm_up(config: Config, folder: Path) -> list[Tensor] | None:
    """The first warm-up sample, as a request."""
    if not config.model_warmup:
        return None
    sample = config.model_warmup[0]
    rows = max(1, sample.batch_size) if config.max_batch_size > 0 else None
    tensors = []
    for name, each in sample.inputs.items():
        file = _file(folder, f"warmup/{each.input_data_file}") if each.input_data_file else None
        row = _filled(name, each, file).array()
        if each.random_data and _datatype(each) in FLOATS:
            row = np.random.default_rng(0).random(row.shape).astype(row.dtype)
        tensors.append(Tensor.of(name, np.stack([row] * min(rows, 256)) if rows else row))
    return tensors


def read_labels(path: Path) -> tuple[str, ...]:
    try:
        return tuple(path.read_text("utf-8-sig").removesuffix("\n").split("\n"))
    except UnicodeDecodeError as error:
        raise InvalidError(f"the label file '{path.name}' is not UTF-8 text: {error}") from None


def describe(model: Model, given: Config | None) -> Config:
    """The model's config as it is served: what was given, completed from the model."""
    config = new_config_class()()
    if given is not None:
        config.CopyFrom(given)
    config.name = model.name
    config.platform, config.backend = (
        ("ensemble", "") if model.pipeline else ("onnxruntime_onnx", "onnxruntime")
    )
    if model.batched:
        config.max_batch_size = model.batching.max_batch_size or _REPORTED_BATCH_SIZE
    for listed, specs in ((config.input, model.inputs), (config.output, model.outputs)):
        named = {each.name for each in listed}
        for spec in specs:
            if spec.name not in named and not spec.hidden:
                _describe_tensor(listed.add(name=spec.name), spec, model.batched)
    if not config.HasField("version_policy"):
        config.version_policy.latest.num_versions = 1
        if given is None:
            config.version_policy.all.SetInParent()
    if model.pipeline:
        del config.ensemble_scheduling.step[:]
        for step in model.pipeline.steps:
            config.ensemble_scheduling.step.add(
                model_name=step.model,
                model_version=step.version or -1,
                input_map=step.inputs,
                output_map=step.outputs,
            )
    elif model.state:
        config.sequence_batching.max_sequence_idle_microseconds = int(model.state.idle_seconds * 1e6)
    elif model.batched and (model.merging()[0] or config.HasField("dynamic_batching")):
        config.dynamic_batching.max_queue_delay_microseconds = int(model.batching.max_queue_delay_ms * 1000)
    return config


def _describe_tensor(entry: Any, spec: TensorSpec, batched: bool) -> None:
    entry.data_type = "TYPE_STRING" if spec.datatype == "BYTES" else f"TYPE_{spec.datatype}"
    dims = (-1,) if spec.shape is None else spec.shape[batched:]
    entry.dims[:] = dims or [1]
    if not dims:
        entry.reshape.SetInParent()
    if spec.optional and hasattr(entry, "optional"):
        entry.optional = True


def _datatype(entry: Any) -> str:
    value = entry.DESCRIPTOR.fields_by_name["data_type"].enum_type.values_by_number.get(entry.data_type)
    return str(value.name if value else "INVALID").removeprefix("TYPE_").replace("STRING", "BYTES")


def _declared(entry: Any, role: str, specs: dict[str, TensorSpec], batch: Shape) -> TensorSpec:
    spec = specs.get(entry.name)
    if spec is None:
        raise InvalidError(
            f"the config's {role} '{entry.name}' is not one of the model's: {', '.join(specs)}"
        )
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
    if min(shape) < -1 or not shapes_agree(shape if model_shape is None else model_shape, spec.shape):
        raise InvalidError(
            f"the config gives {role} '{entry.name}' the shape {list(shape if model_shape is None else model_shape)} "
            f"(max_batch_size above 0 adds the first size), but the model's is {list(spec.shape or ())}"
        )
    return msgspec.structs.replace(spec, shape=shape, model_shape=model_shape)


def _file(folder: Path, name: str) -> Path:
    path = inside(folder, name, "the config's file")
    if not path.is_file():
        raise InvalidError(f"the config names the file '{name}', which is missing")
    return path


def _filled(name: str, entry: Any, file: Path | None, batch: Shape = ()) -> StoredTensor:
    datatype, shape = _datatype(entry), tuple(abs(size) for size in (*batch, *entry.dims))
    if datatype not in DTYPES or math.prod(shape) > _MAX_FILLED_ELEMENTS:
        raise InvalidError(f"the config's data for '{name}' needs a data_type, and dims of a sane size")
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
