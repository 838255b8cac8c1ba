"""Builds a model's plan: the graph that the engine really runs on one device, after its optimisations."""

import contextlib
import math
import tempfile
from collections import ChainMap
from pathlib import Path
from typing import Any

import msgspec
from onnx import ModelProto

from opserve.runtime.core.build import Build
from opserve.runtime.core.device import Device
from opserve.runtime.core.errors import InvalidError
from opserve.runtime.core.plans import describe_end
from opserve.runtime.core.tensors import Array, Tensor, TensorSpec
from opserve.runtime.core.traces import NodeTime
from opserve.runtime.engines.ort_format import recorded_indices
from opserve.runtime.engines.session import Session
from opserve.runtime.graphs.basics.files import is_ort_format, read_model
from opserve.runtime.graphs.basics.shapes import Known, infer
from opserve.runtime.graphs.basics.walk import element_bytes, weight_bytes
from opserve.runtime.graphs.plans.openvino_plan import build_openvino_plan
from opserve.runtime.graphs.plans.tasks import PlanTask, TaskList

Feeds = dict[str, Array]


def build_plan(
    build: Build,
    device: Device,
    taken: list[TensorSpec],
    given: list[TensorSpec],
    example: list[Tensor] | None,
) -> dict[str, Any]:
    """The model's inputs, outputs, tasks (see `PlanTask`) and sizes.

    One run, on `example`, confirms the tasks' names and providers and gives
    `activation_bytes`, the sum of all task outputs at `activation_input_shapes`. Without that run,
    those shapes are None and the sum is of the shapes that are known, with variable sizes taken as 1.
    """
    if build.engine == "openvino":
        return build_openvino_plan(build, device, taken, given, example)
    model = Path(build.path)
    session, optimized = _open(build, device)
    compiled = is_ort_format(model)
    original = ModelProto() if compiled else read_model(model)
    weights = weight_bytes(optimized if compiled and optimized else original)
    known = (infer(optimized) if optimized else {}) | {
        name: each for name, each in infer(original).items() if each.shape is not None
    }
    without_default = {value.name for value in session.inputs}
    inputs = [describe_end(spec) for spec in taken if spec.name in without_default]
    outputs = list(map(describe_end, given))
    feeds, executed = _probe(session, example)

    writers: ChainMap[str, list[int]] = ChainMap()
    if optimized:
        found = TaskList(known, recorded_indices(model) if compiled else {})
        found.add_graph(optimized.graph, original.graph, writers)
        tasks = found.tasks
        _correct_names(tasks, executed)
        _set_providers(tasks, executed, session)
    else:
        tasks = _observed_tasks(executed, session)
    for output in outputs:
        output["after"] = writers.get(output["name"], [] if optimized else [task.id for task in tasks[-1:]])
    measured = {(node.name, node.depth): node.output_bytes for node in executed}
    return {
        "device": device.name,
        "inputs": inputs,
        "outputs": outputs,
        "shapes_known": all(each["shape_known"] for each in inputs + outputs),
        "tasks": msgspec.json.decode(msgspec.json.encode(tasks)),
        "weight_bytes": weights,
        "activation_bytes": sum(measured.values()) if measured else _declared_bytes(tasks, known),
        "activation_input_shapes": {name: list(a.shape) for name, a in feeds.items()} if measured else None,
    }


def _open(build: Build, device: Device) -> tuple[Session, ModelProto | None]:
    """A profiling session and its optimised graph. A provider that compiles the graph cannot save it."""
    with tempfile.TemporaryDirectory(prefix="opserve-plan-") as folder:
        saved = Path(folder, "optimized.onnx")
        try:
            return Session.of(build, device, profile=True, optimized_path=saved), read_model(saved)
        except InvalidError:
            return Session.of(build, device, profile=True), None


def _probe(session: Session, example: list[Tensor] | None) -> tuple[Feeds, list[NodeTime]]:
    """The example's inputs, and the nodes that ran on them."""
    feeds = {tensor.name: tensor.array() for tensor in example or ()}
    rows: list[int | None] = []
    if example is not None:
        with contextlib.suppress(InvalidError):
            session.run(feeds)
            rows = [1]
    runs = session.traces(rows)
    return feeds, runs[0].nodes if runs else []


def _correct_names(tasks: list[PlanTask], executed: list[NodeTime]) -> None:
    """Names tasks as the trace does. Only the trace shows the number of a node that the optimiser made."""
    traced = [node for node in executed if node.depth == 0]
    outer = [task for task in tasks if task.parent is None]
    if [task.op_type for task in outer] != [node.op_type for node in traced]:
        agreed = {task.name for task in outer} & {node.name for node in traced}
        outer = sorted((task for task in outer if task.name not in agreed), key=lambda task: task.op_type)
        traced = sorted((node for node in traced if node.name not in agreed), key=lambda node: node.op_type)
    elif {task.name for task in outer} == {node.name for node in traced}:
        return
    for task, node in zip(outer, traced, strict=False):
        if task.op_type == node.op_type:
            task.name = node.name


def _set_providers(tasks: list[PlanTask], executed: list[NodeTime], session: Session) -> None:
    """Takes each task's provider from the trace.

    A task that did not run gets the provider assigned to its nodes, or else to other nodes of its op type.
    """
    by_name: dict[str, str] = {}
    by_op: dict[str, set[str]] = {}
    for name, op_type, provider in session.placement():
        by_name[name] = provider
        by_op.setdefault(op_type, set()).add(provider)
    by_name.update((node.name, node.provider) for node in executed)
    for task in tasks:
        assigned = [by_name[name] for name in (task.name, *task.original_nodes) if name in by_name]
        alike = by_op.get(task.op_type, set())
        task.provider = assigned[0] if assigned else min(alike) if len(alike) == 1 else session.provider


def _observed_tasks(executed: list[NodeTime], session: Session) -> list[PlanTask]:
    """The tasks of a graph that could not be saved. Only their order is known, so they form a chain."""
    placement = session.placement()
    seen = list(dict.fromkeys((node.name, node.op_type, node.provider) for node in executed)) or placement
    tasks = [
        PlanTask(index, name or f"{op_type}_{index}", op_type, provider, after=[index - 1] if index else [])
        for index, (name, op_type, provider) in enumerate(seen)
    ]
    names = {name for name, _, _ in placement}
    for task in tasks:
        task.original_nodes = [task.name] if task.name in names else []
    fused = [task for task in tasks if not task.original_nodes and not task.op_type.startswith("Memcpy")]
    if len(fused) == 1:
        fused[0].original_nodes = [
            name for name, _, place in placement if name and place == fused[0].provider
        ]
    return tasks


def _declared_bytes(tasks: list[PlanTask], known: dict[str, Known]) -> int:
    tensors = (known[name] for task in tasks for name in task.outputs if name in known)
    return sum(
        element_bytes(data_type, math.prod(map(abs, shape)))
        for data_type, shape in tensors
        if data_type and shape is not None
    )
