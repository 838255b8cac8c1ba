"""Sequences: state kept between requests. It travels as ordinary inputs and is committed only on success."""

import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from dataclasses import dataclass, field

import numpy as np

from opserve.runtime.core.errors import InvalidError, UnavailableError
from opserve.runtime.core.model import Control, Model, State
from opserve.runtime.core.request import Answer, Options, SequenceId
from opserve.runtime.core.tensors import DTYPES, StoredTensor, Tensor, TensorSpec, shapes_agree
from opserve.runtime.serving.backlog import Backlog
from opserve.runtime.serving.binding import Binder
from opserve.runtime.serving.catalog import Catalog
from opserve.runtime.serving.turns import Turns

MAX_SEQUENCES = 100_000
MAX_STATE_BYTES = 1 << 30

Run = Callable[[Binder, list[Tensor], tuple[str, ...]], Awaitable[Answer]]


@dataclass(slots=True)
class Sequence:
    model: Model
    # Named as the model's inputs.
    tensors: list[Tensor]
    steps: int
    used_at: float

    @property
    def size_bytes(self) -> int:
        return sum(len(each.data) for each in self.tensors)

    def is_expired(self, now: float) -> bool:
        return self.model.state is None or now - self.used_at > self.model.state.idle_seconds


@dataclass(slots=True)
class Changes:
    """What one request does to its sequences."""

    # The names of the models whose state the request may change.
    names: Collection[str]
    # By model name: the new state of each stateful model that it ran, or None where the sequence ended.
    states: dict[str, Sequence | None] = field(default_factory=dict)


def check(state: State, model: Model) -> None:
    """Raises unless every link fits the model."""
    binder, seen = Binder(model), set()
    for control in state.controls:
        binder.input_spec(control.input)
    for link in state.links:
        binder.check_outputs([link.output])
        taken, given = binder.input_spec(link.input), binder.outputs[link.output]
        if link.input in seen:
            raise InvalidError(f"input '{link.input}' is fed by more than one output")
        seen.add(link.input)
        if taken.datatype != given.datatype or not shapes_agree(taken.shape, given.shape):
            raise InvalidError(
                f"output '{link.output}' ({given.datatype} {list(given.shape or ())}) cannot feed "
                f"input '{link.input}' ({taken.datatype} {list(taken.shape or ())})"
            )
        if link.initial.datatype != taken.datatype or not taken.accepts(link.initial.shape):
            raise InvalidError(
                f"the initial state of '{link.input}' is {link.initial.datatype} {list(link.initial.shape)}, "
                f"but the input takes {taken.datatype} {list(taken.shape or ())}"
            )


def zeros(spec: TensorSpec) -> StoredTensor:
    """The initial state where none is given; variable sizes are 1."""
    shape = [1 if size == -1 else size for size in spec.shape or ()]
    filler = "" if spec.datatype == "BYTES" else 0
    return StoredTensor.copy(Tensor.of(spec.name, np.full(shape, filler, DTYPES[spec.datatype])))


def with_first_state(binder: Binder, inputs: list[Tensor]) -> list[Tensor]:
    """Adds the initial state and the controls to a request, so that it can run outside a sequence."""
    state, first = binder.model.state or State(), Options(sequence_id=1, sequence_start=True)
    added = [link.initial for link in state.links] + [
        _control(each, binder.inputs[each.input], first) for each in state.controls
    ]
    given = {each.name for each in inputs}
    return [*inputs, *(each for each in added if each.name not in given)]


