"""Chooses the devices to serve on, starts their workers, and tells those what to serve."""

import asyncio
import logging
from collections.abc import Callable, Mapping, Sequence

import msgspec

from opserve.runtime.core import errors, host
from opserve.runtime.core.background import Background
from opserve.runtime.core.calls import WorkerCalls
from opserve.runtime.core.device import Device
from opserve.runtime.core.messages import Hosting, Opened, Status, WorkerSettings
from opserve.runtime.core.readings import DeviceReading
from opserve.runtime.core.tensors import StoredTensor
from opserve.runtime.engines import discovery, gauges
from opserve.runtime.ipc.peer import PeerLostError
from opserve.runtime.ipc.process import address_of
from opserve.runtime.lifecycle.workers import WorkerEvents, WorkerProcess
from opserve.runtime.serving.pool import Endpoint

log = logging.getLogger(__name__)

# Runs may allocate this part of a worker's memory. By default, open models may take as much again.
_MEMORY_SHARE = 0.45


class DeviceWorkers:
    """A device's serving worker, and the spare on which suspect requests run."""

    def __init__(
        self, settings: WorkerSettings, events: WorkerEvents, environment: Mapping[str, str]
    ) -> None:
        self.settings, self.device = settings, settings.device
        self.hostings: dict[int, Hosting] = {}
        self.main = WorkerProcess(settings, events, self.hostings, environment)
        spare = msgspec.structs.replace(
            settings, profile_interval_seconds=0, is_spare=True, keeps_samples=False
        )
        self._spare = WorkerProcess(spare, events, self.hostings, environment, self.main)
        self._background = Background()
        self.endpoint = Endpoint(
            self.device.name, address_of(self.main.socket), address_of(self._spare.socket)
        )

    @property
    def status(self) -> Status:
        """The main worker's latest heartbeat."""
        return self.main.status

    @property
    def state(self) -> str:
        return "READY" if self.main.is_up else "FAILED" if self.main.is_failing else "STARTING"

    @property
    def pid(self) -> int | None:
        return self.main.child.pid if self.main.child else None

    @property
    def is_up(self) -> bool:
        return self.main.is_up

    @property
    def restarts(self) -> int:
        return self.main.restarts + self._spare.restarts

    def read(self) -> DeviceReading:
        return DeviceReading(self.device.name, self.is_up, self.restarts, self.status)

    async def start(self) -> None:
        await self.main.start()
        self._background.start(self.main.keep_alive())
        self._background.start(self._spare.start_on_demand())

    async def stop(self) -> None:
        await self._background.stop()
        for worker in (self.main, self._spare):
            await worker.stop()
            worker.socket.close()

    async def host(self, hosting: Hosting, make_room: bool) -> Opened | None:
        """Adds a model, or changes its settings or build. With `hosting.eager`, returns once it is open."""
        key = hosting.model.key
        # A restarted or spare worker must not be given a build that may yet fail to open.
        is_swap = key in self.hostings and self.hostings[key].build != hosting.build
        if not is_swap:
            self._remember(hosting)
            if self.main.is_failing:
                return None  # The worker learns of the model when it starts. Until then other devices serve.
        opened = await self.main.host(hosting, make_room)
        if is_swap:
            self._remember(hosting)
        if opened:
            self.status.resident = list({*self.status.resident, key})
        return opened

    async def samples(self, key: int) -> list[list[StoredTensor]]:
        """A version's latest requests. A worker that has ended has taken them along."""
        try:
            return await self.main.peer.call(WorkerCalls.samples, key) if self.main.peer else []
        except PeerLostError:
            return []

    def drop(self, key: int) -> None:
        self.hostings.pop(key, None)
        for worker in (self.main, self._spare):
            if worker.peer:
                worker.peer.notify(WorkerCalls.drop, key)

    def _remember(self, hosting: Hosting) -> None:
        self.hostings[hosting.model.key] = hosting
        if self._spare.peer:
            lazy = msgspec.structs.replace(hosting, eager=False)
            self._spare.peer.notify(WorkerCalls.host, lazy, make_room=False)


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
