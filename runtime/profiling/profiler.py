"""Keeps the profiles that workers sample, and measures profiles and plans on demand."""

import contextlib
import time
from collections.abc import Mapping, Sequence
from weakref import WeakKeyDictionary

import msgspec

from opserve.runtime.core import errors
from opserve.runtime.core.conversions import CONVERSIONS
from opserve.runtime.core.device import Device
from opserve.runtime.core.model import Model
from opserve.runtime.core.tensors import Tensor
from opserve.runtime.core.traces import RunTrace
from opserve.runtime.graphs import calls
from opserve.runtime.ipc.sandbox import Sandbox
from opserve.runtime.lifecycle.registry import Registry
from opserve.runtime.lifecycle.version import Placement, Version, as_the_model_takes
from opserve.runtime.profiling import report
from opserve.runtime.profiling.pipelines import chained_runs, joined_plan
from opserve.runtime.profiling.report import Profile, Report, Source
from opserve.runtime.serving.pool import Pool

_MEASURE_SECONDS = 20.0
_KEPT_MEASURED_RUNS = 32


class Profiler:
    def __init__(
        self,
        registry: Registry,
        devices: Sequence[Device],
        pool: Pool,
        sandbox: Sandbox,
        blocking_sandbox: Sandbox,
    ) -> None:
        self._registry, self._pool = registry, pool
        self._devices = {each.name: each for each in devices}
        self._sandbox, self._blocking_sandbox = sandbox, blocking_sandbox
        # Each version's latest measurement, with the placement that was measured. It is kept apart from the
        # live samples.
        self._measured: WeakKeyDictionary[Version, tuple[Placement, Profile]] = WeakKeyDictionary()
        self._sampled_at: WeakKeyDictionary[Version, float] = WeakKeyDictionary()
        # The latest samples of layout conversions, by device name.
        self._conversions: dict[str, list[RunTrace]] = {name: [] for name in self._devices}

    def record(self, device: Device, key: int, runs: list[RunTrace]) -> bool:
        """Keeps a worker's latest samples. Returns false if their version is gone."""
        if key == CONVERSIONS.key:
            self._conversions[device.name] = runs
        elif version := self._registry.by_key.get(key):
            version.placements[device.name].samples = runs
            self._sampled_at[version] = time.time()
        else:
            return False
        return True

    def conversions(self, source: Source, device_name: str | None) -> Profile:
        """Returns the profile of layout conversions, which are sampled but never measured on demand."""
        device = self._device(Model(**msgspec.structs.asdict(CONVERSIONS)), device_name)
        if source == "live":
            return self._joined(self._conversions, device.name if device_name else None)
        return Profile([], device.name, device.timing, source)

    def latest(self, version: Version, source: Source, device_name: str | None) -> Profile:
        if source == "live":
            return self.sampled(version, device_name)
        device = self._device(version.base, device_name)
        if version in self._measured:
            placement, kept = self._measured[version]
            if placement is version.placements[device.name if device_name else kept.device]:
                return kept
        return Profile([], device.name, device.timing, "measured")

    def sampled(self, version: Version, device_name: str | None) -> Profile:
        """Returns the latest samples of live traffic. A pipeline has those of its steps."""
        if pipeline := version.base.pipeline:
            steps = [
                (step.model, self.sampled(self._registry.loaded(step.model, step.version), None))
                for step in pipeline.steps
            ]
            return Profile(
                chained_runs([(model, each.runs) for model, each in steps]),
                steps[0][1].device,
                steps[0][1].timing,
                taken_at=min((each.taken_at for _, each in steps if each.taken_at), default=None),
            )
        samples = {name: each.samples for name, each in version.placements.items()}
        profile = self._joined(samples, device_name and self._device(version.base, device_name).name)
        return msgspec.structs.replace(profile, taken_at=self._sampled_at.get(version))

    async def measure(
        self, version: Version, request: Sequence[Tensor] | None, runs: int, device_name: str | None
    ) -> Profile:
        """Profiles a request now, in a process of its own, so that serving does not pay for the profiler."""
        if not version.original:
            raise errors.InvalidError(
                f"{version.base.title} has no graph of its own; GET its profile, or POST to a step's"
            )
        inputs = version.warm_up if request is None else as_the_model_takes(version.model, request)
        if inputs is None:
            raise errors.InvalidError(
                "the model refuses generated inputs; send an inference request, or PUT an example"
            )
        device = self._device(version.base, device_name)
        placement, blocks = version.placements[device.name], device.kind in ("cuda", "tensorrt")
        sandbox = self._blocking_sandbox if blocks else self._sandbox
        measured = await sandbox.call(
            calls.measure, version.model, placement.build, device, list(inputs), runs, _MEASURE_SECONDS
        )
        timing = "device" if blocks else device.timing
        profile = Profile(measured, device.name, timing, "measured", time.time())
        kept = msgspec.structs.replace(profile, runs=profile.runs[-_KEPT_MEASURED_RUNS:])
        self._measured[version] = placement, kept
        return profile

    async def measure_both(
        self,
        version: Version,
        baseline: Version,
        request: Sequence[Tensor] | None,
        runs: int,
        device_name: str | None,
    ) -> tuple[Profile, Profile]:
        """Measures two versions on one request. By default that is a warm-up request which both accept."""

        async def measure(inputs: Sequence[Tensor] | None) -> tuple[Profile, Profile]:
            before = await self.measure(baseline, inputs, runs, device_name)
            return await self.measure(version, inputs, runs, device_name), before

        if request is None:
            # A fixed batch runs at its own size whatever it is sent, so its example is tried first.
            for each in sorted((version, baseline), key=lambda each: not each.base.rows.fixed_rows):
                if each.warm_up is not None:
                    with contextlib.suppress(errors.InvalidError):
                        return await measure(each.warm_up)
        return await measure(request)

    async def summary(self, version: Version | None, profile: Profile) -> Report:
        origins = None
        if version and version.original and profile.runs:
            try:
                plan = await self.plan(version, profile.device.partition(",")[0])
                origins = {task["name"]: task["original_nodes"] for task in plan["tasks"]}
            except errors.OpserveError:
                origins = None  # The timings are still useful without the original nodes' names.
        summary = report.summarize(profile.runs, origins, profile.source)
        node_seconds = sum(op["seconds"] for op in summary["ops"])
        # Coverage is near 1 when the ops' times add up to the runs'. A GPU's launch times do not.
        coverage = node_seconds / summary["run_seconds"] if summary["run_seconds"] else None
        summary["taken_at"] = profile.taken_at if profile.runs else None
        return {"device": profile.device, "timing": profile.timing, "coverage": coverage, **summary}

    async def plan(self, version: Version, device_name: str | None = None) -> Report:
        if pipeline := version.base.pipeline:
            plans = [
                await self.plan(self._registry.loaded(step.model, step.version)) for step in pipeline.steps
            ]
            return joined_plan(version.base, pipeline, plans)
        device = self._device(version.base, device_name)
        placement = version.placements[device.name]
        if placement.plan is None:
            placement.plan = await self._sandbox.call(
                calls.build_plan,
                placement.build,
                device,
                list(version.base.inputs),
                list(version.base.outputs),
                None if version.warm_up is None else list(version.warm_up),
            )
        seconds = dict(version.load_seconds)
        if opened := placement.opened:
            seconds |= {"open": opened.open_seconds, "warm_up": opened.warm_up_seconds}
        return placement.plan | {"load_seconds": seconds | {"total": sum(seconds.values())}}

    def _device(self, model: Model, name: str | None) -> Device:
        """Returns the named device, or else the first that the model runs on."""
        if name:
            return self._devices[self._pool.pinned(model, name)]
        return next(each for name, each in self._devices.items() if name in (model.devices or self._devices))

    def _joined(self, samples: Mapping[str, list[RunTrace]], name: str | None) -> Profile:
        """Returns one device's samples, or else those of all devices like the first that has any."""
        sampled = [self._devices[each] for each in ([name] if name else samples) if samples[each]]
        first = sampled[0] if sampled else self._devices[name or next(iter(samples))]
        alike = [each.name for each in sampled if each.provider == first.provider]
        runs = [run for each in alike for run in samples[each]]
        return Profile(runs, ",".join(alike) or first.name, first.timing)
