"""The supervisor's view of profiles and plans: what workers have sampled, and what is measured on demand."""

from collections.abc import Sequence

import msgspec

from runtime import errors
from runtime.devices.device import Device
from runtime.graphs import pipelines
from runtime.ipc.frames import restore
from runtime.ipc.sandbox import Sandbox
from runtime.models.loading import LOAD_SECONDS, Loader, Version, as_the_model_takes
from runtime.models.model import Model, Pipeline
from runtime.models.registry import Registry
from runtime.pool.pool import Pool
from runtime.profiling import report
from runtime.profiling.report import Report
from runtime.profiling.trace import RunTrace
from runtime.tensors import Tensor, TensorSpec

_MEASURE_SECONDS = 20.0


class Profile(msgspec.Struct):
    """`timing` is "compute", or on an accelerator "launch" or "device"."""

    runs: list[RunTrace]
    device: str
    timing: str


class Profiler:
    def __init__(
        self,
        registry: Registry,
        loader: Loader,
        pool: Pool,
        sandbox: Sandbox,
        blocking_sandbox: Sandbox,
        run_timeout_seconds: float,
    ) -> None:
        self._registry, self._loader, self._pool = registry, loader, pool
        self._sandbox, self._blocking_sandbox = sandbox, blocking_sandbox
        self._run_timeout_seconds = run_timeout_seconds

    def sampled(self, version: Version, device_name: str | None) -> Profile:
        """The latest live samples: of the named device, or of all like the first that has any."""
        if pipeline := version.base.pipeline:
            steps = [
                (step.model, self.sampled(self._registry.loaded(step.model, step.version), None))
                for step in pipeline.steps
            ]
            return Profile(_chained(steps), steps[0][1].device, steps[0][1].timing)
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
        answer = await (self._blocking_sandbox if blocks else self._sandbox).call(
            "runtime.models.inspection:measure",
            version.model, device, inputs, runs, _MEASURE_SECONDS,
            seconds=3 * _MEASURE_SECONDS + 2 * self._run_timeout_seconds,
        )  # fmt: skip
        profile = Profile(restore(answer, list[RunTrace]), device.name, "device" if blocks else device.timing)
        if not version.samples.get(device.name) and not blocks:
            version.samples[device.name] = profile.runs[-16:]
        return profile

    async def summary(self, version: Version, profile: Profile) -> Report:
        origins = None
        if version.base.path and profile.runs:
            try:
                plan = await self.plan(version, profile.device.partition(",")[0])
                origins = {task["name"]: task["original_nodes"] for task in plan["tasks"]}
            except errors.OpserveError:
                origins = None  # The timings stand without the names of the original nodes.
        summary = report.summarize(profile.runs, origins)
        node_seconds = sum(op["seconds"] for op in summary["ops"])
        # Near 1 when the ops' times account for the runs; launch times fall far short.
        coverage = node_seconds / summary["run_seconds"] if summary["run_seconds"] else None
        return {"device": profile.device, "timing": profile.timing, "coverage": coverage, **summary}

    async def plan(self, version: Version, device_name: str | None = None) -> Report:
        if pipeline := version.base.pipeline:
            plans = [
                await self.plan(self._registry.loaded(step.model, step.version)) for step in pipeline.steps
            ]
            return _joined(version.base, pipeline, plans)
        if version.bundle.model is None:
            raise errors.InvalidError(f"{version.base.title} has no graph")
        device = self._device(version, device_name)
        if device.name not in version.plans:
            version.plans[device.name] = await self._sandbox.call(
                "runtime.profiling.plan:build_plan",
                version.bundle.model,
                device,
                version.warm_up,
                seconds=LOAD_SECONDS,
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


def _chained(steps: Sequence[tuple[str, Profile]]) -> list[RunTrace]:
    """Runs of a pipeline, put together from runs of its steps. Each node's name begins with its model's."""
    runs = []
    for parts in zip(*(profile.runs for _, profile in steps if profile.runs), strict=False):
        run = RunTrace(0, 0, parts[0].rows, [])
        for model, part in zip((model for model, profile in steps if profile.runs), parts, strict=True):
            shift_us = run.duration_us - part.start_us
            run.nodes += [
                msgspec.structs.replace(node, name=f"{model}/{node.name}", start_us=node.start_us + shift_us)
                for node in part.nodes
            ]
            run.duration_us += part.duration_us
        runs.append(run)
    return runs


def _joined(model: Model, pipeline: Pipeline, plans: Sequence[Report]) -> Report:
    """A pipeline's plan: the tasks of its steps, named as in `_chained` and linked through its tensors."""
    tasks: list[Report] = []
    writers: dict[str, list[int]] = {}
    for index in pipelines.order(pipeline):
        step, plan, first = pipeline.steps[index], plans[index], len(tasks)
        for task in plan["tasks"]:
            inputs = [step.inputs.get(name, f"{step.model}/{name}") for name in task["inputs"]]
            after = {first + each for each in task["after"]}.union(
                *(writers.get(name, ()) for name in inputs)
            )
            parent = None if task["parent"] is None else first + task["parent"]
            name = f"{step.model}/{task['name']}"
            tasks.append(
                task
                | {
                    "id": first + task["id"],
                    "name": name,
                    "inputs": inputs,
                    "after": sorted(after),
                    "parent": parent,
                }
            )
        for output in plan["outputs"]:
            if output["name"] in step.outputs:
                writers[step.outputs[output["name"]]] = [first + each for each in output["after"]]

    def described(spec: TensorSpec) -> Report:
        is_known = spec.shape is not None and -1 not in spec.shape
        return {"name": spec.name, "datatype": spec.datatype, "shape": spec.shape, "shape_known": is_known}

    return {
        "device": ",".join(dict.fromkeys(plan["device"] for plan in plans)),
        "inputs": [described(spec) for spec in model.inputs],
        "outputs": [described(spec) | {"after": writers.get(spec.name, [])} for spec in model.outputs],
        "steps": pipeline.steps,
        "tasks": tasks,
        **{size: sum(plan[size] for plan in plans) for size in ("weight_bytes", "activation_bytes")},
    }
