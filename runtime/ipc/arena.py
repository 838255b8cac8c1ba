"""Shared memory through which large tensors cross between two processes with a single copy."""

import bisect
import mmap
import os
import struct
import weakref
from collections.abc import Sequence

import msgspec
import numpy as np

from runtime.tensors import Tensor

SHARED_FROM_BYTES = 32 << 10

# Pages are only backed once touched. Those past `_KEPT_BYTES` are given back when the arena is idle.
_ARENA_BYTES = 1 << 30
_KEPT_BYTES = 32 << 20
_BOARD_BYTES = 128 << 10
_ALIGNMENT = 64
_BLOCK = struct.Struct("<QQ")
_BOARD = struct.Struct("<qq")


def create_memory() -> int:
    """A descriptor for a new arena. It has no name, so it is gone with its last user."""
    descriptor = os.memfd_create("opserve")
    os.ftruncate(descriptor, _ARENA_BYTES)
    return descriptor


class Arena:
    """One direction of one link. The sender calls `share`; the receiver decodes with `ext_hook`.

    A byte in front of each block says whether it is in use. The receiver clears it when the last view of
    the block is dropped, so giving a block back takes no message.

    The arena begins with a board on which a worker posts the jobs that it is running. The board outlives
    a crash, and tells the other side which requests to suspect.
    """

    def __init__(self, descriptor: int) -> None:
        self._memory = mmap.mmap(descriptor, _ARENA_BYTES)
        self._bytes = np.frombuffer(self._memory, np.uint8)
        self._blocks: list[tuple[int, int]] = []
        self._touched = 0

    def share(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """The tensors with their large data moved here. What finds no room travels in the message."""
        return [self._move(each) if len(each.data) >= SHARED_FROM_BYTES else each for each in tensors]

    def ext_hook(self, code: int, reference: memoryview) -> memoryview:
        start, size = _BLOCK.unpack(reference)
        block = np.frombuffer(self._memory, np.uint8, size, start + _ALIGNMENT)
        weakref.finalize(block, self._memory.__setitem__, start, 0)
        return block.data

    def trim(self) -> None:
        """Gives back the pages that a burst touched. Only the sender may call it."""
        self._reclaim()
        end = max(_KEPT_BYTES, self._blocks[-1][1] if self._blocks else 0)
        end += -end % mmap.PAGESIZE
        if self._touched > end:
            self._memory.madvise(mmap.MADV_REMOVE, end, _ARENA_BYTES - end)
            self._touched = end

    def post_running(self, job_ids: Sequence[int]) -> None:
        struct.pack_into(f"<{len(job_ids) + 2}q", self._memory, 0, 0, len(job_ids), *job_ids)

    def post_overdue(self) -> None:
        self._memory[0] = 1

    def running(self) -> tuple[int, ...]:
        return struct.unpack_from(f"<{self.running_count()}q", self._memory, _BOARD.size)

    def running_count(self) -> int:
        return int(_BOARD.unpack_from(self._memory)[1])

    def overdue(self) -> bool:
        return bool(self._memory[0])

    def _reclaim(self) -> None:
        memory = self._memory
        self._blocks = [block for block in self._blocks if memory[block[0]]]

    def _move(self, tensor: Tensor) -> Tensor:
        size = len(tensor.data)
        needed = _ALIGNMENT + size + -size % _ALIGNMENT
        self._reclaim()
        start = _BOARD_BYTES
        for taken, end in self._blocks:
            if taken - start >= needed:
                break
            start = end
        if start + needed > _ARENA_BYTES:
            return tensor
        bisect.insort(self._blocks, (start, start + needed))
        self._touched = max(self._touched, start + needed)
        self._memory[start] = 1
        self._bytes[start + _ALIGNMENT : start + _ALIGNMENT + size] = np.frombuffer(tensor.data, np.uint8)
        return Tensor(
            tensor.name, tensor.datatype, tensor.shape, msgspec.msgpack.Ext(0, _BLOCK.pack(start, size))
        )
