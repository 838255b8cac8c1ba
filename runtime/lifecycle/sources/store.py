"""Models from the store. The store is polled, because other replicas write to it too."""

import asyncio
import contextlib
import logging
from pathlib import Path

import msgspec

from opserve.runtime.core import errors
from opserve.runtime.core.background import Background
from opserve.runtime.core.bundle import Bundle, VersionSettings
from opserve.runtime.core.traffic import DEFAULT_TRAFFIC, Traffic
from opserve.runtime.files.scratch import Scratch
from opserve.runtime.lifecycle.loading import Loader
from opserve.runtime.lifecycle.registry import Registry
from opserve.runtime.lifecycle.version import Draft, Origin, Version
from opserve.runtime.store.store import RECORD, SETTING_FIELDS, Listing, Record, Store, StoreDownError, alias

log = logging.getLogger(__name__)

_LOOKUP_SECONDS = 2.0
_ALL_HELD = Traffic(weights={})


class StoreSource:
    def __init__(self, store: Store, registry: Registry, loader: Loader, scratch: Scratch) -> None:
        self.is_up = True
        self._store, self._registry, self._loader, self._scratch = store, registry, loader, scratch
        self._listing: Listing = {}
        # For each model, the part of a listing that the registry was last brought in line with.
        self._applied: Listing = {}
        self._next_listing: asyncio.Task[bool] | None = None
        self._listing_turn = asyncio.Lock()
        self._reconciling: dict[str, asyncio.Task[None]] = {}
        self._background = Background()

    async def path_settings(self, name: str, number: int, digest: str) -> VersionSettings:
        """Returns the settings of a version from a PATH: its own, or else the nearest earlier version's."""
        settings, listed = VersionSettings(), self._listing.get(alias(name), {})
        for field in SETTING_FIELDS:
            source = max(
                (each for each, kinds in listed.items() if each <= number and field in kinds), default=-1
            )
            if source >= 0 and (saved := await self._store.setting(alias(name), source, field)):
                settings = (saved.settings if saved.digest == digest else saved.settings.inheritable()).over(
                    settings
                )
        return settings

    async def read_traffic(self, name: str, origin: Origin) -> Traffic:
        """Reads a model's traffic from the store. A file that has vanished does not end a hold."""
        traffic = self._registry.traffic(name) if self._registry.serving(name) else DEFAULT_TRAFFIC
        for field, content in (await self._store.traffic(alias(name) if origin == "path" else name)).items():
            try:
                stored = msgspec.convert(
                    {field: msgspec.json.decode(content or b"null")}, Traffic, str_keys=True
                )
            except (msgspec.DecodeError, UnicodeDecodeError) as error:
                log.error("the stored %s of model '%s' cannot be read; set it again: %s", field, name, error)
                stored = _ALL_HELD
            traffic = msgspec.structs.replace(traffic, **{field: getattr(stored, field)})
        return traffic

    async def pinned_versions(self, name: str) -> list[int]:
        """Applies the traffic of a model from a PATH, before a load. Returns the versions that it uses."""
        if self.is_up and (alias(name) in self._listing or self._registry.serving(name)):
            with contextlib.suppress(StoreDownError):
                await self._registry.route(name, await self.read_traffic(name, "path"))
        return self._registry.traffic(name).in_use

    async def catch_up(self) -> None:
        """Takes in the other replicas' latest changes, as far as that is quickly done."""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.sync(wait=True), _LOOKUP_SECONDS)

    async def list_store(self) -> bool:
        """Waits for a listing that begins after this call, shared among callers. Returns `is_up`."""
        self._next_listing = self._next_listing or self._background.start(self._list())
        return await asyncio.shield(self._next_listing)

    async def sync(self, wait: bool = False) -> bool:
        """Brings every model in line with the store. Returns whether the store answered."""
        if not await self.list_store():
            return False
        names = {name for name in self._listing if not name.startswith("~")} | {*self._registry.names()}
        tasks = [task for name in names if (task := self._reconcile_if_changed(name))]
        if wait and tasks:
            await asyncio.wait(tasks)
        return True

    async def look_up(self, name: str) -> None:
        """Loads a model that this replica has not seen, if another replica has stored it."""
        with contextlib.suppress(TimeoutError):
            if self.is_up and await asyncio.wait_for(self.list_store(), _LOOKUP_SECONDS):
                await self._reconciled(name)

    async def reload(self, name: str) -> None:
        """Loads all stored versions of a model that do not serve, even if it was unloaded on request."""
        self._registry.allow_load(name)
        if await self.list_store():
            self._applied.pop(name, None)
            await self._reconciled(name)

    async def stop(self) -> None:
        await self._background.stop()

    async def _reconciled(self, name: str) -> None:
        for _ in range(2):  # A task that is already under way may have begun from an older listing.
            if task := self._reconcile_if_changed(name):
                await asyncio.shield(task)

    async def _list(self) -> bool:
        async with self._listing_turn:
            self._next_listing = None
            try:
                self._listing = await self._store.listing()
            except errors.OpserveError as error:
                if self.is_up:
                    log.error(
                        "the store is down; loaded models go on serving: %s",
                        error.cause if isinstance(error, StoreDownError) else error,
                    )
                self.is_up = False
            else:
                self.is_up = True
            return self.is_up

    def _reconcile_if_changed(self, name: str) -> asyncio.Task[None] | None:
        is_path = self._registry.origin(name) == "path"
        listed = self._listing.get(alias(name) if is_path else name)
        is_stale = listed != self._applied.get(name) or (not is_path and self._registry.needs_retry(name))
        if listed and is_stale and name not in self._reconciling:
            self._reconciling[name] = self._background.start(self._reconcile(name, listed))
        return self._reconciling.get(name)

    async def _reconcile(self, name: str, listed: dict[int, dict[str, str]]) -> None:
        """Reads the records afresh, so an old listing undoes no change. A missing record unloads nothing."""
        try:
            async with self._registry.lock(name):
                if self._registry.origin(name) == "path":
                    await self._registry.route(name, await self.read_traffic(name, "path"))
                    for version in self._registry.serving(name):
                        settings = await self.path_settings(name, version.base.version, version.bundle.digest)
                        await self._adopt(version, settings)
                else:
                    await self._reconcile_stored(name, listed)
                self._applied[name] = listed
        except errors.OpserveError as error:
            log.warning("model '%s' could not be brought in line with the store: %s", name, error)
        finally:
            del self._reconciling[name]

    async def _reconcile_stored(self, name: str, listed: dict[int, dict[str, str]]) -> None:
        # A hold is stored before its version, so traffic that is read after the listing has every hold.
        registry, traffic = self._registry, await self.read_traffic(name, "store")
        # Deleting a model ends its hold last, so the records are all read again before a hold ends here.
        ends_hold = traffic.weights is None and registry.traffic(name).weights is not None
        applied = {} if ends_hold else self._applied.get(name) or {}
        if not ends_hold:
            await registry.route(name, traffic)
        first = [number for number in traffic.weighted if number in listed]
        for number in dict.fromkeys([*first, *sorted(listed, reverse=True)]):
            known = registry.entries(name).get(number)
            if listed[number] != applied.get(number) or (
                known and known.failure and registry.needs_retry(name)
            ):
                await self._reconcile_version(name, number, listed[number])
        await registry.route(name, traffic)

    async def _reconcile_version(self, name: str, number: int, kinds: dict[str, str]) -> None:
        entry = self._registry.entries(name).get(number)
        try:
            record = await self._store.record(name, number) if RECORD in kinds else None
            if record is None or record.blob is None:
                if record:  # A record without a blob marks a deleted version.
                    await self._registry.remove(name, [number])
                return
            settings = record.settings
            for field in SETTING_FIELDS:
                if field in kinds and (saved := await self._store.setting(name, number, field)):
                    settings = msgspec.structs.replace(settings, **{field: getattr(saved.settings, field)})
            if entry and entry.loaded:
                self._registry.clear_failure(name, number)
                await self._adopt(entry.loaded, settings)
            elif not self._registry.is_unloaded(name):
                await self._load(name, number, record, settings)
        except Exception as error:
            self._registry.fail(name, number, "store", error)

    async def _load(self, name: str, number: int, record: Record, settings: VersionSettings) -> None:
        with self._registry.loading(name, [number], "store"):
            try:
                async with self._scratch.temporary() as folder:
                    bundle = await self._fetch(record, folder)
                    is_newest = all(each.base.version < number for each in self._registry.serving(name))
                    eager = is_newest or number in self._registry.traffic(name).weighted
                    await self._registry.admit(Draft(name, number, "store", folder, bundle, settings, eager))
            except Exception as error:
                self._registry.fail(name, number, "store", error)

    async def _fetch(self, record: Record, folder: Path) -> Bundle:
        await self._store.download(record, folder / "upload")
        bundle = await self._loader.unpack(folder / "upload", folder)
        (folder / "upload").unlink()
        if bundle.digest != record.digest:
            raise errors.OpserveError("its file in the store is damaged: the checksum differs")
        return bundle

    async def _adopt(self, version: Version, settings: VersionSettings) -> None:
        if settings != version.settings:
            await self._loader.fit(version, settings)
            await self._registry.update(version)
