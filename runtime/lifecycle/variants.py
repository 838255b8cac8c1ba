"""Makes a new version from another: with other weights, with steps around its graph, or quantized."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence
from pathlib import Path

from opserve.runtime.core import errors
from opserve.runtime.core.bundle import CONFIG, LABELS, OUTPUT_LABELS, Manifest, VersionSettings
from opserve.runtime.core.tasks import INHERITED
from opserve.runtime.core.tensors import Tensor
from opserve.runtime.core.variants import Adaptation, QuantizeReport
from opserve.runtime.files import archives, hub, labels
from opserve.runtime.files.scratch import Scratch
from opserve.runtime.graphs import calls
from opserve.runtime.ipc.sandbox import Sandbox
from opserve.runtime.lifecycle.exports import pack
from opserve.runtime.lifecycle.loading import Loader
from opserve.runtime.lifecycle.uploads import Uploads
from opserve.runtime.lifecycle.version import Version, as_the_model_takes
from opserve.runtime.serving.binding import Binder
from opserve.runtime.triton import config as triton


class Variants:
    """Each method writes a model file in a sandbox, and uploads that file under `name`."""

    def __init__(
        self, uploads: Uploads, loader: Loader, sandbox: Sandbox, slow_sandbox: Sandbox, scratch: Scratch
    ) -> None:
        self._uploads, self._loader, self._scratch = uploads, loader, scratch
        self._sandbox, self._slow_sandbox = sandbox, slow_sandbox

    async def replace_weights(self, parent: Version, name: str, weights: Path, promote: bool) -> Version:
        async with self._paths(parent, name) as (source, target):
            await self._sandbox.call(calls.replace_weights, source, weights, target)
            return await self._upload(parent, name, target, await self._config_and_labels(parent), promote)

    async def adapt(self, parent: Version, name: str, steps: Adaptation, promote: bool) -> Version:
        binder = Binder(parent.model)
        for tensor, each in steps.inputs.items():
            each.model_layout = each.model_layout or binder.input_spec(tensor).layout
        async with self._paths(parent, name) as (source, target):
            await self._sandbox.call(calls.adapt, source, steps, target)
            # The parent's config describes other inputs and outputs, so only the labels are carried over.
            await asyncio.to_thread(labels.write_labels, parent.base.outputs, target.parent)
            # An adapted input no longer takes the pixels that the image settings would make.
            keeps_task = not (steps.inputs and parent.model.task.image)
            return await self._upload(parent, name, target, {}, promote, keeps_task)

    async def quantize(
        self, parent: Version, name: str, samples: Sequence[list[Tensor]], tolerance: float, promote: bool
    ) -> tuple[QuantizeReport, Version | None]:
        model = parent.model
        inputs = [as_the_model_takes(model, sample) for sample in samples]
        device = self._loader.devices_of(model)[0].device
        async with self._paths(parent, name) as (source, target):
            report = await self._slow_sandbox.call(calls.quantize, source, inputs, tolerance, device, target)
            if not report.accepted:
                return report, None
            return report, await self._upload(
                parent, name, target, await self._config_and_labels(parent), promote
            )

    @contextlib.asynccontextmanager
    async def _paths(self, parent: Version, name: str) -> AsyncIterator[tuple[Path, Path]]:
        """Checks that a variant may be made. Yields the file to read and a temporary file to write."""
        if not (source := (await self._loader.files_of(parent)).model):
            raise errors.InvalidError(
                f"{parent.base.title} is a pipeline; change the models of its steps instead"
            )
        try:
            self._uploads.writable(name)
        except errors.ConflictError as error:
            raise errors.ConflictError(f"{error}, with ?name=NAME") from None
        async with self._scratch.temporary() as folder:
            yield source, folder / "model.onnx"

    async def _config_and_labels(self, parent: Version) -> dict[str, Path]:
        root, names = (await self._loader.files_of(parent)).root, {LABELS, OUTPUT_LABELS}
        if parent.config is not None:
            names |= {CONFIG, *triton.referenced_files(parent.config)}
        return {name: root / name for name in names if (root / name).is_file()}

    async def _upload(
        self,
        parent: Version,
        name: str,
        model: Path,
        carried: dict[str, Path],
        promote: bool,
        keeps_task: bool = True,
    ) -> Version:
        files = archives.files_in(model.parent) | carried
        if keeps_task:
            files |= hub.assets_in((await self._loader.files_of(parent)).root)
        manifest = Manifest(
            settings=VersionSettings(task=parent.settings.task if keeps_task else {INHERITED: {}})
        )
        is_alone = len(files) == 1 and not parent.settings.task
        file = model if is_alone else await asyncio.to_thread(pack, files, manifest, model.parent)
        return await self._uploads.add(name, None, file, parent, promote=promote)
