"""Adds versions to the store and deletes them. A change is stored before it is acknowledged."""

import asyncio
import contextlib
from collections.abc import Iterable
from pathlib import Path

import msgspec

from opserve.runtime.core import errors, names
from opserve.runtime.core.bundle import Bundle, Manifest, VersionSettings, inside
from opserve.runtime.core.model import Pipeline
from opserve.runtime.files.scratch import Scratch
from opserve.runtime.lifecycle.exports import own_files, pack
from opserve.runtime.lifecycle.loading import Loader
from opserve.runtime.lifecycle.registry import Registry
from opserve.runtime.lifecycle.rollouts import Rollouts
from opserve.runtime.lifecycle.sources.store import StoreSource
from opserve.runtime.lifecycle.version import Draft, Version
from opserve.runtime.serving.catalog import unknown
from opserve.runtime.serving.pipelines import MAX_DEPTH, MAX_STEPS
from opserve.runtime.serving.pool import Pool
from opserve.runtime.store.store import MAX_VERSION, Store
from opserve.runtime.triton import uploaded


class _NumberTakenError(Exception):
    """Another replica has stored a version under the wanted number first."""


class Uploads:
    def __init__(
        self,
        store: Store,
        store_source: StoreSource,
        registry: Registry,
        loader: Loader,
        pool: Pool,
        scratch: Scratch,
    ) -> None:
        self._store, self._store_source, self._registry = store, store_source, registry
        self._loader, self._pool, self._scratch = loader, pool, scratch
        self._rollouts = Rollouts(store, store_source, registry)

    def writable(self, name: str) -> str:
        """Returns the spelling under which an upload of this name is stored, or raises why none can be."""
        name = self._registry.spelled(name)
        if self._registry.origin(name) == "path":
            raise errors.ConflictError(
                f"model '{name}' is served from a PATH or a load request, which are never written to; "
                "use another name"
            )
        names.check(name)
        return name

    async def add(
        self,
        name: str,
        number: int | None,
        file: Path,
        parent: Version | None = None,
        depth: int = 0,
        promote: bool = True,
    ) -> Version:
        """Returns once the model in `file` is stored and serving.

        The version inherits the settings of `parent`, or else those of the default version. `depth` counts
        the exported pipelines that the file lies within. Without `promote`, the version is held.
        """
        if number == 0:
            raise errors.InvalidError("an upload's version is a whole number from 1 up")
        name = self.writable(name)
        if not promote:
            # A hold keeps the version that serves now, which another replica may just have stored.
            await self._store_source.look_up(name)
        async with self._scratch.temporary() as folder:
            bundle = await self._loader.unpack(file, folder)
            await asyncio.to_thread(uploaded.check, bundle)
            if bundle.manifest.members:
                pipeline_alone = await self._add_members(bundle, folder, depth, promote)
                return await self.add(name, number, pipeline_alone, parent, depth, promote)
            try:
                return await self._store_and_serve(name, number, file, folder, bundle, parent, promote)
            except errors.NotFoundError as error:
                raise _missing_step(error) from None

    async def define_pipeline(self, name: str, pipeline: Pipeline, promote: bool = True) -> Version:
        name = self.writable(name)
        steps = tuple(
            msgspec.structs.replace(step, model=self._registry.spelled(step.model)) for step in pipeline.steps
        )
        for step in steps[:MAX_STEPS]:
            if not self._registry.entries(step.model):
                await self._store_source.look_up(step.model)
            try:
                model = self._registry.loaded(step.model, step.version).model
            except errors.NotFoundError as error:
                raise _missing_step(error) from None
            if step.device:
                self._pool.pinned(model, step.device)
        async with self._scratch.temporary() as folder:
            manifest = Manifest(pipeline=Pipeline(steps, pipeline.outputs))
            file = await asyncio.to_thread(pack, {}, manifest, folder)
            return await self.add(name, None, file, promote=promote)

    async def delete(self, name: str, number: int | None, force: bool = False) -> list[int]:
        """Deletes one version, or all, from the store and from service. Returns their numbers.

        Without `force`, a version that the weights or a pipeline need is refused.
        """
        name = self._registry.spelled(name)
        if not force:
            await self._store_source.catch_up()
        async with self._registry.lock(name):
            if self._registry.origin(name) == "path":
                self.writable(name)
            if not force:
                await self._rollouts.check_unneeded(name, number)
            listed = (await self._store.listing()).get(name, {})
            entries, deleted = self._registry.entries(name), []
            for each in sorted(listed.keys() | entries.keys()):
                if number in (None, each):
                    if (each in listed and await self._store.delete(name, each)) or each in entries:
                        deleted.append(each)
                    await self._registry.remove(name, [each])
            if listed:
                left = (each for each in sorted(listed, reverse=True) if each not in deleted)
                await self._rollouts.after_deletion(name, deleted, await self._is_any_stored(name, left))
        if not deleted:
            raise unknown(name, number if entries else None)
        return deleted

    async def _is_any_stored(self, name: str, numbers: Iterable[int]) -> bool:
        for number in numbers:
            if number in self._registry.entries(name):
                return True
            if (record := await self._store.record(name, number)) and record.blob:
                return True
        return False

    async def _store_and_serve(
        self,
        name: str,
        number: int | None,
        file: Path,
        folder: Path,
        bundle: Bundle,
        parent: Version | None,
        promote: bool,
    ) -> Version:
        async def commit(version: Version) -> int:
            await self._rollouts.before_new_version(name, "store", promote)
            if stored := await self._store.commit(name, number, file, bundle.digest, version.settings):
                return stored
            raise _NumberTakenError

        if self._registry.is_unloaded(name) and self._registry.origin(name) == "store":
            await self._store_source.reload(name)
        async with self._registry.lock(name):
            self.writable(name)  # A PATH may have taken the name while the file was unpacked.
            if not (number and await self._store.record(name, number)):
                expected = number or _number_after(name, max(self._registry.entries(name), default=0))
                settings = bundle.manifest.settings.over(self._inherited(name, parent))
                draft = Draft(
                    name, expected, "store", folder, bundle, settings, make_room=True, commit=commit
                )
                with contextlib.suppress(_NumberTakenError):
                    return (await self._registry.admit(draft))[0]
            await self._check_same(name, number or _number_after(name, MAX_VERSION), bundle)
        # The store has this very version already, so repeating the upload succeeds.
        await self._store_source.reload(name)
        return self._registry.loaded(name, number)

    def _inherited(self, name: str, parent: Version | None) -> VersionSettings:
        with contextlib.suppress(errors.OpserveError):
            return (parent or self._registry.loaded(name)).settings.inheritable()
        return VersionSettings()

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

    async def _add_members(self, bundle: Bundle, folder: Path, depth: int, promote: bool) -> Path:
        """Adds an exported pipeline's models. Returns an archive of the pipeline alone, pinned to them."""
        manifest = bundle.manifest
        if not manifest.pipeline or depth >= MAX_DEPTH or len(manifest.members) > MAX_STEPS:
            raise errors.InvalidError(
                f"an archive's members must be the steps of a pipeline, at most {MAX_DEPTH} deep"
            )
        files, numbers = own_files(bundle), {}
        for member in sorted(manifest.members, key=lambda member: member.version):
            file = inside(bundle.root, member.file, "the archive member")
            if not file.is_file():
                raise errors.InvalidError(f"the archive lacks its member '{member.file}'")
            added = await self._add_member(self._registry.spelled(member.name), file, depth + 1, promote)
            numbers[member.name, member.version] = added.base.version
            files.pop(member.file, None)
        steps = tuple(
            msgspec.structs.replace(step, version=numbers.get((step.model, step.version or 0), step.version))
            for step in manifest.pipeline.steps
        )
        alone = Manifest(settings=manifest.settings, pipeline=Pipeline(steps, manifest.pipeline.outputs))
        return await asyncio.to_thread(pack, files, alone, folder)

    async def _add_member(self, name: str, file: Path, depth: int, promote: bool) -> Version:
        """A version that already serves the same content, even from a PATH, is used as it is."""
        async with self._scratch.temporary() as folder:
            digest = (await self._loader.unpack(file, folder)).digest
        same = next((each for each in self._registry.serving(name) if each.bundle.digest == digest), None)
        return same or await self.add(name, None, file, depth=depth, promote=promote)


def _number_after(name: str, number: int) -> int:
    if number >= MAX_VERSION:
        raise errors.ConflictError(
            f"'{name}' has used the highest version number; name a free one in the path"
        )
    return number + 1


def _missing_step(error: errors.NotFoundError) -> errors.InvalidError:
    return errors.InvalidError(f"a step cannot be run: {error}")
