"""Models served from PATHs or sent through Triton's load route: reloaded when they change, never stored."""

import asyncio
import contextlib
import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from opserve.runtime.core import errors, names
from opserve.runtime.core.background import Background
from opserve.runtime.core.bundle import CONFIG
from opserve.runtime.core.model import REFORMAT
from opserve.runtime.files import scratch
from opserve.runtime.graphs import calls
from opserve.runtime.ipc.sandbox import Sandbox
from opserve.runtime.lifecycle.library import Library
from opserve.runtime.lifecycle.loading import Loader, Version
from opserve.runtime.lifecycle.registry import Entry, Registry
from opserve.runtime.lifecycle.syncing import StoreSync
from opserve.runtime.lifecycle.unserved import Unserved
from opserve.runtime.serving.catalog import unknown
from opserve.runtime.triton import repository
from opserve.runtime.triton.repository import Contents, Stamp
from opserve.runtime.triton.source import Source, receive

# By model name, every file or folder that lays claim to it.
Found = dict[str, list[str]]


class Folders:
    def __init__(
        self,
        paths: Sequence[Path],
        registry: Registry,
        loader: Loader,
        library: Library,
        store_sync: StoreSync,
        sandbox: Sandbox,
        work: scratch.Scratch,
    ) -> None:
        self._paths, self._registry, self._loader = [path.absolute() for path in paths], registry, loader
        self._library, self._store_sync, self._sandbox, self._scratch = library, store_sync, sandbox, work
        self._sources: dict[str, Source] = {}
        self.unserved = Unserved(self._paths, work.root)
        self._background = Background()

    def __contains__(self, name: str) -> bool:
        return name in self._sources

    def claim(self) -> None:
        """Takes the names of the models present at start, before the store can."""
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
        self._discover(self._find())

    async def poll(self, at_start: bool = False) -> None:
        """Reloads what has changed and then stood still since the last poll."""
        if not (self._paths or self._sources):
            return
        await asyncio.to_thread(self.unserved.look, at_start)
        self._discover(found := await asyncio.to_thread(self._find))
        sources = dict(self._sources)
        stamps = await asyncio.to_thread(lambda: [source.stamp() for source in sources.values()])
        tasks = []
        for (name, source), stamp in zip(sources.items(), stamps, strict=True):
            is_settled, source.previous_stamp = at_start or stamp == source.previous_stamp, stamp
            is_gone = name not in found and source.path not in source.private
            is_stale = stamp != source.loaded_stamp or self._registry.needs_retry(name)
            is_due = is_gone or (is_stale and name not in self._registry.held_back)
            if is_due and is_settled and not source.is_busy:
                source.is_busy = True
                tasks.append(self._background.start(self._refresh(name, source, stamp, is_gone, at_start)))
        if at_start and tasks:
            await asyncio.wait(tasks)
        await asyncio.to_thread(self.unserved.explain, found, dict(self._sources))

    async def load(self, name: str, config_json: str | None, files: Mapping[str, bytes]) -> None:
        """Triton's load route: returns once the model serves, and raises why if it does not."""
        if files and config_json is None:
            raise errors.InvalidError("a load request with files also needs the 'config' parameter")
        self._discover(found := await asyncio.to_thread(self._find))
        await self._load(self._library.spelled(name), config_json, files, found, set())

    async def stop(self) -> None:
        await self._background.stop()

    def _find(self) -> Found:
        """It blocks. Spellings of one name count as the one that serves, or else as the first."""
        found: Found = {}
        spellings = {names.composed(name): name for name in tuple(self._sources)}
        for path in self._paths:
            for name, place in repository.find_models(path):
                found.setdefault(spellings.setdefault(names.composed(name), name), []).append(place)
        return found

    def _discover(self, found: Found) -> None:
        for name, places in found.items():
            source = self._sources.get(name)
            if source is None and names.is_printable(name) and name != REFORMAT.name:
                taken = self._library.spelled(name)
                if not (self._registry.origin(taken) or self._registry.lock(taken).locked()):
                    source = self._sources[name] = Source(Path(places[0]))
                    self._registry.announce(name, 1, "path")
            elif source and source.private:
                continue
            elif source and str(source.path) not in places:  # A file has become a folder, say.
                source = self._sources[name] = Source(Path(places[0]))

    async def _refresh(self, name: str, source: Source, stamp: Stamp, is_gone: bool, at_start: bool) -> None:
        try:
            async with self._registry.lock(name):
                if self._sources.get(name) is not source:
                    return
                if is_gone:
                    # A volume that has dropped out for a moment takes no model with it.
                    if await asyncio.to_thread(os.access, source.path.parent, os.R_OK):
                        await self._forget(name)
                elif name not in self._registry.held_back and (
                    at_start or not await asyncio.to_thread(repository.is_being_written, stamp)
                ):
                    await self._reload(name, source, stamp)
        finally:
            source.is_busy = False

    async def _forget(self, name: str) -> None:
        source = self._sources.pop(name, None)
        self._registry.held_back.discard(name)
        # Oldest first, so that callers of the newest never fall back to an older one on the way.
        for _, entry in sorted(self._registry.versions(name).items()):
            await self._registry.unload(entry, forget=True)
        for folder in source.private if source else ():
            await scratch.remove(folder)

    async def _load(
        self, name: str, config_json: str | None, files: Mapping[str, bytes], found: Found, seen: set[str]
    ) -> None:
        sent = None if config_json is None else self._scratch.new_folder()
        unused = {sent} if sent else set()
        try:
            if sent and config_json is not None:
                await asyncio.to_thread(receive, sent, config_json, files)
                await self._scratch.keep(sent)
            await self._load_steps(self._requested(name, sent, files, found), found, seen | {name})
            async with self._registry.lock(name):
                before, source = self._sources.get(name), self._requested(name, sent, files, found)
                earlier = {number: each.failure for number, each in self._registry.versions(name).items()}
                await self._scratch.restore(*source.private)
                stamp = await asyncio.to_thread(source.stamp)
                failure = await self._reload(name, source, stamp, all_or_none=bool(sent))
                if not (failure and source.private):
                    self._registry.held_back.discard(name)
                    self._sources[name] = source
                    unused = {*(before.private if before else ())} - {*source.private}
                else:
                    await self._restore(name, earlier)
        finally:
            for folder in unused:
                await scratch.remove(folder)
        if failure:
            kind = "InvalidError" if isinstance(failure, errors.NotFoundError) else errors.pack(failure)[0]
            raise errors.unpack((kind, f"failed to load '{name}': {failure}"))

    async def _restore(self, name: str, failures: dict[int, errors.OpserveError | None]) -> None:
        """What a request brought has failed, which is no fault of the model that was there."""
        for number, failure in failures.items():
            entry = self._registry.announce(name, number, "path")
            entry.is_loading, entry.failure = False, failure
        for number, entry in self._registry.versions(name).items():
            if number not in failures:
                await self._registry.unload(entry, forget=True)

    def _requested(self, name: str, sent: Path | None, files: Mapping[str, bytes], found: Found) -> Source:
        """The files that a load request brings, or else the folder's, or else those sent before."""
        if self._registry.origin(name) == "store":
            raise errors.ConflictError(
                f"model '{name}' was uploaded, and a stored version never changes; upload a new one"
            )
        before = self._sources.get(name)
        private = (sent,) if sent else ()
        if sent and files:
            if self._registry.origin(name) is None:
                self._library.check_writable(name)
            return Source(sent, private)
        if before is None:
            raise unknown(name)
        if name in found and (sent or before.private):
            return Source(Path(found[name][0]), private)
        if sent and before.path in before.private:
            return Source(before.path, (sent, before.path))
        return Source(before.path, private) if sent else before

    async def _load_steps(self, source: Source, found: Found, seen: set[str]) -> None:
        """As in Triton, loading an ensemble loads the models that it needs."""
        steps: list[str] = []
        with contextlib.suppress(errors.OpserveError):  # The load itself reports it.
            steps = (await asyncio.to_thread(source.read)).steps
        for step in map(self._library.spelled, steps):
            if step not in seen and not any(each.loaded for each in self._registry.versions(step).values()):
                seen.add(step)
                if step in self._sources:
                    await self._load(step, None, {}, found, seen)
                else:
                    await self._store_sync.reload(step)

    async def _reload(
        self, name: str, source: Source, stamp: Stamp, all_or_none: bool = False
    ) -> errors.OpserveError | None:
        """Returns the first failure. No version goes out of service unless every wanted one has loaded."""
        registry, began_ns = self._registry, time.time_ns()
        try:
            await self._scratch.restore(*source.private)
            contents = await asyncio.to_thread(source.begin_load, stamp, began_ns)
            _check_not_emptied(source, contents, registry.versions(name))
        except Exception as error:
            newest = max(registry.versions(name), default=1)
            return registry.fail(registry.announce(name, newest, "path"), error)
        entries = [registry.announce(name, number, "path") for number in sorted(contents.versions)[::-1]]
        unwanted = [entry for _, entry in sorted(registry.versions(name).items()) if entry not in entries]
        for entry in unwanted:
            if not entry.loaded:
                await registry.unload(entry, forget=True)
        failures, waiting = [], []
        for entry in entries:
            try:
                version = await self._prepare(entry, source, contents, began_ns)
            except Exception as error:
                failures.append(registry.fail(entry, error))
            else:
                if version and not all_or_none:
                    await registry.publish(version, "path")
                elif version:
                    waiting.append(version)
        for version in waiting:
            await (self._loader.discard(version) if failures else registry.publish(version, "path"))
        for entry in entries:
            if entry.is_loading:  # It is unchanged, or was given up along with another.
                entry.is_loading, entry.failure = False, None if entry.loaded else failures[0]
        for entry in () if failures else unwanted:
            await registry.unload(entry, forget=True)
        return failures[0] if failures else None

    async def _prepare(
        self, entry: Entry, source: Source, contents: Contents, began_ns: int
    ) -> Version | None:
        """The version, open but not published; None if it is the very one that serves."""
        folder, version = self._scratch.new_folder(), None
        file = contents.versions[entry.number]
        try:
            bundle, external_data = await self._sandbox.call(
                calls.collect, file, contents.extras, folder / "files"
            )
            await asyncio.to_thread(source.watch, [*contents.files, *external_data], began_ns)
            if file and entry.loaded and entry.loaded.bundle.digest == bundle.digest:
                await scratch.remove(folder)
                return None
            settings = await self._store_sync.path_settings(entry.name, entry.number, bundle.digest)
            version = await self._loader.prepare(entry.name, entry.number, folder, bundle, settings)
            # The successor of a model in service is opened and warmed first, even if another must make way.
            is_newest = entry.number == max(contents.versions)
            is_swap = any(each.loaded for each in self._registry.versions(entry.name).values())
            await self._loader.host(version, eager=is_newest, make_room=is_newest and is_swap)
        except BaseException:
            await (self._loader.discard(version) if version else scratch.remove(folder))
            raise
        return version


def _check_not_emptied(source: Source, contents: Contents, entries: dict[int, Entry]) -> None:
    """An empty config is valid, but in place of a full one it is a copy that has only just begun."""
    if contents.config is None or contents.config.ListFields() or source.private:
        return
    if any(
        each.loaded and each.loaded.config and each.loaded.config.ListFields() for each in entries.values()
    ):
        raise errors.InvalidError(f"{CONFIG} has become empty; remove it to serve the model without one")
