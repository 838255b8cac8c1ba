"""One inference, from its bytes to its reply. Every transport goes through here, by subclassing `Call`."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from dataclasses import dataclass
from time import monotonic
from typing import Any, Generic, TypeVar

from opserve.runtime.core import errors
from opserve.runtime.core.model import Identity, Model
from opserve.runtime.core.request import Answer, Cancellable
from opserve.runtime.core.tensors import Tensor
from opserve.runtime.serving.binding import Binder
from opserve.runtime.serving.executor import Executor
from opserve.service.metrics.ledger import Ledger
from opserve.service.protocol.classification import classify, outputs_to_compute
from opserve.service.protocol.request import InferRequest
from opserve.service.reporting import Reporter, Timeline
from opserve.service.status import CLIENT_GONE, status_of

R = TypeVar("R")

# Decoding or encoding more than this happens on a thread, so that health checks and small requests go on.
LARGE_BYTES = 4 << 20
_SMALL_BYTES = 1 << 16
# A request with this header is told where its time went.
TIMING_HEADER = "server-timing"

Target = tuple[str, int | None]


@dataclass(slots=True)
class Dataplane:
    executor: Executor
    ledger: Ledger
    reporter: Reporter
    # Returns once the model is in the executor's catalog, or raises why it will not be.
    look_up: Callable[[str, int | None], Awaitable[object]]


class Call(Generic[R]):
    """One request. It runs on callbacks, since a task for each request would cost more than a small model."""

    __slots__ = (
        "_began",
        "_binder",
        "_decoded",
        "_request",
        "_rows",
        "_work",
        "dataplane",
        "headers",
        "subject",
        "target",
    )

    def __init__(self, dataplane: Dataplane, target: Target, headers: Mapping[str, str]) -> None:
        self.dataplane = dataplane
        self.target = target
        self.headers = headers
        # What the request is counted under, and what its reply names. `resolve` sets it.
        self.subject: Identity | None = None
        self._binder: Binder | None = None
        self._request: InferRequest | None = None
        self._work: Cancellable | None = None

    def decode(self, model: Model | None) -> InferRequest:
        """`model` is None for a layout conversion."""
        raise NotImplementedError

    def encode(self, request: InferRequest, name: str, version: int, outputs: list[Tensor]) -> R:
        raise NotImplementedError

    def is_slow_to_encode(self, request: InferRequest, size_bytes: int) -> bool:
        return size_bytes > LARGE_BYTES

    def deliver(self, reply: R | errors.OpserveError, timeline: Timeline | None) -> None:
        """Called once, unless the call is cancelled; perhaps before `start` returns."""
        raise NotImplementedError

    def resolve(self) -> bool:
        """Chooses the version that answers, if the catalog has one. A request makes this choice only once."""
        binder = self._binder = self.dataplane.executor.catalog.choose(self.target)
        if binder is not None:
            self.subject = binder.model
        return binder is not None

    def submit(self, request: InferRequest) -> tuple[Cancellable, int]:
        """Returns the work and its rows."""
        binder = self._binder
        assert binder is not None
        return self.dataplane.executor.submit(
            binder,
            self.target[1] is not None,
            request.inputs,
            outputs_to_compute(binder, request) if request.classes else request.outputs,
            request.options,
            self.answered,
        )

    def start(self, is_large: bool = False) -> None:
        self._began = self._decoded = monotonic()
        if is_large or not self.resolve():
            self._in_background(self._start_slowly(is_large))
            return
        try:
            request = self._request = self.decode(self._binder.model if self._binder else None)
            self._decoded = monotonic()
            self._work, self._rows = self.submit(request)
        except Exception as error:
            self._fail(errors.as_failure(error))

    def cancel(self) -> None:
        """Called when the caller has gone."""
        if self._work is not None:
            self._work.cancel()
            self._account_failure(CLIENT_GONE)

    def answered(self, answer: Answer | errors.OpserveError) -> None:
        if self._work is None:
            return  # Cancelled after the work had ended.
        self._work = None
        if not isinstance(answer, Answer):
            return self._fail(answer)
        assert self._request is not None
        if answer.answered_by:
            self.subject = subject = answer.answered_by
            self._binder = (
                self.dataplane.executor.catalog.get((subject.name, subject.version)) or self._binder
            )
        answered, size_bytes = monotonic(), 0
        for each in answer.outputs:
            size_bytes += len(each.data)
        if size_bytes > _SMALL_BYTES and self.is_slow_to_encode(self._request, size_bytes):
            return self._in_background(self._finish_slowly(answer, answered))
        try:
            reply = self._reply(answer)
        except Exception as error:
            return self._fail(errors.as_failure(error))
        self._succeed(reply, answer, answered)

    def _in_background(self, work: Coroutine[Any, Any, None]) -> None:
        def ended(task: asyncio.Task[None]) -> None:
            if not task.cancelled() and (error := task.exception()) and self._work is task:
                self._fail(errors.as_failure(error))

        self._work = task = asyncio.create_task(work)
        task.add_done_callback(ended)

    async def _start_slowly(self, is_large: bool) -> None:
        executor = self.dataplane.executor
        if not self.resolve():
            await self.dataplane.look_up(*self.target)
            if not self.resolve():
                raise executor.catalog.why_missing(*self.target)
        assert self.subject is not None
        model = self._binder.model if self._binder else None
        with executor.holding(self.subject.key):
            self._request = await asyncio.to_thread(self.decode, model) if is_large else self.decode(model)
            self._decoded = monotonic()
            self._work, self._rows = self.submit(self._request)

    async def _finish_slowly(self, answer: Answer, answered: float) -> None:
        reply = await asyncio.to_thread(self._reply, answer)
        self._work = None
        self._succeed(reply, answer, answered)

    def _reply(self, answer: Answer) -> R:
        request, subject, outputs = self._request, self.subject, answer.outputs
        assert request is not None and subject is not None
        if request.classes and self._binder:
            outputs = classify(self._binder, outputs, request.classes, request.outputs)
        return self.encode(request, subject.name, subject.version, outputs)

    def _succeed(self, reply: R, answer: Answer, answered: float) -> None:
        assert self.subject is not None and self._request is not None
        dataplane, model, began, ended = self.dataplane, self.subject, self._began, monotonic()
        queue, run = answer.queue_seconds, answer.run_seconds
        dataplane.ledger.succeeded(
            model.key, self._rows, ended, ended - began, self._decoded - began, queue, run, ended - answered
        )
        timeline = None
        if dataplane.reporter.wants_successes or TIMING_HEADER in self.headers:
            timeline = Timeline(began, self._decoded, queue, run, answered, ended)
            dataplane.reporter.report(
                self._request.id, model.name, model.version, 200, timeline, self.headers
            )
        self.deliver(reply, timeline)

    def _fail(self, error: errors.OpserveError) -> None:
        self._account_failure(status_of(error))
        self.deliver(error, None)

    def _account_failure(self, status: int) -> None:
        self._work, now = None, monotonic()
        if self.subject is not None:
            self.dataplane.ledger.failed(self.subject.key, status, now - self._began)
        timeline = Timeline(self._began, self._decoded, 0.0, 0.0, now, now)
        self.dataplane.reporter.report(
            self._request.id if self._request else None, *self.target, status, timeline, self.headers
        )
