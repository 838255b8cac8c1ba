"""Ops that make tensors from constants and sizes."""

import math

import numpy as np
import onnx

from opserve.runtime.graphs.basics.files import is_external
from opserve.runtime.graphs.proof.facts import (
    MAX_VALUES,
    Axis,
    Refusal,
    Shape,
    TensorFact,
    known,
    plain,
    volume,
)
from opserve.runtime.graphs.proof.sizes import Size, add, derived, fresh, is_natural, varies
from opserve.runtime.graphs.proof.step import LEAK, Goal, NodeVisit, rule
from opserve.runtime.graphs.proof.weights import read_weight

_INT64 = np.dtype(np.int64)
_MAX_SCANNED = 1 << 20
# Larger tensors of floats are weights, whose values tell nothing.
_MAX_FLOATS = 256
_NUMERIC = {
    getattr(onnx.TensorProto, name)
    for name in ("FLOAT", "DOUBLE", "FLOAT16", "BOOL", "INT8", "UINT8", "INT16", "INT32", "INT64")
}


def stored(weight: onnx.TensorProto, goal: Goal) -> TensorFact:
    """The facts of a tensor in the file, whose data may be elsewhere."""
    dims = list(weight.dims)
    # An export with a fixed batch folds initial states and class tokens into constants, one copy a row.
    per_row = isinstance(goal.count, int) and goal.count > 1 and any(d % goal.count == 0 for d in dims[:2])
    readable = weight.data_type in _NUMERIC and (goal.model or not is_external(weight))
    limit = MAX_VALUES if weight.data_type in (weight.INT32, weight.INT64) else _MAX_FLOATS
    if not readable or math.prod(dims) > (_MAX_SCANNED if per_row else limit):
        return TensorFact(plain(*dims))
    try:
        array = read_weight(weight, goal.model)
    except ValueError:
        return TensorFact(plain(*dims))
    return known(array, array.dtype)


def as_size(value: Size) -> Size:
    """The size of an axis made from a value; a negative one fails the run or stands for another size."""
    return value if is_natural(value) else fresh(value)


def filled(sizes: list[Size]) -> Shape:
    return tuple(Axis(as_size(size), uniform=True) for size in sizes)


def small(shape: Shape) -> list[int] | None:
    """The sizes of a shape whose values are worth computing."""
    sizes = [axis.size for axis in shape if isinstance(axis.size, int) and not axis.followed]
    return sizes if len(sizes) == len(shape) and math.prod(sizes) <= MAX_VALUES else None


@rule("Constant")
def constant(step: NodeVisit) -> list[TensorFact]:
    (name,) = step.attributes
    value = step.attr(name)
    if name == "value":
        return [stored(value, step.goal)]
    if name == "sparse_value":
        return [TensorFact(plain(*value.dims))]
    if name.startswith("value_string"):
        return [TensorFact(plain(*np.shape(value)))]
    return [known(value, _INT64 if name.startswith("value_int") else np.dtype(np.float32))]


@rule("Shape")
def shape_of(step: NodeVisit) -> list[TensorFact]:
    axes = step.tensor(0).shape[step.attr("start", 0) : step.attr("end")]
    return [known(np.array([axis.size for axis in axes], object), _INT64)]


@rule("Size")
def size_of(step: NodeVisit) -> list[TensorFact]:
    return [known(np.array(volume(step.tensor(0).shape), object), _INT64)]


@rule("ConstantOfShape")
def constant_of_shape(step: NodeVisit) -> list[TensorFact]:
    value = step.attr("value")
    fill = known(0, np.dtype(np.float32)) if value is None else stored(value, step.goal)
    axes = filled(step.sizes(0))
    if fill.values is not None and (sizes := small(axes)) is not None:
        return [fill.with_values(np.full(sizes, fill.values.flat[0]))]
    return [fill.moved(axes)]


@rule("Range")
def range_of(step: NodeVisit) -> list[TensorFact]:
    (start,), (limit,), (delta,) = (step.sizes(index) for index in range(3))
    if varies(start) or varies(delta):
        raise Refusal(LEAK)
    if isinstance(start, int) and isinstance(limit, int) and isinstance(delta, int):
        steps = range(start, limit, delta)
        if len(steps) > MAX_VALUES:
            return [TensorFact(plain(len(steps)))]
        return [step.peek(0).with_values(np.array(steps))]
    ramp = start == 0 and delta == 1 and is_natural(limit)
    exact = delta == 1 and isinstance(start, Size) and isinstance(limit, Size)
    size = add(limit, start * -1) if exact else None
    if size is None or not is_natural(size):
        size = derived("range", start, limit, delta)
    below = size if ramp else None
    if not varies(size):
        return [TensorFact((Axis(size, ramp=ramp),), below=below)]
    if size != step.goal.count:
        raise Refusal(LEAK)
    # Padding leaves positions as they were, but merging gives a row another index.
    return [TensorFact((Axis(size, inner=1, ramp=ramp),), leak=not step.goal.padding, below=below)]
