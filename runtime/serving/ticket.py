"""A ticket is what an HTTP process keeps of a job until the job is answered."""

import asyncio
from typing import TYPE_CHECKING

import msgspec

from opserve.runtime.core import errors
from opserve.runtime.core.messages import Job
from opserve.runtime.core.request import Done

if TYPE_CHECKING:
    from opserve.runtime.serving.link import Link


class Ticket(msgspec.Struct, eq=False, gc=False):
    """A job from its submission to its answer, through any number of worker crashes.

    The garbage collector does not track tickets, so every ending must clear `link` and `expiry`.
    """

    job: Job
    # The key of the model against whose share of the queue the job counts.
    owner: int
    rows: int
    size_bytes: int
    done: Done
    submitted: float
    # The devices that may run it.
    devices: tuple[str, ...]
    link: "Link | None" = None
    expiry: asyncio.TimerHandle | None = None
    expected_seconds: float = 0.0
    # How often a worker died with this job waiting, and no request was found to be the cause.
    losses: int = 0

    def cancel(self) -> None:
        if self.expiry:
            self.expiry.cancel()
            self.expiry = None
        if self.link:
            self.link.withdraw(self)

    def fail(self, error: errors.OpserveError) -> None:
        self.cancel()
        self.done(error)
