"""Models from PATHs and from Triton's load route. They reload when their files change, and are not stored."""

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from opserve.runtime.core import errors, names
from opserve.runtime.core.background import Background
from opserve.runtime.core.bundle import CONFIG, Bundle
from opserve.runtime.core.conversions import CONVERSIONS
from opserve.runtime.files import hub
from opserve.runtime.files.scratch import Scratch
from opserve.runtime.lifecycle.loading import Loader
from opserve.runtime.lifecycle.registry import Registry
from opserve.runtime.lifecycle.sources.store import StoreSource
from opserve.runtime.lifecycle.sources.unserved import Notice, Unserved
from opserve.runtime.lifecycle.sources.watching import WatchedModel, receive
from opserve.runtime.lifecycle.version import Draft, Version
from opserve.runtime.serving.catalog import unknown
from opserve.runtime.triton import repository
from opserve.runtime.triton.repository import Contents, Stamp

log = logging.getLogger(__name__)

# By model name, every file or folder that would be served under that name.
Places = dict[str, list[str]]


class FolderSource:
    def __init__(
        self,
        paths: Sequence[Path],
        registry: Registry,
        loader: Loader,
        store_source: StoreSource,
        scratch: Scratch,
    ) -> None:
        self._paths, self._registry, self._loader = [path.absolute() for path in paths], registry, loader
        self._store_source, self._scratch = store_source, scratch
        self._watched: dict[str, WatchedModel] = {}
        self._unserved = Unserved(self._paths, scratch.root)
        self._background = Background()

    def __contains__(self, name: str) -> bool:
        return name in self._watched

    def unserved(self) -> list[Notice]:
        return sorted(self._unserved.notices.values())

    def claim(self) -> None:
        """Takes the names of the models that are present at start, before the store can."""
        taken: dict[str, str] = {}
        for path in self._paths:
            if not os.path.exists(path):
                raise errors.InvalidError(f"'{path}' does not exist")
            own = {names.composed(name): place for name, place in repository.find_models(path)}
            for name in own.keys() & taken.keys():
                if os.path.realpath(own[name]) != os.path.realpath(taken[name]):
                    raise errors.InvalidError(
                        f"'{taken[name]}' and '{own[name]}' would both be served as '{name}'"
                    )
            taken |= own
        self._watch(self._find())

    async def poll(self, at_start: bool = False) -> None:
        """Reloads each model whose files have changed and then stood still since the last poll."""
        if not (self._paths or self._watched):
            return
        await asyncio.to_thread(self._unserved.look, at_start)
        self._watch(places := await asyncio.to_thread(self._find))
        watched = dict(self._watched)
        stamps = await asyncio.to_thread(lambda: [model.stamp() for model in watched.values()])
        tasks = []
        for (name, model), stamp in zip(watched.items(), stamps, strict=True):
            is_settled, model.previous_stamp = at_start or stamp == model.previous_stamp, stamp
            is_gone = name not in places and model.path not in model.sent
            is_stale = stamp != model.loaded_stamp or self._registry.needs_retry(name)
            is_due = is_gone or (is_stale and not self._registry.is_unloaded(name))
            if is_due and is_settled and not model.is_busy:
                model.is_busy = True
                tasks.append(self._background.start(self._refresh(name, model, stamp, is_gone, at_start)))
        if at_start and tasks:
            await asyncio.wait(tasks)
        await asyncio.to_thread(self._unserved.explain, places, dict(self._watched))

    async def load(self, name: str, config_json: str | None, files: Mapping[str, bytes]) -> None:
        """Answers a load request: returns once the model serves, and raises why if it does not."""
        if files and config_json is None:
            raise errors.InvalidError("a load request with files also needs the 'config' parameter")
        self._watch(places := await asyncio.to_thread(self._find))
        # The model may have been found only now, under another spelling.
        await self._load(self._registry.spelled(name), config_json, files, places, set())

    async def stop(self) -> None:
        await self._background.stop()

    def _find(self) -> Places:
        """Blocks. All spellings of a name count as the one that serves, or else as the first one found."""
        places: Places = {}
        spellings = {names.composed(name): name for name in tuple(self._watched)}
        for path in self._paths:
            for name, place in repository.find_models(path):
                places.setdefault(spellings.setdefault(names.composed(name), name), []).append(place)
        return places

    def _watch(self, places: Places) -> None:
        """Starts to watch each new model whose name is free, and follows each model that has moved."""
        for name, found in places.items():
            model = self._watched.get(name)
            if model is None and names.is_printable(name) and name != CONVERSIONS.name:
                taken = self._registry.spelled(name)
                if not (self._registry.origin(taken) or self._registry.lock(taken).locked()):
                    self._watched[name] = WatchedModel(Path(found[0]))
                    self._registry.expect(name, 1, "path")
            elif model and not model.sent and str(model.path) not in found:
                self._watched[name] = WatchedModel(Path(found[0]))

    async def _refresh(
        self, name: str, model: WatchedModel, stamp: Stamp, is_gone: bool, at_start: bool
    ) -> None:
        try:
            async with self._registry.lock(name):
                if self._watched.get(name) is not model:
                    return
                if is_gone:
                    # A volume that has dropped out for a moment must not unload its models.
                    if await asyncio.to_thread(os.access, model.path.parent, os.R_OK):
                        del self._watched[name]
                        await self._registry.remove(name, self._registry.entries(name))
                        await self._scratch.remove(*model.sent)
                elif not self._registry.is_unloaded(name) and (
                    at_start or not await asyncio.to_thread(repository.is_being_written, stamp)
                ):
                    await self._reload(name, model, stamp)
        finally:
            model.is_busy = False

    async def _load(
        self, name: str, config_json: str | None, files: Mapping[str, bytes], places: Places, seen: set[str]
    ) -> None:
        sent = None if config_json is None else self._scratch.new_folder()
        unused = {sent} if sent else set()
        try:
            if sent and config_json is not None:
                await asyncio.to_thread(receive, sent, config_json, files)
                await self._scratch.keep(sent)
            await self._load_steps(self._requested(name, sent, files, places), places, seen | {name})
            async with self._registry.lock(name):
                before, model = self._watched.get(name), self._requested(name, sent, files, places)
                failure = await self._reload(name, model, is_tentative=bool(model.sent))
                if not (failure and model.sent):
                    self._registry.allow_load(name)
                    self._watched[name] = model
                    unused = {*(before.sent if before else ())} - {*model.sent}
        finally:
            await self._scratch.remove(*unused)
        if failure:
            kind = "InvalidError" if isinstance(failure, errors.NotFoundError) else errors.pack(failure)[0]
            raise errors.unpack((kind, f"failed to load '{name}': {failure}"))

    def _requested(
        self, name: str, sent: Path | None, files: Mapping[str, bytes], places: Places
    ) -> WatchedModel:
        """Picks the files that the load request brings, or else the PATH's, or else those sent before."""
        if self._registry.origin(name) == "store":
            raise errors.ConflictError(
                f"model '{name}' was uploaded, and a stored version never changes; upload a new one"
            )
        before, sent_now = self._watched.get(name), (sent,) if sent else ()
        if sent and files:
            if self._registry.origin(name) is None:
                names.check(name)
            return WatchedModel(sent, sent_now)
        if before is None:
            raise unknown(name)
        if name in places and (sent or before.sent):
            return WatchedModel(Path(places[name][0]), sent_now)
        if sent and before.path in before.sent:
            return WatchedModel(before.path, (sent, before.path))
        return WatchedModel(before.path, sent_now) if sent else before

    async def _load_steps(self, model: WatchedModel, places: Places, seen: set[str]) -> None:
        """As in Triton, loading an ensemble loads the models that it needs."""
        steps: list[str] = []
        with contextlib.suppress(errors.OpserveError):  # The ensemble's own load reports a bad config.
            steps = (await asyncio.to_thread(model.read)).steps
        for step in map(self._registry.spelled, steps):
            if step not in seen and not self._registry.serving(step):
                seen.add(step)
                if step in self._watched:
                    await self._load(step, None, {}, places, seen)
                else:
                    await self._store_source.reload(step)

    async def _reload(
        self, name: str, model: WatchedModel, stamp: Stamp | None = None, is_tentative: bool = False
    ) -> errors.OpserveError | None:
        """Returns the first failure. No version leaves service unless every wanted one has loaded.

        A tentative load takes all versions or none. If it fails, the model's entries stay as they were.
        """
        registry, began_ns, failures = self._registry, time.time_ns(), []

        def fail(number: int, error: Exception) -> errors.OpserveError:
            if not is_tentative:
                return registry.fail(name, number, "path", error)
            log.error("model '%s' failed to load: %s", name, failure := errors.as_load_failure(error))
            return failure

        try:
            await self._scratch.restore(*model.sent)
            kept = await self._store_source.pinned_versions(name)
            contents = await asyncio.to_thread(model.begin_load, stamp, began_ns, kept)
            _check_not_emptied(model, contents, registry.serving(name))
        except Exception as error:
            return fail(max(registry.entries(name), default=1), error)
        wanted = sorted(contents.versions, reverse=True)
        unwanted = [entry for entry in registry.entries(name).values() if entry.number not in wanted]
        with registry.loading(name, wanted, "path"):
            if not is_tentative:
                await registry.remove(name, [entry.number for entry in unwanted if not entry.loaded])
            for numbers in [wanted] if is_tentative else [[number] for number in wanted]:
                try:
                    await self._admit(name, numbers, model, contents, began_ns)
                except asyncio.CancelledError:
                    model.loaded_stamp = None  # The next poll loads these files again.
                    raise
                except Exception as error:
                    failures.append(fail(numbers[0], error))
        if failures:
            return failures[0]
        await registry.remove(name, [entry.number for entry in unwanted])
        return None

    async def _admit(
        self, name: str, numbers: list[int], model: WatchedModel, contents: Contents, began_ns: int
    ) -> None:
        """Copies the versions' files, and hands those that have changed to the registry."""
        serving = {version.base.version: version.bundle for version in self._registry.serving(name)}
        async with contextlib.AsyncExitStack() as folders:
            drafts = []
            for number in numbers:
                file = contents.versions[number]
                folder = await folders.enter_async_context(self._scratch.temporary())
                bundle, external_data = await self._loader.collect(file, contents.extras, folder)
                await asyncio.to_thread(model.watch, [*contents.files, *external_data], began_ns)
                is_unchanged = await asyncio.to_thread(_is_unchanged, serving.get(number), bundle)
                if not (file and is_unchanged):
                    settings = await self._store_source.path_settings(name, number, bundle.digest)
                    eager = number == max(contents.versions)
                    # The successor of a serving model is opened first, even if another must close for it.
                    make_room = eager and bool(serving)
                    drafts.append(Draft(name, number, "path", folder, bundle, settings, eager, make_room))
            await self._registry.admit(*drafts)
        for number in numbers:
            self._registry.clear_failure(name, number)


def _is_unchanged(served: Bundle | None, copied: Bundle) -> bool:
    """Blocks. The assets of a Hugging Face folder are no part of the digest, so they are compared too."""

    def assets(bundle: Bundle) -> dict[str, bytes]:
        return {name: file.read_bytes() for name, file in hub.assets_in(bundle.root).items()}

    return served is not None and served.digest == copied.digest and assets(served) == assets(copied)


def _check_not_emptied(model: WatchedModel, contents: Contents, serving: list[Version]) -> None:
    """An empty config is valid, but one that replaces a full config is a copy that has only just begun."""
    is_empty = contents.config is not None and not contents.config.ListFields()
    if is_empty and not model.sent and any(each.config and each.config.ListFields() for each in serving):
        raise errors.InvalidError(f"{CONFIG} has become empty; remove it to serve the model without one")
