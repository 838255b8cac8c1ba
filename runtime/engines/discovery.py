"""Turns `--devices` into devices, and finds the accelerators that are present."""

import ctypes
import importlib.util
import os
import re
import uuid
from collections.abc import Sequence
from pathlib import Path

from opserve.runtime.core import host
from opserve.runtime.core.device import CPU_PROVIDER, Device
from opserve.runtime.core.errors import InvalidError

_PROVIDERS = {
    "cpu": CPU_PROVIDER,
    "cuda": "CUDAExecutionProvider",
    "tensorrt": "TensorrtExecutionProvider",
    "cann": "CANNExecutionProvider",
    "webgpu": "WebGpuExecutionProvider",
}
_NAME = re.compile(r"(?P<kind>[a-z][a-z0-9_]*)(?::(?P<index>\d{1,3}))?(?:=(?P<library>.+))?")

_CUDA_CURE = "Check the driver with nvidia-smi, and install the GPU build with: opserve install-gpu"
_CURES = {
    "cuda": _CUDA_CURE,
    "tensorrt": f"{_CUDA_CURE}; TensorRT's libraries must be on LD_LIBRARY_PATH too",
    "cann": "Replace the onnxruntime package with onnxruntime-cann, and source CANN's set_env.sh",
    "webgpu": "Install the onnxruntime-ep-webgpu package, and a Vulkan driver",
}


def cure(device: Device) -> str:
    return _CURES.get(device.kind, "Check that the provider's library matches this onnxruntime")


def parse(names: Sequence[str], reduced_precision: bool = False) -> list[Device]:
    """Each name is KIND, KIND:INDEX, or for a plugin provider KIND:INDEX=LIBRARY."""
    matches = []
    for name in names:
        match = _NAME.fullmatch(name.strip() if "=" in name else name.strip().lower())
        if not match or not (match["library"] or match["kind"] in _PROVIDERS):
            raise InvalidError(
                f"unknown device '{name}'; expected auto, one of {', '.join(_PROVIDERS)} with an index "
                "such as cuda:0, or NAME:0=/path/to/provider.so"
            )
        matches.append(match)
    cpus = [match for match in matches if match["kind"] == "cpu" and not match["library"]]
    cores, threads = host.cores(), host.cpu_count()
    uuids = _cuda_uuids() if any(match["kind"] in ("cuda", "tensorrt") for match in matches) else []
    devices = []
    for match in matches:
        kind, index = match["kind"], int(match["index"] or 0)
        if match in cpus:
            name, place = match[0], cpus.index(match)
            # Under a quota the cores are shared with other containers, so pinning would only crowd them.
            own = cores[place * len(cores) // len(cpus) : (place + 1) * len(cores) // len(cpus)]
            pinned = tuple(own) if len(cpus) > 1 and threads == len(cores) else ()
            devices.append(
                Device(name, index=index, threads=len(pinned) or max(1, threads // len(cpus)), cores=pinned)
            )
            continue
        devices.append(
            Device(
                f"{kind}:{index}",
                _PROVIDERS.get(kind, "plugin") if not match["library"] else "plugin",
                index,
                library=_library(kind, match["library"]),
                reduced_precision=reduced_precision,
                uuid=uuids[index] if kind in ("cuda", "tensorrt") and index < len(uuids) else None,
            )
        )
    if len({device.name for device in devices}) < len(devices):
        raise InvalidError(f"a device is listed twice in '{','.join(names)}'")
    return devices


def present() -> list[str]:
    """The names of the accelerators that this process is allowed to see, usable or not."""
    names = [f"cuda:{index}" for index in range(len(_cuda_uuids()))]
    if not names and "CUDA_VISIBLE_DEVICES" not in os.environ and any(Path("/dev").glob("nvidia[0-9]*")):
        names = ["cuda:0"]  # A card whose driver does not answer: trying it yields the cause.
    cards = len(list(Path("/dev").glob("davinci[0-9]*")))
    if (visible := os.environ.get("ASCEND_RT_VISIBLE_DEVICES")) is not None:
        cards = min(cards, len(re.findall(r"\d+", visible)))
    return names + [f"cann:{index}" for index in range(cards)]


def _cuda_uuids() -> list[str]:
    """Asks the driver itself, which applies CUDA_VISIBLE_DEVICES in all its forms."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    count = ctypes.c_int()
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return []
    found = []
    for index in range(count.value):
        card, own = ctypes.create_string_buffer(16), ctypes.create_string_buffer(16)
        driver.cuDeviceGetUuid(card, index)
        driver.cuDeviceGetUuid_v2(own, index)
        found.append(nvml_name(card.raw, own.raw))
    return found


def nvml_name(card_uuid: bytes, own_uuid: bytes) -> str:
    """A MIG slice has a UUID of its own; with the card's, its memory budget would be the whole card's."""
    return f"{'GPU' if own_uuid == card_uuid else 'MIG'}-{uuid.UUID(bytes=own_uuid)}"


def _library(kind: str, given: str | None) -> str | None:
    if given:
        if not Path(given).is_file():
            raise InvalidError(f"the provider library of device '{kind}' does not exist: {given}")
        return str(Path(given).resolve())
    if kind == "webgpu" and importlib.util.find_spec("onnxruntime_ep_webgpu"):
        return str(importlib.import_module("onnxruntime_ep_webgpu").get_library_path())
    return None
