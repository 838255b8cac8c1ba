"""The few operations that the store needs, on a folder. All of them block."""

import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Protocol


class Listed(NamedTuple):
    name: str
    # The tag changes whenever the content does.
    tag: str
    modified: float


class Objects(Protocol):
    """Keys are "folder/name". A write is durable when it returns, and is seen whole or not at all."""

    def list(self, folder: str) -> Iterator[Listed]: ...
    def read(self, key: str) -> bytes | None: ...
    def download(self, key: str, target: Path) -> None: ...
    def write(self, key: str, content: bytes | Path) -> None: ...
    def create(self, key: str, content: bytes) -> bool:
        """Writes only if the key does not exist, atomically across replicas. Returns whether it wrote."""

    def delete(self, key: str) -> None: ...


STAGING = "staging"


class FolderObjects:
    def __init__(self, root: Path) -> None:
        self._root = root

    def list(self, folder: str) -> Iterator[Listed]:
        try:
            entries = list(os.scandir(self._root / folder))
        except FileNotFoundError:
            return
        for entry in entries:
            try:
                stat = entry.stat()
            except FileNotFoundError:
                continue
            yield Listed(entry.name, f"{stat.st_ino}-{stat.st_mtime_ns}-{stat.st_size}", stat.st_mtime)

    def read(self, key: str) -> bytes | None:
        try:
            return (self._root / key).read_bytes()
        except FileNotFoundError:
            return None

    def download(self, key: str, target: Path) -> None:
        shutil.copyfile(self._root / key, target)

    def write(self, key: str, content: bytes | Path) -> None:
        self._place(key, content, exclusive=False)

    def create(self, key: str, content: bytes) -> bool:
        try:
            self._place(key, content, exclusive=True)
        except FileExistsError:
            return False
        return True

    def delete(self, key: str) -> None:
        (self._root / key).unlink(missing_ok=True)

    def _place(self, key: str, content: bytes | Path, exclusive: bool) -> None:
        staged, target = self._root / STAGING / secrets.token_hex(16), self._root / key
        for folder in (staged.parent, target.parent):
            _make(folder)
        try:
            if isinstance(content, Path):
                shutil.copyfile(content, staged)
            else:
                staged.write_bytes(content)
            _sync(staged)
            (os.link if exclusive else os.replace)(staged, target)
            _sync(target.parent)
        finally:
            staged.unlink(missing_ok=True)


def _make(folder: Path) -> None:
    if not folder.is_dir():
        _make(folder.parent)
        folder.mkdir(exist_ok=True)
        _sync(folder.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
