"""Memory that a burst took is kept for reuse for a while, and is then returned even by a busy server."""

import os
import platform

import msgspec
import psutil
import pytest

from opserve.runtime.core.host import KEPT_SECONDS
from opserve.runtime.core.tensors import Tensor
from opserve.runtime.ipc.arena import Arena, new_memory
from tests.runtime.serving.rig import MB, Rig, in_loop, model


class Shared:
    """Both ends of an arena."""

    def __init__(self, descriptor):
        self._descriptor = descriptor
        self.sender, self._receiver = Arena(descriptor), Arena(descriptor)

    def send(self, size_mb, byte=b"x"):
        """Returns the receiver's view, which holds the block until it is dropped."""
        [[moved]] = self.sender.share([[Tensor("x", "UINT8", (size_mb * MB,), byte * (size_mb * MB))]])
        return msgspec.msgpack.decode(msgspec.msgpack.encode(moved.data), ext_hook=self._receiver.ext_hook)

    def pass_seconds(self, count, sending_mb=0):
        for _ in range(count):
            if sending_mb:
                assert bytes(self.send(sending_mb, b"y")) == b"y" * (sending_mb * MB)
            self.sender.trim()

    @property
    def taken_mb(self):
        return round(os.fstat(self._descriptor).st_blocks * 512 / MB)


@pytest.fixture
def shared():
    with new_memory() as descriptor:
        yield Shared(descriptor)


def test_an_arena_shrinks_to_what_its_traffic_needs_and_keeps_the_board(shared):
    shared.sender.post_running([7, 8])
    burst = [shared.send(4) for _ in range(6)]
    burst.clear()
    shared.pass_seconds(KEPT_SECONDS, sending_mb=4)
    assert shared.taken_mb == 24
    shared.pass_seconds(1, sending_mb=4)
    assert shared.taken_mb == 4
    assert shared.sender.running() == (7, 8)


@pytest.mark.parametrize(("size_mb", "kept_mb"), [(8, 8), (50, 32)])
def test_an_idle_arena_keeps_room_for_one_large_request(shared, size_mb, kept_mb):
    burst = [shared.send(size_mb) for _ in range(3)]
    burst.clear()
    shared.pass_seconds(3 * KEPT_SECONDS)
    assert shared.taken_mb == kept_mb


def test_a_block_in_use_survives_the_shrinking(shared):
    burst = [shared.send(4) for _ in range(6)]
    held = burst[3]
    burst.clear()
    shared.pass_seconds(2 * KEPT_SECONDS, sending_mb=1)
    assert shared.taken_mb == 16
    assert bytes(held) == b"x" * (4 * MB)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's allocator can be trimmed")
@pytest.mark.parametrize("is_busy", [True, False], ids=["busy", "idle"])
@in_loop
async def test_an_http_process_returns_freed_memory(is_busy):
    def resident_mb():
        return psutil.Process().memory_info().rss / MB

    async with Rig() as rig:
        await rig.add(model(1))
        for _ in range(2):
            # The blocks that stay keep the allocator from shrinking its heap by itself.
            blocks = [b"x" * 50_000 for _ in range(2000)]
            blocks = blocks[::-20]
            after_burst = resident_mb()
            await rig.infer(1)
            await rig.pool.trim()
            assert resident_mb() > after_burst - 20
            for _ in range(KEPT_SECONDS if is_busy else 1):
                if is_busy:
                    await rig.infer(1)
                await rig.pool.trim()
            assert resident_mb() < after_burst - 60
