"""Tries the candidates for one version on one device, each in a sandbox of its own."""

import asyncio
import contextlib
import statistics
import time
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from opserve.runtime.batching.policy import rows_in
from opserve.runtime.core import errors
from opserve.runtime.core.candidates import Attempt, MadeBuild, Recipe, Subject
from opserve.runtime.core.device import Device
from opserve.runtime.core.tensors import StoredTensor, Tensor
from opserve.runtime.files.scratch import Scratch
from opserve.runtime.graphs import calls
from opserve.runtime.ipc.sandbox import Sandbox
from opserve.runtime.lifecycle.devices import DeviceWorkers
from opserve.runtime.lifecycle.tuning.choices import Finding
from opserve.runtime.lifecycle.version import Version

# Unasked searches may take this share of a busy device. With the live checks, that makes 5%.
TIME_SHARE = 0.03
# A device counts as busy from this use of one core, or of the card.
_BUSY_FROM = 0.2
_LOOK_SECONDS = 1.0
# A sample may be a whole data set, which says nothing about the batches to come.
_MAX_ASSUMED_ROWS = 8


@dataclass(frozen=True)
class Accepted:
    """A build that is within the tolerance and faster, and the temporary folder that holds its files."""

    finding: Finding
    made: MadeBuild
    folder: Path


@dataclass(eq=False)
class Search:
    version: Version
    workers: DeviceWorkers
    samples: list[list[Tensor]]
    tolerance: float
    is_asked: bool
    total: int = 0
    findings: list[Finding] = field(default_factory=list)


class Pacer:
    """Spaces out work, so that on average it takes at most `TIME_SHARE` of a busy device."""

    def __init__(self) -> None:
        self._resume_at = 0.0

    def spend(self, device_seconds: float, began: float) -> None:
        self._resume_at = began + device_seconds / TIME_SHARE

    async def wait(self, is_idle: Callable[[], bool]) -> None:
        while (left := self._resume_at - time.monotonic()) > 0 and not is_idle():
            await asyncio.sleep(min(left, _LOOK_SECONDS))


class Searcher:
    """Asked searches use `sandbox`. Unasked ones use `background`, which has the lowest priority."""

    def __init__(self, sandbox: Sandbox, background: Sandbox, scratch: Scratch) -> None:
        self._sandbox, self._background, self._scratch = sandbox, background, scratch
        self._pacer = Pacer()

    @contextlib.asynccontextmanager
    async def run(self, search: Search) -> AsyncIterator[list[Accepted]]:
        """Yields the accepted builds, fastest first. Their files are removed afterwards, unless kept."""
        subject, tolerance = _subject(search.version, search.workers.device), search.tolerance
        batch_sizes = _batch_sizes(search)
        async with self._turn(search) as sandbox:
            offers = await sandbox.call(calls.list_candidates, subject, tolerance)
        search.total = len(offers)
        accepted: list[Accepted] = []
        base = None
        async with contextlib.AsyncExitStack() as folders:
            for offer in offers:
                folder = await folders.enter_async_context(self._scratch.temporary())
                arguments = subject, offer.name, base, search.samples, batch_sizes, tolerance, folder
                try:
                    async with self._turn(search) as sandbox:
                        attempt = await sandbox.call(calls.try_candidate, *arguments)
                except errors.OpserveError as error:
                    attempt = Attempt(offer.name, str(error))
                search.findings.append(finding := Finding.of(attempt, _is_exact(attempt, offer.is_exact)))
                if attempt.made:
                    accepted.append(Accepted(finding, attempt.made, folder))
                    base = attempt if offer.is_base else base
                else:
                    await self._scratch.remove(folder)
            yield sorted(accepted, key=lambda each: -(each.finding.speedup or 0))

    @contextlib.asynccontextmanager
    async def remake(
        self, version: Version, device: Device, finding: Finding, recipe: Recipe
    ) -> AsyncIterator[Accepted]:
        """Yields the build of an earlier search. Its files are removed afterwards, unless kept."""
        async with self._scratch.temporary() as folder:
            made = await self._sandbox.call(calls.make_build, _subject(version, device), recipe, folder)
            yield Accepted(finding, made, folder)

    @contextlib.asynccontextmanager
    async def _turn(self, search: Search) -> AsyncIterator[Sandbox]:
        if search.is_asked:
            yield self._sandbox
            return
        workers, sandbox = search.workers, self._background
        await self._pacer.wait(
            lambda: max(workers.status.cores_used, workers.status.utilization or 0) < _BUSY_FROM
        )
        began, cpu_seconds = time.monotonic(), sandbox.cpu_seconds
        try:
            yield sandbox
        finally:
            self._pacer.spend((sandbox.cpu_seconds - cpu_seconds) / workers.device.threads, began)


def _batch_sizes(search: Search) -> list[int]:
    """The rows of a typical run: as live traffic has them, or else as the samples do."""
    model = search.version.base
    if (usage := search.workers.status.usage.get(model.key)) and usage.batch_rows:
        return [max(1, round(usage.batch_rows))]
    rows = [rows_in(model, each) for each in search.samples]
    return [min(_MAX_ASSUMED_ROWS, statistics.median_low(rows))] if rows else []


def _is_exact(attempt: Attempt, is_offered_as_exact: bool) -> bool:
    return attempt.made.is_exact if attempt.made else is_offered_as_exact


def _subject(version: Version, device: Device) -> Subject:
    assert version.original is not None
    return Subject(version.model, version.original, device, _stored(version.warm_up))


def _stored(request: Sequence[Tensor] | None) -> list[StoredTensor] | None:
    return None if request is None else [StoredTensor.copy(each) for each in request]
