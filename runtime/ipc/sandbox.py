"""Runs a function in a throwaway process, so that a bad file can crash or bloat nothing that serves."""

import asyncio
import contextlib
import importlib
import logging
import math
import os
import resource
import socket
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, ParamSpec, TypeVar, cast

import msgspec
import psutil

from opserve.runtime.core import errors, host
from opserve.runtime.core.background import Background
from opserve.runtime.files.scratch import Scratch, lost_files
from opserve.runtime.ipc import peer, stalls
from opserve.runtime.ipc.frames import FrameReader, frame, invoke
from opserve.runtime.ipc.process import Child, describe_exit, die_with, resolve

P = ParamSpec("P")
R = TypeVar("R")

_IDLE_SECONDS = 10
_ASLEEP_SECONDS = 15.0
_LOWEST_PRIORITY = 19
_PRELOADED = "SANDBOX_PRELOADED"


class Sandbox:
    """Each call gets a process of its own, forked from a template that has done the slow imports."""

    def __init__(
        self,
        work: Scratch,
        preloaded: str,
        concurrency: int,
        seconds: float,
        environment: Mapping[str, str] | None = None,
        is_background: bool = False,
    ) -> None:
        """The template imports the module `preloaded`. `seconds` is the time limit of each call.

        With `is_background`, calls run at the lowest priority, and their time is summed in `cpu_seconds`.
        """
        self.cpu_seconds = 0.0
        self._is_background = is_background
        self._scratch, self._seconds = work, seconds
        self._environment = {"TMPDIR": str(work.root), _PRELOADED: preloaded, **(environment or {})}
        # By function name: how long its next call may sleep. Each stall doubles that, because a slow volume
        # looks like a stall.
        self._asleep_seconds: dict[str, float] = {}
        self._slots = asyncio.Semaphore(concurrency)
        self._idle: list[tuple[Child, peer.Peer[Any], asyncio.TimerHandle]] = []
        self._background = Background()

    async def call(self, function: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Runs `function` in a new process, and returns its result.

        Raises CrashError if the process dies, DeadlineError if it passes the time limit, and UnavailableError
        for a failure that the arguments did not cause.
        """
        async with self._slots:
            with contextlib.suppress(errors.ShortageError):  # The call may not need the files that are lost.
                await self._scratch.mend()
            losses = self._scratch.losses
            try:
                return cast(R, await self._call(function, args, kwargs))
            except (errors.UnavailableError, errors.StorageFullError):
                raise
            except errors.OpserveError:
                await self._scratch.mend()
                if self._scratch.losses != losses:
                    raise lost_files() from None
                raise

    async def prepare(self) -> None:
        """Starts a template process now, so that the first call need not wait for the imports."""
        self._keep(*await self._take())

    async def stop(self) -> None:
        while self._idle:
            child, _, expiry = self._idle.pop()
            expiry.cancel()
            await child.end()
        await self._background.stop()

    async def _call(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name, seconds = f"{function.__module__}:{function.__name__}", self._seconds
        child, template = await self._take()
        limits = stalls.Limits(self._asleep_seconds.pop(name, _ASLEEP_SECONDS), math.inf)
        before = _cpu_seconds(child.pid) if self._is_background else 0.0
        answer = template.call_by_name(name, function, args, kwargs)
        try:
            async with asyncio.timeout(seconds):
                return await stalls.answer_of(answer, lambda: _with_forks(child.pid), limits)
        except TimeoutError:
            raise errors.DeadlineError(f"the engine did not finish within {seconds:g} s") from None
        except stalls.StallError as error:
            self._asleep_seconds[name] = 2 * limits.asleep_seconds
            raise errors.UnavailableError(f"the process that reads the model {error}; try again") from None
        finally:
            if self._is_background:
                self.cpu_seconds += max(0.0, _cpu_seconds(child.pid) - before)
            # A template that stalled or ran out of descriptors or threads is not used again.
            if answer.cancelled() or isinstance(answer.exception(), errors.UnavailableError):
                self._background.start(child.end())
            else:
                self._keep(child, template)

    async def _take(self) -> tuple[Child, peer.Peer[Any]]:
        while self._idle:
            child, template, expiry = self._idle.pop()
            expiry.cancel()
            if not (template.closed.is_set() or stalls.is_stopped(child.pid)):
                return child, template
            await child.end()
        child = Child(f"{__name__}:serve", "sandbox", environment=self._environment)
        if self._is_background:
            os.setpriority(os.PRIO_PROCESS, child.pid, _LOWEST_PRIORITY)
        return child, await child.connect()

    def _keep(self, child: Child, template: peer.Peer[Any]) -> None:
        def expire() -> None:
            self._idle = [idle for idle in self._idle if idle[0] is not child]
            self._background.start(child.end())

        self._idle.append((child, template, asyncio.get_running_loop().call_later(_IDLE_SECONDS, expire)))


def _with_forks(pid: int) -> Iterator[int]:
    yield pid
    with contextlib.suppress(psutil.Error):
        yield from (each.pid for each in psutil.Process(pid).children())


def _cpu_seconds(pid: int) -> float:
    """The processor time of a template and its forks, whether they have ended or not."""
    try:
        return sum(sum(psutil.Process(each).cpu_times()[:4]) for each in _with_forks(pid))
    except psutil.Error:
        return 0.0


def serve(connection: socket.socket) -> None:
    """The template's main loop."""
    logging.basicConfig(level=logging.ERROR)
    importlib.import_module(os.environ[_PRELOADED])
    reader = FrameReader()
    while chunk := connection.recv(1 << 20):
        for payload in reader.feed(chunk):
            call = msgspec.msgpack.decode(payload, type=peer.PeerCall)
            try:
                answer = _answer_in_fork(call)
            except (OSError, RuntimeError) as error:
                answer = frame(peer.failure(call, error))
            connection.sendall(answer)


def _answer_in_fork(call: peer.PeerCall) -> bytes | bytearray:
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
        _check_threads()
        return frame(peer.failure(call, errors.CrashError(f"the engine crashed with {describe_exit(code)}")))
    return answer


def _check_threads() -> None:
    """Raises if threads have run out. The engine aborts then, and the model must not get the blame."""
    done = threading.Event()
    threads = [threading.Thread(target=done.wait) for _ in range(host.cpu_count() + 1)]
    try:
        for thread in threads:
            thread.start()
    finally:
        done.set()
        for thread in filter(threading.Thread.is_alive, threads):
            thread.join()


def _answer(call: peer.PeerCall) -> bytearray:
    try:
        limit = host.memory_bytes()
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
        with contextlib.suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")
        return frame(peer.PeerAnswer(call.id, invoke(resolve(call.method), call.arguments, call.keywords)))
    except Exception as error:
        return frame(peer.failure(call, errors.as_load_failure(error)))
