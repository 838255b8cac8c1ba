"""The ways in which a version comes to be: an upload, a pipeline, a variant of another; and its export."""

import asyncio
from collections.abc import Sequence
from pathlib import Path

import msgspec

from opserve.runtime.core import errors
from opserve.runtime.core.bundle import (
    CONFIG,
    LABELS,
    MANIFEST,
    OUTPUT_LABELS,
    Bundle,
    Manifest,
    Member,
    inside,
)
from opserve.runtime.core.copies import SERVED_SUFFIX
from opserve.runtime.core.model import Pipeline
from opserve.runtime.core.tensors import Tensor
from opserve.runtime.core.variants import Adaptation, QuantizeReport
from opserve.runtime.files import archives, labels, scratch
from opserve.runtime.graphs import calls
from opserve.runtime.ipc.sandbox import Sandbox
from opserve.runtime.lifecycle.library import Library
from opserve.runtime.lifecycle.loading import Loader, Version, as_the_model_takes
from opserve.runtime.lifecycle.registry import Registry
from opserve.runtime.lifecycle.syncing import StoreSync
from opserve.runtime.serving.binding import Binder
from opserve.runtime.serving.pipelines import MAX_DEPTH, MAX_STEPS
from opserve.runtime.serving.pool import Pool
from opserve.runtime.triton import config as triton
from opserve.runtime.triton import uploaded


