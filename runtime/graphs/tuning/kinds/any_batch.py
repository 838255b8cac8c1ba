"""Makes a hard-wired batch of 1 variable, so that requests can share a run.

Each rewrite leaves a run of one row as it was, and guesses that rows lie along the first axis. The proof
and a trial on the new graph then decide whether more rows get the answers that they would get alone.
"""

import numpy as np
from msgspec.structs import replace
from onnx import ModelProto

from opserve.runtime.core.errors import InvalidError
from opserve.runtime.core.rows import RowPlan
from opserve.runtime.engines.session import Session
from opserve.runtime.graphs.basics.builder import Builder
from opserve.runtime.graphs.basics.constants import constants_in, op_of, setting, values_of
from opserve.runtime.graphs.basics.walk import all_graphs, reads
from opserve.runtime.graphs.proof import prove
from opserve.runtime.graphs.trials import try_guesses
from opserve.runtime.graphs.tuning.bench import Bench, inputs_of
from opserve.runtime.graphs.tuning.kind import Choices, Kind
from opserve.runtime.graphs.tuning.workpiece import Workpiece


def _applies(piece: Workpiece) -> bool:
    plan = piece.subject.model.rows
    return (
        plan.independent and plan.fixed_rows == 1 and 0 in plan.input_axes.values() and bool(piece.op_types)
    )


def _apply(piece: Workpiece, _: Choices) -> None:
    model, plan = piece.edit(), piece.subject.model.rows
    for values, axes in (model.graph.input, plan.input_axes), (model.graph.output, plan.output_axes):
        for value in values:
            dims = value.type.tensor_type.shape.dim
            if (axis := axes.get(value.name)) is not None and axis < len(dims):
                dims[axis].dim_param = "batch"
    for graph in all_graphs(model.graph):
        del graph.value_info[:]
    _follow_rows(piece, model, plan)
    piece.change_build(any_batch=True)


def _follow_rows(piece: Workpiece, model: ModelProto, plan: RowPlan) -> None:
    """Rewrites the shapes that are spelled out for one row, and repeats the constants that join the rows."""
    graph, builder = model.graph, Builder(model, "any_batch")
    constants = constants_in(graph)
    writers = {name: node for node in graph.node for name in node.output}
    first = next(name for name, axis in plan.input_axes.items() if axis == 0)
    rows = builder.add_with_lists("Slice", builder.add("Shape", first), 10, starts=[0], ends=[1])
    builder.prepend_to(graph)

    def for_all_rows(shape: list[int], *rest: str) -> str:
        size = rows if shape[0] == 1 else builder.add("Mul", rows, builder.constant(np.array(shape[:1])))
        others = [builder.constant(np.array(shape[1:]))] if shape[1:] else []
        return builder.add("Concat", size, *others, *rest, axis=0)

    has_rows = {name for name, axis in plan.input_axes.items() if axis is not None}
    places = {}
    for index, node in enumerate(graph.node):
        if op_of(node) not in ("Shape", "Size") and has_rows.intersection(reads(node)):
            has_rows.update(node.output)
            places[index] = node
    for index, node in reversed(places.items()):
        if op_of(node) == "Reshape" and len(node.input) > 1:
            writer = writers.get(node.input[1])
            head, *rest = writer.input if writer and op_of(writer) == "Concat" else node.input[1:]
            shape = values_of(constants[head], piece.source).tolist() if head in constants else []
            if shape and shape[0] > 0:
                node.input[1] = for_all_rows(shape, *rest)
        elif op_of(node) == "Concat" and setting(node, "axis"):
            for place, name in enumerate(node.input):
                if name in constants and constants[name].dims[:1] == [1]:
                    node.input[place] = builder.add("Expand", name, for_all_rows(list(constants[name].dims)))
        builder.insert_into(graph, index)


def _confirm(piece: Workpiece, bench: Bench) -> Choices:
    """Nothing is chosen here. The proof and the trial run once, and not each time that the build is made."""
    draft, before = piece.copy(), piece.subject.model.rows
    _apply(draft, {})
    plan = prove(draft.model, draft.source)
    if not plan.independent or plan.fixed_rows:
        raise InvalidError(f"with a variable batch, rows are not shown to be independent: {plan.reason}")
    if (plan.input_axes, plan.output_axes, plan.same_length) != (before.input_axes, before.output_axes, ()):
        raise InvalidError("with a variable batch, the rows would lie along other axes")
    draft.finish(bench.folder)
    session = Session.of(draft.build, draft.device)
    verdict = try_guesses(session, inputs_of(piece.subject.model), replace(plan, padding=None)).verdict
    if not (verdict and verdict.independent):
        raise InvalidError(verdict.reason if verdict else "no trial could confirm that rows stay independent")
    return {}


KIND = Kind(
    name="any-batch", order=10, is_exact=True, is_base=True, applies=_applies, apply=_apply, choose=_confirm
)
