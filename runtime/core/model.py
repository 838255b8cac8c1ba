"""A served version of a model, as every process sees it. It is immutable: a change publishes a new copy."""

from typing import Annotated, Literal

import msgspec

from opserve.runtime.core.rows import RowPlan
from opserve.runtime.core.tasks import Task
from opserve.runtime.core.tensors import StoredTensor, TensorSpec


class Batching(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    max_batch_size: Annotated[int, msgspec.Meta(ge=1, le=1 << 20)] | None = None
    max_queue_delay_ms: Annotated[float, msgspec.Meta(ge=0, le=60_000)] = 0
    mode: Literal["auto", "on", "off"] = "auto"


class StateLink(msgspec.Struct, frozen=True):
    """An output that becomes an input of the sequence's next request."""

    input: str
    output: str
    initial: StoredTensor


class Control(msgspec.Struct, frozen=True):
    """An input through which the server tells a model where it is in a sequence."""

    input: str
    kind: Literal["start", "end", "ready", "id"]
    false_true: tuple[float, float] = (0, 1)


class State(msgspec.Struct, frozen=True):
    links: tuple[StateLink, ...] = ()
    controls: tuple[Control, ...] = ()
    idle_seconds: float = 60.0
    # Outputs that are fed back as state, and are also returned to callers that name no outputs.
    returned: tuple[str, ...] = ()

    @property
    def provided_inputs(self) -> list[str]:
        return [link.input for link in self.links] + [control.input for control in self.controls]


class PipelineStep(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """Both maps go from the model's tensor names to the pipeline's. No version follows the traffic."""

    model: str
    inputs: dict[str, str]
    outputs: dict[str, str]
    version: int | None = None
    device: str | None = None


class Pipeline(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    steps: tuple[PipelineStep, ...]
    outputs: tuple[str, ...]


class Identity(msgspec.Struct, frozen=True, kw_only=True):
    """What requests are counted under, and what a reply names."""

    # A server never uses a key twice. A reload keeps the name and version, but gets a new key.
    key: int
    name: str
    version: int


class Model(Identity, frozen=True, kw_only=True):
    """What callers can rely on, whichever `Build` runs the version."""

    inputs: tuple[TensorSpec, ...] = ()
    outputs: tuple[TensorSpec, ...] = ()
    properties: dict[str, str] = {}
    rows: RowPlan = RowPlan(False, "")
    # Whether a trial has confirmed the proof that rows are independent.
    confirmed: bool = False
    batching: Batching = Batching()
    # The devices that the version may run on. Empty means all.
    devices: tuple[str, ...] = ()
    state: State | None = None
    pipeline: Pipeline | None = None
    # Whether the first axis counts as a batch in the protocol's sense (classification, raw requests).
    batched: bool = False
    task: Task = Task()

    @property
    def title(self) -> str:
        return f"model '{self.name}' version {self.version}"

    def merging(self) -> tuple[bool, str]:
        """Whether requests share runs, and why."""
        plan, mode = self.rows, self.batching.mode
        if self.pipeline:
            return False, "each step of a pipeline is batched by its own model's settings"
        if mode == "off":
            return False, "mode is off"
        if plan.fixed_rows == 1 and plan.output_axes:
            return False, "the model was exported with a fixed batch of 1, so rows run one at a time"
        if mode == "on":
            if not plan.output_axes:
                return False, f"mode is on, but replies could not be split: {plan.reason}"
            return True, "mode is on" if plan.independent else f"mode is on, although {plan.reason}"
        if plan.independent and not self.confirmed:
            return False, (
                "the graph shows rows to be independent; merging starts once real requests, "
                "or an example with distinct rows, confirm it"
            )
        return plan.independent, plan.reason