class Publisher:
    def __init__(
        self,
        library: Library,
        store_sync: StoreSync,
        registry: Registry,
        loader: Loader,
        pool: Pool,
        sandbox: Sandbox,
        slow_sandbox: Sandbox,
        work: scratch.Scratch,
    ) -> None:
        self._library, self._registry, self._loader, self._pool = library, registry, loader, pool
        self._store_sync = store_sync
        self._sandbox, self._slow_sandbox, self._scratch = sandbox, slow_sandbox, work

    async def upload(
        self, name: str, number: int | None, file: Path, parent: Version | None = None
    ) -> Version:
        """Returns once the model in `file` is stored and serving."""
        if number == 0:
            raise errors.InvalidError("an upload's version is a whole number from 1 up")
        return await self._upload(name, number, file, parent, 0)

    async def define_pipeline(self, name: str, pipeline: Pipeline) -> Version:
        self._library.check_writable(name)
        steps = (
            msgspec.structs.replace(step, model=self._library.spelled(step.model)) for step in pipeline.steps
        )
        pipeline = Pipeline(tuple(steps), pipeline.outputs)
        for step in pipeline.steps[:MAX_STEPS]:
            if step.model not in self._registry.entries:
                await self._store_sync.look_up(step.model)
            try:
                model = self._registry.loaded(step.model, step.version).model
            except errors.NotFoundError as error:
                raise errors.InvalidError(f"a step cannot be run: {error}") from None
            if step.device:
                self._pool.pinned(model, step.device)
        async with self._scratch.temporary() as folder:
            return await self.upload(
                name, None, await asyncio.to_thread(_pack, {}, Manifest(pipeline=pipeline), folder)
            )

    async def export(self, version: Version, folder: Path) -> Path:
        """Writes into `folder` one archive with the version, its settings and, for a pipeline, its models."""
        await self._scratch.restore(version.folder)
        manifest = Manifest(settings=version.settings)
        try:
            files = _own_files(version.bundle)
        except FileNotFoundError:
            raise _removed(version) from None
        if pipeline := version.base.pipeline:
            called = [self._registry.loaded(step.model, step.version) for step in pipeline.steps]
            members = []
            for index, each in enumerate(dict.fromkeys(called)):
                (folder / str(index)).mkdir()
                members.append(Member(each.base.name, each.base.version, f"members/{index}.zip"))
                files[members[-1].file] = await self.export(each, folder / str(index))
            steps = (
                msgspec.structs.replace(step, version=each.base.version)
                for step, each in zip(pipeline.steps, called, strict=True)
            )
            manifest = Manifest(
                settings=version.settings,
                pipeline=Pipeline(tuple(steps), pipeline.outputs),
                members=tuple(members),
            )
        try:
            archive = await asyncio.to_thread(_pack, files, manifest, folder)
        except FileNotFoundError:
            archive = None
        # A version leaves the registry before its files are removed.
        if archive is None or version.base.key not in self._registry.by_key:
            raise _removed(version)
        return archive

    async def replace_weights(self, parent: Version, name: str, weights: Path) -> Version:
        async with self._scratch.temporary() as folder:
            source, target = await self._variant_paths(parent, name, folder)
            await self._sandbox.call(calls.replace_weights, source, weights, target)
            return await self._publish_variant(parent, name, folder, keeps_signature=True)

    async def adapt(self, parent: Version, name: str, steps: Adaptation) -> Version:
        binder = Binder(parent.model)
        for tensor, each in steps.inputs.items():
            each.model_layout = each.model_layout or binder.input_spec(tensor).layout
        async with self._scratch.temporary() as folder:
            source, target = await self._variant_paths(parent, name, folder)
            await self._sandbox.call(calls.adapt, source, steps, target)
            await asyncio.to_thread(labels.write_labels, parent.base.outputs, folder / "variant")
            return await self._publish_variant(parent, name, folder, keeps_signature=False)

    async def quantize(
        self, parent: Version, name: str, samples: Sequence[list[Tensor]], tolerance: float
    ) -> tuple[QuantizeReport, Version | None]:
        model = parent.model
        inputs = [as_the_model_takes(model, sample) for sample in samples]
        device = self._loader.devices_of(model)[0].device
        async with self._scratch.temporary() as folder:
            source, target = await self._variant_paths(parent, name, folder)
            report = await self._slow_sandbox.call(calls.quantize, source, inputs, tolerance, device, target)
            return report, await self._publish_variant(
                parent, name, folder, keeps_signature=True
            ) if report.accepted else None

    async def _upload(
        self, name: str, number: int | None, file: Path, parent: Version | None, depth: int
    ) -> Version:
        self._library.check_writable(name)
        folder = self._scratch.new_folder()
        try:
            bundle = await self._loader.unpack(file, folder)
            await asyncio.to_thread(uploaded.check, bundle)
            if bundle.manifest.members:
                file = await self._install_members(bundle, folder, depth)
                try:
                    return await self._upload(name, number, file, parent, depth)
                finally:
                    await scratch.remove(folder)
        except BaseException:
            await scratch.remove(folder)
            raise
        try:
            return await self._library.add(name, number, file, folder, bundle, parent)
        except errors.NotFoundError as error:
            raise errors.InvalidError(f"a step cannot be run: {error}") from None

    def _with_digest(self, name: str, digest: str) -> Version | None:
        loaded = (entry.loaded for entry in self._registry.versions(self._library.spelled(name)).values())
        return next((each for each in loaded if each and each.bundle.digest == digest), None)

    async def _install_members(self, bundle: Bundle, folder: Path, depth: int) -> Path:
        """Installs an exported pipeline's models; returns the pipeline alone, pinned to their numbers."""
        manifest = bundle.manifest
        if not manifest.pipeline or depth >= MAX_DEPTH or len(manifest.members) > MAX_STEPS:
            raise errors.InvalidError(
                f"an archive's members must be the steps of a pipeline, at most {MAX_DEPTH} deep"
            )
        files, numbers = _own_files(bundle), {}
        for member in sorted(manifest.members, key=lambda member: member.version):
            file = inside(bundle.root, member.file, "the archive member")
            if not file.is_file():
                raise errors.InvalidError(f"the archive lacks its member '{member.file}'")
            numbers[member.name, member.version] = (
                await self._member(member.name, file, depth + 1)
            ).base.version
            files.pop(member.file, None)
        steps = tuple(
            msgspec.structs.replace(step, version=numbers.get((step.model, step.version or 0), step.version))
            for step in manifest.pipeline.steps
        )
        alone = Manifest(settings=manifest.settings, pipeline=Pipeline(steps, manifest.pipeline.outputs))
        return await asyncio.to_thread(_pack, files, alone, folder)

    async def _member(self, name: str, file: Path, depth: int) -> Version:
        """A model that is already here with the same content, from a PATH too, is used as it is."""
        async with self._scratch.temporary() as folder:
            same = self._with_digest(name, (await self._loader.unpack(file, folder)).digest)
        return same or await self._upload(name, None, file, None, depth)

    async def _variant_paths(self, parent: Version, name: str, folder: Path) -> tuple[Path, Path]:
        """Checks that a variant may be made. Returns the file to read, and the file to write."""
        if parent.bundle.model is None:
            raise errors.InvalidError(
                f"{parent.base.title} is a pipeline; change the models of its steps instead"
            )
        try:
            self._library.check_writable(name)
        except errors.ConflictError as error:
            raise errors.ConflictError(f"{error}, with ?name=NAME") from None
        await self._scratch.restore(parent.folder)
        (folder / "variant").mkdir()
        return parent.bundle.model, folder / "variant/model.onnx"

    async def _publish_variant(
        self, parent: Version, name: str, folder: Path, keeps_signature: bool
    ) -> Version:
        await self._scratch.restore(parent.folder)
        files = archives.files_in(folder / "variant")
        carried = {LABELS, OUTPUT_LABELS} if keeps_signature else set()
        if keeps_signature and parent.config is not None:
            carried |= {CONFIG, *triton.referenced_files(parent.config)}
        files |= {
            each: parent.bundle.root / each for each in carried if (parent.bundle.root / each).is_file()
        }
        file = (
            files["model.onnx"]
            if len(files) == 1
            else await asyncio.to_thread(_pack, files, Manifest(), folder)
        )
        return await self.upload(name, None, file, parent)


def _removed(version: Version) -> errors.NotFoundError:
    return errors.NotFoundError(f"{version.base.title} was removed while it was being exported")


def _own_files(bundle: Bundle) -> dict[str, Path]:
    files = archives.files_in(bundle.root)
    return {
        name: path
        for name, path in files.items()
        if name != MANIFEST and not any(part.endswith(SERVED_SUFFIX) for part in Path(name).parts)
    }


def _pack(files: dict[str, Path], manifest: Manifest, folder: Path) -> Path:
    (folder / MANIFEST).write_bytes(msgspec.json.encode(manifest))
    archives.pack(files | {MANIFEST: folder / MANIFEST}, folder / "archive.zip")
    return folder / "archive.zip"
