"""Packs a version into one archive, which any server accepts as an upload."""

import asyncio
import contextlib
from pathlib import Path

import msgspec

from opserve.runtime.core import errors
from opserve.runtime.core.bundle import MANIFEST, Bundle, Manifest, Member
from opserve.runtime.core.copies import SERVED_SUFFIX
from opserve.runtime.core.model import Pipeline
from opserve.runtime.files import archives
from opserve.runtime.lifecycle.loading import Loader
from opserve.runtime.lifecycle.registry import Registry
from opserve.runtime.lifecycle.version import Version


class Exports:
    def __init__(self, registry: Registry, loader: Loader) -> None:
        self._registry, self._loader = registry, loader

    async def write(self, version: Version, folder: Path) -> Path:
        """Writes into `folder` one archive with the version, its settings and, for a pipeline, its models."""
        with contextlib.suppress(FileNotFoundError):
            archive = await self._write(version, folder)
            # A version leaves the registry before its files are removed, so this archive lacks none.
            if version.base.key in self._registry.by_key:
                return archive
        raise errors.NotFoundError(f"{version.base.title} was removed while it was being exported")

    async def _write(self, version: Version, folder: Path) -> Path:
        files, members = own_files(await self._loader.files_of(version)), []
        if pipeline := version.base.pipeline:
            called = [self._registry.loaded(step.model, step.version) for step in pipeline.steps]
            for index, each in enumerate(dict.fromkeys(called)):
                (folder / str(index)).mkdir()
                members.append(Member(each.base.name, each.base.version, f"members/{index}.zip"))
                files[members[-1].file] = await self.write(each, folder / str(index))
            pinned = (
                msgspec.structs.replace(step, version=each.base.version)
                for step, each in zip(pipeline.steps, called, strict=True)
            )
            pipeline = Pipeline(tuple(pinned), pipeline.outputs)
        manifest = Manifest(settings=version.settings, pipeline=pipeline, members=tuple(members))
        return await asyncio.to_thread(pack, files, manifest, folder)


def own_files(bundle: Bundle) -> dict[str, Path]:
    """Returns the user's files of a bundle, without the manifest and the copies that the server has made."""
    return {
        name: path
        for name, path in archives.files_in(bundle.root).items()
        if name != MANIFEST and not any(part.endswith(SERVED_SUFFIX) for part in Path(name).parts)
    }


def pack(files: dict[str, Path], manifest: Manifest, folder: Path) -> Path:
    """Writes an archive of the files and the manifest into `folder`. It blocks."""
    (folder / MANIFEST).write_bytes(msgspec.json.encode(manifest))
    archives.pack(files | {MANIFEST: folder / MANIFEST}, folder / "archive.zip")
    return folder / "archive.zip"
