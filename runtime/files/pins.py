"""Holds on to a file's content, so that the file can be written again after someone has deleted it."""

import ctypes
import mmap
import os
import weakref
from pathlib import Path

from opserve.runtime.core.errors import ShortageError

# Python's own mmap keeps a descriptor for each mapping.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)

# Half of what Linux allows a process by default; the allocator needs mappings too.
_MAX_MAPPINGS = 32_000
_mapped: weakref.WeakSet["Pin"] = weakref.WeakSet()


class Pin:
    """A mapping keeps a deleted file's blocks alive. It takes no descriptor, and no memory until it is read.

    Both methods block.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self.content: memoryview | None = None
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            if size <= mmap.PAGESIZE:
                self.content = memoryview(file.read())
            elif len(_mapped) < _MAX_MAPPINGS:
                address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
                if address == -1:
                    raise OSError(code := ctypes.get_errno(), os.strerror(code))
                self.content = memoryview((ctypes.c_char * size).from_address(address))
                weakref.finalize(self, _libc.munmap, address, size)
                _mapped.add(self)

    def rewrite(self) -> "Pin":
        """Puts the file back, whole or not at all. Returns the new file's pin."""
        if self.content is None:
            raise ShortageError("a working file was deleted, and the server holds no copy of it")
        self._path.parent.mkdir(parents=True, exist_ok=True)
        partial = self._path.with_name(".opserve-partial")
        try:
            partial.write_bytes(self.content)
            partial.replace(self._path)
        finally:
            partial.unlink(missing_ok=True)
        return Pin(self._path)
