"""Takes a bundle to a model that is checked, configured and open on its devices, but not yet published."""

import asyncio
import contextlib
import itertools
import json
import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from opserve.runtime.core import errors
from opserve.runtime.core.bundle import CONFIG, Bundle, VersionSettings
from opserve.runtime.core.facts import Trial
from opserve.runtime.core.messages import Hosting, Opened
from opserve.runtime.core.model import Batching, Model
from opserve.runtime.core.rows import RowPlan
from opserve.runtime.core.tensors import Tensor
from opserve.runtime.core.traces import RunTrace
from opserve.runtime.files import scratch
from opserve.runtime.files.labels import labelled
from opserve.runtime.graphs import calls
from opserve.runtime.ipc.sandbox import Sandbox
from opserve.runtime.lifecycle.workers import DeviceWorkers
from opserve.runtime.serving import pipelines
from opserve.runtime.serving import sequences as state
from opserve.runtime.serving.binding import Binder
from opserve.runtime.serving.catalog import Catalog
from opserve.runtime.triton import config as triton
from opserve.runtime.triton import schema

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Version:
    """All that the supervisor holds for one loaded version."""

    # From the files alone; `model` adds the users' settings.
    base: Model
    folder: Path
    bundle: Bundle
    config: schema.Config | None = None
    settings: VersionSettings = field(default_factory=VersionSettings)
    warm_up: Sequence[Tensor] | None = None
    load_seconds: dict[str, float] = field(default_factory=dict)
    # By device.
    opened: dict[str, Opened] = field(default_factory=dict)
    samples: dict[str, list[RunTrace]] = field(default_factory=dict)
    plans: dict[str, dict[str, Any]] = field(default_factory=dict)

    @property
    def model(self) -> Model:
        return configured(self.base, self.settings)

    def judge(self, verdict: RowPlan) -> None:
        """What experiment has refuted stays refuted."""
        if self.base.rows.independent or not verdict.independent:
            self.base = msgspec.structs.replace(self.base, rows=verdict, confirmed=verdict.independent)


def configured(base: Model, settings: VersionSettings) -> Model:
    try:
        batching = msgspec.convert(msgspec.structs.asdict(base.batching) | settings.batching, Batching)
    except msgspec.ValidationError as error:
        raise errors.InvalidError(
            f"the batching settings are not valid: {error}; the fields are max_batch_size (rows, or null), "
            "max_queue_delay_ms and mode (auto, on or off)"
        ) from None
    chosen = settings.state or base.state
    is_stateful = chosen and (chosen.links or chosen.controls)
    model = msgspec.structs.replace(base, batching=batching, state=chosen if is_stateful else None)
    if model.state:
        state.check(model.state, model)
    return model


def as_the_model_takes(model: Model, request: Sequence[Tensor]) -> list[Tensor]:
    binder = Binder(model)
    inputs = state.with_first_state(binder, list(request))
    return binder.bind(inputs).arrange(inputs)


