"""Wires the runtime's parts together, and offers them to service/ and to the Python API."""

import asyncio
import contextlib
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Protocol, Self

import msgspec

from opserve.runtime.core import errors
from opserve.runtime.core.allowance import Allowance
from opserve.runtime.core.background import Background
from opserve.runtime.core.build import Build
from opserve.runtime.core.device import Device
from opserve.runtime.core.messages import Report, WorkerSettings
from opserve.runtime.core.model import Identity
from opserve.runtime.core.ops_libraries import environment_with_libraries
from opserve.runtime.core.readings import DeviceReading, VersionReading
from opserve.runtime.core.request import Answer
from opserve.runtime.core.rows import RowPlan
from opserve.runtime.core.tasks import Pooling
from opserve.runtime.core.traces import RunTrace
from opserve.runtime.files.scratch import Scratch, remove_abandoned
from opserve.runtime.graphs import calls
from opserve.runtime.ipc.sandbox import Sandbox
from opserve.runtime.lifecycle.control import ModelControl
from opserve.runtime.lifecycle.devices import DeviceWorkers, start_devices
from opserve.runtime.lifecycle.exports import Exports
from opserve.runtime.lifecycle.health import Health
from opserve.runtime.lifecycle.loading import Loader
from opserve.runtime.lifecycle.registry import Registry
from opserve.runtime.lifecycle.rollouts import Rollouts
from opserve.runtime.lifecycle.settings import SettingsEditor
from opserve.runtime.lifecycle.sources.folders import FolderSource
from opserve.runtime.lifecycle.sources.store import StoreSource
from opserve.runtime.lifecycle.sources.unserved import Notice
from opserve.runtime.lifecycle.tuning.choices import Choices
from opserve.runtime.lifecycle.tuning.search import Searcher
from opserve.runtime.lifecycle.tuning.tuner import Tuner
from opserve.runtime.lifecycle.uploads import Uploads
from opserve.runtime.lifecycle.variants import Variants
from opserve.runtime.lifecycle.version import Version
from opserve.runtime.profiling.profiler import Profiler
from opserve.runtime.serving.executor import Executor
from opserve.runtime.serving.pool import Pool, PoolSettings
from opserve.runtime.store.store import Store

log = logging.getLogger(__name__)

_POLL_SECONDS = 1.0
_LOAD_SECONDS = 600.0
_QUANTIZE_SECONDS = 3600.0
# At the lowest priority, a candidate may get only a hundredth of a busy core.
_UNASKED_CANDIDATE_SECONDS = 3 * 3600.0
_SWEEP_SECONDS = 3600.0
_WAIT_FOR_LOAD_SECONDS = 30.0


class RuntimeSettings(msgspec.Struct, frozen=True, kw_only=True):
    # With None, uploads and settings last only as long as the process.
    store: str | None
    paths: tuple[Path, ...] = ()
    demo: bool = False
    # For embedding models whose folders do not state their pooling.
    pooling: Pooling | None = None
    devices: tuple[str, ...] = ("auto",)
    reduced_precision: bool = False
    # Shared libraries of custom operators.
    ops_libraries: tuple[Path, ...] = ()
    run_timeout_seconds: float = 60.0
    # 0 turns sampling off.
    profile_interval_seconds: float = 60.0
    # The error that a faster build may have, for versions that have no tolerance of their own.
    tolerance: float = 0.0
    # Without this, no samples are kept and a search happens only when asked for.
    tunes_unasked: bool = True
    memory_budget_bytes: int | None = None
    max_queue_rows: int = 100_000
    max_queue_bytes: int = 1 << 30
    max_model_bytes: int = 32 << 30
    # How many processes feed the queues; each gets an equal part of their bounds.
    feeders: int = 1


class Observer(Protocol):
    """Is told of runs and profiles, for the metrics. Its methods are called on the event loop."""

    def ran(self, device: str, report: Report) -> None: ...
    def stepped(self, model: Identity, rows: int, result: Answer | errors.OpserveError) -> None: ...
    def profiled(self, key: int, device: Device, runs: list[RunTrace]) -> None: ...


class _NoObserver(Observer):
    def ran(self, device: str, report: Report) -> None: ...
    def stepped(self, model: Identity, rows: int, result: Answer | errors.OpserveError) -> None: ...
    def profiled(self, key: int, device: Device, runs: list[RunTrace]) -> None: ...


