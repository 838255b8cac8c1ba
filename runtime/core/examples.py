"""Made-up inputs for a model. They are guesses: a model may refuse them all, or answer them all alike."""

import math
import re
from collections.abc import Iterator, Sequence

import numpy as np

from opserve.runtime.core.rows import RowPlan
from opserve.runtime.core.tensors import DTYPES, FLOATS, Tensor, TensorSpec

# The size given to variable axes of sequences and of images, and the bound of integers.
_GUESSES = ((16, 64, 100), (16, 224, 2), (512, 320, 2), (1, 32, 1), (4, 3, 2))
_MAX_ELEMENTS = 1 << 26
_WORDS = np.array(["alpha", "bravo", "charlie", "delta", "echo", "foxtrot", "golf", "hotel"], object)


def guesses(inputs: Sequence[TensorSpec], plan: RowPlan, rows: int = 1) -> Iterator[list[Tensor]]:
    """Requests of `rows` distinct rows, likeliest first."""
    required = [spec for spec in inputs if not spec.optional]
    for guess in _GUESSES:
        random = np.random.default_rng(0)
        shapes = [
            _shape(spec, plan, rows, guess[1] if len(spec.shape or ()) >= 4 else guess[0])
            for spec in required
        ]
        if sum(map(math.prod, shapes)) <= _MAX_ELEMENTS:
            yield [
                _tensor(spec, shape, guess[2], random) for spec, shape in zip(required, shapes, strict=True)
            ]


def _shape(spec: TensorSpec, plan: RowPlan, rows: int, size: int) -> list[int]:
    if spec.shape is None:
        return [1]
    shape = [(size if axis else 1) if known == -1 else known for axis, known in enumerate(spec.shape)]
    if (axis := plan.input_axes.get(spec.name)) is not None and axis < len(shape):
        shape[axis] = rows if plan.independent or spec.shape[axis] == -1 else shape[axis]
    return shape


def _tensor(spec: TensorSpec, shape: list[int], bound: int, random: np.random.Generator) -> Tensor:
    name = spec.name.lower()
    # The values must also fit every datatype that an adapted model casts them to.
    datatypes = (spec.datatype, *spec.narrowed_to)
    if spec.datatype == "BYTES":
        values = np.array(random.choice(_WORDS, shape), object)
    elif "mask" in name:
        values = np.ones(shape)
    elif FLOATS.issuperset(datatypes):
        values = random.standard_normal(shape, np.float32)
    elif re.fullmatch("sr|sampl\\w*_rate", name):
        values = np.full(shape, 16_000)
    elif re.search("type|segment", name):
        values = np.zeros(shape)
    elif not shape or re.search("shape|size|len", name):
        values = np.ones(shape)
    else:
        values = random.integers(0, 2 if "BOOL" in datatypes else bound, shape)
    return Tensor.of(spec.name, np.asarray(values).astype(DTYPES[spec.datatype]))
