"""Finds the models under a PATH: a file, a folder of files, or a Triton repository. It never writes.

A served folder is looked through every second, so this module keeps to `os`: pathlib costs several times as
much, and raises for a folder that it may not enter, such as a volume's lost+found.
A shortage, such as of descriptors, is always raised: taking it for a missing file would unload a model.
"""

import fcntl
import os
import re
import signal
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from stat import S_ISREG
from typing import NamedTuple

from opserve.runtime.core.bundle import CONFIG, LABELS, inside
from opserve.runtime.core.errors import InvalidError, is_shortage
from opserve.runtime.files import hub
from opserve.runtime.triton import checksums, schema
from opserve.runtime.triton import config as triton

_SUFFIXES = (".onnx", ".ort")
_USUAL_NAME = "model.onnx"
# Where Hugging Face repositories keep their exports.
_EXPORTS = "onnx"
_VERSION = re.compile("0|[1-9][0-9]{0,17}")


class FileStamp(NamedTuple):
    """Identifies one state of a file. A version folder's stamp has only the path."""

    path: str
    inode: int = 0
    size: int = 0
    modified_ns: int = 0
    # Unlike the time of modification, no copying tool can preserve the time of change.
    changed_ns: int = 0


# A model's stamp changes whenever one of its files does.
Stamp = frozenset[FileStamp]


@dataclass(frozen=True)
class Contents:
    """The versions and files to serve for one model."""

    # The model file of each version that the policy selects; an ensemble's versions have none.
    versions: dict[int, Path | None]
    # The files that go with every version, by their names in its bundle.
    extras: dict[str, Path]
    config: schema.Config | None = None
    # The MD5 that the config demands of a file.
    checksums: dict[Path, str] = field(default_factory=dict)

    @property
    def files(self) -> list[Path]:
        return [*filter(None, self.versions.values()), *self.extras.values(), *self.checksums]

    @property
    def steps(self) -> list[str]:
        return [each.model_name for each in self.config.ensemble_scheduling.step] if self.config else []


def find_models(path: Path) -> Iterator[tuple[str, str]]:
    """Yields each model's name, with its file or its folder."""
    if os.path.isfile(path):
        yield path.stem, str(path)
    elif _is_one_model(path):
        yield os.path.basename(os.path.abspath(path)), str(path)
    else:
        for entry in _entries(path):
            if os.path.isdir(entry):
                is_marked = any(_marks_a_model(each.name) for each in _entries(entry))
                if is_marked or _export(Path(entry)) or _is_hub_export(Path(entry)):
                    yield entry.name, entry.path
            elif is_model_name(entry.name):
                yield os.path.splitext(entry.name)[0], entry.path


def _is_one_model(folder: Path) -> bool:
    return (
        os.path.isfile(folder / CONFIG)
        or any(map(_model_file, _version_folders(folder).values()))
        or _is_hub_export(folder)
    )


def _is_hub_export(folder: Path) -> bool:
    return hub.is_hub_folder(folder) and (_has_models(folder) or _has_models(folder / _EXPORTS))


def _has_models(folder: Path) -> bool:
    return any(is_model_name(each.name) for each in _entries(folder))


def read(source: Path, other_config: Path | None = None, kept: Collection[int] = ()) -> Contents:
    """The versions in `kept` are served even where the config's version policy would leave them out."""
    if not os.path.isdir(source):
        return _read_single(source, other_config)
    assets = {f"{hub.COPIED_ASSETS}/{name}": file for name, file in hub.assets_in(source).items()}
    folders = _version_folders(source) or {1: _unversioned_folder(source)}
    path = other_config or source / CONFIG
    if not os.path.lexists(path):
        extras = {LABELS: source / LABELS} if os.path.isfile(source / LABELS) else {}
        return Contents({number: _served_file(folders[number], "") for number in folders}, extras | assets)
    schema.check(config := schema.read(path))
    extras = {name: inside(source, name, "the config's file") for name in triton.referenced_files(config)}
    is_ensemble = bool(config.ensemble_scheduling.step)
    versions = {
        number: None if is_ensemble else _served_file(folders[number], config.default_model_filename)
        for number in sorted({*_selected(sorted(folders), config.version_policy), *(folders.keys() & kept)})
    }
    return Contents(versions, extras | assets | {CONFIG: path}, config, checksums.expected(config, source))


