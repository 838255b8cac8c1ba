"""An event loop on a thread of its own, which other threads hand coroutines to."""

import asyncio
import concurrent.futures
import functools
import os
import threading
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from typing import Any, ParamSpec, TypeVar

import uvloop

from opserve.runtime.core.errors import OpserveError

P = ParamSpec("P")
T = TypeVar("T")


class ClosedError(OpserveError):
    """The runtime was closed before the call ended, or belongs to another process."""


class LoopThread:
    """Child processes die with the thread that started them, and this thread lasts until `close`.

    It is a daemon, so a program that never closes it can still exit. `clean_up` is the last thing it runs.
    """

    def __init__(self, clean_up: Callable[[], Awaitable[None]]) -> None:
        self._pid = os.getpid()
        self._loop = uvloop.new_event_loop()
        self._loop.set_default_executor(_ThreadPerCall())
        self._calls: set[asyncio.Task[Any]] = set()
        self._closing = asyncio.Event()
        # The lock orders each `submit` before or after `close`. A signal handler may re-enter it.
        self._lock, self._is_closed = threading.RLock(), False
        self._ended = _ThreadPerCall().submit(self._run, clean_up)

    def submit(
        self, function: Callable[P, Coroutine[Any, Any, T]], *args: P.args, **kwargs: P.kwargs
    ) -> Future[T]:
        """Any thread may call this. Cancelling the future cancels the coroutine."""
        if self._pid != os.getpid():
            raise ClosedError("a runtime cannot be used after a fork; make one in each process")
        future: Future[T] = Future()
        with self._lock:
            if self._is_closed:
                raise ClosedError("the runtime is closed")
            self._loop.call_soon_threadsafe(self._begin, function(*args, **kwargs), future)
        return future

    def close(self) -> Future[None]:
        """Fails the calls in flight with ClosedError. The future is done once the clean-up has run."""
        if self._pid != os.getpid():  # A fork has no copy of the thread, and owns nothing to clean up.
            nothing: Future[None] = Future()
            nothing.set_result(None)
            return nothing
        with self._lock:
            if not self._is_closed:
                self._is_closed = True
                self._loop.call_soon_threadsafe(self._closing.set)
        return self._ended

    def _run(self, clean_up: Callable[[], Awaitable[None]]) -> None:
        try:
            self._loop.run_until_complete(self._serve(clean_up))
        finally:
            self._loop.close()

    async def _serve(self, clean_up: Callable[[], Awaitable[None]]) -> None:
        await self._closing.wait()
        await _cancel(self._calls)
        try:
            await clean_up()
        finally:
            await _cancel(asyncio.all_tasks() - {asyncio.current_task()})

    def _begin(self, work: Coroutine[Any, Any, T], future: Future[T]) -> None:
        def deliver(task: asyncio.Task[T]) -> None:
            self._calls.remove(task)
            error = ClosedError("the runtime was closed") if task.cancelled() else task.exception()
            if future.set_running_or_notify_cancel():
                future.set_exception(error) if error else future.set_result(task.result())

        task = self._loop.create_task(work)
        self._calls.add(task)
        task.add_done_callback(deliver)
        future.add_done_callback(functools.partial(self._abandon, task))

    def _abandon(self, task: asyncio.Task[Any], future: Future[Any]) -> None:
        if future.cancelled():
            with self._lock:
                if not self._is_closed:
                    self._loop.call_soon_threadsafe(task.cancel)


async def _cancel(tasks: set[asyncio.Task[Any]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


class _ThreadPerCall(concurrent.futures.ThreadPoolExecutor):
    """The standard pool refuses work once the main thread has ended, though other threads may go on."""

    def submit(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        def run() -> None:
            try:
                future.set_result(function(*args, **kwargs))
            except BaseException as error:
                future.set_exception(error)

        future: Future[T] = Future()
        future.set_running_or_notify_cancel()
        threading.Thread(target=run, name="opserve", daemon=True).start()
        return future
