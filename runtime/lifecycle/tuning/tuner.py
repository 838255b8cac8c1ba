"""Decides when to search: when asked, or when a version has had enough traffic. One search runs at a time."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Iterator, Sequence

from opserve.runtime.core import errors
from opserve.runtime.core.background import Background
from opserve.runtime.core.build import Build
from opserve.runtime.core.messages import WorkerSettings
from opserve.runtime.core.readings import BuildReading
from opserve.runtime.core.tensors import Tensor
from opserve.runtime.files.scratch import Scratch
from opserve.runtime.lifecycle.devices import DeviceWorkers
from opserve.runtime.lifecycle.loading import Loader
from opserve.runtime.lifecycle.registry import Registry
from opserve.runtime.lifecycle.settings import SettingsEditor
from opserve.runtime.lifecycle.tuning.choices import Choice, Choices
from opserve.runtime.lifecycle.tuning.report import TuningReport, report_on
from opserve.runtime.lifecycle.tuning.search import Search, Searcher
from opserve.runtime.lifecycle.tuning.tuning import Tuning
from opserve.runtime.lifecycle.version import Version, as_the_model_takes

log = logging.getLogger(__name__)

# An unasked search waits until the engine has worked this long for the version. A tolerance shows that
# the user wants speed, so the wait is shorter with one.
_EXACT_AFTER_SECONDS, _NARROWER_AFTER_SECONDS = 10.0, 0.5
_NARROWER_FROM_SAMPLES = 16
_RECENT_SECONDS = 10.0
# A search holds about this many copies of the model in memory.
_SEARCH_COPIES = 4

_SearchTask = asyncio.Task[errors.OpserveError | None]


class Tuner:
    """Without `is_automatic`, it neither searches unasked nor brings back stored choices."""

    def __init__(
        self,
        registry: Registry,
        loader: Loader,
        editor: SettingsEditor,
        searcher: Searcher,
        choices: Choices,
        scratch: Scratch,
        devices: Sequence[DeviceWorkers],
        is_automatic: bool,
    ) -> None:
        self._registry, self._loader, self._editor, self._searcher = registry, loader, editor, searcher
        self._choices, self._scratch, self._devices = choices, scratch, devices
        self._is_automatic = is_automatic
        # By key and device name.
        self._tunings: dict[tuple[int, str], Tuning] = {}
        # The tasks that are bringing back stored choices.
        self._restoring: dict[Tuning, asyncio.Task[None]] = {}
        self._search_turn = asyncio.Lock()
        self._searches: dict[_SearchTask, Tuning] = {}
        self._unasked: _SearchTask | None = None
        self._background = Background()

    async def report(self, version: Version) -> TuningReport:
        tunings = await self._restored(version)
        return report_on(tunings, self._loader.tolerance_of(version), self._is_automatic)

    async def set_tolerance(self, version: Version, tolerance: float | None) -> None:
        """Returns once no build above the tolerance serves. None goes back to the server's default."""
        await self._editor.change(version, "tolerance", tolerance)
        for tuning in self._of(version):
            await asyncio.shield(self._background.start(tuning.enforce_tolerance()))

    async def tune(self, version: Version, requests: Sequence[list[Tensor]]) -> None:
        """Searches at full speed, and returns once the winners serve. By default it uses live samples."""
        if version.base.pipeline:
            raise errors.InvalidError(f"{version.base.title} is a pipeline; tune the models of its steps")
        samples = [as_the_model_takes(version.model, each) for each in requests]
        tunings = await self._restored(version)
        if self._unasked:
            self._unasked.cancel()
        # The searches go on if the caller leaves.
        searches = [self._start(each, samples, is_asked=True) for each in tunings]
        await asyncio.wait(searches)
        if any(each.cancelled() for each in searches) or version.base.key not in self._registry.by_key:
            raise errors.NotFoundError(f"{version.base.title} was unloaded during the search")
        for tuning, search in zip(tunings, searches, strict=True):
            if failure := search.result():
                raise type(failure)(f"the search on {tuning.device.name} failed: {failure}")

    def distrusted(self, worker: WorkerSettings, key: int, build: Build, reason: str) -> None:
        tuning = self._tunings.get((key, worker.device.name))
        # A run timeout, or a kill from outside, sends requests to the spare too. So it takes two crashes.
        if tuning and (not worker.is_spare or tuning.workers.main.restarts >= tuning.restarts + 2):
            self._background.start(_unless_unloaded(tuning.distrust(build, reason)))

    def read(self) -> Iterator[BuildReading]:
        for each in self._tunings.values():
            if (choice := each.choice) and self._is_current(each.version):
                model, is_reverted = (
                    each.version.base,
                    bool(choice.reverted and choice.searched_up_to is not None),
                )
                yield BuildReading(
                    model.name, model.version, each.device.name, each.tolerance, each.live_error, is_reverted
                )

    async def put_back(self, version: Version) -> None:
        await self._scratch.restore(*(folder for each in self._of(version) for folder in each.folders))

    async def tidy(self) -> None:
        """Called every second."""
        for workers in self._devices:
            for version in filter(None, map(self._registry.by_key.get, workers.status.resident)):
                self._tuning(version, workers)
        for (key, device), tuning in list(self._tunings.items()):
            if key not in self._registry.by_key:
                await self._forget(self._tunings.pop((key, device)))
            elif tuning.is_above_tolerance():  # Another replica has lowered it.
                await _unless_unloaded(tuning.enforce_tolerance())
            elif self._is_automatic and not self._searches and self._is_due(tuning):
                self._unasked = self._start(tuning, [], is_asked=False)

    async def stop(self) -> None:
        await self._background.stop()

    def _is_current(self, version: Version) -> bool:
        """False for a version that only finishes its last requests."""
        return version in self._registry.serving(version.base.name)

    def _of(self, version: Version) -> list[Tuning]:
        return [
            self._tuning(version, each) for each in self._devices if each.device.name in version.placements
        ]

    def _tuning(self, version: Version, workers: DeviceWorkers) -> Tuning:
        place = version.base.key, workers.device.name
        if place not in self._tunings:
            tuning = Tuning(version, workers, self._registry, self._loader, self._choices, self._scratch)
            self._tunings[place] = tuning
            if self._is_automatic:
                self._start_restoring(tuning, only_if_listed=True)
        return self._tunings[place]

    def _start_restoring(self, tuning: Tuning, only_if_listed: bool) -> asyncio.Task[None]:
        task = self._restoring[tuning] = self._background.start(self._restore(tuning, only_if_listed))
        task.add_done_callback(lambda _: self._restoring.pop(tuning))
        return task

    async def _restored(self, version: Version) -> list[Tuning]:
        tunings = self._of(version)
        if restoring := [self._restoring[each] for each in tunings if each in self._restoring]:
            await asyncio.wait(restoring)
        return tunings

    async def _restore(self, tuning: Tuning, only_if_listed: bool) -> None:
        """Brings back the stored choice. One that no longer works is left for a new search to replace."""
        version, device = tuning.version, tuning.device
        if not (choice := await self._choices.load(version, device, only_if_listed)):
            return
        if not (winner := choice.winner):
            tuning.choice = choice
            return
        if not winner.meets(tuning.tolerance):
            return
        try:
            async with self._searcher.remake(version, device, winner, choice.recipe) as accepted:
                await tuning.adopt(choice, [accepted])
        except errors.OpserveError as error:
            log.warning("%s: '%s' cannot be made again: %s", version.base.title, winner.name, error)
        if not tuning.serving:
            tuning.choice = None

    def _is_due(self, tuning: Tuning) -> bool:
        usage, tolerance, workers = tuning.usage, _unasked_tolerance(tuning), tuning.workers
        if usage.engine_seconds < (_NARROWER_AFTER_SECONDS if tolerance else _EXACT_AFTER_SECONDS):
            return False
        if usage.idle_seconds > _RECENT_SECONDS or tuning in self._restoring or _has_searched(tuning):
            return False
        open_bytes = sum(
            workers.hostings[key].build.size_bytes
            for key in workers.status.resident
            if key in workers.hostings
        )
        return (
            open_bytes + _SEARCH_COPIES * tuning.original.size_bytes <= workers.settings.memory_budget_bytes
        )

    def _start(self, tuning: Tuning, samples: list[list[Tensor]], is_asked: bool) -> _SearchTask:
        task = self._background.start(self._search(tuning, samples, is_asked))
        self._searches[task] = tuning
        task.add_done_callback(self._searches.pop)
        return task

    async def _search(
        self, tuning: Tuning, samples: list[list[Tensor]], is_asked: bool
    ) -> errors.OpserveError | None:
        """Returns the failure that ended the whole search, if one did."""
        async with self._search_turn:
            if not (is_asked or tuning.choice):
                # Another replica may have searched meanwhile.
                await asyncio.shield(self._start_restoring(tuning, only_if_listed=False))
                if _has_searched(tuning):
                    return None
            samples = samples or await self._live_samples(tuning)
            tolerance = tuning.tolerance if is_asked else _unasked_tolerance(tuning)
            tuning.search = search = Search(tuning.version, tuning.workers, samples, tolerance, is_asked)
            choice = Choice(tolerance if samples else 0.0, search.findings)
            try:
                async with self._searcher.run(search) as accepted:
                    self._unasked = None  # A swap must not be cancelled half-way.
                    await tuning.adopt(choice, accepted)
                await tuning.save()
            except errors.OpserveError as error:
                log.warning("%s cannot be tuned: %s", tuning.version.base.title, error)
                tuning.choice = tuning.choice or choice
                tuning.choice.searched_up_to = tolerance
                return error.with_traceback(None)
            finally:
                tuning.search = None
        return None

    async def _live_samples(self, tuning: Tuning) -> list[list[Tensor]]:
        """The samples of whichever device has the most."""
        held = [await each.workers.samples(tuning.version.base.key) for each in self._of(tuning.version)]
        return [list(request) for request in max(held, key=len)]

    async def _forget(self, tuning: Tuning) -> None:
        tasks = [task for task, each in self._searches.items() if each is tuning]
        running: list[asyncio.Task[object]] = [*tasks, *filter(None, [self._restoring.get(tuning)])]
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)
        await self._scratch.remove(*tuning.folders)


def _unasked_tolerance(tuning: Tuning) -> float:
    """A few requests say too little about the traffic to justify a narrower build."""
    return tuning.tolerance if tuning.usage.samples >= _NARROWER_FROM_SAMPLES else 0.0


def _has_searched(tuning: Tuning) -> bool:
    searched_up_to = tuning.choice.searched_up_to if tuning.choice else None
    return searched_up_to is not None and searched_up_to >= _unasked_tolerance(tuning)


async def _unless_unloaded(change: Awaitable[None]) -> None:
    with contextlib.suppress(errors.NotFoundError):
        await change
