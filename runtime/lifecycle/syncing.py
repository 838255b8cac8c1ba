"""Keeps the registry in line with the store, which other replicas write to as well."""

import asyncio
import contextlib
import logging

import msgspec

from opserve.runtime.core import errors
from opserve.runtime.core.background import Background
from opserve.runtime.core.bundle import VersionSettings
from opserve.runtime.files import scratch
from opserve.runtime.lifecycle.loading import Loader, Version
from opserve.runtime.lifecycle.registry import Registry
from opserve.runtime.store.store import RECORD, SETTING_FIELDS, Listing, Record, Store, StoreDownError, alias
from opserve.runtime.triton import uploaded

log = logging.getLogger(__name__)

_LOOKUP_SECONDS = 2.0


class StoreSync:
    def __init__(self, store: Store, registry: Registry, loader: Loader, work: scratch.Scratch) -> None:
        self.is_up = True
        self._store, self._registry, self._loader, self._scratch = store, registry, loader, work
        self._listing: Listing = {}
        # By name: the part of the listing that the registry reflects.
        self._applied: Listing = {}
        self._next_listing: asyncio.Task[bool] | None = None
        self._listing_turn = asyncio.Lock()
        self._reconciling: dict[str, asyncio.Task[None]] = {}
        self._background = Background()

    async def path_settings(self, name: str, number: int, digest: str) -> VersionSettings:
        """What was set on this version of a model from a PATH, or else on the nearest earlier one."""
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

    async def list_store(self) -> bool:
        """Takes a listing that begins after this call; callers share one. False if the store is down."""
        self._next_listing = self._next_listing or self._background.start(self._list())
        return await asyncio.shield(self._next_listing)

    async def sync(self, wait: bool = False) -> bool:
        """Brings every model in line with the store. Returns whether the store answered."""
        if not await self.list_store():
            return False
        names = {name for name in self._listing if not name.startswith("~")} | self._registry.entries.keys()
        tasks = [task for name in names if (task := self._reconcile_if_changed(name))]
        if wait and tasks:
            await asyncio.wait(tasks)
        return True

    async def look_up(self, name: str) -> None:
        """For a model that this replica has not seen: loads it if another one has stored it."""
        with contextlib.suppress(TimeoutError):
            if self.is_up and await asyncio.wait_for(self.list_store(), _LOOKUP_SECONDS):
                await self._reconciled(name)

    async def reload(self, name: str) -> None:
        self._registry.held_back.discard(name)
        if await self.list_store():
            self._applied.pop(name, None)
            await self._reconciled(name)

    async def stop(self) -> None:
        await self._background.stop()

    async def _reconciled(self, name: str) -> None:
        for _ in range(2):  # One that is under way may have begun from an older listing.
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
        """Reads what is stored now, so an old listing can never undo a change. Absence unloads nothing."""
        try:
            async with self._registry.lock(name):
                if self._registry.origin(name) == "path":
                    for entry in self._registry.versions(name).values():
                        if version := entry.loaded:
                            await self._adopt(
                                version, await self.path_settings(name, entry.number, version.bundle.digest)
                            )
                else:
                    applied = self._applied.get(name) or {}
                    for number in sorted(listed, reverse=True):
                        known = self._registry.versions(name).get(number)
                        if listed[number] != applied.get(number) or (
                            known and known.failure and self._registry.needs_retry(name)
                        ):
                            await self._reconcile_version(name, number, listed[number])
                self._applied[name] = listed
        except errors.OpserveError as error:
            log.warning("model '%s' could not be brought in line with the store: %s", name, error)
        finally:
            del self._reconciling[name]

    async def _reconcile_version(self, name: str, number: int, kinds: dict[str, str]) -> None:
        entry = self._registry.versions(name).get(number)
        try:
            record = await self._store.record(name, number) if RECORD in kinds else None
            if record is None or record.blob is None:
                if record and entry:
                    await self._registry.unload(entry, forget=True)
                return
            settings = record.settings
            for field in SETTING_FIELDS:
                if field in kinds and (saved := await self._store.setting(name, number, field)):
                    settings = msgspec.structs.replace(settings, **{field: getattr(saved.settings, field)})
            if entry and entry.loaded:
                entry.failure = None
                await self._adopt(entry.loaded, settings)
            elif name not in self._registry.held_back:
                self._registry.announce(name, number, "store")
                await self._load(name, number, record, settings)
        except Exception as error:
            self._registry.fail(self._registry.announce(name, number, "store"), error)

    async def _load(self, name: str, number: int, record: Record, settings: VersionSettings) -> None:
        folder, version = self._scratch.new_folder(), None
        try:
            await self._store.download(record, folder / "upload")
            bundle = await self._loader.unpack(folder / "upload", folder)
            (folder / "upload").unlink()
            if bundle.digest != record.digest:
                raise errors.OpserveError("its file in the store is damaged: the checksum differs")
            version = await self._loader.prepare(name, number, folder, bundle, settings)
            version.config = uploaded.as_served(version.config)
            is_newest = not any(
                each.loaded and each.number > number for each in self._registry.versions(name).values()
            )
            await self._loader.host(version, eager=is_newest)
        except BaseException:
            await (self._loader.discard(version) if version else scratch.remove(folder))
            raise
        await self._registry.publish(version, "store")

    async def _adopt(self, version: Version, settings: VersionSettings) -> None:
        if settings != version.settings:
            await self._loader.fit(version, settings)
            await self._registry.update(version)