class Supervisor:
    """`async with Supervisor(settings) as supervisor` returns once the start-up models have been tried.

    Callers use its methods and those of its public parts. A model's name may come in any Unicode spelling:
    the method that it enters by settles the spelling, and all code behind that method relies on it.
    """

    def __init__(self, settings: RuntimeSettings, observer: Observer | None = None) -> None:
        self.has_started = asyncio.Event()
        self.settings, self._observer = settings, observer or _NoObserver()
        # Anyone may ask whether a model is ready, and S3 bills each look in the store. Past this allowance,
        # the poll of the store finds another replica's model within a second.
        self._store_looks = Allowance(burst=5, interval_seconds=2)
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
        self.scratch = scratch = Scratch()
        self._cleanup.callback(scratch.close)
        load_seconds = max(_LOAD_SECONDS, 3 * settings.run_timeout_seconds)
        sandbox = self._new_sandbox(2, load_seconds)
        store = Store(settings.store)
        await sandbox.prepare()
        self.devices = await start_devices(settings.devices, settings.reduced_precision, self._new_workers)

        pool_settings = PoolSettings(
            tuple(each.endpoint for each in self.devices),
            max(1, settings.max_queue_rows // settings.feeders),
            max(1, settings.max_queue_bytes // settings.feeders),
            settings.run_timeout_seconds,
        )
        self.pool = pool = Pool(pool_settings, self._observer.ran)
        self._cleanup.callback(pool.close)
        self.executor = Executor(pool, self._observer.stepped)
        self.catalog, self.sequences = self.executor.catalog, self.executor.sequences
        self._loader = loader = Loader(
            sandbox,
            scratch,
            self.devices,
            self.catalog,
            settings.run_timeout_seconds,
            settings.max_model_bytes,
            settings.pooling,
            settings.tolerance,
        )
        self.registry = registry = Registry(self.executor, loader)
        paths = list(settings.paths)
        if settings.demo:
            paths.append(scratch.new_folder() / "demo.onnx")
            await sandbox.call(calls.write_demo, paths[-1])
            await scratch.keep(paths[-1].parent)
        self._store_source = store_source = StoreSource(store, registry, loader, scratch)
        self._folder_source = folder_source = FolderSource(paths, registry, loader, store_source, scratch)

        self.control = ModelControl(registry, store_source, folder_source)
        self.rollouts = Rollouts(store, store_source, registry)
        self.uploads = Uploads(store, store_source, registry, loader, pool, scratch)
        self.variants = Variants(
            self.uploads, loader, sandbox, self._new_sandbox(1, _QUANTIZE_SECONDS), scratch
        )
        self.exports = Exports(registry, loader)
        self.settings_editor = SettingsEditor(store, registry, loader)
        self.health = Health(self.devices, registry, scratch)
        blocking_sandbox = self._new_sandbox(1, load_seconds, {"CUDA_LAUNCH_BLOCKING": "1"})
        self.profiler = Profiler(
            registry, [each.device for each in self.devices], pool, sandbox, blocking_sandbox
        )
        background_sandbox = self._new_sandbox(1, _UNASKED_CANDIDATE_SECONDS, is_background=True)
        searcher = Searcher(self._new_sandbox(2, load_seconds), background_sandbox, scratch)
        self.tuner = Tuner(
            registry,
            loader,
            self.settings_editor,
            searcher,
            Choices(store),
            scratch,
            self.devices,
            settings.tunes_unasked,
        )

        parts = self.executor.shadows, registry, self.tuner, store_source, folder_source, self._background
        for part in parts:
            defer(part.stop)
        folder_source.claim()
        await store.check_format()
        self._background.start(asyncio.to_thread(remove_abandoned))
        self._background.every(_POLL_SECONDS, scratch.tidy)
        self._background.start(self._load_and_watch(store))

    async def stop(self) -> None:
        await self._cleanup.aclose()

    @property
    def is_store_up(self) -> bool:
        return self._store_source.is_up

    def unready_reason(self) -> str | None:
        if not self.has_started.is_set():
            return (
                "the start-up models are still loading" if self.is_store_up else "the store cannot be reached"
            )
        if self.pool.is_cut_off():
            return "no worker can be reached"
        return self.health.unready_reason()

    async def find(self, name: str, number: int | None = None, wait: bool = True) -> Version:
        """Returns a serving version. With `wait`, looks in the store for it and waits while it loads."""
        name = self.registry.spelled(name)
        if wait and not self.catalog.get((name, number)):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_WAIT_FOR_LOAD_SECONDS):
                    await self._store_source.look_up(name)
                    while not self.catalog.get((name, number)) and self.registry.is_loading(name):
                        await asyncio.sleep(0.005)
        return self.registry.loaded(name, number)

    async def check_ready(self, name: str, number: int | None) -> None:
        """Raises why the version could not answer a request now."""
        is_unknown = not self.registry.entries(name := self.registry.spelled(name))
        self.health.check(await self.find(name, number, wait=is_unknown and self._store_looks.take()))

    def unserved_files(self) -> list[Notice]:
        return self._folder_source.unserved()

    def read_devices(self) -> list[DeviceReading]:
        return [each.read() for each in self.devices]

    def read_versions(self) -> list[VersionReading]:
        return [each.read() for each in self.registry if each.loaded or each.failure or each.is_loading]

    # Workers call the next four methods, which make up `WorkerEvents`.

    def profiled(self, device: Device, key: int, build: Build | None, runs: list[RunTrace]) -> None:
        version = self.registry.by_key.get(key)
        if version and version.placements[device.name].build != build:
            return  # The window closed as its build was being replaced.
        if self.profiler.record(device, key, runs):
            self._observer.profiled(key, device, runs)

    def distrusted(self, worker: WorkerSettings, key: int, build: Build, reason: str) -> None:
        self.tuner.distrusted(worker, key, build, reason)

    def judged(self, key: int, plan: RowPlan) -> None:
        if version := self.registry.by_key.get(key):
            version.judge(plan)
            self._background.start(self._announce(version))

    async def put_back(self, key: int) -> None:
        if version := self.registry.by_key.get(key):
            await self._loader.files_of(version)
            await self.tuner.put_back(version)

    async def _announce(self, version: Version) -> None:
        # The lock keeps this from naming the old build to a worker that is swapping it for another.
        async with self.registry.lock(version.base.name):
            await self.registry.update(version)

    def _new_sandbox(
        self,
        slots: int,
        seconds: float,
        environment: Mapping[str, str] | None = None,
        is_background: bool = False,
    ) -> Sandbox:
        environment = {**environment_with_libraries(self.settings.ops_libraries), **(environment or {})}
        sandbox = Sandbox(self.scratch, calls.PRELOADED, slots, seconds, environment, is_background)
        self._cleanup.push_async_callback(sandbox.stop)
        return sandbox

    def _new_workers(self, device: Device, run_bytes: int, default_budget_bytes: int) -> DeviceWorkers:
        settings = self.settings
        budget_bytes = settings.memory_budget_bytes or default_budget_bytes
        worker_settings = WorkerSettings(
            device,
            settings.run_timeout_seconds,
            run_bytes,
            budget_bytes,
            settings.profile_interval_seconds,
            keeps_samples=settings.tunes_unasked,
        )
        environment = {"TMPDIR": str(self.scratch.root), **environment_with_libraries(settings.ops_libraries)}
        workers = DeviceWorkers(worker_settings, self, environment)
        self._cleanup.push_async_callback(workers.stop)
        return workers

    async def _load_at_start(self) -> None:
        await self._store_source.list_store()
        while True:
            # Pipelines that failed for want of a step get another try, for as long as anything new loads.
            generation = self.registry.generation
            has_listed, _ = await asyncio.gather(
                self._store_source.sync(wait=True), self._folder_source.poll(at_start=True)
            )
            if not has_listed:
                await asyncio.sleep(_POLL_SECONDS)
            elif generation == self.registry.generation or not any(
                map(self.registry.needs_retry, self.registry.names())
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
        await self.tuner.tidy()
        for chore in (
            self._store_source.sync,
            self._folder_source.poll,
            self.sequences.expire,
            self.pool.trim,
            self.tuner.tidy,
        ):
            self._background.every(_POLL_SECONDS, chore)
        while True:
            # A RuntimeError means that no thread can start.
            with contextlib.suppress(errors.OpserveError, RuntimeError):
                await store.sweep()
            await asyncio.sleep(_SWEEP_SECONDS)
