"""The names of the rewritten copies of a model that are served in place of its file."""

from pathlib import Path

from runtime.devices.device import Device

# Ends the name of everything that a server writes beside a model's own files.
SERVED_SUFFIX = ".served"
_FOR_CPU, _FOR_ACCELERATORS = f".cpu{SERVED_SUFFIX}", f".accelerator{SERVED_SUFFIX}"


def copy_for(model: Path, device: Device) -> Path:
    """The name of the copy of `model` that is fitted to this kind of device."""
    return model.with_name(model.name + (_FOR_ACCELERATORS if device.is_accelerator else _FOR_CPU))


def file_for(path: Path, device: Device) -> Path:
    """The file that `device` opens. A model that has one fitted copy has one for each kind of device."""
    for suffix in (_FOR_CPU, _FOR_ACCELERATORS):
        if path.name.endswith(suffix):
            return copy_for(path.with_name(path.name.removesuffix(suffix)), device)
    return path
