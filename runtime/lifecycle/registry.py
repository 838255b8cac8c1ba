"""The one owner of every version's state. Versions enter and leave service here, and no request fails."""

import asyncio
import contextlib
import logging
import weakref
from collections.abc import Awaitable, Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec

from opserve.runtime.core import errors
from opserve.runtime.core.background import Background
from opserve.runtime.core.build import Build
from opserve.runtime.core.calls import CatalogCalls
from opserve.runtime.core.model import Model
from opserve.runtime.core.names import spelled
from opserve.runtime.core.readings import VersionReading
from opserve.runtime.core.traffic import DEFAULT_TRAFFIC, Traffic
from opserve.runtime.ipc.peer import Peer
from opserve.runtime.lifecycle.loading import Loader
from opserve.runtime.lifecycle.version import Draft, Origin, Version
from opserve.runtime.serving.catalog import Catalog, unknown
from opserve.runtime.serving.executor import Executor
from opserve.runtime.serving.pipelines import missing_step

T = TypeVar("T")

log = logging.getLogger(__name__)

_FOLLOWER_SECONDS = 5.0


@dataclass(eq=False)
class Entry:
    """The state of one version number of one model. Anyone may read it; only the registry writes it."""

    name: str
    number: int
    origin: Origin
    catalog: Catalog
    # This stays set while a replacement loads, and also if the replacement fails.
    loaded: Version | None = None
    is_loading: bool = False
    failure: errors.OpserveError | None = None
    # The registry's generation when the last load began.
    tried_in_generation: int = -1

    @property
    def missing_step(self) -> str | None:
        """Why a loaded pipeline cannot run, if one of its steps is gone."""
        return missing_step(self.loaded.base, self.catalog) if self.loaded else None

    @property
    def is_ready(self) -> bool:
        return bool(self.loaded) and not self.missing_step

    @property
    def state(self) -> str:
        return "READY" if self.is_ready else "LOADING" if self.is_loading else "UNAVAILABLE"

    @property
    def reason(self) -> str:
        return str(
            self.failure or self.missing_step or ("" if self.loaded or self.is_loading else "unloaded")
        )

    def read(self) -> VersionReading:
        opened = self.loaded.opened if self.loaded else {}
        return VersionReading(self.name, self.number, self.is_ready, opened)


