"""The options with which this process opens onnxruntime's sessions."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnxruntime as ort

from opserve.runtime.core.device import Device
from opserve.runtime.core.errors import InvalidError
from opserve.runtime.core.ops_libraries import ops_libraries

_FATAL_ONLY = 4

_shared_arena = False

ort.set_default_logger_severity(_FATAL_ONLY)


def share_arena(limit_bytes: int) -> None:
    """Makes this process's later sessions take working memory from one arena of at most this size."""
    global _shared_arena
    memory = ort.OrtMemoryInfo("Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT)
    ort.create_and_register_allocator(memory, ort.OrtArenaCfg({"max_mem": limit_bytes}))
    _shared_arena = True


def session_options(device: Device, optimized_path: Path | None, extra: Mapping[str, str]) -> Any:
    options = ort.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    options.intra_op_num_threads = device.threads
    entries = {
        # Between runs the cores belong to the HTTP side and to other models.
        "session.force_spinning_stop": "1",
        "session.record_ep_graph_assignment_info": "1",
    }
    # A plugin provider would get its own shared allocator too, and with that WebGPU gives wrong answers.
    if _shared_arena and not device.library:
        entries["session.use_env_allocators"] = "1"
        entries["session.use_device_allocator_for_initializers"] = "1"
    if optimized_path:
        options.optimized_model_filepath = str(optimized_path)
        entries["session.save_model_format"] = "ONNX"
        entries["session.optimized_model_external_initializers_file_name"] = f"{optimized_path.name}.data"
    for key, value in {**entries, **extra}.items():
        options.add_session_config_entry(key, value)
    for library in ops_libraries():
        try:
            options.register_custom_ops_library(library)
        except Exception as error:
            raise InvalidError(f"--ops-library {library} cannot be loaded: {error}") from None
    return options
