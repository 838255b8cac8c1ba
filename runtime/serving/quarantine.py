"""Remembers which requests crashed or hung a worker, so that repeating them harms nobody else."""

import hashlib
import time

from opserve.runtime.core.errors import OpserveError
from opserve.runtime.core.messages import Job

QUARANTINE_SECONDS = 60.0
_REMEMBERED = 1024


class Quarantine:
    """A model in quarantine runs on the spare worker, until a minute after its last crash or time-out."""

    def __init__(self) -> None:
        self.until: dict[int, float] = {}
        self._culprits: dict[bytes, OpserveError] = {}

    def hold(self, key: int) -> None:
        self.until[key] = time.monotonic() + QUARANTINE_SECONDS

    def convict(self, job: Job, error: OpserveError) -> None:
        self.hold(job.key)
        if len(self._culprits) >= _REMEMBERED:
            del self._culprits[next(iter(self._culprits))]
        self._culprits[_fingerprint(job)] = error

    def holds(self, key: int) -> bool:
        if key in self.until and self.until[key] < time.monotonic():
            del self.until[key]
            if not self.until:
                self._culprits.clear()
        return key in self.until

    def verdict(self, job: Job) -> OpserveError | None:
        """The error that this very request met before."""
        return self._culprits.get(_fingerprint(job)) if self._culprits else None


def _fingerprint(job: Job) -> bytes:
    digest = hashlib.blake2b(repr((job.key, job.outputs, job.conversion)).encode())
    for each in job.inputs:
        digest.update(repr((each.name, each.shape)).encode())
        digest.update(each.data)
    return digest.digest()
