import asyncio
import socket

import pytest

from opserve.runtime.ipc.peer import Peer
from tests.runtime.serving.rig import in_loop, until


class Handler:
    def __init__(self):
        self.events, self.release = [], asyncio.Event()

    async def work(self) -> int:
        self.events.append("began")
        try:
            await self.release.wait()
        except asyncio.CancelledError:
            self.events.append("cancelled")
            raise
        self.events.append("ended")
        return 7

    async def ping(self) -> None: ...


async def pair():
    (ours, theirs), handler = socket.socketpair(), Handler()
    await Peer.over(theirs, handler)
    return await Peer.over(ours), handler


@pytest.mark.parametrize("leaves", ["the caller", "its process"])
@in_loop
async def test_asked_work_is_cancelled_when_the_asker_goes(leaves):
    peer, handler = await pair()
    asking = asyncio.create_task(peer.ask(Handler.work))
    await until(lambda: handler.events)
    asking.cancel() if leaves == "the caller" else peer.close()
    await asyncio.gather(asking, return_exceptions=True)
    await until(lambda: handler.events == ["began", "cancelled"])


@in_loop
async def test_a_plain_call_is_finished_without_its_caller():
    peer, handler = await pair()
    peer.call(Handler.work).cancel()
    await peer.ask(Handler.ping)
    handler.release.set()
    await until(lambda: handler.events == ["began", "ended"])
    assert await peer.ask(Handler.work) == 7
