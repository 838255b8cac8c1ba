"""Chooses the devices to serve on, shares the memory among them, and starts their workers."""

import asyncio
import logging
from collections.abc import Callable, Sequence

from opserve.runtime.core import errors, host
from opserve.runtime.core.device import Device
from opserve.runtime.engines import discovery, gauges
from opserve.runtime.lifecycle.workers import DeviceWorkers

log = logging.getLogger(__name__)

# Runs may allocate this part of a worker's memory. By default, open models may take as much again.
_MEMORY_SHARE = 0.45


async def start_devices(
    wanted: Sequence[str], reduced_precision: bool, new_workers: Callable[[Device, int, int], DeviceWorkers]
) -> list[DeviceWorkers]:
    """Returns the workers that have started. `auto` skips accelerators that fail, and falls back to the CPU.

    `new_workers` takes a device, the bytes for its runs, and the default budget in bytes for its models.
    """

    async def start(names: Sequence[str], may_fail: bool) -> list[DeviceWorkers]:
        devices = discovery.parse(names, reduced_precision)
        share = int(_MEMORY_SHARE * host.memory_bytes() / max(1, len(devices)))
        workers = [new_workers(each, share, _card_share(each) or share) for each in devices]
        failures = await asyncio.gather(*(each.start() for each in workers), return_exceptions=True)
        for failure in filter(None, failures):
            if not may_fail:
                raise failure
            log.error("AN ACCELERATOR IS PRESENT BUT WILL NOT BE USED: %s", failure)
        return [each for each, failure in zip(workers, failures, strict=True) if not failure]

    choice = ",".join(wanted).strip().lower()
    names = discovery.present() if choice in ("auto", "gpu") else wanted
    if choice == "gpu" and not names:
        raise errors.InvalidError("--devices is gpu, but no GPU is visible; check the driver with nvidia-smi")
    return await start(names, may_fail=choice == "auto") or await start(["cpu"], may_fail=False)


def _card_share(device: Device) -> int:
    card_bytes = gauges.read(device)[1] if device.uuid else None
    return int(_MEMORY_SHARE * (card_bytes or 0))
