"""Makes a hard-wired batch of 1 variable, so that requests can share a run.

The rewrite is a guess. The proof and a trial on the new graph decide whether it is right.
"""

from msgspec.structs import replace

from opserve.runtime.core.errors import InvalidError
from opserve.runtime.engines.session import Session
from opserve.runtime.graphs.basics.walk import all_graphs
from opserve.runtime.graphs.proof import prove
from opserve.runtime.graphs.trials import try_guesses
from opserve.runtime.graphs.tuning.bench import Bench, inputs_of
from opserve.runtime.graphs.tuning.kind import Choices, Kind
from opserve.runtime.graphs.tuning.spreading import spread_over_rows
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
    spread_over_rows(model, plan, piece.source)
    piece.change_build(any_batch=True)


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
