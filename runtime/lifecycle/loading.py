"""Turns files into a version that is checked, configured and open on its devices."""

import asyncio
import contextlib
import itertools
import json
import logging
import time
from collections.abc import Sequence
from pathlib import Path

import msgspec

from opserve.runtime.core import errors
from opserve.runtime.core.build import Build
from opserve.runtime.core.bundle import CONFIG, Bundle, VersionSettings
from opserve.runtime.core.facts import Trial
from opserve.runtime.core.messages import Hosting
from opserve.runtime.core.model import Model
from opserve.runtime.core.tasks import Pooling
from opserve.runtime.core.tensors import Tensor
from opserve.runtime.files.labels import labelled
from opserve.runtime.files.scratch import Scratch
from opserve.runtime.graphs import calls
from opserve.runtime.ipc.sandbox import Sandbox
from opserve.runtime.lifecycle.devices import DeviceWorkers
from opserve.runtime.lifecycle.tasks import with_task
from opserve.runtime.lifecycle.version import Draft, Placement, Version, as_the_model_takes, configured
from opserve.runtime.serving import pipelines
from opserve.runtime.serving.catalog import Catalog
from opserve.runtime.triton import config as triton
from opserve.runtime.triton import schema, uploaded

log = logging.getLogger(__name__)


class Loader:
    """Does the slow work in sandboxes and workers. The registry decides what is loaded."""

    def __init__(
        self,
        sandbox: Sandbox,
        scratch: Scratch,
        devices: Sequence[DeviceWorkers],
        catalog: Catalog,
        run_timeout_seconds: float,
        max_bytes: int,
        default_pooling: Pooling | None = None,
        default_tolerance: float = 0.0,
    ) -> None:
        self._sandbox, self._scratch = sandbox, scratch
        self._devices = devices
        self._catalog = catalog
        self._run_timeout_seconds = run_timeout_seconds
        self._max_bytes = max_bytes
        self._default_pooling = default_pooling
        self._default_tolerance = default_tolerance
        self._keys = itertools.count(1)

    def devices_of(self, model: Model) -> list[DeviceWorkers]:
        return [each for each in self._devices if not model.devices or each.device.name in model.devices]

    def tolerance_of(self, version: Version) -> float:
        tolerance = version.settings.tolerance
        return self._default_tolerance if tolerance is None else tolerance

    async def unpack(self, file: Path, folder: Path) -> Bundle:
        try:
            return await self._sandbox.call(calls.unpack, file, folder / "files", self._max_bytes)
        except errors.CrashError as error:
            raise errors.InvalidError(f"the file cannot be read: {error}") from None

    async def collect(
        self, model: Path | None, extras: dict[str, Path], folder: Path
    ) -> tuple[Bundle, list[Path]]:
        """Copies a model's files into `folder`. Also returns the external data files that it has read."""
        return await self._sandbox.call(calls.collect, model, extras, folder / "files")

    async def files_of(self, version: Version) -> Bundle:
        """Returns the version's bundle, after putting back any of its files that a cleaner has deleted."""
        await self._scratch.restore(version.folder)
        return version.bundle

    async def prepare(self, draft: Draft) -> Version:
        """Checks and configures a draft. On success the draft's folder is kept until `discard`."""
        name, bundle = draft.name, draft.bundle
        config = (
            await asyncio.to_thread(schema.read, path) if (path := bundle.root / CONFIG).is_file() else None
        )
        if config is not None and (ignored := schema.check(config)):
            log.info("model '%s': ignoring the tuning fields %s of its config", name, ", ".join(ignored))
        model = Model(key=next(self._keys), name=name, version=draft.number)
        version = Version(model, draft.origin, draft.folder, bundle, config)
        if pipeline := bundle.manifest.pipeline or (config is not None and triton.pipeline_of(config)):
            inputs, outputs = pipelines.check(name, pipeline, self._catalog)
            version.base = msgspec.structs.replace(
                version.base, inputs=inputs, outputs=outputs, pipeline=pipeline
            )
        else:
            await self._inspect(version)
        await asyncio.to_thread(self._configure, version)
        if build := version.original:
            version.placements = {
                each.device.name: Placement(build) for each in self.devices_of(version.base)
            }
        # Workers warm up with the sample that is tried last, which is the config's first.
        for sample in reversed(config.model_warmup) if config is not None else ():
            try:
                request = await asyncio.to_thread(triton.warm_up, sample, version.base.batched, bundle.root)
                await self.try_example(version, request)
            except errors.InvalidError as error:
                raise errors.InvalidError(
                    f"the config's model_warmup '{sample.name}' failed: {error}"
                ) from None
        await self.fit(version, draft.settings)
        if draft.origin == "store":
            version.config = uploaded.as_served(config)
        await self._scratch.keep(draft.folder)
        return version

    async def fit(self, version: Version, settings: VersionSettings) -> None:
        """Gives the version the settings, leaving out those that do not fit its model."""
        fitting = VersionSettings(example=version.settings.example)
        for field, value in msgspec.structs.asdict(settings).items():
            part = VersionSettings(**{field: value} if field != "example" else {})
            with contextlib.suppress(errors.InvalidError):
                configured(version.base, part)
                fitting = part.over(fitting)
        version.settings = fitting
        if settings.example and settings.example != fitting.example:
            with contextlib.suppress(errors.InvalidError):
                await self.try_example(version, settings.example)
                version.settings = VersionSettings(example=settings.example).over(fitting)

    async def try_example(self, version: Version, example: Sequence[Tensor]) -> None:
        """Runs a request in a sandbox. If it works, it becomes the warm-up and may confirm merging."""
        model = version.model
        inputs = as_the_model_takes(model, example)
        if model.pipeline:
            return
        device, seconds = self.devices_of(model)[0].device, self._run_timeout_seconds
        build = version.original
        assert build is not None
        try:
            trial = await self._sandbox.call(calls.try_example, model, build, device, inputs, seconds)
        except (errors.CrashError, errors.DeadlineError) as error:
            raise errors.InvalidError(f"the example cannot be run: {error}") from None
        _accept(version, trial)

    async def host(self, version: Version, eager: bool = False, make_room: bool = False) -> None:
        """Tells the workers of the version or its settings. With `eager` they open it, if there is room."""
        hostings = (self._host(version, *each, eager, make_room) for each in version.placements.items())
        for failure in await asyncio.gather(*hostings, return_exceptions=True):
            if failure:
                raise failure

    async def place(self, version: Version, device: str, build: Build, is_exact: bool) -> None:
        """Opens another build beside the one on the device, which goes on serving if this raises."""
        await self._host(version, device, placement := Placement(build, is_exact), eager=True, make_room=True)
        version.placements[device] = placement

    async def discard(self, version: Version) -> None:
        for device in self._devices:
            device.drop(version.base.key)
        await self._scratch.remove(version.folder)

    async def _host(
        self, version: Version, device: str, placement: Placement, eager: bool, make_room: bool
    ) -> None:
        warm_up = None if version.warm_up is None else list(version.warm_up)
        build = placement.build
        hosting = Hosting(version.run_by(build), build, warm_up, eager)
        if version.original and build != version.original:
            hosting.original = Hosting(version.model, version.original, warm_up, stands_in_for=build)
            hosting.tolerance = None if placement.is_exact else self.tolerance_of(version)
        workers = next(each for each in self._devices if each.device.name == device)
        if opened := await workers.host(hosting, make_room):
            placement.opened = opened
            if count := opened.cpu_fallback_nodes:
                log.info("%s: %d nodes run on the CPU instead of %s", version.base.title, count, device)

    async def _inspect(self, version: Version) -> None:
        if version.bundle.model is None:
            raise errors.InvalidError("there is no .onnx or .ort file, and the config describes no ensemble")
        file, device = version.bundle.model, self._devices[0].device
        others = tuple(each.device for each in self._devices[1:])
        began = time.monotonic()
        try:
            try:
                facts = await self._sandbox.call(calls.inspect, file, device, try_out=True, others=others)
            except errors.CrashError:
                # The generated inputs may have caused the crash, which is no fault of the model.
                facts = await self._sandbox.call(calls.inspect, file, device, try_out=False, others=others)
        except (errors.CrashError, errors.DeadlineError) as error:
            raise errors.InvalidError(f"the model cannot be loaded: {error}") from None
        version.base = msgspec.structs.replace(
            version.base,
            inputs=facts.inputs,
            outputs=facts.outputs,
            properties=facts.properties,
            rows=facts.rows,
            confirmed=facts.rows.fixed_rows == 1,
        )
        version.original = facts.build
        version.load_seconds = facts.seconds | {
            "sandbox_start": max(0, time.monotonic() - began - sum(facts.seconds.values()))
        }
        _accept(version, facts.trial)

    def _configure(self, version: Version) -> None:
        model, root = version.base, version.bundle.root
        model = msgspec.structs.replace(
            model, batched=triton.lead_with_batch([*model.inputs, *model.outputs])
        )
        model = msgspec.structs.replace(model, outputs=labelled(model.outputs, root))
        if version.config is not None:
            model = triton.apply(version.config, model, root, [each.device.name for each in self._devices])
        if version.original:
            model = with_task(model, root, version.original.max_length, self._default_pooling)
        if labels := next((spec.labels for spec in model.outputs if spec.labels), ()):
            classes = {"classes": json.dumps(labels, ensure_ascii=False)}
            model = msgspec.structs.replace(model, properties=classes | model.properties)
        version.base = configured(model, VersionSettings())


def _accept(version: Version, trial: Trial) -> None:
    version.warm_up = trial.warm_up
    if trial.verdict:
        version.judge(trial.verdict)
