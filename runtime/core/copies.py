"""The names of the rewritten copies that are served in place of a model's file, and what they add to it."""

from pathlib import Path

import msgspec

from opserve.runtime.core.device import Device

# Ends the name of everything that a server writes beside a model's own files.
SERVED_SUFFIX = ".served"
_FOR_CPU, _FOR_ACCELERATORS = f".cpu{SERVED_SUFFIX}", f".accelerator{SERVED_SUFFIX}"

# An accelerator's copy may have this extra output, and this property, which holds its checks' messages.
INDEX_FLAGS, INDEX_CHECKS = "opserve.index_flags", "opserve.index_checks"
# OpenVINO's copy has those too, and may have this output. Unless all its values are below 1, OpenVINO's
# answer may differ from onnxruntime's.
DOUBTS = "opserve.doubts"


class IndexChecks(msgspec.Struct):
    """The messages of the checks that `opserve.runtime.graphs.fitting.index_checks` adds."""

    # In the order of the extra output, where a value of 1 marks a failed check.
    flags: list[str] = []
    # By the name of the node that fails.
    stops: dict[str, str] = {}


def copy_for(model: Path, device: Device) -> Path:
    """The name of the copy of `model` that is fitted to this kind of device."""
    return model.with_name(model.name + (_FOR_ACCELERATORS if device.is_accelerator else _FOR_CPU))


def file_for(path: Path, device: Device) -> Path:
    """The file that `device` opens. A model that has one fitted copy has one for each kind of device."""
    for suffix in (_FOR_CPU, _FOR_ACCELERATORS):
        if path.name.endswith(suffix):
            return copy_for(path.with_name(path.name.removesuffix(suffix)), device)
    return path
