"""What the Python API says about a model."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from opserve.runtime.core.model import Model
from opserve.runtime.core.tensors import DTYPES, TensorSpec


@dataclass(frozen=True)
class TensorInfo:
    """Text has the dtype `object`. In `shape`, -1 is a variable size; None means that any rank will do."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...] | None
    optional: bool = False


@dataclass(frozen=True)
class ModelInfo:
    """One version of a model. `properties` is the metadata in its ONNX file."""

    name: str
    version: int
    inputs: dict[str, TensorInfo]
    outputs: dict[str, TensorInfo]
    properties: dict[str, str]


def describe(model: Model) -> ModelInfo:
    return ModelInfo(
        model.name, model.version, _by_name(model.inputs), _by_name(model.outputs), dict(model.properties)
    )


def _by_name(specs: Iterable[TensorSpec]) -> dict[str, TensorInfo]:
    return {
        spec.name: TensorInfo(DTYPES[spec.datatype], spec.shape, spec.optional)
        for spec in specs
        if not spec.hidden
    }
