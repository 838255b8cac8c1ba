"""Runs a function in a throwaway process, so that a bad file can crash or bloat nothing that serves."""

import asyncio
import contextlib
import importlib
import logging
import os
import resource
import socket
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from runtime import errors, host
from runtime.background import Background
from runtime.ipc import peer
from runtime.ipc.frames import FrameReader, frame, invoke
from runtime.ipc.process import Child, describe_exit, die_with, resolve

_IDLE_SECONDS = 10
_PRELOADED = "runtime.models.inspection"


class Sandbox:
    """Each call gets a process of its own, forked from a template that has done the slow imports."""

    def __init__(self, environment: Mapping[str, str], concurrency: int) -> None:
        self._environment = environment
        self._slots = asyncio.Semaphore(concurrency)
        self._idle: list[tuple[Child, peer.Peer, asyncio.TimerHandle]] = []
        self._background = Background()

    async def call(self, function: str, *arguments: Any, seconds: float) -> Any:
        """`function` is "module:name". Raises CrashError if its process dies, DeadlineError if it is slow."""
        async with self._slots:
            child, template = await self._take()
            answered = False
            try:
                async with asyncio.timeout(seconds):
                    answer = template.call(function, *arguments)
                    await asyncio.wait([answer])
                answered = True
                return answer.result()
            except TimeoutError:
                raise errors.DeadlineError(f"the engine did not finish within {seconds:g} s") from None
            finally:
                if answered and not template.closed.is_set():
                    self._keep(child, template)
                else:
                    answer.cancel()
                    self._background.start(child.end())

    async def prepare(self) -> None:
        """Starts a template ahead of need."""
        self._keep(*await self._take())

    async def stop(self) -> None:
        while self._idle:
            child, _, expiry = self._idle.pop()
            expiry.cancel()
            await child.end()
        await self._background.stop()

    async def _take(self) -> tuple[Child, peer.Peer]:
        while self._idle:
            child, template, expiry = self._idle.pop()
            expiry.cancel()
            if not template.closed.is_set():
                return child, template
            await child.end()
        child = Child(f"{__name__}:serve", "sandbox", environment=self._environment)
        return child, await child.connect()

    def _keep(self, child: Child, template: peer.Peer) -> None:
        def expire() -> None:
            self._idle = [idle for idle in self._idle if idle[0] is not child]
            self._background.start(child.end())

        self._idle.append((child, template, asyncio.get_running_loop().call_later(_IDLE_SECONDS, expire)))


def serve(connection: socket.socket) -> None:
    """The template's main loop."""
    logging.basicConfig(level=logging.ERROR)
    importlib.import_module(_PRELOADED)
    reader = FrameReader()
    while chunk := connection.recv(1 << 20):
        for payload in reader.feed(chunk):
            connection.sendall(_answer_in_fork(msgspec.msgpack.decode(payload, type=peer.Call)))


def _answer_in_fork(call: peer.Call) -> bytes | bytearray:
    template = os.getpid()
    ours, theirs = os.pipe()
    if not (pid := os.fork()):
        try:
            die_with(template)
            with open(theirs, "wb") as pipe:
                pipe.write(_answer(call))
        finally:
            os._exit(0)
    os.close(theirs)
    with open(ours, "rb") as pipe:
        answer = pipe.read()
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    if code or not answer:
        return frame(peer.failure(call, errors.CrashError(f"the engine crashed with {describe_exit(code)}")))
    return answer


def _answer(call: peer.Call) -> bytearray:
    try:
        limit = host.memory_bytes()
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
        with contextlib.suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")
        return frame(peer.Answer(call.id, invoke(resolve(call.method), call.arguments)))
    except Exception as error:
        return frame(peer.failure(call, error))
