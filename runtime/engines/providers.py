"""Chooses and configures the engine's execution provider for a device."""

import functools
import os
from pathlib import Path
from typing import Any

import onnxruntime as ort

from opserve.runtime.core.device import CPU_PROVIDER, Device
from opserve.runtime.core.errors import OpserveError

# The share of a card that one model's runs may take, beyond its weights.
_WORKING_SHARE = 0.5


def memory_options(model_bytes: int, card_bytes: int | None) -> dict[str, Any]:
    """Bounds a model's arena, so that one huge request cannot take the memory that other models run in."""
    if not card_bytes:
        return {}
    # The arena rounds its regions up to powers of two, so the weights may take twice their size.
    return {"gpu_mem_limit": 2 * model_bytes + int(_WORKING_SHARE * card_bytes)}


def provider_chain(device: Device, extra: dict[str, Any]) -> list[tuple[str, dict[str, Any]]]:
    """The providers to try for each node. Of `extra`, TensorRT takes its own options, and CUDA the rest."""
    for_tensorrt = {name: value for name, value in extra.items() if name.startswith("trt_")}
    cuda = {
        "device_id": device.index,
        "use_tf32": int(device.reduced_precision),
        "cudnn_conv_algo_search": "HEURISTIC",
        **{name: value for name, value in extra.items() if name not in for_tensorrt},
    }
    tensorrt = {"device_id": device.index, "trt_fp16_enable": device.reduced_precision, **for_tensorrt}
    precision = "force_fp16" if device.reduced_precision else "must_keep_origin_dtype"
    cann = {"device_id": device.index, "precision_mode": precision, "dump_om_model": False}
    chains: dict[str, list[tuple[str, dict[str, Any]]]] = {
        "cuda": [(device.provider, cuda)],
        "tensorrt": [(device.provider, tensorrt), ("CUDAExecutionProvider", cuda)],
        "cann": [(device.provider, cann)],
    }
    return [*chains.get(device.kind, []), (CPU_PROVIDER, {})]


def environment_for(device: Device) -> dict[str, str]:
    """TensorRT computes FP32 in TF32 by default, and the engine has no option against that."""
    return {"NVIDIA_TF32_OVERRIDE": "0"} if device.kind == "tensorrt" and not device.reduced_precision else {}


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
    if device.is_nvidia:
        os.environ.update(environment_for(device))
        _load_cuda_libraries()
    return device.provider, provider_chain(device, extra)
