"""The work behind `Runtime` and `AsyncRuntime`: a supervisor that lives inside the caller's process."""

import asyncio
import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import SupportsIndex

from opserve.info import ModelInfo, describe
from opserve.inputs import to_tensor
from opserve.runtime.core import errors
from opserve.runtime.core.request import DEFAULT_OPTIONS
from opserve.runtime.core.tensors import Array
from opserve.runtime.core.tolerance import checked_tolerance
from opserve.runtime.files import archives
from opserve.runtime.lifecycle.local_files import files_to_pack
from opserve.runtime.runtime import RuntimeSettings, Supervisor

ModelSource = str | os.PathLike[str] | bytes

_POLL_SECONDS = 0.005


class Embedded:
    """All of its coroutines run on one event loop. Each starts the supervisor, if none has yet."""

    def __init__(self, settings: RuntimeSettings) -> None:
        self._supervisor = Supervisor(settings)
        self._starting: asyncio.Task[None] | None = None

    async def start(self) -> None:
        """Returns once the devices work and the store's models have been tried."""
        self._starting = self._starting or asyncio.create_task(self._start())
        await asyncio.shield(self._starting)

    async def stop(self) -> None:
        if self._starting:
            self._starting.cancel()
            await asyncio.gather(self._starting, return_exceptions=True)
        await self._supervisor.stop()

    async def add(self, name: str, source: ModelSource) -> ModelInfo:
        await self.start()
        async with self._supervisor.scratch.temporary() as folder:
            await asyncio.to_thread(_copy_as_one_file, source, folder / "upload")
            return describe((await self._supervisor.uploads.add(name, None, folder / "upload")).base)

    async def infer(
        self,
        name: str,
        inputs: Mapping[str, object],
        outputs: Sequence[str],
        version: int | None,
        timeout: float | None,
    ) -> dict[str, Array]:
        if timeout is None:
            return await self._infer(name, inputs, outputs, version)
        try:
            async with asyncio.timeout(_checked_seconds("timeout", timeout)):
                return await self._infer(name, inputs, outputs, version)
        except TimeoutError:
            raise errors.DeadlineError(f"model '{name}' did not answer within {timeout:g} s") from None

    async def describe(self, name: str, version: int | None) -> ModelInfo:
        await self.start()
        return describe((await self._supervisor.find(name, _checked_version(version))).base)

    async def models(self) -> list[ModelInfo]:
        await self.start()
        return [describe(entry.loaded.base) for entry in self._supervisor.registry if entry.loaded]

    async def remove(self, name: str, version: int | None, force: bool) -> None:
        await self.start()
        await self._supervisor.uploads.delete(name, _checked_version(version), force)

    async def _start(self) -> None:
        supervisor = self._supervisor
        await supervisor.start()
        while not supervisor.has_started.is_set():
            # A server waits for its store for ever, but a script would only seem to hang.
            if not supervisor.is_store_up:
                raise errors.UnavailableError(f"the store '{supervisor.settings.store}' cannot be read")
            await asyncio.sleep(_POLL_SECONDS)

    async def _infer(
        self, name: str, inputs: Mapping[str, object], outputs: Sequence[str], version: int | None
    ) -> dict[str, Array]:
        if not hasattr(inputs, "items"):
            raise errors.InvalidError(f"inputs are a dict by input name, not a {type(inputs).__name__}")
        supervisor = self._supervisor
        binder = (
            supervisor.executor.catalog.choose((name, version)) if supervisor.has_started.is_set() else None
        )
        if binder is None:
            await self.describe(name, version)  # It waits for the model, or raises why there is none.
            binder = supervisor.executor.catalog.resolve(name, version)
        tensors = [to_tensor(binder.input_spec(each), value) for each, value in inputs.items()]
        wanted = (outputs,) if isinstance(outputs, str) else tuple(outputs)
        answer = await supervisor.executor.answer(
            binder, version is not None, tensors, wanted, DEFAULT_OPTIONS
        )
        # An output is a view of a reply or of shared memory, which the worker needs back.
        return {each.name: each.array().copy() for each in answer.outputs}


def settings_of(
    store: str | os.PathLike[str] | None,
    devices: str | Sequence[str],
    run_timeout: float,
    memory_budget: int | None,
    reduced_precision: bool,
    tolerance: float,
) -> RuntimeSettings:
    if memory_budget is not None and not (isinstance(memory_budget, int) and memory_budget > 0):
        raise errors.InvalidError(f"memory_budget is a whole number of bytes above 0, not {memory_budget!r}")
    if store == "":
        raise errors.InvalidError("store is empty; give a folder, s3://BUCKET/PREFIX or None")
    return RuntimeSettings(
        store=None if store is None else os.fspath(store),
        devices=tuple(devices.split(",") if isinstance(devices, str) else devices),
        run_timeout_seconds=min(_checked_seconds("run_timeout", run_timeout), 1e6),
        memory_budget_bytes=memory_budget,
        reduced_precision=reduced_precision,
        tolerance=checked_tolerance(tolerance),
        profile_interval_seconds=0,  # Nothing here would read the samples.
    )


def _checked_version(version: int | None) -> int | None:
    if not isinstance(version, SupportsIndex | None):
        raise errors.InvalidError(f"version is an int, not {version!r}")
    return version


def _checked_seconds(option: str, seconds: float) -> float:
    if not seconds > 0:
        raise errors.InvalidError(f"{option} is a number of seconds above 0, not {seconds!r}")
    return float(seconds)


def _copy_as_one_file(source: ModelSource, target: Path) -> None:
    """A copy, so that the caller may change or delete its files afterwards."""
    if isinstance(source, bytes | bytearray | memoryview):
        target.write_bytes(source)
    elif files := files_to_pack(path := Path(source).expanduser()):
        archives.pack(files, target)
    else:
        shutil.copyfile(path, target)