class Sequences:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._live: dict[tuple[str, SequenceId], Sequence] = {}
        self._turns = Turns()
        # By model name. Each open sequence counts as a row.
        self._held = Backlog(MAX_SEQUENCES, MAX_STATE_BYTES)

    def names_used_by(self, addressed: Model, sequence_id: SequenceId) -> set[str]:
        """The model that a request addresses, and those of its steps whose state it may change."""
        names, seen, unvisited = {addressed.name}, set(), [addressed]
        while unvisited:
            model = unvisited.pop()
            if model.key in seen:
                continue
            seen.add(model.key)
            # A sequence stays on its version, which may have state where the newest has none.
            if sequence := self._live.get((model.name, sequence_id)):
                unvisited.append(sequence.model)
            if model.state or (model.name, sequence_id) in self._turns:
                names.add(model.name)
            for step in model.pipeline.steps if model.pipeline else ():
                if called := self._catalog.get((step.model, step.version)):
                    unvisited.append(called.model)
            if chosen := self._catalog.for_sequence(model.name, sequence_id):
                unvisited.append(chosen.model)
        return names

    @contextlib.asynccontextmanager
    async def turn(
        self, names: Collection[str], sequence_id: SequenceId, timeout_seconds: float = 0.0
    ) -> AsyncIterator[Changes]:
        """Runs a sequence's requests in order of arrival. A request that fails changes no state."""
        async with self._turns.take([(name, sequence_id) for name in names], timeout_seconds):
            changes = Changes(names)
            yield changes
            for name, sequence in changes.states.items():
                self._drop((name, sequence_id))
                if sequence:
                    self._live[name, sequence_id] = sequence
                    self._held.add(name, 1, sequence.size_bytes)

    def binder_for(self, addressed: Binder, is_pinned: bool, options: Options) -> Binder:
        """The version that a request goes to: an open sequence stays on the one that it began on."""
        assert options.sequence_id is not None
        if not is_pinned:
            addressed = self._catalog.for_sequence(addressed.model.name, options.sequence_id) or addressed
        sequence = self._live.get((addressed.model.name, options.sequence_id))
        if sequence is None or options.sequence_start or sequence.model.key == addressed.model.key:
            return addressed
        began = sequence.model
        if self._catalog.by_key(began.key) is None:
            raise InvalidError(
                f"sequence {options.sequence_id!r} was lost: {began.title} was unloaded or replaced"
            )
        if is_pinned:
            raise InvalidError(f"sequence {options.sequence_id!r} began on {began.title} and stays there")
        return self._catalog.find(began.name, began.version)

    async def step(
        self,
        binder: Binder,
        inputs: list[Tensor],
        outputs: tuple[str, ...],
        options: Options,
        changes: Changes,
        run: Run,
    ) -> Answer:
        model, state = binder.model, binder.model.state
        assert state is not None and options.sequence_id is not None
        if model.name not in changes.names:
            raise UnavailableError(f"model '{model.name}' became stateful during this request; try again")
        if model.name in changes.states:
            raise InvalidError(f"stateful model '{model.name}' cannot be two steps of one pipeline")
        changes.states[model.name] = None
        given = {each.name for each in inputs}
        if options.sequence_start:
            # A caller may bring the first state itself.
            before = Sequence(
                model, [link.initial for link in state.links if link.input not in given], 0, 0.0
            )
        else:
            before = self.find(model.name, options.sequence_id)
            if before.model.state and before.model.state.links != state.links:
                raise InvalidError(f"sequence {options.sequence_id!r} was lost: the state setting changed")
            if clash := next((each.name for each in before.tensors if each.name in given), None):
                raise InvalidError(f"input '{clash}' is state, which may only be given with sequence_start")
        controls = [_control(each, binder.inputs[each.input], options) for each in state.controls]
        fed_back = [link.output for link in state.links]
        wanted = outputs or [
            name for name in binder.visible_outputs if name in state.returned or name not in fed_back
        ]
        answer = await run(
            binder, [*inputs, *before.tensors, *controls], tuple(dict.fromkeys([*wanted, *fed_back]))
        )
        results = {each.name: each for each in answer.outputs}
        if not options.sequence_end:
            tensors: list[Tensor] = [
                StoredTensor(link.input, each.datatype, each.shape, bytes(each.data))
                for link in state.links
                if (each := results.get(link.output))
            ]
            after = Sequence(model, tensors, before.steps + 1, time.monotonic())
            self._check_room(after, self._live.get((model.name, options.sequence_id)))
            changes.states[model.name] = after
        answer.outputs = [results[name] for name in wanted if name in results]
        return answer

    def is_open(self, name: str, sequence_id: SequenceId) -> bool:
        sequence = self._live.get((name, sequence_id))
        return sequence is not None and not sequence.is_expired(time.monotonic())

    def find(self, name: str, sequence_id: SequenceId) -> Sequence:
        if not self.is_open(name, sequence_id):
            raise InvalidError(
                f"model '{name}' has no open sequence {sequence_id!r}: it never began, ended, or expired; "
                "begin one with sequence_start"
            )
        return self._live[name, sequence_id]

    def of(self, model: Model) -> dict[SequenceId, Sequence]:
        return {
            each: sequence for (_, each), sequence in self._live.items() if sequence.model.key == model.key
        }

    async def end(self, name: str, sequence_id: SequenceId) -> None:
        async with self.turn([name], sequence_id) as changes:
            self.find(name, sequence_id)
            changes.states[name] = None

    async def expire(self) -> None:
        now = time.monotonic()
        for key in [
            key for key, each in self._live.items() if each.is_expired(now) and key not in self._turns
        ]:
            self._drop(key)

    def _drop(self, key: tuple[str, SequenceId]) -> None:
        if sequence := self._live.pop(key, None):
            self._held.add(key[0], -1, -sequence.size_bytes)

    def _check_room(self, after: Sequence, before: Sequence | None) -> None:
        growth = after.size_bytes - (before.size_bytes if before else 0)
        if not self._held.has_room(after.model.name, 0 if before else 1, growth):
            raise UnavailableError(
                f"no room for more state: {self._held.rows} sequences hold {self._held.size_bytes} bytes"
            )


def _control(control: Control, spec: TensorSpec, options: Options) -> Tensor:
    value: object = options.sequence_id
    if control.kind != "id":
        is_set = {"start": options.sequence_start, "end": options.sequence_end, "ready": True}[control.kind]
        value = control.false_true[is_set]
    try:
        shape = [1] * (1 if spec.shape is None else len(spec.shape))
        return Tensor.of(
            spec.name,
            np.array(str(value) if spec.datatype == "BYTES" else value, DTYPES[spec.datatype]).reshape(shape),
        )
    except (ValueError, OverflowError):
        raise InvalidError(
            f"sequence_id {value!r} does not fit the model's {spec.datatype} input '{spec.name}'"
        ) from None
