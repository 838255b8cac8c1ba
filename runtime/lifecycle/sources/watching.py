"""Watches one model's files, so that no load mixes old and new ones. Every function here may block."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from opserve.runtime.core import errors
from opserve.runtime.core.bundle import CONFIG, inside
from opserve.runtime.triton import checksums, repository, schema
from opserve.runtime.triton.repository import Contents, Stamp


@dataclass(eq=False)
class WatchedModel:
    path: Path
    # The working folders that load requests have filled. The first has the config; `path` may be one of them.
    sent: tuple[Path, ...] = ()
    # The files that loads have read or looked for, external data included.
    files: frozenset[Path] = field(default_factory=frozenset)
    # The versions and config that the last load found, if it got that far.
    contents: Contents | None = None
    # The state of the files at the last load, and at the last poll.
    loaded_stamp: Stamp | None = None
    previous_stamp: Stamp | None = None
    is_busy: bool = False

    @property
    def model_files(self) -> list[str]:
        return [str(file) for file in self.contents.versions.values() if file] if self.contents else []

    @property
    def is_up_to_date(self) -> bool:
        """Whether the last load knew of every file that the last poll saw."""
        return not self.is_busy and (self.previous_stamp or frozenset()) <= (self.loaded_stamp or frozenset())

    def stamp(self) -> Stamp:
        return repository.stamp(self.path, self.files)

    def read(self, kept: Sequence[int] = ()) -> Contents:
        return repository.read(self.path, self.sent[0] / CONFIG if self.sent else None, kept)

    def begin_load(self, stamp: Stamp | None, began_ns: int, kept: Sequence[int]) -> Contents:
        """Reads the config, watches the files that it leads to, and checks their checksums."""
        self.contents, self.loaded_stamp = None, self.stamp() if stamp is None else stamp
        self.contents = contents = self.read(kept)
        self.watch(contents.files, began_ns)
        checksums.verify(contents.checksums, self.path if self.path.is_dir() else self.path.parent)
        return contents

    def watch(self, files: Sequence[Path], since_ns: int) -> None:
        """Adds files that a load has come upon; raises if any of them changed since it began."""
        self.files = self.files.union(files)
        before, now = self.loaded_stamp or frozenset(), self.stamp()
        known = {each.path for each in before}
        wanted = set(map(str, files))
        if any(
            each.path in wanted and (each.path in known or each.changed_ns >= since_ns)
            for each in now - before
        ):
            raise errors.UnavailableError("its files changed while they were being read")
        added = frozenset(each for each in now if each.path in wanted - known)
        if repository.is_being_written(added):
            raise errors.UnavailableError("its files are still being written")
        self.loaded_stamp = before | added


def receive(folder: Path, config_json: str, files: Mapping[str, bytes]) -> None:
    """Lays a load request out as a model's folder."""
    try:
        for name, content in files.items():
            target = inside(folder, name, "the file")
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(content)
        schema.write(schema.from_json(config_json), folder / CONFIG)
    except (NotADirectoryError, IsADirectoryError, FileExistsError):
        raise errors.InvalidError("the request uses one name for both a file and a folder") from None
