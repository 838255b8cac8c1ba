"""The server's private working folder. It holds the copies of models, and is removed when the server ends.

The folder is in TMPDIR, where cleaners delete old files. So the files of a kept subfolder can be put back.
"""

import asyncio
import contextlib
import fcntl
import itertools
import logging
import os
import shutil
import stat
import subprocess
import tempfile
import time
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

from opserve.runtime.core import errors
from opserve.runtime.files.pins import Pin

log = logging.getLogger(__name__)

# The pause between routine checks grows with the folders to check, which keeps their cost small.
_PAUSE_SECONDS_PER_FOLDER = 0.0005
_PREFIX, _MARKER = "opserve-", "in-use"


class Scratch:
    def __init__(self) -> None:
        self.root = Path(tempfile.mkdtemp(prefix=_PREFIX))
        # How often files were found to be gone.
        self.losses = 0
        # The kept folders that lack files which could not be put back yet, each with the time of the loss.
        self.damaged: dict[Path, float] = {}
        self._numbers = itertools.count()
        self._kept: dict[Path, dict[Path, Pin]] = {}
        self._unremoved: set[Path] = set()
        self._turn = asyncio.Lock()
        self._check_due = 0.0
        # If the marker is gone, a cleaner may also have emptied the folders that are still being filled.
        self._marker = self.root / _MARKER
        self._lock = self._mark()
        self._first_intact = 0
        # The janitor removes the folder when its input closes, which even a SIGKILL of this process causes.
        self._janitor = subprocess.Popen(
            ["/bin/sh", "-c", 'trap "" TERM HUP INT; read _; rm -rf -- "$0"', self.root],
            stdin=subprocess.PIPE,
            process_group=0,
        )

    def new_folder(self) -> Path:
        self._mend_root()
        folder = self.root / str(next(self._numbers))
        folder.mkdir()
        return folder

    @contextlib.asynccontextmanager
    async def temporary(self) -> AsyncIterator[Path]:
        """Yields a new folder, and removes it afterwards unless `keep` was called for it."""
        folder = self.new_folder()
        try:
            yield folder
        except Exception:
            self.check_intact(folder)
            raise
        finally:
            if folder not in self._kept:
                await self.remove(folder)

    async def remove(self, *folders: Path) -> None:
        """Removes folders that `new_folder` made. A cancellation does not stop this."""
        await asyncio.shield(asyncio.gather(*map(self._remove, folders)))

    def check_intact(self, folder: Path) -> None:
        """Raises if a cleaner has been through the working folder since `folder` was made."""
        if int(folder.name) < self._first_intact or not os.path.exists(self._marker):
            raise lost_files()

    async def keep(self, folder: Path) -> None:
        """From now until `remove`, the files that `folder` holds are put back whenever they are deleted."""
        try:
            pins = await asyncio.to_thread(lambda: {path: Pin(path) for path in _files_in(folder)})
        except FileNotFoundError:
            raise lost_files() from None
        self.check_intact(folder)
        self._kept[folder] = pins

    async def restore(self, *folders: Path) -> None:
        """Puts back the deleted files of these kept folders, or raises why it cannot."""
        if not folders:
            return
        async with self._turn:
            kept = {folder: self._kept[folder] for folder in folders if folder in self._kept}
            incomplete = await asyncio.to_thread(_incomplete, kept)
            self.losses += bool(incomplete)
            for folder in kept.keys() - incomplete:
                self.damaged.pop(folder, None)
            failure = None
            for folder in incomplete:
                try:
                    self._mend_root()
                    await asyncio.to_thread(_rewrite, kept[folder])
                except Exception as error:
                    self.damaged.setdefault(folder, time.monotonic())
                    failure = failure or error
                else:
                    self.damaged.pop(folder, None)
        if failure:
            cause = failure.strerror if isinstance(failure, OSError) else failure
            raise errors.ShortageError(f"deleted working files cannot be put back yet: {cause}")
        if incomplete:
            log.warning("files in %s were deleted, and have been put back", self.root)

    async def mend(self) -> None:
        """Restores every kept folder, unless that was done a moment ago."""
        with contextlib.suppress(OSError, errors.ShortageError):  # `restore` records the damaged folders.
            self._mend_root()
        if time.monotonic() >= self._check_due:
            await self.restore(*self._kept)
            self._check_due = time.monotonic() + _PAUSE_SECONDS_PER_FOLDER * len(self._kept)

    async def tidy(self) -> None:
        """Retries failed removals and restores deleted files. The supervisor calls this every second."""
        for folder in list(self._unremoved):
            await self._remove(folder)
        await self.mend()

    def close(self) -> None:
        # The line ends the janitor's read even while a fork of this process holds the pipe.
        self._janitor.communicate(b"\n")
        os.close(self._lock)
        shutil.rmtree(self.root, ignore_errors=True)  # In case someone has killed the janitor.

    def _mend_root(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._check_private()
            self._marker.stat()
            return
        self.losses += 1
        self._first_intact, self._check_due = next(self._numbers), 0.0
        self.root.mkdir(0o700, parents=True, exist_ok=True)
        self._check_private()
        stale, self._lock = self._lock, self._mark()
        os.close(stale)

    def _mark(self) -> int:
        """Makes the marker, locked from the moment that it has its name. Returns the lock's descriptor."""
        descriptor, path = tempfile.mkstemp(dir=self.root)
        with contextlib.suppress(OSError):  # On a file system without locks, no other server can lock it.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        os.replace(path, self._marker)
        return descriptor

    def _check_private(self) -> None:
        """Raises unless the folder is ours. Once it has been deleted, any user can make one of its name."""
        status = self.root.lstat()
        if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid():
            raise errors.ShortageError("the server's working folder was replaced by something else")

    async def _remove(self, folder: Path) -> None:
        """Removing takes a thread and descriptors. Without them, `tidy` tries again."""
        if self._kept.pop(folder, None) is not None:
            async with self._turn:  # A restore that is under way may still be writing there.
                self.damaged.pop(folder, None)
        with contextlib.suppress(RuntimeError):
            await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)
        (self._unremoved.add if os.path.exists(folder) else self._unremoved.discard)(folder)


def remove_abandoned() -> None:
    """Removes the folders of servers that were killed along with their janitors, as in a container."""
    for marker in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*/{_MARKER}"):
        with contextlib.suppress(OSError):
            if marker.parent.lstat().st_uid == os.geteuid():
                with marker.open("r+b") as file:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(marker.parent)


def lost_files() -> errors.ShortageError:
    return errors.ShortageError("the server's working files were deleted meanwhile; try again")


def _files_in(folder: Path) -> Iterator[Path]:
    for path in folder.iterdir():
        yield from _files_in(path) if path.is_dir() else [path]


def _incomplete(kept: dict[Path, dict[Path, Pin]]) -> list[Path]:
    return [folder for folder, pins in kept.items() if not all(map(os.path.exists, pins))]


def _rewrite(pins: dict[Path, Pin]) -> None:
    for path, pin in pins.items():
        if not os.path.exists(path):
            pins[path] = pin.rewrite()
