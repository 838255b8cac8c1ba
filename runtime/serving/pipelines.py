"""Pipelines: graphs of models, checked when defined, whose independent steps run side by side."""

import asyncio
import graphlib
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence

import msgspec

from opserve.runtime.batching.policy import policy_of
from opserve.runtime.core import errors
from opserve.runtime.core.errors import InvalidError
from opserve.runtime.core.model import Model, Pipeline, PipelineStep
from opserve.runtime.core.request import Answer
from opserve.runtime.core.tensors import Tensor, TensorSpec, shapes_agree
from opserve.runtime.serving.binding import Binder
from opserve.runtime.serving.catalog import Catalog

MAX_STEPS = 256
MAX_DEPTH = 8

RunStep = Callable[[PipelineStep, list[Tensor], tuple[str, ...]], Awaitable[Answer]]


def check(
    name: str, pipeline: Pipeline, catalog: Catalog
) -> tuple[tuple[TensorSpec, ...], tuple[TensorSpec, ...]]:
    """The pipeline's inputs (what its steps read and none writes) and outputs."""
    _check_nesting(name, pipeline, catalog, 1, [MAX_STEPS])
    written: dict[str, tuple[int, TensorSpec]] = {}
    read: list[tuple[int, str, TensorSpec]] = []
    for index, step in enumerate(pipeline.steps):
        binder = catalog.find(step.model, step.version)
        _check_names(index, step, binder)
        read += [(index, tensor, _as_taken(binder, own)) for own, tensor in step.inputs.items()]
        for own, tensor in step.outputs.items():
            if tensor in written:
                raise InvalidError(
                    f"tensor '{tensor}' is written by step {written[tensor][0] + 1} and step {index + 1}"
                )
            spec = _as_given(binder, own)
            indices = spec.indices and step.outputs.get(spec.indices, "")
            written[tensor] = index, msgspec.structs.replace(spec, indices=indices)

    order(pipeline)
    inputs: dict[str, TensorSpec] = {}
    for index, tensor, wanted in read:
        offered = written[tensor][1] if tensor in written else inputs.setdefault(tensor, wanted)
        is_scalar_form = wanted.shape == () and shapes_agree(offered.shape, (1,))
        if offered.datatype != wanted.datatype or not (
            shapes_agree(offered.shape, wanted.shape) or is_scalar_form
        ):
            raise InvalidError(
                f"tensor '{tensor}' is {_kind(offered)}, but {_title(index, pipeline.steps[index])} "
                f"takes {_kind(wanted)} as '{wanted.name}'"
            )
        if tensor in inputs and not wanted.optional:
            inputs[tensor] = msgspec.structs.replace(inputs[tensor], optional=False)
    if not pipeline.outputs or len(set(pipeline.outputs)) < len(pipeline.outputs):
        raise InvalidError("a pipeline needs at least one output, and each only once")
    if unwritten := [tensor for tensor in pipeline.outputs if tensor not in written]:
        raise InvalidError(
            f"no step writes the output '{unwritten[0]}'; the steps write {', '.join(written)}"
        )
    return (
        tuple(_renamed(spec, tensor) for tensor, spec in inputs.items()),
        tuple(_renamed(written[tensor][1], tensor) for tensor in pipeline.outputs),
    )


def missing_step(model: Model, catalog: Catalog, seen: set[int] | None = None) -> str | None:
    """Says which step of a pipeline, at any depth, is not served now. Returns None if all are."""
    seen = set() if seen is None else seen
    if not model.pipeline or model.key in seen:
        return None
    seen.add(model.key)
    for index, step in enumerate(model.pipeline.steps):
        called = catalog.get((step.model, step.version))
        if called is None:
            return f"{_title(index, step)} is not served: {catalog.why_missing(step.model, step.version)}"
        if reason := missing_step(called.model, catalog, seen):
            return f"{_title(index, step)} is not ready: {reason}"
    return None


def order(pipeline: Pipeline) -> list[int]:
    """The steps' indices, each after those that it reads from."""
    writers = {tensor: index for index, step in enumerate(pipeline.steps) for tensor in step.outputs.values()}
    needs = {
        index: [writers[tensor] for tensor in step.inputs.values() if tensor in writers]
        for index, step in enumerate(pipeline.steps)
    }
    try:
        return list(graphlib.TopologicalSorter(needs).static_order())
    except graphlib.CycleError as cycle:
        steps = " -> ".join(_title(index, pipeline.steps[index]) for index in cycle.args[1])
        raise InvalidError(f"the steps form a cycle: {steps}") from None


