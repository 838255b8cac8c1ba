"""Lines in which the requests of a sequence wait for each other."""

import asyncio
import contextlib
from collections import OrderedDict
from collections.abc import AsyncIterator, Hashable, Sequence

from opserve.runtime.core.request import timed_out


class Turns:
    """A request joins all of its lines at once, so two requests can never wait for each other."""

    def __init__(self) -> None:
        self._lines: dict[Hashable, OrderedDict[asyncio.Event, Sequence[Hashable]]] = {}

    def __contains__(self, key: Hashable) -> bool:
        return key in self._lines

    @contextlib.asynccontextmanager
    async def take(self, keys: Sequence[Hashable], timeout_seconds: float) -> AsyncIterator[None]:
        """Waits to be first in the line of each key. A timeout of 0 sets no limit."""
        is_first = asyncio.Event()
        for key in keys:
            self._lines.setdefault(key, OrderedDict())[is_first] = keys
        try:
            self._wake_first(keys[0])
            if not is_first.is_set():
                await _wait(is_first, timeout_seconds)
            yield
        finally:
            for key in keys:
                del self._lines[key][is_first]
            for key in keys:
                if self._lines[key]:
                    self._wake_first(key)
                else:
                    del self._lines[key]

    def _wake_first(self, key: Hashable) -> None:
        event, keys = next(iter(self._lines[key].items()))
        if all(next(iter(self._lines[each])) is event for each in keys):
            event.set()


async def _wait(event: asyncio.Event, timeout_seconds: float) -> None:
    try:
        async with asyncio.timeout(timeout_seconds or None):
            await event.wait()
    except TimeoutError as error:
        # Its traceback leads to the task that will hold the new error: a cycle, with the request in it.
        error.__traceback__ = error.__cause__ = error.__context__ = None
        raise timed_out() from None
