"""What the supervisor and a sandbox tell each other about the candidate builds of a version."""

from typing import Any

import msgspec

from opserve.runtime.core.build import Build
from opserve.runtime.core.comparison import Comparison
from opserve.runtime.core.device import Device
from opserve.runtime.core.model import Model
from opserve.runtime.core.tensors import StoredTensor


class Subject(msgspec.Struct, frozen=True):
    """The version to tune, with its original build and that build's row plan, on one device."""

    model: Model
    original: Build
    device: Device
    # A request that is known to run, in the model's own shapes.
    warm_up: list[StoredTensor] | None = None


class Offer(msgspec.Struct, frozen=True):
    """A kind of candidate that applies to a subject."""

    name: str
    # Whether its answers equal the original's to rounding. The others need a tolerance and real samples.
    is_exact: bool
    # Whether the later candidates should be built on top of it, once it has been accepted.
    is_base: bool


class RecipeStep(msgspec.Struct, frozen=True):
    kind: str
    # What the search decided, such as the layers that stay wide. This is plain JSON, and holds no sample.
    choices: dict[str, Any] = {}


# All that is needed to make a build again. The original's recipe is empty.
Recipe = tuple[RecipeStep, ...]


class MadeBuild(msgspec.Struct, frozen=True):
    build: Build
    recipe: Recipe
    is_exact: bool


class Attempt(msgspec.Struct, frozen=True):
    """How one candidate did. The figures are None if it failed before they were measured."""

    # The kinds in its recipe, as in "read-positions + int8-rows".
    name: str
    reason: str
    # Set only if it is accepted: within the tolerance, and faster than its base beyond doubt.
    made: MadeBuild | None = None
    # Both figures are against the original. The comparison is on held-out samples.
    speedup: float | None = None
    comparison: Comparison | None = None
