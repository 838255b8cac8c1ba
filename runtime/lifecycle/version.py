"""A version of a model as the supervisor holds it: first as a draft, then loaded."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import msgspec

from opserve.runtime.core import errors
from opserve.runtime.core.build import Build
from opserve.runtime.core.bundle import Bundle, VersionSettings
from opserve.runtime.core.messages import Opened
from opserve.runtime.core.model import Batching, Model
from opserve.runtime.core.rows import RowPlan
from opserve.runtime.core.tasks import with_settings
from opserve.runtime.core.tensors import Tensor
from opserve.runtime.core.tolerance import checked_tolerance
from opserve.runtime.core.traces import RunTrace
from opserve.runtime.serving import sequences
from opserve.runtime.serving.binding import Binder
from opserve.runtime.triton import schema

# A model that Triton's load route has brought counts as one from a path.
Origin = Literal["store", "path"]


@dataclass(frozen=True)
class Draft:
    """The files and settings that a source or an upload hands to the registry, to be made a version."""

    name: str
    number: int
    origin: Origin
    # A temporary working folder that holds the bundle. The version takes it over.
    folder: Path
    bundle: Bundle
    settings: VersionSettings
    # Whether to open the model before it is published, and whether to close other models for that.
    eager: bool = True
    make_room: bool = False
    # Stores the opened version, and returns the number that it was given.
    commit: Callable[["Version"], Awaitable[int]] | None = None


@dataclass(eq=False)
class Placement:
    """The build that a version runs on one device, and what is known of that build there."""

    build: Build
    # False for a narrower build, which the worker keeps checking against the original.
    is_exact: bool = True
    opened: Opened | None = None
    # The runs of the latest profile window.
    samples: list[RunTrace] = field(default_factory=list)
    plan: dict[str, Any] | None = None


@dataclass(eq=False)
class Version:
    """A loaded version. It keeps its key, and so its counters and sequences, when a build changes."""

    # The model as its files describe it. `model` adds the users' settings.
    base: Model
    origin: Origin
    folder: Path
    # Call `Loader.files_of` before reading the bundle's files.
    bundle: Bundle
    config: schema.Config | None = None
    settings: VersionSettings = field(default_factory=VersionSettings)
    warm_up: Sequence[Tensor] | None = None
    load_seconds: dict[str, float] = field(default_factory=dict)
    # The build that the user's file gives. A pipeline has none, and no placements.
    original: Build | None = None
    # By device name.
    placements: dict[str, Placement] = field(default_factory=dict)

    @property
    def model(self) -> Model:
        return configured(self.base, self.settings)

    def run_by(self, *builds: Build) -> Model:
        """The model as these builds batch it, or else as those that serve do."""
        model, builds = self.model, builds or tuple(each.build for each in self.placements.values())
        if not (builds and all(each.any_batch for each in builds)):
            return model
        reason = "rows are independent, and tuning has made the export's fixed batch variable"
        rows = msgspec.structs.replace(model.rows, fixed_rows=None, reason=reason)
        return msgspec.structs.replace(model, rows=rows)

    @property
    def opened(self) -> dict[str, Opened]:
        return {device: each.opened for device, each in self.placements.items() if each.opened}

    def judge(self, verdict: RowPlan) -> None:
        """Takes a trial's verdict on the rows. Rows that were shown to mix are never cleared again."""
        if self.base.rows.independent or not verdict.independent:
            self.base = msgspec.structs.replace(self.base, rows=verdict, confirmed=verdict.independent)


def configured(base: Model, settings: VersionSettings) -> Model:
    """Returns the model with the settings applied, or raises why they do not fit it."""
    try:
        batching = msgspec.convert(msgspec.structs.asdict(base.batching) | settings.batching, Batching)
    except msgspec.ValidationError as error:
        raise errors.InvalidError(
            f"the batching settings are not valid: {error}; the fields are max_batch_size (rows, or null), "
            "max_queue_delay_ms and mode (auto, on or off)"
        ) from None
    checked_tolerance(settings.tolerance or 0)
    chosen = settings.state or base.state
    is_stateful = chosen and (chosen.links or chosen.controls)
    task = with_settings(base.task, settings.task)
    model = msgspec.structs.replace(base, batching=batching, state=chosen if is_stateful else None, task=task)
    if model.state:
        sequences.check(model.state, model)
    return model


def as_the_model_takes(model: Model, request: Sequence[Tensor]) -> list[Tensor]:
    """Returns a request's tensors in the model's own order and shapes, with any first state added."""
    binder = Binder(model)
    inputs = sequences.with_first_state(binder, list(request))
    return binder.bind(inputs).arrange(inputs)
