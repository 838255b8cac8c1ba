"""A device's memory and utilisation."""

import contextlib
import functools
from typing import Any

import psutil

from opserve.runtime.core import host
from opserve.runtime.core.device import Device


@functools.cache
def _card(uuid: str) -> Any:
    import pynvml

    pynvml.nvmlInit()
    return pynvml.nvmlDeviceGetHandleByUUID(uuid)


_host_bytes = functools.cache(host.memory_bytes)


def read(device: Device) -> tuple[int | None, int | None, float | None]:
    """Bytes in use, bytes in all, and the busy share; None for what the device does not tell."""
    if not device.is_accelerator:
        return psutil.Process().memory_info().rss, _host_bytes(), None
    if not device.uuid:
        return None, None, None
    import pynvml  # Slow to import, and of no use without an NVIDIA card.

    used = total = busy = None
    with contextlib.suppress(pynvml.NVMLError):
        card = _card(device.uuid)
        memory = pynvml.nvmlDeviceGetMemoryInfo(card)
        used, total = memory.used, memory.total
        # A MIG slice tells its memory, but refuses this.
        busy = pynvml.nvmlDeviceGetUtilizationRates(card).gpu / 100
    return used, total, busy
