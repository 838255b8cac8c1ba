"""Triton's model control: loads and unloads a model on request, whichever source it comes from."""

from collections.abc import Mapping

from opserve.runtime.lifecycle.registry import Registry
from opserve.runtime.lifecycle.sources.folders import FolderSource
from opserve.runtime.lifecycle.sources.store import StoreSource


class ModelControl:
    def __init__(self, registry: Registry, store_source: StoreSource, folder_source: FolderSource) -> None:
        self._registry, self._store_source, self._folder_source = registry, store_source, folder_source
        # A folder's config names its pipeline's steps, but a stored pipeline would have to be unpacked.
        self._steps_of_unloaded: dict[str, list[str]] = {}

    async def load(self, name: str, config_json: str | None, files: Mapping[str, bytes]) -> None:
        """Returns once the model serves. A pipeline brings back those of its steps that were unloaded."""
        name = self._registry.spelled(name)
        for step in self._steps_of_unloaded.pop(name, ()):
            if self._registry.is_unloaded(step):
                await self.load(step, None, {})
        if name not in self._folder_source and config_json is None and not files:
            await self._store_source.reload(name)
            if self._registry.origin(name) == "store":
                if not self._registry.serving(name):
                    self._registry.loaded(name)  # This raises why no version has loaded.
                return
        await self._folder_source.load(name, config_json, files)

    async def unload(self, name: str, with_dependents: bool = False) -> None:
        """Takes a model out of service until it is loaded again or the server restarts. Its files stay."""
        name = self._registry.spelled(name)
        async with self._registry.lock(name):
            pipelines = [version.base.pipeline for version in self._registry.serving(name)]
            steps = [step.model for each in pipelines if each for step in each.steps]
            if steps and self._registry.origin(name) == "store":
                self._steps_of_unloaded[name] = steps
            await self._registry.unload(name)
        for step in steps if with_dependents else ():
            await self.unload(step, with_dependents)
