"""Models served from PATHs or sent through Triton's load route: reloaded when they change, never stored."""

import asyncio
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from runtime import errors, scratch
from runtime.background import Background
from runtime.ipc.frames import restore
from runtime.ipc.sandbox import Sandbox
from runtime.models.bundle import CONFIG, LABELS, Bundle, inside
from runtime.models.catalog import unknown
from runtime.models.library import Library
from runtime.models.loading import LOAD_SECONDS, Loader
from runtime.models.model import REFORMAT
from runtime.models.registry import Registry
from runtime.triton import config as triton
from runtime.triton import repository, schema

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Source:
    path: Path
    # From a load request, in place of the folder's own.
    config: Path | None = None
    # The private folder of a load request's files and config.
    sent: Path | None = None
    external_data: set[Path] = field(default_factory=set)
    loaded_stamp: repository.Stamp | None = None
    previous_stamp: repository.Stamp | None = None
    is_busy: bool = False

    def stamp(self) -> repository.Stamp:
        return repository.stamp(self.path, list(self.external_data))


class Folders:
    def __init__(
        self,
        paths: Sequence[Path],
        registry: Registry,
        loader: Loader,
        library: Library,
        sandbox: Sandbox,
        work: scratch.Scratch,
    ) -> None:
        self._paths, self._registry, self._loader = paths, registry, loader
        self._library, self._sandbox, self._scratch = library, sandbox, work
        self._sources: dict[str, Source] = {}
        self._shadowed: set[Path] = set()
        self._background = Background()

    def __contains__(self, name: str) -> bool:
        return name in self._sources

    def claim(self) -> None:
        """Takes the names of the models present at start, before the store can."""
        found: dict[str, Path] = {}
        for path in self._paths:
            if not path.exists():
                raise errors.InvalidError(f"'{path}' does not exist")
            for name, source in repository.find_models(path):
                if not found.setdefault(name, source).samefile(source):
                    raise errors.InvalidError(
                        f"'{found[name]}' and '{source}' would both be served as '{name}'"
                    )
        self._discover(found)

    async def poll(self, at_start: bool = False) -> None:
        """Reloads what has changed and then stood still since the last poll."""
        found, stamps = await asyncio.to_thread(self._scan, dict(self._sources))
        self._discover(found)
        tasks = []
        for name, source in list(self._sources.items()):
            stamp = stamps.get(source)
            is_settled, source.previous_stamp = at_start or stamp == source.previous_stamp, stamp
            is_stale = stamp != source.loaded_stamp or self._registry.needs_retry(name)
            if stamp is None or source.is_busy or not (is_settled and is_stale):
                continue
            if stamp and (
                name in self._registry.held_back or (not at_start and repository.is_being_written(stamp))
            ):
                continue
            source.is_busy = True
            tasks.append(
                self._background.start(self._refresh(name, source, is_gone=not stamp and name not in found))
            )
        if at_start and tasks:
            await asyncio.wait(tasks)

    async def load(self, name: str, config_json: str | None, files: Mapping[str, bytes]) -> None:
        """Triton's load route: returns once the model serves, and raises why if it does not."""
        if files and config_json is None:
            raise errors.InvalidError("a load request with files also needs the 'config' parameter")
        self._discover(found := (await asyncio.to_thread(self._scan, {}))[0])
        if files and self._registry.origin(name) is None:
            self._library.check_writable(name)
        elif self._registry.origin(name) == "store":
            raise errors.ConflictError(
                f"model '{name}' was uploaded, and a stored version never changes; upload a new one"
            )
        before = self._sources.get(name)
        if not files and name not in found and not before:
            raise unknown(name)
        source = Source(found[name] if name in found else before.path if before else Path())
        if config_json is not None:
            source.sent = self._scratch.new_folder()
        elif name not in found and before:
            source = before
        try:
            if source is not before and source.sent and config_json is not None:
                await asyncio.to_thread(_receive, source, config_json, files)
            self._registry.held_back.discard(name)
            failure = await self._reload(name, source)
        except errors.OpserveError as error:
            failure = error
        kept, dropped = (before, source) if failure else (source, before)
        if kept:
            self._sources[name] = kept
        else:
            for entry in self._registry.versions(name).values():
                await self._registry.unload(entry, forget=True)
        # A config sent alone still reads the files of the request before it.
        if dropped and dropped.sent and not (kept and (kept is dropped or kept.path == dropped.sent)):
            await scratch.remove(dropped.sent)
        if failure:
            raise errors.InvalidError(f"failed to load '{name}': {failure}")

    async def stop(self) -> None:
        await self._background.stop()

    def _scan(self, sources: dict[str, Source]) -> tuple[dict[str, Path], dict[Source, repository.Stamp]]:
        found: dict[str, Path] = {}
        for path in self._paths:
            for name, source in repository.find_models(path):
                found.setdefault(name, source)
        return found, {source: source.stamp() for source in sources.values()}

    def _discover(self, found: dict[str, Path]) -> None:
        for name, path in found.items():
            if name in self._sources or path in self._shadowed:
                continue
            if self._registry.origin(name) or name == REFORMAT.name or not name.isprintable():
                log.warning("not serving %r: its name is taken or cannot be printed", str(path))
                self._shadowed.add(path)
            else:
                self._sources[name] = Source(path)
                self._registry.announce(name, 1, "path")

    async def _refresh(self, name: str, source: Source, is_gone: bool) -> None:
        try:
            if not is_gone:
                await self._reload(name, source)
                return
            async with self._registry.lock(name):
                del self._sources[name]
                self._registry.held_back.discard(name)
                for entry in self._registry.versions(name).values():
                    await self._registry.unload(entry, forget=True)
        finally:
            source.is_busy = False

    async def _reload(self, name: str, source: Source) -> errors.OpserveError | None:
        """Returns the first failure. What was serving stays unless every wanted version has loaded."""
        registry, failures = self._registry, []
        async with registry.lock(name):
            source.loaded_stamp = await asyncio.to_thread(source.stamp)
            try:
                extras, versions = await asyncio.to_thread(_read, source)
            except errors.OpserveError as error:
                return registry.fail(
                    registry.announce(name, max(registry.versions(name), default=1), "path"), error
                )
            for number in versions:
                registry.announce(name, number, "path")
            for number, entry in registry.versions(name).items():
                if number not in versions and not entry.loaded:
                    await registry.unload(entry, forget=True)
            for number in sorted(versions, reverse=True):
                try:
                    await self._load_version(
                        name, number, source, versions[number], extras, number == max(versions)
                    )
                except Exception as error:
                    failures.append(registry.fail(registry.announce(name, number, "path"), error))
            for number, entry in registry.versions(name).items():
                if number not in versions and not failures:
                    await registry.unload(entry, forget=True)
        return failures[0] if failures else None

    async def _load_version(
        self,
        name: str,
        number: int,
        source: Source,
        file: Path | None,
        extras: dict[str, Path],
        is_newest: bool,
    ) -> None:
        folder, version = self._scratch.new_folder(), None
        try:
            answer = await self._sandbox.call(
                "runtime.models.intake:collect", file, extras, folder / "files", seconds=LOAD_SECONDS
            )
            bundle, external_data = restore(answer, tuple[Bundle, list[Path]])
            source.external_data.update(external_data)
            stamp = await asyncio.to_thread(source.stamp)
            if not stamp >= (source.loaded_stamp or frozenset()):
                raise errors.UnavailableError("its files changed while they were being read")
            if repository.is_being_written(stamp - (source.loaded_stamp or frozenset())):
                raise errors.UnavailableError("its files are still being written")
            entry = self._registry.announce(name, number, "path")
            if (
                entry.loaded
                and entry.loaded.bundle.digest == bundle.digest
                and not entry.loaded.base.pipeline
            ):
                entry.is_loading, entry.failure = False, None
                return
            settings = await self._library.path_settings(name, number, bundle.digest)
            version = await self._loader.prepare(name, number, folder, bundle, settings)
            await self._loader.host(version, eager=is_newest)
            await self._registry.publish(version, "path")
        finally:
            if version is None:
                await scratch.remove(folder)
            elif version.base.key not in self._registry.by_key:
                await self._loader.discard(version)


def _read(source: Source) -> tuple[dict[str, Path], dict[int, Path | None]]:
    """The files that go with the model, by name, and the model file of each version."""
    path = source.config or source.path / CONFIG
    if not path.is_file():
        labels = source.path / LABELS
        return {LABELS: labels} if labels.is_file() else {}, repository.find_versions(source.path, None)
    config = schema.read(path)
    schema.check(config)
    extras = {
        name: inside(source.path, name, "the config's file") for name in triton.referenced_files(config)
    }
    return extras | {CONFIG: path}, repository.find_versions(source.path, config)


def _receive(source: Source, config_json: str, files: Mapping[str, bytes]) -> None:
    assert source.sent is not None
    for name, content in files.items():
        target = inside(source.sent, name, "the file")
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(content)
        except (NotADirectoryError, IsADirectoryError, FileExistsError):
            raise errors.InvalidError(f"'{name}' is used for both a file and a folder") from None
    source.path = source.sent if files else source.path
    source.config = source.sent / ".config"
    schema.write(schema.from_json(config_json), source.config)
