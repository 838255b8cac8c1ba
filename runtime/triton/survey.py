"""Lists every model file under the PATHs, at any depth, a few folders at a time.

A PATH may also hold a data set or a virtual environment, so one step costs the same however much it holds.
"""

import itertools
import os
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path

from opserve.runtime.core.errors import is_shortage
from opserve.runtime.triton.repository import is_model_name

_SKIPPED = (".git", "__MACOSX", "lost+found")
# Opening a folder costs about as much as reading this many of its entries.
_FOLDER_COST = 5


class Survey:
    def __init__(self, paths: Sequence[Path], skipped: Path) -> None:
        # Each model file, and each folder that may not be read, with the PATH that it is under.
        self.found: dict[str, Path] = {}
        self._paths, self._skipped = paths, os.path.realpath(skipped)
        self._walk: Iterator[None] = iter(())

    def advance(self, entries: int) -> None:
        """Reads up to `entries` more entries. It blocks. Once all are read, the next call begins again."""
        if next(self._walk, True):
            self._walk = self._walk_all()
        deque(itertools.islice(self._walk, entries), maxlen=0)

    def _walk_all(self) -> Iterator[None]:
        found: dict[str, Path] = {}
        waiting = deque((str(path), os.path.realpath(path), path) for path in self._paths)
        # Links come last, so that a folder is known by its own name and not as `latest`.
        linked: deque[tuple[str, str, Path]] = deque()
        visited = {self._skipped}
        while waiting or linked:
            folder, real, root = (waiting or linked).popleft()
            if real in visited:
                continue
            visited.add(real)
            yield from itertools.repeat(None, _FOLDER_COST)
            try:
                with os.scandir(folder) as entries:
                    for entry in entries:
                        yield None
                        if entry.name in _SKIPPED or entry.name.startswith("._"):
                            continue
                        if below := _real_folder(entry, real):
                            (linked if entry.is_symlink() else waiting).append((entry.path, below, root))
                        elif is_model_name(entry.name):
                            found[entry.path] = self.found[entry.path] = root
            except PermissionError:
                found[folder] = self.found[folder] = root
            except NotADirectoryError:
                found[folder] = self.found[folder] = root.parent
            except OSError as error:
                if is_shortage(error):  # What could not be read may well still be there.
                    found |= self.found
        self.found = found


def _real_folder(entry: os.DirEntry[str], real_parent: str) -> str | None:
    """Returns the entry's real path, if it is a folder. A link that leads upwards is not followed."""
    if not entry.is_symlink():
        return f"{real_parent}/{entry.name}" if entry.is_dir() else None
    real = os.path.realpath(entry)
    return real if os.path.isdir(real) and not Path(real_parent).is_relative_to(real) else None
