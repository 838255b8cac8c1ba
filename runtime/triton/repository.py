"""Finds the models under a PATH: a file, a folder of files, or a Triton repository. Only ever reads."""

import fcntl
import os
import re
import signal
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path

from runtime.errors import InvalidError
from runtime.models.bundle import CONFIG, inside
from runtime.triton.schema import Config

_SUFFIXES = (".onnx", ".ort")

# Differs whenever a model's files do.
Stamp = frozenset[tuple[str, int, int, int]]


def find_models(path: Path) -> Iterator[tuple[str, Path]]:
    """Each model's name, with its file or its folder."""
    if path.is_file():
        yield path.stem, path
    elif (path / CONFIG).is_file() or any(_model_file(each, "") for each in _version_folders(path).values()):
        yield path.resolve().name, path
    else:
        for entry in _entries(path):
            if entry.is_dir():
                if (entry / CONFIG).is_file() or _version_folders(entry) or _model_file(entry, ""):
                    yield entry.name, entry
            elif entry.suffix.lower() in _SUFFIXES:
                yield entry.stem, entry


def find_versions(source: Path, config: Config | None) -> dict[int, Path | None]:
    """The model file of each version that the policy selects; an ensemble's versions have none."""
    if not source.is_dir():
        return {1: source}
    folders = _version_folders(source) or {1: source}
    policy = config.version_policy if config is not None else None
    if policy is not None and policy.HasField("specific"):
        folders = {number: folders[number] for number in policy.specific.versions if number in folders}
    elif policy is not None and not policy.HasField("all"):
        folders = {
            number: folders[number] for number in sorted(folders)[-(policy.latest.num_versions or 1) :]
        }
    if not folders:
        raise InvalidError("the config's version_policy selects no version that exists")
    if config is not None and config.ensemble_scheduling.step:
        return dict.fromkeys(folders)
    filename = config.default_model_filename if config is not None else ""
    return {
        number: _model_file(folder, filename) or folder / (filename or "model.onnx")
        for number, folder in folders.items()
    }


def stamp(source: Path, extra_files: Iterable[Path] = ()) -> Stamp:
    files = [str(source), *map(str, extra_files)]
    files += [
        f"{folder}/{name}"
        for folder, _, names in os.walk(source, followlinks=True)
        for name in names
        if name[0] != "."
    ]
    found = set()
    for file in files:
        try:
            status = os.stat(file)
        except OSError:
            continue
        if stat.S_ISREG(status.st_mode):
            found.add((file, status.st_ino, status.st_size, status.st_mtime_ns))
    return frozenset(found)


def is_being_written(files: Stamp) -> bool:
    """Whether some process has one of the files open for writing, as far as the kernel will tell."""
    for file, *_ in files:
        try:
            with open(file, "rb") as opened:
                # The signal that a broken lease sends by default would end this process.
                fcntl.fcntl(opened, fcntl.F_SETSIG, signal.SIGURG)
                fcntl.fcntl(opened, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        except BlockingIOError:
            return True
        except OSError:
            continue
    return False


def _entries(folder: Path) -> list[Path]:
    try:
        return sorted(entry for entry in folder.iterdir() if not entry.name.startswith((".", "__MACOSX")))
    except OSError:
        return []


def _version_folders(folder: Path) -> dict[int, Path]:
    return {
        int(each.name): each
        for each in _entries(folder)
        if re.fullmatch("[1-9][0-9]{0,17}", each.name) and each.is_dir()
    }


def _model_file(folder: Path, filename: str) -> Path | None:
    path = inside(folder, filename or "model.onnx", "default_model_filename")
    if path.is_dir():
        path /= "model.onnx"
    if path.is_file() or filename:
        return path
    others = [each for each in _entries(folder) if each.suffix.lower() in _SUFFIXES and each.is_file()]
    return others[0] if len(others) == 1 else None
