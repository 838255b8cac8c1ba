"""Changes to uploads and settings, each stored before it is acknowledged."""

import contextlib
from pathlib import Path
from typing import Any

import msgspec

from opserve.runtime.core import errors, names
from opserve.runtime.core.bundle import Bundle, VersionSettings
from opserve.runtime.files import scratch
from opserve.runtime.lifecycle.loading import Loader, Version, configured
from opserve.runtime.lifecycle.registry import Registry
from opserve.runtime.lifecycle.syncing import StoreSync
from opserve.runtime.serving.catalog import unknown
from opserve.runtime.store.store import MAX_VERSION, Store, alias
from opserve.runtime.triton import uploaded


def _after(name: str, number: int) -> int:
    if number >= MAX_VERSION:
        raise errors.ConflictError(
            f"'{name}' has used the highest version number; name a free one in the path"
        )
    return number + 1


class Library:
    def __init__(self, store: Store, registry: Registry, loader: Loader, store_sync: StoreSync) -> None:
        self._store, self._registry, self._loader, self._store_sync = store, registry, loader, store_sync

    def spelled(self, name: str) -> str:
        """The name as its model spells it, or as a new model would."""
        return names.spelled(name, self._registry.entries)

    def check_writable(self, name: str) -> None:
        name = self.spelled(name)
        if self._registry.origin(name) == "path":
            raise errors.ConflictError(
                f"model '{name}' is served from a PATH or a load request, which are never written to; "
                "use another name"
            )
        names.check(name)

    async def add(
        self,
        name: str,
        number: int | None,
        file: Path,
        folder: Path,
        bundle: Bundle,
        parent: Version | None = None,
    ) -> Version:
        """Loads, stores and publishes what `file` unpacked to in `folder`, which is removed if that fails.

        The version inherits from `parent`, or else from the newest.
        """
        name, version = self.spelled(name), None
        try:
            if name in self._registry.held_back and self._registry.origin(name) == "store":
                await self._store_sync.reload(name)
            async with self._registry.lock(name):
                self.check_writable(name)
                if number and await self._store.record(name, number):
                    await self._check_same(name, number, bundle)
                else:
                    version = await self._prepare(name, number, folder, bundle, parent)
                    if stored := await self._store.commit(
                        name, number, file, bundle.digest, version.settings
                    ):
                        version.base = msgspec.structs.replace(version.base, version=stored)
                        await self._loader.host(version)
                        await self._registry.publish(version, "store")
                        return version
                    await self._check_same(name, number or _after(name, MAX_VERSION), bundle)
        finally:
            if version is None:
                await scratch.remove(folder)
            elif version.base.key not in self._registry.by_key:
                await self._loader.discard(version)
        await self._store_sync.reload(name)
        return self._registry.loaded(name, number)

    async def delete(self, name: str, number: int | None) -> list[int]:
        name = self.spelled(name)
        async with self._registry.lock(name):
            if self._registry.origin(name) == "path":
                self.check_writable(name)
            listed = (await self._store.listing()).get(name, {})
            entries, deleted = self._registry.versions(name), []
            # Oldest first, so that callers of the newest never fall back to an older one on the way.
            for each in sorted(listed.keys() | entries.keys()):
                if number in (None, each):
                    if (each in listed and await self._store.delete(name, each)) or each in entries:
                        deleted.append(each)
                    if each in entries:
                        await self._registry.unload(entries[each], forget=True)
        if not self._registry.versions(name):
            self._registry.held_back.discard(name)
        if not deleted:
            raise unknown(name, number if entries else None)
        return deleted

    async def change(self, version: Version, field: str, value: Any) -> None:
        """Sets one field of a version's settings; batching is merged into what was set before."""
        name, number = version.base.name, version.base.version
        if field == "example":
            await self._loader.try_example(version, value)
        async with self._registry.lock(name):
            if self._registry.loaded(name, number) is not version:
                raise errors.UnavailableError(f"{version.base.title} was reloaded meanwhile; try again")
            stored_name = alias(name) if self._registry.origin(name) == "path" else name
            if field == "batching":
                # Another replica may have changed other fields a moment ago.
                saved = await self._store.setting(stored_name, number, field)
                is_current = saved and saved.digest == version.bundle.digest
                value = (saved.settings if saved and is_current else version.settings).batching | value
            settings = msgspec.structs.replace(version.settings, **{field: value})
            configured(version.base, settings)
            await self._store.save_setting(stored_name, number, field, value, version.bundle.digest)
            version.settings = settings
            await self._registry.update(version)

    async def _prepare(
        self, name: str, number: int | None, folder: Path, bundle: Bundle, parent: Version | None
    ) -> Version:
        with contextlib.suppress(errors.OpserveError):
            parent = parent or self._registry.loaded(name)
        inherited = parent.settings.inheritable() if parent else VersionSettings()
        expected = number or _after(name, max(self._registry.versions(name), default=0))
        version = await self._loader.prepare(
            name, expected, folder, bundle, bundle.manifest.settings.over(inherited)
        )
        version.config = uploaded.as_served(version.config)
        try:
            await self._loader.host(version, eager=True, make_room=True)
        except BaseException:
            await self._loader.discard(version)
            raise
        return version

    async def _check_same(self, name: str, number: int, bundle: Bundle) -> None:
        record = await self._store.record(name, number)
        if not (record and record.blob):
            raise errors.ConflictError(
                f"version {number} of '{name}' was deleted, and a number is never used again"
            )
        if record.digest != bundle.digest:
            raise errors.ConflictError(
                f"version {number} of '{name}' exists with other content, and never changes; "
                "leave the version out to take the next"
            )
