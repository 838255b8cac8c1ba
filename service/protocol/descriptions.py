"""What the server says about itself and its models, in the shapes that the protocol gives them."""

import functools
from importlib import metadata
from typing import Any

from opserve.runtime.core.model import Model
from opserve.runtime.core.tensors import TensorSpec
from opserve.runtime.lifecycle.version import Version
from opserve.runtime.runtime import Supervisor
from opserve.runtime.triton.description import describe

Description = dict[str, Any]

EXTENSIONS = (
    "classification",
    "sequence",
    "model_repository",
    "model_repository(unload_dependents)",
    "schedule_policy",
    "model_configuration",
    "binary_tensor_data",
    "parameters",
    "statistics",
)


@functools.cache
def _release() -> str:
    return metadata.version("opserve")


def server() -> Description:
    return {"name": "opserve", "version": _release(), "extensions": EXTENSIONS}


def model(supervisor: Supervisor, version: Version, is_pinned: bool) -> Description:
    served = version.base
    numbers = [served.version] if is_pinned else supervisor.catalog.versions(served.name)
    return {
        "name": served.name,
        "versions": [str(number) for number in numbers],
        "platform": "ensemble" if served.pipeline else "onnxruntime_onnx",
        "inputs": [_tensor(spec) for spec in served.inputs if not spec.hidden],
        "outputs": [_tensor(spec) for spec in served.outputs if not spec.hidden],
        "properties": served.properties,
    }


def _tensor(spec: TensorSpec) -> Description:
    # The protocol has no way to say "any rank".
    described = {
        "name": spec.name,
        "datatype": spec.datatype,
        "shape": [-1] if spec.shape is None else list(spec.shape),
    }
    return described | {"optional": True} if spec.optional else described


def index(supervisor: Supervisor, ready_only: bool = False) -> list[Description]:
    """Lists every version, and then each file under a PATH that is not served, with its path for a name."""
    notices = () if ready_only else supervisor.unserved_files()
    return versions(supervisor, ready_only) + [
        {"name": file, "version": "", "state": "UNAVAILABLE", "reason": f"'{file}' is not served: {reason}"}
        for file, reason in notices
    ]


def versions(supervisor: Supervisor, ready_only: bool = False) -> list[Description]:
    return [
        {"name": entry.name, "version": str(entry.number), "state": entry.state}
        | ({"reason": entry.reason} if entry.reason else {})
        for entry in supervisor.registry
        if not ready_only or entry.is_ready
    ]


async def served(supervisor: Supervisor, name: str | None, number: int | None) -> list[Model]:
    """Returns the versions that a statistics request covers."""
    if name:
        name = (await supervisor.find(name, number, wait=False)).base.name
    models = (entry.loaded.base for entry in supervisor.registry if entry.loaded)
    return [each for each in models if name in (None, "", each.name) and number in (None, each.version)]


def config_json(version: Version) -> Description:
    """Writes the config as Triton does: with defaults, without unset messages, and int64 as numbers."""
    return _fields(describe(version.model, version.config))


def _fields(message: Any) -> Description:
    return {
        field.name: _value(field, getattr(message, field.name))
        for field in message.DESCRIPTOR.fields
        if not field.has_presence or message.HasField(field.name)
    }


def _value(field: Any, value: Any, is_element: bool = False) -> Any:
    if field.message_type and field.message_type.GetOptions().map_entry:
        return {str(key): _value(field.message_type.fields_by_name["value"], value[key]) for key in value}
    if field.is_repeated and not is_element:
        return [_value(field, each, True) for each in value]
    if field.enum_type:
        return known.name if (known := field.enum_type.values_by_number.get(value)) else value
    return _fields(value) if field.message_type else value
