"""An inference server for ONNX models. `Runtime` and `AsyncRuntime` run its models from a Python program."""

from typing import TYPE_CHECKING

__all__ = [
    "AsyncRuntime",
    "ClosedError",
    "ConflictError",
    "CrashError",
    "DeadlineError",
    "InvalidError",
    "ModelInfo",
    "NotFoundError",
    "OpserveError",
    "Runtime",
    "StorageFullError",
    "TensorInfo",
    "TooLargeError",
    "UnavailableError",
]

if TYPE_CHECKING:
    from opserve.api import AsyncRuntime, Runtime
    from opserve.info import ModelInfo, TensorInfo
    from opserve.loop_thread import ClosedError
    from opserve.runtime.core.errors import (
        ConflictError,
        CrashError,
        DeadlineError,
        InvalidError,
        NotFoundError,
        OpserveError,
        StorageFullError,
        TooLargeError,
        UnavailableError,
    )
else:
    # Every command and every child process imports this package, so each name is loaded at its first use.
    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'opserve' has no attribute '{name}'")
        from opserve import api, info, loop_thread
        from opserve.runtime.core import errors

        home = next(module for module in (errors, loop_thread, info, api) if hasattr(module, name))
        return globals().setdefault(name, getattr(home, name))

    def __dir__() -> list[str]:
        return __all__
