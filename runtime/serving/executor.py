"""Takes a request to its answer: straight to the pool, or through layouts, state and pipeline steps."""

import asyncio
import contextlib
import functools
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Container, Coroutine, Iterator, Mapping
from typing import Any

import msgspec

from opserve.runtime.batching.policy import rows_in
from opserve.runtime.core import errors
from opserve.runtime.core.conversions import CONVERSIONS, Conversion
from opserve.runtime.core.model import Identity, Model, PipelineStep
from opserve.runtime.core.request import DEFAULT_OPTIONS, Answer, Cancellable, Done, Options
from opserve.runtime.core.tensors import Tensor, TensorSpec
from opserve.runtime.layouts.conversion import parse_conversion
from opserve.runtime.serving import pipelines
from opserve.runtime.serving.binding import Binder
from opserve.runtime.serving.catalog import Catalog
from opserve.runtime.serving.pool import Pool
from opserve.runtime.serving.sequences import Changes, Sequences
from opserve.runtime.serving.shadows import Shadows

# Runs a request that has a sequence id in the process that holds the state.
Forward = Callable[[str, int | None, list[Tensor], tuple[str, ...], Options], Awaitable[Answer]]
# Called after each pipeline step or layout conversion within a request, with its rows and result.
Stepped = Callable[[Identity, int, Answer | errors.OpserveError], None]


