"""Changes to a version's settings. Each change is stored before it takes effect."""

from typing import Any

import msgspec

from opserve.runtime.core import errors
from opserve.runtime.lifecycle.loading import Loader
from opserve.runtime.lifecycle.registry import Registry
from opserve.runtime.lifecycle.version import Version, configured
from opserve.runtime.store.store import Store, alias


class SettingsEditor:
    def __init__(self, store: Store, registry: Registry, loader: Loader) -> None:
        self._store, self._registry, self._loader = store, registry, loader

    async def change(self, version: Version, field: str, value: Any) -> None:
        """Sets one field of a version's settings. A dict is merged into what was set before."""
        name, number = version.base.name, version.base.version
        if field == "example":
            await self._loader.try_example(version, value)
        async with self._registry.lock(name):
            if self._registry.loaded(name, number) is not version:
                raise errors.UnavailableError(f"{version.base.title} was reloaded meanwhile; try again")
            stored_name = alias(name) if version.origin == "path" else name
            if isinstance(value, dict):
                # Another replica may have changed other keys a moment ago.
                saved = await self._store.setting(stored_name, number, field)
                is_current = saved and saved.digest == version.bundle.digest
                value = getattr(saved.settings if saved and is_current else version.settings, field) | value
            settings = msgspec.structs.replace(version.settings, **{field: value})
            configured(version.base, settings)
            await self._store.save_setting(stored_name, number, field, value, version.bundle.digest)
            version.settings = settings
            await self._registry.update(version)
