"""Starts and watches one worker process, and replaces it when it dies or stalls."""

import asyncio
import contextlib
import logging
import select
import socket
import time
from collections.abc import Mapping, Sequence
from typing import Protocol

import msgspec

from opserve.runtime.core import errors
from opserve.runtime.core.build import Build
from opserve.runtime.core.calls import SupervisorCalls, WorkerCalls
from opserve.runtime.core.device import Device
from opserve.runtime.core.messages import Hosting, Opened, Status, WorkerSettings
from opserve.runtime.core.rows import RowPlan
from opserve.runtime.core.traces import RunTrace
from opserve.runtime.engines import discovery
from opserve.runtime.ipc.peer import Peer, PeerLostError
from opserve.runtime.ipc.process import Child, private_listener
from opserve.runtime.ipc.stalls import START_LIMITS, TICK_SECONDS, Limits, Silence, StallError, answer_of
from opserve.runtime.serving.quarantine import QUARANTINE_SECONDS

log = logging.getLogger(__name__)

_ASLEEP_SECONDS = 10.0
_OPEN_SECONDS = 600.0
_TURN_AWAY_SECONDS = 0.5
_WAIT_FOR_START_SECONDS = 30.0


class WorkerEvents(Protocol):
    def profiled(self, device: Device, key: int, build: Build | None, runs: list[RunTrace]) -> None: ...
    def distrusted(self, worker: WorkerSettings, key: int, build: Build, reason: str) -> None: ...
    def judged(self, key: int, plan: RowPlan) -> None: ...
    async def put_back(self, key: int) -> None:
        """Restores a model's working files, if they were deleted."""


