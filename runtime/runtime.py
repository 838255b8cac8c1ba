"""The supervisor: puts the store, the registry, the workers and the pool together. Usable from a script."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Protocol, Self

import msgspec

from opserve.runtime.core import errors, host
from opserve.runtime.core.background import Background
from opserve.runtime.core.bundle import Bundle
from opserve.runtime.core.device import Device
from opserve.runtime.core.messages import Report, WorkerSettings
from opserve.runtime.core.model import REFORMAT, Model
from opserve.runtime.core.request import DEFAULT_OPTIONS, Answer
from opserve.runtime.core.rows import RowPlan
from opserve.runtime.core.tensors import Array, Tensor
from opserve.runtime.core.traces import RunTrace
from opserve.runtime.engines import discovery, gauges
from opserve.runtime.files.scratch import Scratch, remove_abandoned
from opserve.runtime.graphs import calls
from opserve.runtime.ipc.sandbox import Sandbox
from opserve.runtime.lifecycle.folders import Folders
from opserve.runtime.lifecycle.health import Health
from opserve.runtime.lifecycle.library import Library
from opserve.runtime.lifecycle.loading import Loader, Version
from opserve.runtime.lifecycle.publishing import Publisher
from opserve.runtime.lifecycle.registry import Registry
from opserve.runtime.lifecycle.syncing import StoreSync
from opserve.runtime.lifecycle.workers import DeviceWorkers
from opserve.runtime.profiling.profiler import Profiler
from opserve.runtime.serving.executor import Executor
from opserve.runtime.serving.pool import Pool, PoolSettings
from opserve.runtime.store.store import Store

log = logging.getLogger(__name__)

_POLL_SECONDS = 1.0
_LOAD_SECONDS = 600.0
_QUANTIZE_SECONDS = 3600.0
_SWEEP_SECONDS = 3600.0
_WAIT_FOR_LOAD_SECONDS = 30.0
# Of a worker's share of memory: what runs may allocate, and by default what open models may take.
_MEMORY_SHARE = 0.45


class RuntimeSettings(msgspec.Struct, frozen=True, kw_only=True):
    store: str
    paths: tuple[Path, ...] = ()
    demo: bool = False
    devices: tuple[str, ...] = ("auto",)
    reduced_precision: bool = False
    run_timeout_seconds: float = 60.0
    # 0 turns sampling off.
    profile_interval_seconds: float = 60.0
    memory_budget_bytes: int | None = None
    max_queue_rows: int = 100_000
    max_queue_bytes: int = 1 << 30
    max_model_bytes: int = 32 << 30
    # How many processes feed the queues; each gets an equal part of their bounds.
    feeders: int = 1


class Observer(Protocol):
    """Hears what happens, for metrics. Called on the event loop."""

    def ran(self, device: str, report: Report) -> None: ...
    def stepped(self, model: Model, rows: int, result: Answer | errors.OpserveError) -> None: ...
    def profiled(self, key: int, device: Device, runs: list[RunTrace]) -> None: ...


class _Deaf(Observer):
    def ran(self, device: str, report: Report) -> None: ...
    def stepped(self, model: Model, rows: int, result: Answer | errors.OpserveError) -> None: ...
    def profiled(self, key: int, device: Device, runs: list[RunTrace]) -> None: ...


class Supervisor:
    """`async with Supervisor(settings) as runtime` returns once the start-up models have been tried."""

    def __init__(self, settings: RuntimeSettings, observer: Observer | None = None) -> None:
        self.settings = settings
        self.devices: list[DeviceWorkers] = []
        self.has_started = asyncio.Event()
        # A folder's config names a pipeline's steps; a stored one would have to be unpacked to tell.
        self._steps_of_unloaded: dict[str, list[str]] = {}
        self._observer = observer or _Deaf()
        self._background = Background()
        self._cleanup = contextlib.AsyncExitStack()

    async def __aenter__(self) -> Self:
        try:
            await self.start()
            await self.has_started.wait()
        except BaseException:
            await self.stop()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.stop()

    async def start(self) -> None:
        """Returns once the devices work; models load in the background. Call `stop` even if this raises."""
        settings, defer = self.settings, self._cleanup.push_async_callback
        self.scratch = work = Scratch()
        self._cleanup.callback(work.close)
        load_seconds = max(_LOAD_SECONDS, 3 * settings.run_timeout_seconds)
        sandbox, slow_sandbox = (
            Sandbox(work, calls.PRELOADED, 2, load_seconds),
            Sandbox(work, calls.PRELOADED, 1, _QUANTIZE_SECONDS),
        )
        blocking_sandbox = Sandbox(work, calls.PRELOADED, 1, load_seconds, {"CUDA_LAUNCH_BLOCKING": "1"})
        for each in (sandbox, slow_sandbox, blocking_sandbox):
            defer(each.stop)
        store = Store(settings.store)
        await sandbox.prepare()
        await self._start_devices({"TMPDIR": str(work.root)})

        pool_settings = PoolSettings(
            tuple(each.endpoint for each in self.devices),
            max(1, settings.max_queue_rows // settings.feeders),
            max(1, settings.max_queue_bytes // settings.feeders),
            settings.run_timeout_seconds,
        )
        self.pool = Pool(pool_settings, self._observer.ran)
        self._cleanup.callback(self.pool.close)
        self.executor = Executor(self.pool, self._observer.stepped)
        self.catalog, self.sequences = self.executor.catalog, self.executor.sequences
        loader = Loader(
            sandbox,
            work,
            self.devices,
            self.executor.catalog,
            settings.run_timeout_seconds,
            settings.max_model_bytes,
        )
        self.registry = registry = Registry(self.executor, loader)
        self.health = Health(self.devices, registry, work)
        registry.by_key[REFORMAT.key] = Version(REFORMAT, work.root, Bundle(work.root, None, ""))
        self.store_sync = store_sync = StoreSync(store, registry, loader, work)
        self.library = library = Library(store, registry, loader, store_sync)
        self.publisher = Publisher(
            library, store_sync, registry, loader, self.pool, sandbox, slow_sandbox, work
        )
        self.profiler = Profiler(registry, loader, self.pool, sandbox, blocking_sandbox)
        paths = list(settings.paths)
        if settings.demo:
            paths.append(work.new_folder() / "demo.onnx")
            await sandbox.call(calls.write_demo, paths[-1])
            await work.keep(paths[-1].parent)
        self.folders = Folders(paths, registry, loader, library, store_sync, sandbox, work)
        for part in (registry, store_sync, self.folders, self._background):
            defer(part.stop)
        self.folders.claim()
        await store.check_format()
        self._background.start(asyncio.to_thread(remove_abandoned))
        self._background.every(_POLL_SECONDS, work.tidy)
        self._background.start(self._load_and_watch(store))

    async def stop(self) -> None:
        await self._cleanup.aclose()

    def unready_reason(self) -> str | None:
        if not self.has_started.is_set():
            return (
                "the start-up models are still loading"
                if self.store_sync.is_up
                else "the store cannot be reached"
            )
        if self.pool.is_cut_off():
            return "no worker can be reached"
        return self.health.unready_reason()

    async def find(self, name: str, number: int | None = None) -> Version:
        """A serving version. One that is loading is waited for; an unknown one is looked for in the store."""
        name = self.library.spelled(name)
        if not self.executor.catalog.get((name, number)):
            deadline = time.monotonic() + _WAIT_FOR_LOAD_SECONDS
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.store_sync.look_up(name), _WAIT_FOR_LOAD_SECONDS)
            while not self.executor.catalog.get((name, number)) and time.monotonic() < deadline:
                if not any(entry.is_loading for entry in self.registry.versions(name).values()):
                    break
                await asyncio.sleep(0.005)
        return self.registry.loaded(name, number)

    async def infer(
        self, name: str, inputs: Mapping[str, Array], number: int | None = None
    ) -> dict[str, Array]:
        await self.find(name, number)
        tensors = [Tensor.of(each, array) for each, array in inputs.items()]
        answer = await self.executor.infer(name, number, tensors, (), DEFAULT_OPTIONS)
        return {each.name: each.array().copy() for each in answer.outputs}

    async def upload(self, name: str, number: int | None, file: Path) -> Version:
        return await self.publisher.upload(name, number, file)

    async def delete(self, name: str, number: int | None) -> list[int]:
        return await self.library.delete(name, number)

    @property
    def is_store_up(self) -> bool:
        return self.store_sync.is_up

    async def load(self, name: str, config_json: str | None, files: Mapping[str, bytes]) -> None:
        """Triton's load route. A pipeline brings back those of its steps that were unloaded."""
        name = self.library.spelled(name)
        for step in self._steps_of_unloaded.pop(name, ()):
            if step in self.registry.held_back:
                await self.load(step, None, {})
        if name not in self.folders and config_json is None and not files:
            await self.store_sync.reload(name)
            if self.registry.origin(name) == "store":
                self.registry.loaded(name)
                return
        await self.folders.load(name, config_json, files)

    async def unload(self, name: str, with_dependents: bool = False) -> None:
        """Takes a model out of service until it is loaded again or the server restarts. Its files stay."""
        name = self.library.spelled(name)
        async with self.registry.lock(name):
            entries = self.registry.versions(name).values()
            pipelines = [entry.loaded.base.pipeline for entry in entries if entry.loaded]
            steps = [step.model for each in pipelines if each for step in each.steps]
            if steps and self.registry.origin(name) == "store":
                self._steps_of_unloaded[name] = steps
            if entries:
                self.registry.held_back.add(name)
            for entry in entries:
                await self.registry.unload(entry, forget=False)
        for step in steps if with_dependents else ():
            await self.unload(step, with_dependents)

    def profiled(self, device: str, key: int, runs: list[RunTrace]) -> None:
        if version := self.registry.by_key.get(key):
            version.samples[device] = runs
            self._observer.profiled(
                key, next(each.device for each in self.devices if each.device.name == device), runs
            )

    def judged(self, key: int, plan: RowPlan) -> None:
        if version := self.registry.by_key.get(key):
            version.judge(plan)
            self._background.start(self.registry.update(version))

    async def put_back(self, key: int) -> None:
        if version := self.registry.by_key.get(key):
            await self.scratch.restore(version.folder)

    async def _start_devices(self, environment: Mapping[str, str]) -> None:
        settings = self.settings
        wanted = ",".join(settings.devices).strip().lower()
        is_auto = wanted == "auto"
        names = discovery.present() if wanted in ("auto", "gpu") else list(settings.devices)
        if wanted == "gpu" and not names:
            raise errors.InvalidError(
                "--devices is gpu, but no GPU is visible; check the driver with nvidia-smi"
            )
        for error in await self._try_devices(names, environment):
            if not is_auto:
                raise error
            log.error("AN ACCELERATOR IS PRESENT BUT WILL NOT BE USED: %s", error)
        if not self.devices and (failures := await self._try_devices(["cpu"], environment)):
            raise failures[0]

    async def _try_devices(self, names: list[str], environment: Mapping[str, str]) -> list[BaseException]:
        settings = self.settings
        devices = discovery.parse(names, settings.reduced_precision)
        share = int(_MEMORY_SHARE * host.memory_bytes() / max(1, len(devices)))

        def budget(device: Device) -> int:
            card_bytes = gauges.read(device)[1] if device.uuid else None
            return settings.memory_budget_bytes or (int(_MEMORY_SHARE * card_bytes) if card_bytes else share)

        workers = [
            DeviceWorkers(
                WorkerSettings(
                    each, settings.run_timeout_seconds, share, budget(each), settings.profile_interval_seconds
                ),
                self,
                environment,
            )
            for each in devices
        ]
        for each in workers:
            self._cleanup.push_async_callback(each.stop)
        results = await asyncio.gather(*(each.start() for each in workers), return_exceptions=True)
        self.devices += [each for each, error in zip(workers, results, strict=True) if not error]
        return [error for error in results if error]

    async def _load_at_start(self) -> None:
        await self.store_sync.list_store()
        while True:
            # Pipelines that failed for want of a step get another try, for as long as anything new loads.
            generation = self.registry.generation
            has_listed, _ = await asyncio.gather(
                self.store_sync.sync(wait=True), self.folders.poll(at_start=True)
            )
            if not has_listed:
                await asyncio.sleep(_POLL_SECONDS)
            elif generation == self.registry.generation or not any(
                map(self.registry.needs_retry, self.registry.entries)
            ):
                return

    async def _load_and_watch(self, store: Store) -> None:
        while True:
            try:
                await self._load_at_start()
                break
            except Exception as error:
                log.error("the start-up models cannot be loaded yet: %s", errors.as_failure(error))
                await asyncio.sleep(_POLL_SECONDS)
        self.has_started.set()
        for chore in (
            self.store_sync.sync,
            self.folders.poll,
            self.executor.sequences.expire,
            self.pool.trim,
        ):
            self._background.every(_POLL_SECONDS, chore)
        while True:
            with contextlib.suppress(
                errors.OpserveError, RuntimeError
            ):  # The latter, if no thread can start.
                await store.sweep()
            await asyncio.sleep(_SWEEP_SECONDS)


Runtime = Supervisor
