"""Shared memory through which large tensors cross between two processes with a single copy."""

import array
import bisect
import contextlib
import ctypes
import mmap
import os
import struct
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence

import msgspec
import numpy as np

from opserve.runtime.core.host import KEPT_BYTES, KEPT_SECONDS
from opserve.runtime.core.tensors import Array, Tensor

SHARED_FROM_BYTES = 32 << 10
_MOVED_BYTES = 2 << 10
# Tensors of at least this size are copied by numpy, which releases the interpreter lock.
_UNLOCKED_BYTES = 256 << 10

# A page takes memory only once touched.
_ARENA_BYTES = 1 << 30
_BOARD_BYTES = 128 << 10
_ALIGNMENT = 64
_REFERENCE = struct.Struct("<QQQ")
# Indices into the board.
_OVERDUE, _COUNT, _IDS = range(3)
_MFD_CLOEXEC = 1
_libc = ctypes.CDLL(None, use_errno=True)


@contextlib.contextmanager
def new_memory() -> Iterator[int]:
    """A descriptor for a new arena. The memory has no name, so it is freed when its last user ends."""
    # Python as conda-forge builds it has no os.memfd_create.
    descriptor = _libc.memfd_create(b"opserve", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    try:
        os.ftruncate(descriptor, _ARENA_BYTES)
        yield descriptor
    finally:
        os.close(descriptor)


class Arena:
    """Shared memory for one direction of a link. The sender calls `share`, the receiver `ext_hook`.

    A byte in front of each block says whether it is in use. The receiver clears it when the last view of the
    block is dropped, so freeing a block takes no message.

    The arena begins with a board, where a worker lists the jobs that it is running. The board survives a
    crash, and tells the HTTP process which requests to suspect.
    """

    def __init__(self, descriptor: int) -> None:
        self._memory = mmap.mmap(descriptor, _ARENA_BYTES)
        self._bytes = np.frombuffer(self._memory, np.uint8)
        self._board = memoryview(self._memory)[:_BOARD_BYTES].cast("q")
        self._blocks: list[tuple[int, int]] = []
        self._touched = self._owner_start = self._last_block_bytes = 0
        # How far the blocks have reached since the last trim, and in each of the seconds before.
        self._reach = 0
        self._reaches: deque[int] = deque(maxlen=KEPT_SECONDS)
        self._owner: Callable[[], Array | None] = lambda: None

    def share(self, groups: Sequence[list[Tensor]]) -> Sequence[list[Tensor]]:
        """Moves one message's large tensors into a block, if that pays and there is room."""
        size = 0
        for group in groups:
            for each in group:
                if (length := len(each.data)) >= _MOVED_BYTES:
                    size += length + _ALIGNMENT
        start = self._allocate(size) if size >= SHARED_FROM_BYTES else None
        return groups if start is None else self._move(groups, start)

    def ext_hook(self, code: int, reference: memoryview) -> memoryview:
        start, at, length = _REFERENCE.unpack(reference)
        owner = self._owner() if start == self._owner_start else None
        if owner is None:
            # Every view keeps this array alive. The block is freed when the array is collected.
            owner = np.frombuffer(self._memory, np.uint8)
            weakref.finalize(owner, self._memory.__setitem__, start, 0)
            self._owner_start, self._owner = start, weakref.ref(owner)
        return owner.data[at : at + length]

    def trim(self) -> None:
        """Frees the pages that recent messages did not need. Only the sender calls this, once a second.

        Room for one more message like the last always stays, so that a slow caller finds its pages ready.
        """
        self._reaches.append(self._reach)
        self._touched, self._reach = max(self._touched, self._reach), 0
        self._reclaim()
        wanted = max(_BOARD_BYTES + self._last_block_bytes, *self._reaches)
        end = max(min(wanted, KEPT_BYTES), self._blocks[-1][1] if self._blocks else 0)
        end += -end % mmap.PAGESIZE
        if self._touched > end:
            self._memory.madvise(mmap.MADV_REMOVE, end, _ARENA_BYTES - end)
            self._touched = end

    def post_running(self, job_ids: Sequence[int]) -> None:
        board, count = self._board, len(job_ids)
        if count == 1:
            board[_IDS] = job_ids[0]
        elif count:
            board[_IDS : _IDS + count] = array.array("q", job_ids)
        board[_COUNT] = count

    def post_overdue(self) -> None:
        self._board[_OVERDUE] = 1

    def running(self) -> tuple[int, ...]:
        return tuple(self._board[_IDS : _IDS + self._board[_COUNT]])

    def overdue(self) -> bool:
        return bool(self._board[_OVERDUE])

    def _move(self, groups: Sequence[list[Tensor]], start: int) -> list[list[Tensor]]:
        memory, at = self._memory, start + _ALIGNMENT

        def move(tensor: Tensor) -> Tensor:
            nonlocal at
            length = len(tensor.data)
            if length < _UNLOCKED_BYTES:
                memory[at : at + length] = tensor.data
            else:
                self._bytes[at : at + length] = np.frombuffer(tensor.data, np.uint8)
            reference = msgspec.msgpack.Ext(0, _REFERENCE.pack(start, at, length))
            at += length + -length % _ALIGNMENT
            return Tensor(tensor.name, tensor.datatype, tensor.shape, reference)

        return [
            [move(each) if len(each.data) >= _MOVED_BYTES else each for each in group] for group in groups
        ]

    def _reclaim(self) -> None:
        memory = self._memory
        self._blocks = [block for block in self._blocks if memory[block[0]]]

    def _allocate(self, size: int) -> int | None:
        needed = _ALIGNMENT + size + -size % _ALIGNMENT
        self._reclaim()
        start = _BOARD_BYTES
        for taken, end in self._blocks:
            if taken - start >= needed:
                break
            start = end
        if start + needed > _ARENA_BYTES:
            return None
        bisect.insort(self._blocks, (start, start + needed))
        self._reach, self._last_block_bytes = max(self._reach, start + needed), needed
        self._memory[start] = 1
        return start
