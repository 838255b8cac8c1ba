"""The failures of accelerators. onnxruntime's exception types do not tell them apart, but its messages do."""

import enum
import re

from opserve.runtime.core.errors import OpserveError, UnavailableError


class DeviceFaultError(OpserveError):
    """The device's context is spoilt; only a new process can use it again."""


class DeviceFullError(UnavailableError):
    """An accelerator had no memory left for a load or a run. Closing other models may make room."""


class CaptureError(DeviceFaultError):
    """A CUDA graph could not be captured. Outside a capture, it means that a stream is stuck in one."""


class Cause(enum.Enum):
    # An allocation failed; the device itself is sound.
    FULL = enum.auto()
    # An operation was not allowed while a CUDA graph was being captured.
    CAPTURE = enum.auto()
    # The device's context is spoilt, or may be.
    FAULT = enum.auto()
    # The provider could not compile or run a node, which the CPU might well have done.
    PROVIDER = enum.auto()
    # The request, or when loading the model, is at fault.
    INPUT = enum.auto()


# The first match decides.
_PATTERNS = {
    Cause.FULL: (
        r"Failed to allocate memory for|CUDA failure 2:|cudaErrorMemoryAllocation|CUDA error 2 "
        r"|CU(BLAS|DNN)_STATUS_\w*ALLOC(ATION)?_FAILED|CANN failure (200000|207001):|executing aclrtMalloc"
        r"|VK_ERROR_OUT_OF_DEVICE_MEMORY|Failed to create GPU buffer"
    ),
    Cause.CAPTURE: r"CUDA (failure|error) (90\d|910)\b|cudaErrorStreamCapture|cudaErrorCapturedEvent",
    # TensorRT and CANN log the cause of a failed launch, but leave it out of the error.
    Cause.FAULT: (
        r"CUDA failure|CUDA error|CU(BLAS|DNN)_STATUS_EXECUTION_FAILED|[Dd]evice.{0,8}lost|DEVICE_LOST"
        r"|TensorRT EP execution context enqueue failed"
        r"|CANN failure 507\d{3}:|CANN error executing (aclrt|aclmdlExecute)"
    ),
    Cause.INPUT: r"IExecutionContext::setInputShape",
    Cause.PROVIDER: r"TensorRT EP|CANN (Graph )?(error|failure)",
}


def cause_of(message: str) -> Cause:
    """A run that passes its own model's memory limit counts as the request's fault, as it does on the CPU."""
    return next((cause for cause, pattern in _PATTERNS.items() if re.search(pattern, message)), Cause.INPUT)
