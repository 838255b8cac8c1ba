"""Every known version and its state. Publishes to the HTTP processes; retires without failing a request."""

import asyncio
import logging
import weakref
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from typing import Literal, TypeVar

from opserve.runtime.core import errors
from opserve.runtime.core.background import Background
from opserve.runtime.core.calls import CatalogCalls
from opserve.runtime.ipc.peer import Peer
from opserve.runtime.lifecycle.loading import Loader, Version
from opserve.runtime.serving.catalog import unknown
from opserve.runtime.serving.executor import Executor

T = TypeVar("T")

log = logging.getLogger(__name__)

Origin = Literal["store", "path"]
UNLOADED = "unloaded"
_MIRROR_SECONDS = 5.0


@dataclass(eq=False)
class Entry:
    """`loaded` stays set while a replacement loads, and if that fails."""

    name: str
    number: int
    origin: Origin
    loaded: Version | None = None
    is_loading: bool = False
    failure: errors.OpserveError | None = None
    # The registry's generation when the last load began.
    tried_in_generation: int = -1

    @property
    def state(self) -> str:
        return "READY" if self.loaded else "LOADING" if self.is_loading else "UNAVAILABLE"

    @property
    def reason(self) -> str:
        return str(self.failure or ("" if self.loaded or self.is_loading else UNLOADED))


class Registry:
    def __init__(self, executor: Executor, loader: Loader) -> None:
        self.entries: dict[str, dict[int, Entry]] = {}
        self.by_key: dict[int, Version] = {}
        # The other HTTP processes, each with an executor of its own.
        self.mirrors: set[Peer[CatalogCalls]] = set()
        # Names that were unloaded on request, and stay so until loaded again.
        self.held_back: set[str] = set()
        self.generation = 0
        self._executor = executor
        self._loader = loader
        self._locks: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()
        self._background = Background()

    def __iter__(self) -> Iterator[Entry]:
        for name in sorted(self.entries):
            yield from (self.entries[name][number] for number in sorted(self.entries[name]))

    def lock(self, name: str) -> asyncio.Lock:
        """Held by whoever changes a model's versions or settings."""
        return self._locks.setdefault(name, asyncio.Lock())

    def versions(self, name: str) -> dict[int, Entry]:
        return dict(self.entries.get(name, {}))

    def origin(self, name: str) -> Origin | None:
        return next((entry.origin for entry in self.versions(name).values()), None)

    def loaded(self, name: str, number: int | None = None) -> Version:
        """The version that serves, or an error that says why none does."""
        if binder := self._executor.catalog.get((name, number)):
            return self.by_key[binder.model.key]
        entries = self.versions(name)
        entry = entries.get(max(entries, default=0) if number is None else number)
        if entry is None:
            raise unknown(name, number if entries else None)
        if entry.is_loading:
            raise errors.UnavailableError(f"model '{name}' is still loading")
        raise errors.NotFoundError(
            f"Request for unknown model: '{name}' has no available versions: {entry.reason}"
        )

    def announce(self, name: str, number: int, origin: Origin) -> Entry:
        entry = self.entries.setdefault(name, {}).setdefault(number, Entry(name, number, origin))
        if not entry.is_loading:
            entry.is_loading, entry.tried_in_generation = True, self.generation
        return entry

    def fail(self, entry: Entry, error: Exception) -> errors.OpserveError:
        failure = errors.as_load_failure(error).with_traceback(None)
        if str(failure) != str(entry.failure):
            kept = "; the loaded one goes on serving" if entry.loaded else ""
            if isinstance(failure, errors.NotFoundError):
                log.warning("model '%s' waits for one of its steps: %s%s", entry.name, failure, kept)
            else:
                log.error(
                    "model '%s' version %d failed to load: %s%s", entry.name, entry.number, failure, kept
                )
        entry.is_loading, entry.failure = False, failure
        return failure

    def needs_retry(self, name: str) -> bool:
        """Whether a load failed for a cause that may have passed: a missing step, a full disk, the store."""
        return any(
            isinstance(entry.failure, errors.UnavailableError | errors.StorageFullError)
            or (
                isinstance(entry.failure, errors.NotFoundError)
                and entry.tried_in_generation < self.generation
            )
            for entry in self.entries.get(name, {}).values()
        )

    async def publish(self, version: Version, origin: Origin) -> None:
        """Returns once every HTTP process serves the version. One that it replaces drains afterwards."""
        base = version.base
        entry = self.announce(base.name, base.version, origin)
        replaced = entry.loaded
        entry.loaded, entry.is_loading, entry.failure = version, False, None
        self.by_key[base.key] = version
        self.generation += 1
        await self._announce_model(version)
        log.info("serving %s", base.title)
        if replaced:
            self._background.start(self._retire(replaced))

    async def update(self, version: Version) -> None:
        """Spreads a change of settings, which takes effect at the next batch."""
        if self._is_current(version):
            await self._loader.host(version)
        if self._is_current(version):
            await self._announce_model(version)

    async def unload(self, entry: Entry, forget: bool) -> None:
        """Returns once no new request can reach the version."""
        version, entry.loaded, entry.is_loading, entry.failure = entry.loaded, None, False, None
        if forget and entry.number in self.versions(entry.name):
            del self.entries[entry.name][entry.number]
            if not self.entries[entry.name]:
                del self.entries[entry.name]
        if version:
            self._executor.catalog.remove(version.base.key)
            self._background.start(self._retire(version))
            await self._tell_mirrors(CatalogCalls.withdraw, version.base.key)
            log.info("no longer serving %s", version.base.title)

    async def stop(self) -> None:
        await self._background.stop()

    def _is_current(self, version: Version) -> bool:
        return self._executor.catalog.by_key(version.base.key) is not None

    async def _announce_model(self, version: Version) -> None:
        self._executor.publish(model := version.model)
        await self._tell_mirrors(CatalogCalls.publish, model)

    async def _retire(self, version: Version) -> None:
        key = version.base.key
        await asyncio.gather(
            self._executor.retire(key), self._tell_mirrors(CatalogCalls.retire, key, seconds=None)
        )
        del self.by_key[key]
        await self._loader.discard(version)

    async def _tell_mirrors(
        self,
        method: Callable[[CatalogCalls, T], Awaitable[None]],
        argument: T,
        seconds: float | None = _MIRROR_SECONDS,
    ) -> None:
        """A process that is late still finds the call waiting, ahead of the requests that come later."""
        if answers := [mirror.call(method, argument) for mirror in self.mirrors]:
            # One that has ended fails its call. Its replacement starts from the catalog as it is then.
            await asyncio.wait([asyncio.gather(*answers, return_exceptions=True)], timeout=seconds)