async def run(pipeline: Pipeline, inputs: list[Tensor], outputs: Sequence[str], run_step: RunStep) -> Answer:
    outputs = outputs or pipeline.outputs
    tensors = {each.name: each for each in inputs}
    unwritten = {tensor for step in pipeline.steps for tensor in step.outputs.values()}
    readers = Counter([*outputs, *(tensor for step in pipeline.steps for tensor in step.inputs.values())])
    waiting = dict(enumerate(pipeline.steps))
    running: set[asyncio.Task[errors.PackedError | None]] = set()
    total = Answer([])

    def take(tensor: str) -> Tensor:
        """Frees a tensor at its last reader, since no queue's bound covers the tensors between steps."""
        readers[tensor] -= 1
        return tensors[tensor] if readers[tensor] else tensors.pop(tensor)

    async def perform(index: int, step: PipelineStep) -> errors.PackedError | None:
        """Returns the step's failure. A task's exception would form a cycle that holds the tensors."""
        feeds = [_alias(take(tensor), own) for own, tensor in step.inputs.items() if tensor in tensors]
        try:
            answer = await run_step(step, feeds, tuple(step.outputs))
        except Exception as error:
            kind, message = errors.pack(errors.as_failure(error))
            return kind, f"{_title(index, step)}: {message}"
        for each in answer.outputs:
            if (tensor := step.outputs.get(each.name)) is not None and readers[tensor]:
                tensors[tensor] = _alias(each, tensor)
        unwritten.difference_update(step.outputs.values())
        total.queue_seconds += answer.queue_seconds
        total.run_seconds += answer.run_seconds
        return None

    try:
        while waiting or running:
            ready = [index for index, step in waiting.items() if unwritten.isdisjoint(step.inputs.values())]
            if len(ready) == 1 and not running:
                failure = await perform(ready[0], waiting.pop(ready[0]))  # A chain needs no tasks.
            else:
                running.update(asyncio.create_task(perform(index, waiting.pop(index))) for index in ready)
                finished, running = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
                failure = next(filter(None, (task.result() for task in finished)), None)
            if failure:
                raise errors.unpack(failure)
    finally:
        for task in running:
            task.cancel()
    total.outputs = [tensors[name] for name in outputs if name in tensors]
    return total


def _check_nesting(
    name: str, pipeline: Pipeline, catalog: Catalog, depth: int, steps_left: list[int]
) -> None:
    steps_left[0] -= len(pipeline.steps)
    if not pipeline.steps or steps_left[0] < 0 or depth > MAX_DEPTH:
        raise InvalidError(f"a pipeline has 1 to {MAX_STEPS} steps in all, nested at most {MAX_DEPTH} deep")
    for step in pipeline.steps:
        if step.model == name and step.version is None:
            raise InvalidError(f"the steps form a cycle: pipeline '{name}' would call itself")
        if inner := catalog.find(step.model, step.version).model.pipeline:
            _check_nesting(name, inner, catalog, depth + 1, steps_left)


def _check_names(index: int, step: PipelineStep, binder: Binder) -> None:
    state = binder.model.state
    provided = state.provided_inputs if state else []
    try:
        binder.check_outputs(list(step.outputs))
        for own in step.inputs:
            binder.input_spec(own)
    except InvalidError as error:
        raise InvalidError(f"{_title(index, step)}: {error}") from None
    for spec in binder.model.inputs:
        if not spec.optional and spec.name not in step.inputs and spec.name not in provided:
            raise InvalidError(f"{_title(index, step)} does not map the model's input '{spec.name}'")


def _as_taken(binder: Binder, name: str) -> TensorSpec:
    return _resizable(binder, binder.inputs[name], binder.model.rows.input_axes.get(name))


def _as_given(binder: Binder, name: str) -> TensorSpec:
    return _resizable(binder, binder.outputs[name], binder.model.rows.output_axes.get(name))


def _resizable(binder: Binder, spec: TensorSpec, axis: int | None) -> TensorSpec:
    if not (spec.shape and axis is not None and policy_of(binder.model).fixed_rows):
        return spec
    return msgspec.structs.replace(spec, shape=(*spec.shape[:axis], -1, *spec.shape[axis + 1 :]))


def _renamed(spec: TensorSpec, name: str) -> TensorSpec:
    return msgspec.structs.replace(spec, name=name, model_shape=None, hidden=False)


def _alias(tensor: Tensor, name: str) -> Tensor:
    return Tensor(name, tensor.datatype, tensor.shape, tensor.data)


def _title(index: int, step: PipelineStep) -> str:
    return f"step {index + 1} ('{step.model}')"


def _kind(spec: TensorSpec) -> str:
    return spec.datatype if spec.shape is None else f"{spec.datatype} {list(spec.shape)}"