class Executor:
    """Lives on one event loop. Without `forward`, sequences are kept here.

    With `shadowed`, it runs the shadows of the executor that owns that catalog, and starts none itself.
    """

    def __init__(
        self, pool: Pool, stepped: Stepped, forward: Forward | None = None, shadowed: Catalog | None = None
    ) -> None:
        self.pool = pool
        self.catalog = catalog = shadowed or Catalog()
        self.shadows = Shadows(
            catalog, pool, lambda own: Executor(own, lambda *_: None, None, catalog).answer
        )
        self._shadowed_names: Container[str] = () if shadowed else catalog.shadows
        self.sequences = Sequences(self.catalog)
        self._stepped = stepped
        self._forward = forward
        self._holders: Counter[int] = Counter()

    def publish(self, model: Model) -> None:
        self.catalog.put(model)

    async def retire(self, key: int) -> None:
        """Returns once no request of this process uses the model any more."""
        self.catalog.remove(key)
        while self._holders[key]:
            await asyncio.sleep(0.005)
        self._holders.pop(key, None)
        await self.pool.drain(key)

    @contextlib.contextmanager
    def holding(self, key: int) -> Iterator[None]:
        """Keeps a version from being retired, for a request that has chosen it but is not yet submitted."""
        self._holders[key] += 1
        try:
            yield
        finally:
            self._holders[key] -= 1

    def submit(
        self,
        binder: Binder,
        is_pinned: bool,
        inputs: list[Tensor],
        outputs: tuple[str, ...],
        options: Options,
        done: Done,
    ) -> tuple[Cancellable, int]:
        """Returns the work and its rows. A bad request may be raised at once; all else goes to `done`.

        `is_pinned` says that the caller named the version.
        """
        model = binder.model
        if model.name in self._shadowed_names and not is_pinned:
            done = functools.partial(self._deliver_shadowed, binder, inputs, outputs, options, done)
        if not (
            model.pipeline
            or options.sequence_id
            or options.input_layouts
            or options.output_layouts
            or binder.reshapes_outputs
        ):
            binding = binder.bind(inputs, outputs)
            if binding.arrangement is not None:
                inputs = binding.arrange(inputs)
            return self.pool.submit(model, inputs, binding.outputs, binding.rows, options, done), binding.rows
        rows, size_bytes = rows_in(model, inputs), sum(len(each.data) for each in inputs)
        if not self.pool.held.has_room(model.key, rows, size_bytes):
            raise errors.UnavailableError(f"the queue is full ({self.pool.held})")
        options = msgspec.structs.replace(options, owner=model.key)
        work = self._answer(binder, is_pinned, inputs, outputs, options)
        return self._hold(model.key, rows, size_bytes, work, done), rows

    def _deliver_shadowed(
        self,
        binder: Binder,
        inputs: list[Tensor],
        outputs: tuple[str, ...],
        options: Options,
        done: Done,
        result: Answer | errors.OpserveError,
    ) -> None:
        try:
            if isinstance(result, Answer):
                self.shadows.offer(binder, inputs, outputs, options, result)
        finally:
            done(result)

    def _hold(
        self, key: int, rows: int, size_bytes: int, work: Coroutine[Any, Any, Answer], done: Done
    ) -> asyncio.Task[Answer]:
        """Runs `work` as a task. Until it ends, the request counts as held and its model is not retired."""

        def deliver(task: asyncio.Task[Answer]) -> None:
            self._holders[key] -= 1
            self.pool.held.add(key, -rows, -size_bytes)
            if not task.cancelled():
                done(errors.as_failure(error) if (error := task.exception()) else task.result())

        self._holders[key] += 1
        self.pool.held.add(key, rows, size_bytes)
        task = asyncio.create_task(work)
        task.add_done_callback(deliver)
        return task

    async def infer(
        self, name: str, version: int | None, inputs: list[Tensor], outputs: tuple[str, ...], options: Options
    ) -> Answer:
        binder = self.catalog.resolve(name, version)
        return await self.answer(binder, version is not None, inputs, outputs, options)

    async def answer(
        self,
        binder: Binder,
        is_pinned: bool,
        inputs: list[Tensor],
        outputs: tuple[str, ...],
        options: Options,
    ) -> Answer:
        """Like `submit`, for a caller that waits."""
        return await _wait(lambda done: self.submit(binder, is_pinned, inputs, outputs, options, done)[0])

    async def _answer(
        self,
        binder: Binder,
        is_pinned: bool,
        inputs: list[Tensor],
        outputs: tuple[str, ...],
        options: Options,
    ) -> Answer:
        model = binder.model
        if options.sequence_id is None:
            return await self._with_layouts(binder, inputs, outputs, options, None)
        if self._forward:
            return await self._forward(
                model.name, model.version if is_pinned else None, inputs, outputs, options
            )
        names, arrived = self.sequences.names_used_by(model, options.sequence_id), time.monotonic()
        async with self.sequences.turn(names, options.sequence_id, options.timeout_seconds) as changes:
            waited = time.monotonic() - arrived
            if options.timeout_seconds:
                left = max(options.timeout_seconds - waited, 1e-6)  # 0 would mean no limit.
                options = msgspec.structs.replace(options, timeout_seconds=left)
            binder = self.sequences.binder_for(binder, is_pinned, options)
            answer = await self._with_layouts(binder, inputs, outputs, options, changes)
        model = binder.model
        answer.answered_by = Identity(key=model.key, name=model.name, version=model.version)
        answer.queue_seconds += waited
        return answer

    async def _with_layouts(
        self,
        binder: Binder,
        inputs: list[Tensor],
        outputs: tuple[str, ...],
        options: Options,
        changes: Changes | None,
    ) -> Answer:
        if not (options.input_layouts or options.output_layouts):
            return await self._call(binder, inputs, outputs, options, changes, 0)
        binder.check_outputs(outputs)
        before = {
            name: _conversion(binder.input_spec(name), given, True)
            for name, given in options.input_layouts.items()
        }
        after = {
            name: _conversion(binder.outputs[name], given, False)
            for name, given in options.output_layouts.items()
        }
        answer = await self._call(
            binder, await self._convert(inputs, before, options), outputs, options, changes, 0
        )
        answer.outputs = await self._convert(answer.outputs, after, options)
        return answer

    async def _convert(
        self, tensors: list[Tensor], conversions: dict[str, Conversion], options: Options
    ) -> list[Tensor]:
        async def convert(tensor: Tensor, conversion: Conversion) -> Tensor:
            try:
                work = _wait(lambda done: self.pool.convert(tensor, conversion, options, done))
                return (await self._reported(CONVERSIONS, 1, work)).outputs[0]
            except errors.InvalidError as error:
                raise errors.InvalidError(f"tensor '{tensor.name}': {error}") from None

        return [
            await convert(each, conversions[each.name]) if each.name in conversions else each
            for each in tensors
        ]

    async def _call(
        self,
        binder: Binder,
        inputs: list[Tensor],
        outputs: tuple[str, ...],
        options: Options,
        changes: Changes | None,
        depth: int,
    ) -> Answer:
        async def run(binder: Binder, inputs: list[Tensor], outputs: tuple[str, ...]) -> Answer:
            model, binding = binder.model, binder.bind(inputs, outputs)
            arranged = binding.arrange(inputs)
            if model.pipeline:
                answer = await pipelines.run(model.pipeline, arranged, binding.outputs, run_step)
            else:
                answer = await _wait(
                    lambda done: self.pool.submit(
                        model, arranged, binding.outputs, binding.rows, options, done
                    )
                )
            binder.present(answer.outputs)
            return answer

        async def run_step(step: PipelineStep, inputs: list[Tensor], outputs: tuple[str, ...]) -> Answer:
            # Pipelines are checked one at a time, so two can still come to call each other.
            if depth >= pipelines.MAX_DEPTH:
                raise errors.InvalidError(f"pipelines are nested more than {pipelines.MAX_DEPTH} deep")
            called = self.catalog.resolve(step.model, step.version)
            if changes is not None:
                called = self.sequences.binder_for(called, step.version is not None, options)
            # A stored pipeline outlives the devices that it was defined on.
            placed = step.device in (called.model.devices or self.pool.devices)
            own = msgspec.structs.replace(options, device=step.device) if placed else options
            work = self._call(called, inputs, outputs, own, changes, depth + 1)
            answer = await self._reported(called.model, rows_in(called.model, inputs), work)
            if called.model.name in self._shadowed_names and step.version is None and changes is None:
                self.shadows.offer(called, inputs, outputs, DEFAULT_OPTIONS, answer)
            return answer

        if binder.model.state and changes is not None:
            return await self.sequences.step(binder, inputs, outputs, options, changes, run)
        return await run(binder, inputs, outputs)

    async def _reported(self, model: Identity, rows: int, work: Awaitable[Answer]) -> Answer:
        try:
            answer = await work
        except errors.OpserveError as error:
            self._stepped(model, rows, error)
            raise
        self._stepped(model, rows, answer)
        return answer


async def _wait(submit: Callable[[Done], Cancellable]) -> Answer:
    future: asyncio.Future[Answer | errors.OpserveError] = asyncio.get_running_loop().create_future()
    work = submit(lambda result: None if future.done() else future.set_result(result))
    try:
        result = await future
    except asyncio.CancelledError:
        work.cancel()
        raise
    if isinstance(result, Answer):
        return result
    # The error itself would form a cycle with this frame and keep the tensors in memory, so this is a copy.
    raise errors.unpack(errors.pack(result))


def _conversion(spec: TensorSpec, given: Mapping[str, Any], is_input: bool) -> Conversion:
    theirs, ours = given["layout"], given.get("model_layout") or spec.layout
    if not ours:
        raise errors.InvalidError(
            f"tensor '{spec.name}' has a layout but no model_layout; ONNX declares none, so give it"
        )
    try:
        return parse_conversion(
            {**given, "from": theirs if is_input else ours, "to": ours if is_input else theirs}
        )
    except errors.InvalidError as error:
        raise errors.InvalidError(f"tensor '{spec.name}': {error}") from None