class Registry:
    """Names must be `spelled` already. Whoever changes a model's versions or settings holds its `lock`."""

    def __init__(self, executor: Executor, loader: Loader) -> None:
        # The versions that serve, and those that still finish their last requests.
        self.by_key: dict[int, Version] = {}
        # This grows with each change to the catalog that may give a waiting pipeline its step.
        self.generation = 0
        self.catalog = executor.catalog
        self._traffic: dict[str, Traffic] = {}
        self._entries: dict[str, dict[int, Entry]] = {}
        self._unloaded: set[str] = set()
        # Models from a PATH whose traffic has come to name a version that their last load left out.
        self._incomplete: set[str] = set()
        self._followers: set[Peer[CatalogCalls]] = set()
        self._executor, self._loader = executor, loader
        self._locks: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()
        self._background = Background()

    def __iter__(self) -> Iterator[Entry]:
        for name in sorted(self._entries):
            yield from (entry for _, entry in sorted(self._entries[name].items()))

    def names(self) -> list[str]:
        return list(self._entries)

    def spelled(self, name: str) -> str:
        """Returns the name as its model spells it, or as a new model would."""
        return spelled(name, self._entries)

    def lock(self, name: str) -> asyncio.Lock:
        return self._locks.setdefault(name, asyncio.Lock())

    def entries(self, name: str) -> dict[int, Entry]:
        return dict(self._entries.get(name, {}))

    def origin(self, name: str) -> Origin | None:
        return next((entry.origin for entry in self.entries(name).values()), None)

    def serving(self, name: str) -> list[Version]:
        return [entry.loaded for entry in self.entries(name).values() if entry.loaded]

    def traffic(self, name: str) -> Traffic:
        return self._traffic.get(name, DEFAULT_TRAFFIC)

    def is_loading(self, name: str) -> bool:
        return any(entry.is_loading for entry in self.entries(name).values())

    def loaded(self, name: str, number: int | None = None) -> Version:
        """Returns the version that serves, or raises why none does."""
        if binder := self.catalog.get((name, number)):
            return self.by_key[binder.model.key]
        entries = self.entries(name)
        if number is None and self.serving(name):
            # The versions that serve are held, so the reason lies with those that have a weight.
            entries = {each: entries[each] for each in self.traffic(name).weighted if each in entries}
            if not entries:
                raise self.catalog.why_missing(name, None)
        entry = entries.get(max(entries, default=0) if number is None else number)
        if entry is None:
            raise unknown(name, number if entries else None)
        if entry.is_loading:
            raise errors.UnavailableError(f"model '{name}' is still loading")
        raise errors.NotFoundError(
            f"Request for unknown model: '{name}' has no available versions: {entry.reason}"
        )

    def needs_retry(self, name: str) -> bool:
        """Whether a load failed for a cause that may have passed: a missing step, a full disk, the store."""
        return name in self._incomplete or any(
            isinstance(entry.failure, errors.UnavailableError | errors.StorageFullError)
            or (
                isinstance(entry.failure, errors.NotFoundError)
                and entry.tried_in_generation < self.generation
            )
            for entry in self._entries.get(name, {}).values()
        )

    def expect(self, name: str, number: int, origin: Origin) -> Entry:
        """Lists a version as loading, so that requests wait for it and no other source takes its name."""
        entry = self._entries.setdefault(name, {}).setdefault(
            number, Entry(name, number, origin, self.catalog)
        )
        self._incomplete.discard(name)
        if not entry.is_loading:
            entry.is_loading, entry.tried_in_generation = True, self.generation
        return entry

    @contextlib.contextmanager
    def loading(self, name: str, numbers: Iterable[int], origin: Origin) -> Iterator[None]:
        """Expects the versions while the block runs, which should `admit` or `fail` each of them.

        A new version that gets neither is forgotten, so a cancelled load leaves no trace.
        """
        known = self.entries(name)
        expected = [self.expect(name, number, origin) for number in numbers]
        try:
            yield
        finally:
            for entry in expected:
                entry.is_loading = False
                if not (entry.loaded or entry.failure or entry.number in known):
                    self._forget(entry)

    async def admit(self, *drafts: Draft) -> list[Version]:
        """The one way into service: prepares and opens the drafts, then publishes all or discards all.

        Returns once every HTTP process serves the new versions. Those that they replace drain afterwards.
        """
        versions: list[Version] = []
        try:
            for draft in drafts:
                versions.append(version := await self._loader.prepare(draft))
                await self._loader.host(version, draft.eager, draft.make_room)
                if draft.commit and (number := await draft.commit(version)) != draft.number:
                    version.base = msgspec.structs.replace(version.base, version=number)
                    await self._loader.host(version)
        except BaseException:
            for version in versions:
                await self._loader.discard(version)
            raise
        await _wait_briefly([answer for version in versions for answer in self._publish(version)])
        return versions

    def fail(self, name: str, number: int, origin: Origin, error: Exception) -> errors.OpserveError:
        """Records and logs why a load failed. A version that serves under this number goes on serving."""
        entry, failure = self.expect(name, number, origin), errors.as_load_failure(error).with_traceback(None)
        if str(failure) != str(entry.failure):
            kept = "; the loaded one goes on serving" if entry.loaded else ""
            if isinstance(failure, errors.NotFoundError):
                log.warning("model '%s' waits for one of its steps: %s%s", name, failure, kept)
            else:
                log.error("model '%s' version %d failed to load: %s%s", name, number, failure, kept)
        entry.is_loading, entry.failure = False, failure
        return failure

    def clear_failure(self, name: str, number: int) -> None:
        """Records that the version which serves is the one that its source wants."""
        self._entries[name][number].failure = None

    async def update(self, version: Version) -> None:
        """Tells every process of a version's changed settings, which take effect at the next batch."""
        if self._serves(version):
            await self._loader.host(version)
        if self._serves(version):
            self._executor.publish(model := version.model)
            await _wait_briefly(self._tell_followers(CatalogCalls.publish, model))

    async def route(self, name: str, traffic: Traffic) -> None:
        """Sets a model's traffic. Returns once every HTTP process follows it."""
        added = {*traffic.in_use} - {*self._traffic.pop(name, DEFAULT_TRAFFIC).in_use}
        if self.origin(name) == "path" and added - self._entries[name].keys():
            self._incomplete.add(name)
        if traffic != DEFAULT_TRAFFIC:
            self._traffic[name] = traffic
        await _wait_briefly(self._reroute(name))

    async def swap_build(self, version: Version, device: str, build: Build, is_exact: bool = True) -> None:
        """Makes a device run the version with another build. If the build cannot open, the old one stays."""
        async with self.lock(version.base.name):
            if not (self._serves(version) and device in version.placements):
                raise errors.NotFoundError(f"{version.base.title} is not served on device '{device}'")
            await self._loader.place(version, device, build, is_exact)

    async def remove(self, name: str, numbers: Iterable[int]) -> None:
        """Takes versions out of service and forgets them. Returns once no new request can reach them."""
        # The oldest goes first, so that callers of the newest never fall back to an older one on the way.
        for number in sorted(numbers):
            if entry := self.entries(name).get(number):
                self._forget(entry)
                await self._withdraw(entry)

    async def unload(self, name: str) -> None:
        """Takes a model out of service but keeps it listed. Sources leave it alone until `allow_load`."""
        for _, entry in sorted(self.entries(name).items()):
            self._unloaded.add(name)
            await self._withdraw(entry)

    def is_unloaded(self, name: str) -> bool:
        return name in self._unloaded

    def allow_load(self, name: str) -> None:
        self._unloaded.discard(name)

    def add_follower(self, follower: Peer[CatalogCalls]) -> list[Model]:
        """Returns the models that serve now. The follower is told of every later change."""
        self._followers.add(follower)
        return list(self.catalog)

    def remove_follower(self, follower: Peer[CatalogCalls]) -> None:
        self._followers.discard(follower)

    async def stop(self) -> None:
        await self._background.stop()

    def _serves(self, version: Version) -> bool:
        return self.catalog.by_key(version.base.key) is not None

    def _publish(self, version: Version) -> list[asyncio.Future[Any]]:
        """Does not wait, so a cancellation cannot leave it half done. Returns the followers' answers."""
        model = version.model
        entry = self.expect(model.name, model.version, version.origin)
        replaced, entry.loaded, entry.is_loading, entry.failure = entry.loaded, version, False, None
        self.by_key[model.key] = version
        self.generation += 1
        self._executor.publish(model)
        told = self._tell_followers(CatalogCalls.publish, model) + self._reroute(model.name)
        log.info("serving %s", model.title)
        if replaced:
            self._background.start(self._retire(replaced))
        return told

    def _reroute(self, name: str) -> list[asyncio.Future[Any]]:
        """Until a weighted version has loaded on this replica, those that answered before go on answering."""
        traffic, shares = self.traffic(name), self.catalog.shares(name)
        if shares and traffic.weighted and {*traffic.weighted}.isdisjoint(self.catalog.versions(name)):
            traffic = msgspec.structs.replace(traffic, weights=shares)
        if traffic == self.catalog.traffic.get(name, DEFAULT_TRAFFIC):
            return []
        self.generation += 1
        self.catalog.route(name, traffic)
        return self._tell_followers(CatalogCalls.route, (name, traffic))

    async def _withdraw(self, entry: Entry) -> None:
        version, entry.loaded, entry.is_loading, entry.failure = entry.loaded, None, False, None
        if version:
            self.catalog.remove(version.base.key)
            self._background.start(self._retire(version))
            await _wait_briefly(self._tell_followers(CatalogCalls.withdraw, version.base.key))
            log.info("no longer serving %s", version.base.title)

    def _forget(self, entry: Entry) -> None:
        del self._entries[entry.name][entry.number]
        if not self._entries[entry.name]:
            del self._entries[entry.name]
            self._unloaded.discard(entry.name)
            self._incomplete.discard(entry.name)

    async def _retire(self, version: Version) -> None:
        """Closes a version and removes its files, once no HTTP process has a request for it."""
        key = version.base.key
        await asyncio.gather(self._executor.retire(key), *self._tell_followers(CatalogCalls.retire, key))
        del self.by_key[key]
        await self._loader.discard(version)

    def _tell_followers(
        self, method: Callable[[CatalogCalls, T], Awaitable[None]], argument: T
    ) -> list[asyncio.Future[Any]]:
        # A follower that has ended fails its call. Its replacement starts from the catalog as it is then.
        calls = (follower.call(method, argument) for follower in self._followers)
        return [asyncio.gather(call, return_exceptions=True) for call in calls]


async def _wait_briefly(answers: list[asyncio.Future[Any]]) -> None:
    """A follower that is late still finds the call waiting, ahead of the requests that come later."""
    if answers:
        await asyncio.wait(answers, timeout=_FOLLOWER_SECONDS)
