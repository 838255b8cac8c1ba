"""Repeats a share of the answered requests on a model's shadow version, and compares the two answers."""

import asyncio
import random
import time
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import msgspec

from opserve.runtime.core import errors
from opserve.runtime.core.background import Background
from opserve.runtime.core.comparison import Comparison
from opserve.runtime.core.request import Answer, Options
from opserve.runtime.core.tasks import Task, TaskSettings
from opserve.runtime.core.tensors import StoredTensor, Tensor
from opserve.runtime.serving.backlog import Backlog
from opserve.runtime.serving.binding import Binder
from opserve.runtime.serving.catalog import Catalog
from opserve.runtime.serving.pool import Pool

Run = Callable[[Binder, bool, list[Tensor], tuple[str, ...], Options], Awaitable[Answer]]

# The most that may wait in one HTTP process, and for how long.
_MAX_REQUESTS = 256
_MAX_BYTES = 32 << 20
_MAX_AGE_SECONDS = 30.0
# A caller that has waited this long, beyond its model's own delay, shows that the device is overloaded.
_OVERLOAD_SECONDS = 0.25
# While callers have work on a device, shadows get this share of the time.
_BUSY_SHARE = 0.1
# Starting a worker is costly, so a version that has crashed or hung one is not tried again at once.
_CRASH_PAUSE_SECONDS = 5.0
_IDLE_SECONDS = 10.0
# Larger answers are compared on a thread.
_SMALL_BYTES = 1 << 14


class ShadowFigures(msgspec.Struct):
    """What a version's shadow runs have shown. The seconds are sums over the compared answers."""

    # The versions whose answers it was compared with.
    against: tuple[int, ...] = ()
    comparison: Comparison = msgspec.field(default_factory=Comparison)
    failures: int = 0
    last_failure: str | None = None
    dropped: int = 0
    serving_seconds: float = 0.0
    candidate_seconds: float = 0.0

    def merged(self, later: "ShadowFigures") -> "ShadowFigures":
        """The figures start again when other versions have come to serve."""
        if later.against != self.against:
            return later
        self.comparison.merge(later.comparison)
        self.failures += later.failures
        self.last_failure = later.last_failure or self.last_failure
        self.dropped += later.dropped
        self.serving_seconds += later.serving_seconds
        self.candidate_seconds += later.candidate_seconds
        return self


@dataclass(slots=True)
class _Repeat:
    """A copy of a request and of the answer that its caller got."""

    candidate: Binder
    against: tuple[int, ...]
    inputs: list[Tensor]
    outputs: tuple[str, ...]
    options: Options
    served: Answer
    size_bytes: int
    at: float


