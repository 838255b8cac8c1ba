"""Buffers and copies on this worker's CUDA device, through NVIDIA's own bindings."""

import ctypes
import functools
import math
import threading
from typing import Any

import numpy as np
from cuda.bindings import driver

from opserve.runtime.core.tensors import Array, Shape
from opserve.runtime.engines.failures import DeviceFaultError, DeviceFullError

_ALIGNMENT = 256
# Runs that a CUDA graph speeds up are small, so every model's graphs share one pair of buffers.
GRAPH_BYTES = 16 << 20

# While a graph is captured, an allocation or a wait on any other thread spoils it.
loading = threading.Lock()
staging = threading.Lock()


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0] == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise DeviceFullError("the device has no memory left for this batch")
    if result[0] != driver.CUresult.CUDA_SUCCESS:
        raise DeviceFaultError(f"CUDA reported {result[0].name}")
    return result[-1]


def aligned(size_bytes: int) -> int:
    return size_bytes + -size_bytes % _ALIGNMENT


class PinnedBuffer:
    """Pinned host memory. An input buffer has a twin of the same size on the device. It never shrinks."""

    def __init__(self, has_twin: bool) -> None:
        self.host = self.device = self._capacity = self.used = 0
        self._has_twin = has_twin

    def reset(self, size_bytes: int) -> None:
        self.used = 0
        if size_bytes <= self._capacity:
            return
        if self.host:
            _checked(driver.cuMemFreeHost(self.host))
        if self.device:
            _checked(driver.cuMemFree(self.device))
        self.host = self.device = self._capacity = 0
        capacity = 1 << max(20, size_bytes - 1).bit_length()
        self.host = int(_checked(driver.cuMemHostAlloc(capacity, 0)))
        self.device = int(_checked(driver.cuMemAlloc(capacity))) if self._has_twin else 0
        self._bytes = np.ctypeslib.as_array((ctypes.c_uint8 * capacity).from_address(self.host))
        self._capacity = capacity

    def take(self, shape: Shape, dtype: np.dtype[Any]) -> Array:
        """The next free part, as an array."""
        start = self.used
        self.used += aligned(math.prod(shape) * dtype.itemsize)
        return np.ndarray(shape, dtype, self._bytes, start)

    def offset_of(self, array: Array) -> int:
        return int(array.ctypes.data) - self.host


class Slot:
    """The memory of one batch, from its staging until its replies are sent."""

    def __init__(self) -> None:
        self.inputs, self.outputs = PinnedBuffer(has_twin=True), PinnedBuffer(has_twin=False)
        self._stream = _checked(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))

    def upload(self, target: int) -> None:
        _checked(driver.cuMemcpyHtoDAsync(target, self.inputs.host, self.inputs.used, self._stream))

    def download(self, source: int, array: Array) -> None:
        if array.nbytes:
            _checked(driver.cuMemcpyDtoHAsync(array.ctypes.data, source, array.nbytes, self._stream))

    def wait(self) -> None:
        _checked(driver.cuStreamSynchronize(self._stream))


class Memory:
    """Two slots take turns: a worker stages one batch while it runs another."""

    def __init__(self, index: int) -> None:
        _checked(driver.cuInit(0))
        self._context = _checked(driver.cuDevicePrimaryCtxRetain(_checked(driver.cuDeviceGet(index))))
        self.enter()
        self.slots = [Slot(), Slot()]
        self.graph_inputs = int(_checked(driver.cuMemAlloc(GRAPH_BYTES)))
        self.graph_outputs = int(_checked(driver.cuMemAlloc(GRAPH_BYTES)))

    def enter(self) -> None:
        """Each thread must do this before its first copy."""
        _checked(driver.cuCtxSetCurrent(self._context))


memory_of = functools.cache(Memory)
