"""A store that lasts as long as its process, for a runtime that was given none."""

import itertools
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from opserve.runtime.files.pins import Pin
from opserve.runtime.store.objects import Listed


class MemoryObjects:
    """A file is held by a pin, so storing it copies nothing and takes no memory."""

    def __init__(self) -> None:
        self._objects: dict[str, tuple[bytes | Pin, Listed]] = {}
        self._tags = itertools.count()
        self._creating = threading.Lock()

    def list(self, folder: str) -> Iterator[Listed]:
        return (listed for key, (_, listed) in self._objects.copy().items() if key.startswith(f"{folder}/"))

    def read(self, key: str) -> bytes | None:
        content, _ = self._objects.get(key, (None, None))
        return content if isinstance(content, bytes) else None

    def download(self, key: str, target: Path) -> None:
        pin, _ = self._objects.get(key, (None, None))
        if not isinstance(pin, Pin) or pin.content is None:
            raise FileNotFoundError(key)
        target.write_bytes(pin.content)

    def write(self, key: str, content: bytes | Path) -> None:
        listed = Listed(key.rpartition("/")[2], str(next(self._tags)), time.time())
        self._objects[key] = Pin(content) if isinstance(content, Path) else content, listed

    def create(self, key: str, content: bytes) -> bool:
        with self._creating:
            if is_new := key not in self._objects:
                self.write(key, content)
        return is_new

    def delete(self, key: str) -> None:
        self._objects.pop(key, None)
