"""What inspecting a model in a sandbox finds out."""

import msgspec

from opserve.runtime.core.build import Build
from opserve.runtime.core.rows import RowPlan
from opserve.runtime.core.tensors import StoredTensor, TensorSpec


class Trial(msgspec.Struct, frozen=True):
    """The result of running a model on an example or on generated inputs."""

    # A request that the model accepted, in the model's own shapes.
    warm_up: list[StoredTensor] | None = None
    # The row plan as far as experiment confirms it; None while nothing is shown either way.
    verdict: RowPlan | None = None


class Facts(msgspec.Struct, frozen=True):
    # Its file is the model itself, or a fitted copy beside it.
    build: Build
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    properties: dict[str, str]
    rows: RowPlan
    trial: Trial
    # How long each stage of the inspection took.
    seconds: dict[str, float]
