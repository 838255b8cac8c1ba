"""The server's private working folder, which holds its copies of models and is gone when the server is."""

import asyncio
import contextlib
import itertools
import shutil
import subprocess
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path


class Scratch:
    def __init__(self) -> None:
        self.root = Path(tempfile.mkdtemp(prefix="opserve-"))
        self._numbers = itertools.count()
        # Its input closes however this process ends, SIGKILL included.
        self._janitor = subprocess.Popen(
            ["/bin/sh", "-c", 'trap "" TERM HUP; read _; rm -rf -- "$0"', self.root],
            stdin=subprocess.PIPE,
            process_group=0,
        )

    def new_folder(self) -> Path:
        folder = self.root / str(next(self._numbers))
        folder.mkdir()
        return folder

    @contextlib.asynccontextmanager
    async def temporary(self) -> AsyncIterator[Path]:
        folder = self.new_folder()
        try:
            yield folder
        finally:
            await remove(folder)

    def close(self) -> None:
        self._janitor.communicate()


async def remove(folder: Path) -> None:
    await asyncio.shield(asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True))
