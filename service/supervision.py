"""A follower's check that the supervisor still answers, so that no client waits for a stalled one."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator

from opserve.runtime.core.errors import UnavailableError
from opserve.runtime.ipc.peer import Peer
from opserve.runtime.ipc.stalls import Limits, StallError, answer_of
from opserve.service.calls import LeaderCalls

# An HTTP process never blocks its event loop in a sleep, but decoding a very large request can take long.
HTTP_PROCESS_LIMITS = Limits(asleep_seconds=10, working_seconds=120)


class Supervision:
    def __init__(self, supervisor: Peer[LeaderCalls]) -> None:
        self._supervisor = supervisor
        self._stall: str | None = None
        self._waits: set[asyncio.Timeout] = set()

    async def check(self) -> None:
        """Pings the supervisor, and fails all waiting calls if it has stalled. Called every second."""
        try:
            await answer_of(
                self._supervisor.call(LeaderCalls.dead_reason), lambda: [os.getppid()], HTTP_PROCESS_LIMITS
            )
        except StallError as error:
            self._stall = f"the supervising process {error}"
            while self._waits:
                self._waits.pop().reschedule(0)
        else:
            self._stall = None

    @contextlib.asynccontextmanager
    async def unless_stalled(self) -> AsyncIterator[None]:
        """Ends the block with an UnavailableError as soon as the supervisor is found to have stalled."""
        if self._stall:
            raise UnavailableError(self._stall)
        try:
            async with asyncio.timeout(None) as wait:
                self._waits.add(wait)
                try:
                    yield
                finally:
                    self._waits.discard(wait)
        except TimeoutError:
            raise UnavailableError(self._stall or "the supervising process did not answer") from None