class WorkerProcess(SupervisorCalls):
    """A worker across its restarts. It holds the listening socket, so clients can connect meanwhile."""

    def __init__(
        self,
        settings: WorkerSettings,
        events: WorkerEvents,
        hostings: dict[int, Hosting],
        environment: Mapping[str, str],
        lender: "WorkerProcess | None" = None,
    ) -> None:
        """A spare's `lender` is the main worker, whose memory budget it shares."""
        self._environment, self._lender = environment, lender
        self.settings = settings
        self.device = settings.device
        self.socket = private_listener()
        self.status = Status()
        self.restarts = 0
        # Set while a replacement refuses to start.
        self.failing_since: float | None = None
        # Set while the worker reports that it has run out of something.
        self._short_since: float | None = None
        self.child: Child | None = None
        self.peer: Peer[WorkerCalls] | None = None
        self._events = events
        self._hostings = hostings
        self._up = asyncio.Event()

    @property
    def is_up(self) -> bool:
        return self._up.is_set()

    @property
    def is_failing(self) -> bool:
        return self.failing_since is not None

    @property
    def is_out(self) -> bool:
        """Whether the worker cannot serve. An ordinary restart does not count, as it only delays requests."""
        has_closed_models = not self._hostings.keys() <= set(self.status.resident)
        return self.is_failing or (self._short_since is not None and has_closed_models)

    async def profiled(self, key: int, build: Build | None, runs: list[RunTrace]) -> None:
        self._events.profiled(self.device, key, build, runs)

    async def distrusted(self, key: int, build: Build, reason: str) -> None:
        self._events.distrusted(self.settings, key, build, reason)

    async def judged(self, key: int, plan: RowPlan) -> None:
        self._events.judged(key, plan)

    async def put_back(self, key: int) -> None:
        await self._events.put_back(key)

    async def borrow(self, keys: list[int]) -> None:
        if self._lender and (peer := self._lender.note_loan(keys)):
            with contextlib.suppress(PeerLostError):  # Its replacement starts with the loan.
                await peer.call(WorkerCalls.lend, keys)

    def note_loan(self, keys: list[int]) -> Peer[WorkerCalls] | None:
        """Remembers the loan for the next start. Returns the running worker, which must be told."""
        self.settings = msgspec.structs.replace(self.settings, lent=tuple(keys))
        return self.peer

    async def start(self, reopen: Sequence[int] = ()) -> None:
        name = self.device.name
        try:
            child = self.child = Child(
                "opserve.runtime.worker.control:main", f"worker-{name}", [self.socket], self._environment
            )
            self.peer = await child.connect(self)
            hostings = [
                msgspec.structs.replace(each, eager=key in reopen) for key, each in self._hostings.items()
            ]
            answer = self.peer.call(WorkerCalls.start, self.settings, hostings)
            self.status = await answer_of(answer, lambda: [child.pid], START_LIMITS)
        except Exception as error:
            ending, failure = await self.stop(), errors.as_load_failure(error)
            if isinstance(failure, errors.ShortageError | StallError):
                subject = "its worker " if isinstance(failure, StallError) else ""
                raise errors.ShortageError(f"device '{name}' cannot be used: {subject}{failure}") from None
            cause = f"its worker ended with {ending}" if isinstance(error, PeerLostError) else failure
            raise errors.UnavailableError(
                f"device '{name}' cannot be used: {cause}. {discovery.cure(self.device)}"
            ) from None
        self.failing_since = self._short_since = None
        self._up.set()

    async def stop(self) -> str:
        self._up.clear()
        child, self.child, self.peer = self.child, None, None
        ending = await child.end() if child else ""
        if self._lender and (peer := self._lender.note_loan([])):
            peer.notify(WorkerCalls.lend, [])
        return ending

    async def host(self, hosting: Hosting, make_room: bool) -> Opened | None:
        """Tells the worker of a model. If the worker is replaced meanwhile, the call is made once more."""
        for is_last in (False, True):
            try:
                async with asyncio.timeout(_WAIT_FOR_START_SECONDS):
                    await self._up.wait()
                assert self.peer is not None
                return await self.peer.call(WorkerCalls.host, hosting, make_room)
            except (PeerLostError, TimeoutError):
                if is_last:
                    break
                await asyncio.sleep(0.05)
        raise errors.UnavailableError(f"the worker of device '{self.device.name}' keeps stopping")

    async def keep_alive(self) -> None:
        while True:
            await self._watch(idle_limit=None)
            reopen = self.status.resident
            log.error(
                "the worker of device %s ended with %s; replacing it", self.device.name, await self.stop()
            )
            self.restarts += 1
            await self._start_until_up(reopen)

    async def start_on_demand(self) -> None:
        while True:
            await _connection_attempt(self.socket)
            await self._start_until_up(())
            self.restarts += await self._watch(idle_limit=2 * QUARANTINE_SECONDS)
            await self.stop()

    async def _start_until_up(self, reopen: Sequence[int]) -> None:
        pause = 0.5
        while True:
            try:
                return await self.start(reopen)
            except errors.UnavailableError as error:
                self.failing_since = self.failing_since or time.monotonic()
                log.error("%s", error)
                for _ in range(round(pause / _TURN_AWAY_SECONDS)):
                    await asyncio.sleep(_TURN_AWAY_SECONDS)
                    _turn_away(self.socket)
                pause = min(2 * pause, 2 if isinstance(error, errors.ShortageError) else 10)

    async def _watch(self, idle_limit: float | None) -> bool:
        """Returns once the worker has died or stalled (true), or has been idle for long enough (false)."""
        assert self.peer and self.child
        peer, pids, run_seconds = self.peer, [self.child.pid], self.settings.run_timeout_seconds
        # An accelerator's driver may sleep until the device is done.
        asleep_seconds = _ASLEEP_SECONDS + (run_seconds if self.device.is_accelerator else 0)
        # Opening a model can hold the interpreter's lock, and so silence every thread.
        limits = Limits(asleep_seconds, run_seconds + _OPEN_SECONDS)
        loop_limits = Limits(asleep_seconds, run_seconds + _ASLEEP_SECONDS)
        loop_silence = Silence(loop_limits)
        try:
            while idle_limit is None or self.status.idle_seconds < idle_limit:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(peer.closed.wait(), TICK_SECONDS)
                try:
                    self.status = await answer_of(peer.call(WorkerCalls.status), lambda: pids, limits)
                except errors.ShortageError:
                    self._short_since = self._short_since or time.monotonic()
                    if time.monotonic() - self._short_since > _ASLEEP_SECONDS:
                        raise
                    continue
                self._short_since = None
                if self.status.is_loop_late:
                    loop_silence.tick(pids)
                else:
                    loop_silence = Silence(loop_limits)
        except PeerLostError:
            pass
        except StallError as error:
            log.error("the worker of device %s %s", self.device.name, error)
        except Exception as error:
            log.error("the worker of device %s failed: %s", self.device.name, errors.as_failure(error))
        else:
            return False
        return True


def _turn_away(listener: socket.socket) -> None:
    """Closes the connections that wait for a worker. Their requests go to another device, or end in a 503."""
    waiting = select.poll()
    waiting.register(listener, select.POLLIN)
    with contextlib.suppress(OSError), contextlib.ExitStack() as accepted:
        while waiting.poll(0):
            accepted.enter_context(listener.accept()[0])


async def _connection_attempt(listener: socket.socket) -> None:
    loop, arrived = asyncio.get_running_loop(), asyncio.Event()
    descriptor = listener.fileno()
    loop.add_reader(descriptor, arrived.set)
    try:
        await arrived.wait()
    finally:
        loop.remove_reader(descriptor)