class Shadows:
    """Shadows run one at a time, in the spare workers, through a pool of their own.

    So they take no place in the callers' queues, count in no ordinary metric, and cannot crash or block the
    worker that answers callers. `runner` gives the function that runs a request through such a pool.
    """

    def __init__(self, catalog: Catalog, pool: Pool, runner: Callable[[Pool], Run]) -> None:
        self._catalog, self._callers, self._runner = catalog, pool, runner
        self._random = random.Random()
        self._waiting: deque[_Repeat] = deque()
        self._backlog = Backlog(_MAX_REQUESTS, _MAX_BYTES)
        self._arrived, self._is_working = asyncio.Event(), False
        self._figures: defaultdict[int, ShadowFigures] = defaultdict(ShadowFigures)
        self._background = Background()

    def offer(
        self, binder: Binder, inputs: list[Tensor], outputs: tuple[str, ...], options: Options, answer: Answer
    ) -> None:
        """Perhaps keeps an unversioned request for the shadow. A sequence's state is never shared with it."""
        model = binder.model
        shadow = self._catalog.shadows.get(model.name)
        if not shadow or shadow.version == model.version or options.sequence_id is not None:
            return
        candidate = self._catalog.get((model.name, shadow.version))
        if not candidate or self._random.random() >= shadow.share:
            return
        key, against = candidate.model.key, tuple(sorted(self._catalog.shares(model.name)))
        if not _prepare_alike(model.task, candidate.model.task):
            reason = "the versions have different task settings, so they would not get the same tensors"
            return self._count(key, ShadowFigures(against, dropped=1, last_failure=reason))
        size_bytes = sum(len(each.data) for each in (*inputs, *answer.outputs))
        is_overloaded = answer.queue_seconds > _OVERLOAD_SECONDS + model.batching.max_queue_delay_ms / 1000
        if is_overloaded or not self._backlog.has_room(key, 1, size_bytes):
            return self._count(key, ShadowFigures(against, dropped=1))
        layouts = Options(input_layouts=options.input_layouts, output_layouts=options.output_layouts)
        served = Answer(_copies(answer.outputs), run_seconds=answer.run_seconds)
        self._waiting.append(
            _Repeat(
                candidate, against, _copies(inputs), outputs, layouts, served, size_bytes, time.monotonic()
            )
        )
        self._backlog.add(key, 1, size_bytes)
        self._arrived.set()
        if not self._is_working:
            self._is_working = True
            self._background.start(self._work())

    def take(self) -> dict[int, ShadowFigures]:
        """Gives up the figures since the last call, by the key of the shadow version."""
        figures, self._figures = self._figures, defaultdict(ShadowFigures)
        return dict(figures)

    async def stop(self) -> None:
        await self._background.stop()

    async def _work(self) -> None:
        """Ends when idle, since a spare worker is started again for as long as a pool is connected to it."""
        pool = self._callers.on_spares()
        try:
            run = self._runner(pool)
            while self._waiting or await self._wait_for_more():
                await asyncio.sleep(await self._perform(self._waiting.popleft(), run))
                if not self._waiting:
                    await pool.trim()
        finally:
            self._is_working = False
            pool.close()

    async def _wait_for_more(self) -> bool:
        self._arrived.clear()
        try:
            await asyncio.wait_for(self._arrived.wait(), _IDLE_SECONDS)
        except TimeoutError:
            return bool(self._waiting)
        return True

    async def _perform(self, repeat: _Repeat, run: Run) -> float:
        """Returns the seconds to pause before the next one."""
        model, figures = repeat.candidate.model, ShadowFigures(repeat.against)
        self._backlog.add(model.key, -1, -repeat.size_bytes)
        shadow = self._catalog.shadows.get(model.name)
        is_wanted = shadow and shadow.version == model.version and self._catalog.by_key(model.key)
        # A model in quarantine answers its callers from the spare workers, which then take no shadows.
        if not is_wanted or time.monotonic() > repeat.at + _MAX_AGE_SECONDS or self._callers.has_quarantine():
            self._count(model.key, ShadowFigures(repeat.against, dropped=1))
            return 0
        try:
            answer = await run(repeat.candidate, True, repeat.inputs, repeat.outputs, repeat.options)
            began = time.monotonic()
            if repeat.size_bytes > _SMALL_BYTES:
                figures.comparison = await asyncio.to_thread(_compare, repeat.served, answer)
            else:
                figures.comparison = _compare(repeat.served, answer)
        except errors.OpserveError as error:
            # An error's text can quote another caller's data, so only its kind is kept.
            self._count(model.key, ShadowFigures(repeat.against, failures=1, last_failure=_kind(error)))
            return _CRASH_PAUSE_SECONDS if isinstance(error, errors.CrashError | errors.DeadlineError) else 0
        figures.serving_seconds, figures.candidate_seconds = repeat.served.run_seconds, answer.run_seconds
        self._count(model.key, figures)
        seconds = answer.run_seconds + time.monotonic() - began
        return seconds * (1 / _BUSY_SHARE - 1) if self._callers.has_work() else 0

    def _count(self, key: int, figures: ShadowFigures) -> None:
        self._figures[key] = self._figures[key].merged(figures)


def _prepare_alike(serving: Task, candidate: Task) -> bool:
    """A text or an image reaches the shadow as the tensors that the serving version has made of it."""
    return serving.kind == "tensors" or all(
        getattr(serving, field) == getattr(candidate, field) for field in TaskSettings.__struct_fields__
    )


def _copies(tensors: list[Tensor]) -> list[Tensor]:
    """The tensors may be views of a connection's buffer or of shared memory, which their owners need back."""
    return [StoredTensor.copy(each) for each in tensors]


def _compare(served: Answer, shadowed: Answer) -> Comparison:
    comparison = Comparison()
    comparison.add(*({each.name: each.array() for each in answer.outputs} for answer in (served, shadowed)))
    return comparison


def _kind(error: errors.OpserveError) -> str:
    if isinstance(error, errors.CrashError):
        return "a request crashed the engine"
    if isinstance(error, errors.DeadlineError):
        return "a run passed the run timeout"
    return "a request was refused" if isinstance(error, errors.InvalidError) else "a request could not be run"
