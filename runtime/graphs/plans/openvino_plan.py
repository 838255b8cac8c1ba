"""Builds the plan of a build that runs on OpenVINO, in the form that `plan.py` describes."""

import contextlib
from pathlib import Path
from typing import Any

import msgspec

from opserve.runtime.core.build import Build
from opserve.runtime.core.device import Device
from opserve.runtime.core.errors import InvalidError
from opserve.runtime.core.messages import Hosting
from opserve.runtime.core.model import Model
from opserve.runtime.core.plans import describe_end
from opserve.runtime.core.tensors import Tensor, TensorSpec, is_fixed
from opserve.runtime.engines.openvino_engine import OpenVinoEngine
from opserve.runtime.engines.openvino_graph import PROVIDER
from opserve.runtime.graphs.basics.files import read_model
from opserve.runtime.graphs.basics.walk import weight_bytes
from opserve.runtime.graphs.plans.origins import Original, trace_name
from opserve.runtime.graphs.plans.tasks import PlanTask


def build_openvino_plan(
    build: Build,
    device: Device,
    taken: list[TensorSpec],
    given: list[TensorSpec],
    example: list[Tensor] | None,
) -> dict[str, Any]:
    """OpenVINO's tensors have no names, so a task's result goes by the task's own name."""
    engine = OpenVinoEngine(Hosting(Model(key=0, name="", version=0), build), device, True)
    nodes = engine.graph.nodes()
    feeds = {tensor.name: tensor.array() for tensor in example or ()}
    with contextlib.suppress(InvalidError):
        if example is not None:
            engine.run(feeds, rows=1)
    runs = engine.harvest()

    original = read_model(Path(build.path))
    in_file = {
        alias: trace_name(node, index)
        for index, node in enumerate(Original(original.graph).nodes)
        for alias in (*node.output, node.name)
    }
    ids = {node.name: index for index, node in enumerate(nodes)}
    tasks = [
        PlanTask(
            ids[node.name],
            node.name,
            node.op_type,
            PROVIDER,
            inputs=list(node.reads),
            outputs=node.writes or [node.name],
            input_shapes=list(node.reads.values()),
            output_shapes=list(node.output_shapes),
            shapes_known=all(map(is_fixed, node.output_shapes)),
            original_nodes=[in_file[each] for each in node.origins if each in in_file],
            after=sorted(ids[each] for each in node.reads if each in ids),
        )
        for node in nodes
    ]
    inputs = [describe_end(spec) for spec in taken if not spec.optional]
    outputs = [
        describe_end(spec) | {"after": [task.id for task in tasks if spec.name in task.outputs]}
        for spec in given
    ]
    return {
        "device": device.name,
        "inputs": inputs,
        "outputs": outputs,
        "shapes_known": all(each["shape_known"] for each in inputs + outputs),
        "tasks": msgspec.json.decode(msgspec.json.encode(tasks)),
        "weight_bytes": weight_bytes(original),
        "activation_bytes": sum(node.output_bytes for node in (runs[0].nodes if runs else nodes)),
        "activation_input_shapes": {name: list(a.shape) for name, a in feeds.items()} if runs else None,
    }
