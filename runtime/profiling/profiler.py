"""The supervisor's view of profiles and plans: what workers have sampled, and what is measured on demand."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from weakref import WeakKeyDictionary

import msgspec

from opserve.runtime.core import errors
from opserve.runtime.core.device import Device
from opserve.runtime.core.tensors import Tensor
from opserve.runtime.graphs import calls
from opserve.runtime.ipc.sandbox import Sandbox
from opserve.runtime.lifecycle.loading import Loader, Version, as_the_model_takes
from opserve.runtime.lifecycle.registry import Registry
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
        loader: Loader,
        pool: Pool,
        sandbox: Sandbox,
        blocking_sandbox: Sandbox,
    ) -> None:
        self._registry, self._loader, self._pool = registry, loader, pool
        self._sandbox, self._blocking_sandbox = sandbox, blocking_sandbox
        # Each version's latest measurement, which is never mixed with its live samples.
        self._measured: WeakKeyDictionary[Version, Profile] = WeakKeyDictionary()

    def latest(self, version: Version, source: Source, device_name: str | None) -> Profile:
        if source == "live":
            return self.sampled(version, device_name)
        device, kept = self._device(version, device_name), self._measured.get(version)
        if kept and (not device_name or kept.device == device.name):
            return kept
        return Profile([], device.name, device.timing, "measured")

    def sampled(self, version: Version, device_name: str | None) -> Profile:
        """The latest live samples: of the named device, or of all like the first that has any."""
        if pipeline := version.base.pipeline:
            steps = [
                (step.model, self.sampled(self._registry.loaded(step.model, step.version), None))
                for step in pipeline.steps
            ]
            return Profile(
                chained_runs([(model, each.runs) for model, each in steps]),
                steps[0][1].device,
                steps[0][1].timing,
            )
        devices = (
            [self._device(version, device_name)]
            if device_name
            else [each.device for each in self._loader.devices_of(version.base)]
        )
        first = next((each for each in devices if version.samples.get(each.name)), devices[0])
        alike = [
            each.name
            for each in devices
            if each.provider == first.provider and version.samples.get(each.name)
        ]
        return Profile(
            [run for name in alike for run in version.samples[name]],
            ",".join(alike) or first.name,
            first.timing,
        )

    async def measure(
        self, version: Version, request: Sequence[Tensor] | None, runs: int, device_name: str | None
    ) -> Profile:
        """Profiles a request now, in a process of its own, so that serving does not pay for the profiler."""
        if not version.base.path:
            raise errors.InvalidError(
                f"{version.base.title} has no graph of its own; GET its profile, or POST to a step's"
            )
        inputs = version.warm_up if request is None else as_the_model_takes(version.model, request)
        if inputs is None:
            raise errors.InvalidError(
                "the model refuses generated inputs; send an inference request, or PUT an example"
            )
        device = self._device(version, device_name)
        blocks = device.kind in ("cuda", "tensorrt")
        sandbox = self._blocking_sandbox if blocks else self._sandbox
        measured = await sandbox.call(calls.measure, version.model, device, list(inputs), runs, _MEASURE_SECONDS)
        timing = "device" if blocks else device.timing
        profile = Profile(measured, device.name, timing, "measured")
        self._measured[version] = msgspec.structs.replace(profile, runs=profile.runs[-_KEPT_MEASURED_RUNS:])
        return profile

    async def measure_both(
        self,
        version: Version,
        baseline: Version,
        request: Sequence[Tensor] | None,
        runs: int,
        device_name: str | None,
    ) -> tuple[Profile, Profile]:
        """Measures two versions on one request. With none given, it is an example that both take, if any."""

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

    async def summary(self, version: Version, profile: Profile) -> Report:
        origins = None
        if version.base.path and profile.runs:
            try:
                plan = await self.plan(version, profile.device.partition(",")[0])
                origins = {task["name"]: task["original_nodes"] for task in plan["tasks"]}
            except errors.OpserveError:
                origins = None  # The timings stand without the names of the original nodes.
        summary = report.summarize(profile.runs, origins, profile.source)
        node_seconds = sum(op["seconds"] for op in summary["ops"])
        # Near 1 when the ops' times account for the runs; launch times fall far short.
        coverage = node_seconds / summary["run_seconds"] if summary["run_seconds"] else None
        return {"device": profile.device, "timing": profile.timing, "coverage": coverage, **summary}

    async def plan(self, version: Version, device_name: str | None = None) -> Report:
        if pipeline := version.base.pipeline:
            plans = [
                await self.plan(self._registry.loaded(step.model, step.version)) for step in pipeline.steps
            ]
            return joined_plan(version.base, pipeline, plans)
        if version.bundle.model is None:
            raise errors.InvalidError(f"{version.base.title} has no graph")
        device = self._device(version, device_name)
        if device.name not in version.plans:
            version.plans[device.name] = await self._sandbox.call(
                calls.build_plan,
                Path(version.base.path),
                device,
                list(version.base.inputs),
                list(version.base.outputs),
                None if version.warm_up is None else list(version.warm_up),
            )
        seconds = dict(version.load_seconds)
        if opened := version.opened.get(device.name):
            seconds |= {"open": opened.open_seconds, "warm_up": opened.warm_up_seconds}
        return version.plans[device.name] | {"load_seconds": seconds | {"total": sum(seconds.values())}}

    def _device(self, version: Version, name: str | None) -> Device:
        wanted = name and self._pool.pinned(version.base, name)
        return next(
            each.device
            for each in self._loader.devices_of(version.base)
            if wanted in (None, "", each.device.name)
        )
