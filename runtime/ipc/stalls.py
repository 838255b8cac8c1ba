"""Tells a stalled process from one that is busy, or that is waiting for a core on a loaded host."""

import asyncio
import contextlib
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple, TypeVar

from opserve.runtime.core.errors import UnavailableError

T = TypeVar("T")

TICK_SECONDS = 1.0
# This is longer than a debugger or a profiler stops a process.
_STOPPED_SECONDS = 3.0
_STOPPED_STATES = {"T", "t"}
# A process that uses less of a core than this counts as asleep: only its timers and heartbeats run.
_WORKING_SHARE = 0.025
# A process that waits for a core or a disk is charged as if it used this much of a core.
_WAITING_SHARE = 0.1
_CLOCK_TICKS = os.sysconf("SC_CLK_TCK")


class StallError(UnavailableError):
    """A process has stalled. The message completes a sentence that begins with the process's name."""


class Limits(NamedTuple):
    """How long a process may sleep, and how much processor time it may use, before it must answer."""

    asleep_seconds: float
    working_seconds: float


# The limits for a starting process are generous, because its imports may come from a slow volume.
START_LIMITS = Limits(asleep_seconds=60, working_seconds=120)


class Silence:
    """Adds up how long a process is stopped, asleep or working while one answer is awaited.

    Time is counted in ticks, not by the clock, so a pause of the whole machine or of the observer is not
    blamed on the process.
    """

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._stopped = self._asleep = self._working = 0.0
        self._used: float | None = None

    def tick(self, pids: Iterable[int]) -> None:
        """Raises StallError once a limit is passed. `pids` are the processes that work on the answer."""
        try:
            states, used = _activity(pids)
        except OSError:  # Descriptors have run out, or a thread has just ended.
            states, used = {"R"}, self._used or 0.0
        spent, self._used = 0.0 if self._used is None else used - self._used, used
        if states & _STOPPED_STATES:
            self._stopped += TICK_SECONDS
        elif spent > _WORKING_SHARE * TICK_SECONDS or states & {"R", "D"}:
            self._working += min(max(spent, _WAITING_SHARE * TICK_SECONDS), TICK_SECONDS)
        else:
            self._asleep += TICK_SECONDS
        for how, seconds, limit in (
            ("was stopped", self._stopped, _STOPPED_SECONDS),
            ("slept", self._asleep, self._limits.asleep_seconds),
            ("computed", self._working, self._limits.working_seconds),
        ):
            if seconds >= limit:
                raise StallError(f"{how} for {seconds:.0f} s without answering")


async def answer_of(answer: asyncio.Future[T], pids: Callable[[], Iterable[int]], limits: Limits) -> T:
    """Waits for `answer`, or raises StallError."""
    silence = Silence(limits)
    try:
        while not (await asyncio.wait([answer], timeout=TICK_SECONDS))[0]:
            silence.tick(pids())
        return answer.result()
    finally:
        answer.cancel()


def is_stopped(pid: int) -> bool:
    with contextlib.suppress(OSError):
        return _stat(f"/proc/{pid}")[0] in _STOPPED_STATES
    return False


def _activity(pids: Iterable[int]) -> tuple[set[str], float]:
    """The states of the processes' threads, and the processor seconds that the processes have used."""
    states, ticks = set(), 0
    for pid in pids:
        ticks += sum(map(int, _stat(f"/proc/{pid}")[11:13]))
        states |= {_stat(f"/proc/{pid}/task/{thread}")[0] for thread in os.listdir(f"/proc/{pid}/task")}
    return states, ticks / _CLOCK_TICKS


def _stat(folder: str) -> list[str]:
    """The fields after the command's name; see proc_pid_stat(5)."""
    return Path(folder, "stat").read_bytes().rpartition(b")")[2].decode().split()