class Loader:
    def __init__(
        self,
        sandbox: Sandbox,
        work: scratch.Scratch,
        devices: Sequence[DeviceWorkers],
        catalog: Catalog,
        run_timeout_seconds: float,
        max_bytes: int,
    ) -> None:
        self._sandbox, self._scratch = sandbox, work
        self._devices = devices
        self._catalog = catalog
        self._run_timeout_seconds = run_timeout_seconds
        self._max_bytes = max_bytes
        self._keys = itertools.count(1)

    def devices_of(self, model: Model) -> list[DeviceWorkers]:
        return [each for each in self._devices if not model.devices or each.device.name in model.devices]

    async def unpack(self, file: Path, folder: Path) -> Bundle:
        try:
            return await self._sandbox.call(calls.unpack, file, folder / "files", self._max_bytes)
        except errors.CrashError as error:
            raise errors.InvalidError(f"the file cannot be read: {error}") from None

    async def prepare(
        self, name: str, number: int, folder: Path, bundle: Bundle, settings: VersionSettings
    ) -> Version:
        """Settings that do not fit the model are left out. `folder` then belongs to the version."""
        try:
            version = await self._prepare(name, number, folder, bundle, settings)
        except Exception:
            self._scratch.check_intact(folder)
            raise
        await self._scratch.keep(folder)
        return version

    async def _prepare(
        self, name: str, number: int, folder: Path, bundle: Bundle, settings: VersionSettings
    ) -> Version:
        config = (
            await asyncio.to_thread(schema.read, path) if (path := bundle.root / CONFIG).is_file() else None
        )
        if config is not None and (ignored := schema.check(config)):
            log.info("model '%s': ignoring the tuning fields %s of its config", name, ", ".join(ignored))
        version = Version(Model(key=next(self._keys), name=name, version=number), folder, bundle, config)
        if pipeline := bundle.manifest.pipeline or (config is not None and triton.pipeline_of(config)):
            inputs, outputs = pipelines.check(name, pipeline, self._catalog)
            version.base = msgspec.structs.replace(
                version.base, inputs=inputs, outputs=outputs, pipeline=pipeline
            )
        else:
            await self._inspect(version)
        await asyncio.to_thread(self._configure, version)
        # The last one tried is the one that devices repeat.
        for sample in reversed(config.model_warmup) if config is not None else ():
            try:
                request = await asyncio.to_thread(triton.warm_up, sample, version.base.batched, bundle.root)
                await self.try_example(version, request)
            except errors.InvalidError as error:
                raise errors.InvalidError(
                    f"the config's model_warmup '{sample.name}' failed: {error}"
                ) from None
        await self.fit(version, settings)
        return version

    async def fit(self, version: Version, settings: VersionSettings) -> None:
        """Gives the version those of the settings that fit it."""
        fitting = VersionSettings(example=version.settings.example)
        for part in (VersionSettings(batching=settings.batching), VersionSettings(state=settings.state)):
            with contextlib.suppress(errors.InvalidError):
                configured(version.base, part)
                fitting = part.over(fitting)
        version.settings = fitting
        if settings.example and settings.example != fitting.example:
            with contextlib.suppress(errors.InvalidError):
                await self.try_example(version, settings.example)
                version.settings = VersionSettings(example=settings.example).over(fitting)

    async def try_example(self, version: Version, example: Sequence[Tensor]) -> None:
        """Runs a request in a sandbox. One that works becomes the warm-up, and may confirm merging."""
        model = version.model
        inputs = as_the_model_takes(model, example)
        if model.pipeline:
            return
        device, seconds = self.devices_of(model)[0].device, self._run_timeout_seconds
        try:
            trial = await self._sandbox.call(calls.try_example, model, device, inputs, seconds)
        except (errors.CrashError, errors.DeadlineError) as error:
            raise errors.InvalidError(f"the example cannot be run: {error}") from None
        _accept(version, trial)

    async def host(self, version: Version, eager: bool = False, make_room: bool = False) -> None:
        """Tells the workers of the version or its settings. With `eager` they open it, if there is room."""
        model = version.model
        if model.pipeline:
            return
        hosting = Hosting(model, None if version.warm_up is None else list(version.warm_up), eager)
        devices = self.devices_of(model)
        results = await asyncio.gather(
            *(each.host(hosting, make_room) for each in devices), return_exceptions=True
        )
        for device, result in zip(devices, results, strict=True):
            if isinstance(result, BaseException):
                raise result
            if result:
                version.opened[device.device.name] = result
                if result.cpu_fallback_nodes:
                    log.info(
                        "%s: %d nodes run on the CPU instead of %s",
                        model.title,
                        result.cpu_fallback_nodes,
                        device.device.name,
                    )

    async def discard(self, version: Version) -> None:
        for device in self._devices:
            device.drop(version.base.key)
        await scratch.remove(version.folder)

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
                # Made-up inputs may be what crashed it, and that is no fault of the model.
                facts = await self._sandbox.call(calls.inspect, file, device, try_out=False, others=others)
        except (errors.CrashError, errors.DeadlineError) as error:
            raise errors.InvalidError(f"the model cannot be loaded: {error}") from None
        version.base = msgspec.structs.replace(
            version.base,
            inputs=facts.inputs,
            outputs=facts.outputs,
            properties=facts.properties,
            path=str(facts.path),
            size_bytes=facts.size_bytes,
            bfloat16_outputs=facts.bfloat16_outputs,
            index_bounds=facts.index_bounds,
            max_length=facts.max_length,
            rows=facts.rows,
            confirmed=facts.rows.fixed_rows == 1,
        )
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
        if labels := next((spec.labels for spec in model.outputs if spec.labels), ()):
            classes = {"classes": json.dumps(labels, ensure_ascii=False)}
            model = msgspec.structs.replace(model, properties=classes | model.properties)
        version.base = configured(model, VersionSettings())


def _accept(version: Version, trial: Trial) -> None:
    version.warm_up = trial.warm_up
    if trial.verdict:
        version.judge(trial.verdict)
