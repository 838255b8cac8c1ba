"""Chooses and configures the engine's execution provider for a device."""

import functools
from pathlib import Path
from typing import Any

import onnxruntime as ort

from runtime.devices.device import CPU_PROVIDER, Device
from runtime.errors import OpserveError


def _provider_options(device: Device) -> list[tuple[str, dict[str, Any]]]:
    cuda = {
        "device_id": device.index,
        "use_tf32": int(device.reduced_precision),
        "cudnn_conv_algo_search": "HEURISTIC",
    }
    precision = "force_fp16" if device.reduced_precision else "must_keep_origin_dtype"
    chains: dict[str, list[tuple[str, dict[str, Any]]]] = {
        "cuda": [(device.provider, cuda)],
        "tensorrt": [
            (device.provider, {"device_id": device.index, "trt_fp16_enable": device.reduced_precision}),
            ("CUDAExecutionProvider", cuda),
        ],
        "cann": [
            (
                device.provider,
                {"device_id": device.index, "precision_mode": precision, "dump_om_model": False},
            )
        ],
    }
    return [*chains.get(device.kind, []), (CPU_PROVIDER, {})]


@functools.cache
def _plugin_devices(library: str) -> list[Any]:
    built_in = {entry.ep_name for entry in ort.get_ep_devices()}
    ort.register_execution_provider_library(Path(library).stem, library)
    return [entry for entry in ort.get_ep_devices() if entry.ep_name not in built_in]


@functools.cache
def _load_cuda_libraries() -> None:
    ort.preload_dlls()


def select_provider(device: Device, options: Any, extra: dict[str, Any]) -> tuple[str, Any]:
    """The provider's name, and the `providers` argument that selects it."""
    if device.library:
        found = _plugin_devices(device.library)
        if device.index >= len(found):
            raise OpserveError(f"its provider library reports {len(found)} usable devices")
        options.add_provider_for_devices([found[device.index]], {})
        return found[device.index].ep_name, None
    if device.provider not in ort.get_available_providers():
        raise OpserveError(f"the installed onnxruntime has no {device.provider}")
    if device.kind in ("cuda", "tensorrt"):
        _load_cuda_libraries()
    providers = _provider_options(device)
    providers[0][1].update(extra)
    return device.provider, providers
