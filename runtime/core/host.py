"""The cores and memory that this process may really use: affinity and cgroup limits apply."""

import ctypes
import gc
import math
import os
from collections.abc import Iterator
from pathlib import Path

from opserve.runtime.core.errors import is_shortage

_CGROUPS = Path("/sys/fs/cgroup")
_libc = ctypes.CDLL(None)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
# Fresh pages are slow to get, so freed memory is kept for reuse, up to this much in one place.
KEPT_BYTES = 32 << 20
# A busy process returns kept memory after this long. Otherwise it would stay as large as its worst burst.
KEPT_SECONDS = 10


def cores() -> list[int]:
    return sorted(os.sched_getaffinity(0))


def cpu_count(root: Path = _CGROUPS) -> int:
    """How many threads can run at once without being throttled."""
    quotas = [words for words in _limits(root, "", "cpu.max") if words[0] != "max"]
    quotas += [
        [*quota, *period]
        for quota, period in zip(
            _limits(root, "cpu", "cpu.cfs_quota_us"), _limits(root, "cpu", "cpu.cfs_period_us"), strict=False
        )
        if quota != ["-1"]
    ]
    return max(1, min([len(cores()), *(math.floor(int(quota) / int(period)) for quota, period in quotas)]))


def memory_bytes(root: Path = _CGROUPS) -> int:
    limits = [*_limits(root, "", "memory.max"), *_limits(root, "memory", "memory.limit_in_bytes")]
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical, *(int(words[0]) for words in limits if words[0] != "max")])


def collect_seldom() -> None:
    """Makes garbage collection rare, since imports and requests make few cycles. Call it before imports."""
    gc.set_threshold(20_000)


def settle() -> None:
    """Tunes memory for serving. Call it once, when start-up is over."""
    gc.freeze()
    release_freed_memory()
    keep_freed_memory(KEPT_BYTES)


def keep_freed_memory(size_bytes: int = (1 << 31) - 1) -> None:
    """Makes the allocator reuse freed blocks up to this size."""
    if tune := getattr(_libc, "mallopt", None):
        tune(_M_MMAP_THRESHOLD, size_bytes)
        tune(_M_TRIM_THRESHOLD, size_bytes)


def release_freed_memory() -> None:
    """Hands the allocator's free pages back to the system, where the C library can."""
    if trim := getattr(_libc, "malloc_trim", None):
        trim(0)


def _limits(root: Path, controller: str, file: str) -> Iterator[list[str]]:
    """Yields the words of `file` for this process's cgroup and each parent.

    An empty `controller` selects cgroup version 2.
    """
    for line in _text_of(Path("/proc/self/cgroup")).splitlines():
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            for group in (own, *own.parents):
                if words := _text_of(root / controller / group / file).split():
                    yield words


def _text_of(path: Path) -> str:
    """The file's text, or "" if it is unreadable. A shortage is raised, so it is not taken for "no limit"."""
    try:
        return path.read_text()
    except OSError as error:
        if is_shortage(error):
            raise
        return ""
