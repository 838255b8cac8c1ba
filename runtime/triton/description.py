"""Describes any model as a Triton config."""

from typing import Any

from opserve.runtime.core.model import Model
from opserve.runtime.core.tensors import TensorSpec, has_batch_axis
from opserve.runtime.triton.schema import Config, new_config_class

# Clients are told this batch size when the real limit follows the measured cost.
REPORTED_BATCH_SIZE = 256


def describe(model: Model, given: Config | None) -> Config:
    """Returns the given config, completed from the model as it is served."""
    config = new_config_class()()
    if given is not None:
        config.CopyFrom(given)
    config.name = model.name
    config.platform, config.backend = (
        ("ensemble", "") if model.pipeline else ("onnxruntime_onnx", "onnxruntime")
    )
    # perf_analyzer cannot fill an input that has nothing but a batch axis.
    has_bare_input = any(spec.shape == (-1,) and not spec.hidden for spec in model.inputs)
    all_batched = all(has_batch_axis(spec) for spec in (*model.inputs, *model.outputs) if not spec.hidden)
    batched = model.batched and all_batched and (config.max_batch_size > 0 or not has_bare_input)
    config.max_batch_size = (model.batching.max_batch_size or REPORTED_BATCH_SIZE) if batched else 0
    if not model.pipeline:
        config.default_model_filename = config.default_model_filename or "model.onnx"
    for listed, specs in ((config.input, model.inputs), (config.output, model.outputs)):
        named = {each.name: each for each in listed}
        for spec in specs:
            if spec.name in named or not spec.hidden:
                entry = named[spec.name] if spec.name in named else listed.add(name=spec.name)
                _describe_tensor(entry, spec, batched)
    if not config.HasField("version_policy"):
        config.version_policy.latest.num_versions = 1
        if given is None:
            config.version_policy.all.SetInParent()
    if model.pipeline:
        del config.ensemble_scheduling.step[:]
        for step in model.pipeline.steps:
            config.ensemble_scheduling.step.add(
                model_name=step.model,
                model_version=-1 if step.version is None else step.version,
                input_map=step.inputs,
                output_map=step.outputs,
            )
    elif model.state:
        config.sequence_batching.max_sequence_idle_microseconds = int(model.state.idle_seconds * 1e6)
    elif config.HasField("dynamic_batching") or (
        batched and model.merging()[0] and not config.HasField("sequence_batching")
    ):
        config.dynamic_batching.max_queue_delay_microseconds = int(model.batching.max_queue_delay_ms * 1000)
    return config


def _describe_tensor(entry: Any, spec: TensorSpec, batched: bool) -> None:
    entry.data_type = "TYPE_STRING" if spec.datatype == "BYTES" else f"TYPE_{spec.datatype}"
    # Clients take the shape to be `dims` after any batch axis, so that must be the shape in the metadata.
    entry.dims[:] = (-1,) if spec.shape is None else spec.shape[batched:]
    if entry.HasField("reshape") and spec.model_shape:
        entry.reshape.shape[:] = spec.model_shape[batched:]
    if hasattr(entry, "optional"):
        entry.optional = spec.optional
