"""Reads model configs against Triton's own schema, and sorts their fields by what ignoring them would do."""

import functools
import importlib.util
import runpy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from opserve.runtime.core.errors import InvalidError, is_shortage

# A ModelConfig message.
Config = Any

# Ignoring these fields would give other answers than Triton does.
_UNSUPPORTED = (
    "batch_input",
    "batch_output",
    "cc_model_filenames",
    "input.allow_ragged_batch",
    "input.is_non_linear_format_io",
    "input.is_shape_tensor",
    "model_operations.op_library_filename",
    "model_transaction_policy.decoupled",
    "output.is_non_linear_format_io",
    "output.is_shape_tensor",
    "sequence_batching.iterative_sequence",
)
_HONOURED = (
    "backend",
    "default_model_filename",
    "dynamic_batching.max_queue_delay_microseconds",
    "ensemble_scheduling.step",
    "input",
    "instance_group.gpus",
    "instance_group.kind",
    "max_batch_size",
    "model_repository_agents",
    "model_warmup",
    "name",
    "output",
    "platform",
    "sequence_batching.control_input",
    "sequence_batching.max_sequence_idle_microseconds",
    "sequence_batching.state",
    "version_policy",
)


@functools.cache
def new_config_class() -> Any:
    # The module is run by its path, because importing its package needs the optional gRPC libraries.
    package = importlib.util.find_spec("tritonclient")
    assert package and package.submodule_search_locations
    return runpy.run_path(f"{package.submodule_search_locations[0]}/grpc/model_config_pb2.py")["ModelConfig"]


def read(path: Path) -> Config:
    from google.protobuf import text_format

    try:
        # Triton takes comments in any encoding.
        return text_format.Parse(path.read_text("utf-8-sig", "replace"), new_config_class()())
    except (text_format.ParseError, ValueError, RecursionError) as error:
        raise InvalidError(f"config.pbtxt is not valid: {str(error)[:1000]}") from None
    except OSError as error:
        if is_shortage(error):
            raise
        raise InvalidError(f"config.pbtxt cannot be read: {error.strerror}") from None


def from_json(text: str) -> Config:
    from google.protobuf import json_format

    if not text.lstrip().startswith("{"):
        raise InvalidError("the config is not valid: it must be a JSON object, not the text of config.pbtxt")
    try:
        return json_format.Parse(text, new_config_class()())
    except (json_format.ParseError, TypeError) as error:
        raise InvalidError(f"the config is not valid: {error}") from None


def write(config: Config, path: Path) -> None:
    path.write_text(str(config), "utf-8")


def check(config: Config) -> list[str]:
    """Raises for a field that cannot be honoured; returns the tuning fields, which are ignored."""
    for field, allowed in (("platform", ("onnxruntime_onnx", "ensemble")), ("backend", ("onnxruntime",))):
        if getattr(config, field) not in ("", *allowed):
            raise InvalidError(
                f"the config's {field} is '{getattr(config, field)}'; only ONNX models are served"
            )
    for agent in config.model_repository_agents.agents:
        if agent.name != "checksum":
            raise InvalidError(
                f"the config's 'model_repository_agents.agents' has '{agent.name[:200]}', which could change "
                "the model's files; only 'checksum' is supported"
            )
    fields = sorted(set(_set_fields(config, "")))
    for field in fields:
        if unsupported := _under(field, _UNSUPPORTED):
            raise InvalidError(
                f"the config's '{unsupported}' is not supported, and ignoring it would change answers"
            )
    return [field for field in fields if not _under(field, _HONOURED)]


def _under(field: str, parents: tuple[str, ...]) -> str | None:
    return next((parent for parent in parents if f"{field}.".startswith(f"{parent}.")), None)


def _set_fields(message: Any, prefix: str) -> Iterator[str]:
    for field, value in message.ListFields():
        name = prefix + field.name
        if field.message_type is None or field.message_type.GetOptions().map_entry:
            yield name
            continue
        if name in _UNSUPPORTED:
            yield name
        for each in value if field.is_repeated else [value]:
            yield from _set_fields(each, f"{name}.")
