"""What inspecting a model in a sandbox finds out."""

from pathlib import Path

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
    # The file to serve: the model itself, or a copy beside it with its edges rewritten.
    path: Path
    size_bytes: int
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    properties: dict[str, str]
    bfloat16_outputs: tuple[str, ...]
    index_bounds: dict[str, int]
    rows: RowPlan
    trial: Trial
    seconds: dict[str, float]
    # The longest sequence that its position table has room for, if it has one.
    max_length: int | None = None

    @property
    def build(self) -> Build:
        return Build(
            str(self.path),
            self.size_bytes,
            bfloat16_outputs=self.bfloat16_outputs,
            index_bounds=self.index_bounds,
            max_length=self.max_length,
        )