def _read_single(file: Path, config_path: Path | None) -> Contents:
    """A model that is one file has a config only if a load request has brought one."""
    if config_path is None:
        return Contents({1: file}, {})
    schema.check(config := schema.read(config_path))
    versions: dict[int, Path | None] = dict.fromkeys(_selected([1], config.version_policy), file)
    return Contents(versions, {CONFIG: config_path}, config, checksums.expected(config, file.parent))


def stamp(source: Path, known_files: Iterable[Path] = ()) -> Stamp:
    """Stamps the files that `read` looks at, and `known_files`. Other files, such as logs, are ignored."""
    found, files = set(), {str(source), *map(str, known_files)}
    for entry in _entries(source):
        if is_version_name(entry.name):
            found.add(FileStamp(entry.path))
            files.update(each.path for each in _entries(entry))
        elif entry.name == _EXPORTS:
            files.update(each.path for each in _entries(entry) if is_model_name(each.name))
        elif entry.name == hub.MODEL_CONFIG:
            files.update(map(str, hub.assets_in(source).values()))
        elif entry.name == LABELS or _marks_a_model(entry.name):
            files.add(entry.path)
    return frozenset(found.union(filter(None, map(file_stamp, files))))


def file_stamp(file: str) -> FileStamp | None:
    """Returns None if the path is missing or is not a regular file."""
    try:
        status = os.stat(file)
    except (OSError, ValueError) as error:
        if is_shortage(error):
            raise
        return None
    if not S_ISREG(status.st_mode):
        return None
    return FileStamp(file, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def is_being_written(files: Stamp) -> bool:
    """Whether some process has one of the files open for writing, as far as the kernel will tell."""
    for file in files:
        try:
            with open(file.path, "rb") as opened:
                # The signal that a broken lease sends by default would end this process.
                fcntl.fcntl(opened, fcntl.F_SETSIG, signal.SIGURG)
                fcntl.fcntl(opened, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        except BlockingIOError:
            return True
        except OSError as error:
            if is_shortage(error):
                raise
    return False


def _selected(numbers: list[int], policy: schema.Config) -> list[int]:
    if policy.HasField("all"):
        return numbers
    if not policy.HasField("specific"):
        return numbers[-(policy.latest.num_versions or 1) :]
    if chosen := [number for number in numbers if number in policy.specific.versions]:
        return chosen
    raise InvalidError(f"the config's version_policy selects none of the versions {numbers[:32]}")


def is_model_name(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES)


def is_version_name(name: str) -> bool:
    return bool(_VERSION.fullmatch(name))


def _marks_a_model(name: str) -> bool:
    return name == CONFIG or is_model_name(name) or is_version_name(name)


def _entries(folder: os.PathLike[str]) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            shown = [entry for entry in entries if not entry.name.startswith((".", "__MACOSX"))]
    except OSError as error:
        if is_shortage(error):
            raise
        return []
    return sorted(shown, key=lambda entry: entry.name)


def _version_folders(folder: Path) -> dict[int, Path]:
    return {
        int(each.name): Path(each)
        for each in _entries(folder)
        if is_version_name(each.name) and os.path.isdir(each)
    }


def _model_file(folder: Path) -> Path | None:
    """Returns the model file with the usual name, or else the only model file."""
    names = [each.name for each in _entries(folder) if is_model_name(each.name)]
    if _USUAL_NAME in names:
        return folder / _USUAL_NAME
    names = [name for name in names if name.lower() == _USUAL_NAME] or names
    return folder / names[0] if len(names) == 1 else None


def _export(folder: Path) -> Path | None:
    return _model_file(folder / _EXPORTS)


def _unversioned_folder(source: Path) -> Path:
    """Returns the folder that holds the file of a model without version folders."""
    if usual := hub.usual_model(source):
        return usual.parent
    is_below = not _has_models(source) and (_export(source) or _is_hub_export(source))
    return source / _EXPORTS if is_below else source


def _served_file(folder: Path, filename: str) -> Path:
    """Returns a version's model file. If the file is missing, only that version fails to load."""
    if filename:
        path = inside(folder, filename, "default_model_filename")
    else:
        path = _model_file(folder) or folder / _USUAL_NAME
    return path / _USUAL_NAME if os.path.isdir(path) else path
