"""A pipeline's profile and plan, put together from those of its steps."""

from collections.abc import Sequence

import msgspec

from opserve.runtime.core.model import Model, Pipeline
from opserve.runtime.core.plans import describe_end
from opserve.runtime.core.traces import RunTrace
from opserve.runtime.profiling.report import Report
from opserve.runtime.serving import pipelines


def chained_runs(steps: Sequence[tuple[str, list[RunTrace]]]) -> list[RunTrace]:
    """Joins the steps' runs end to end, as runs of the pipeline. Node names get their model as a prefix."""
    runs, sampled = [], [(model, own) for model, own in steps if own]
    for parts in zip(*(own for _, own in sampled), strict=False):
        run = RunTrace(0, 0, parts[0].rows, [])
        for (model, _), part in zip(sampled, parts, strict=True):
            shift_us = run.duration_us - part.start_us
            run.nodes += [
                msgspec.structs.replace(node, name=f"{model}/{node.name}", start_us=node.start_us + shift_us)
                for node in part.nodes
            ]
            run.duration_us += part.duration_us
            run.input_shapes |= {f"{model}/{name}": shape for name, shape in part.input_shapes.items()}
        runs.append(run)
    return runs


def joined_plan(model: Model, pipeline: Pipeline, plans: Sequence[Report]) -> Report:
    """A pipeline's plan: its steps' tasks, named as in `chained_runs` and linked through its tensors."""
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

    return {
        "device": ",".join(dict.fromkeys(plan["device"] for plan in plans)),
        "inputs": [describe_end(spec) for spec in model.inputs],
        "outputs": [describe_end(spec) | {"after": writers.get(spec.name, [])} for spec in model.outputs],
        "steps": pipeline.steps,
        "tasks": tasks,
        **{size: sum(plan[size] for plan in plans) for size in ("weight_bytes", "activation_bytes")},
    }
