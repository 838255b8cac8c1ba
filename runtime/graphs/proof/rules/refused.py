"""Ops that never keep rows apart. Their rules give the reason, and shapes for the best guess."""

from opserve.runtime.graphs.proof.facts import Axis, Refusal, Shape, plain, volume
from opserve.runtime.graphs.proof.sizes import Trait, fresh
from opserve.runtime.graphs.proof.step import MICROSOFT, NodeVisit, mixed, position, rule

_RANDOM = "RandomNormal RandomUniform RandomNormalLike RandomUniformLike Bernoulli Multinomial"
# Ops that may answer equal inputs differently.
IMPURE = frozenset([*_RANDOM.split(), "Dropout"])


def _require_shared(step: NodeVisit, why: str) -> None:
    if not all(tensor is None or tensor.shared for tensor in step.inputs):
        raise Refusal(why)


@rule(_RANDOM)
def random(step: NodeVisit) -> list[Shape]:
    raise Refusal("draws random numbers")


@rule("DynamicQuantizeLinear")
@rule("DynamicQuantizeMatMul DynamicQuantizeLSTM", MICROSOFT)
def dynamic_quantization(step: NodeVisit) -> list[Shape]:
    _require_shared(step, "takes its scale from the values of all rows")
    if step.op != "DynamicQuantizeLinear":
        raise Refusal("has shapes that are not followed")
    return [mixed(*step.axes(0)), (), ()]


@rule("NonZero NonMaxSuppression Compress Unique")
def select_by_value(step: NodeVisit) -> list[Shape]:
    _require_shared(step, "has an output size that depends on the data")
    found = Axis(fresh(traits=Trait.BY_DATA))
    if step.op == "NonMaxSuppression":
        return [(found, Axis(3))]
    axes = step.axes(0)
    if step.op == "NonZero":
        return [(Axis(max(len(axes), 1)), found)]
    selected: Shape = (found,)
    searched = volume(axes)
    if (axis := step.attr("axis")) is not None:
        index = position(axis, len(axes))
        selected, searched = (*axes[:index], found, *axes[index + 1 :]), axes[index].size
    return [selected, (found,), plain(searched), (found,)]
