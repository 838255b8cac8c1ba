"""Tasks that nobody awaits."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from opserve.runtime.core.errors import as_failure

T = TypeVar("T")

log = logging.getLogger(__name__)


class Background:
    """Holds background tasks, logs those that fail, and cancels the rest on `stop`."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()

    def start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._finished)
        return task

    def every(self, seconds: float, work: Callable[[], Awaitable[object]]) -> None:
        async def repeat() -> None:
            reported = ""
            while True:
                await asyncio.sleep(seconds)
                try:
                    await work()
                except Exception as error:
                    if repr(error) != reported:
                        log.error("a periodic task failed, and will be repeated: %s", as_failure(error))
                    reported = repr(error)
                else:
                    reported = ""

        self.start(repeat())

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _finished(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log.error("a background task failed", exc_info=error)
