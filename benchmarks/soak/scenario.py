"""What the soak does to the server, all at once."""

import asyncio
import contextlib
import json
import os
import random
import signal
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import psutil

from benchmarks.processes import Server
from benchmarks.soak.calls import Case, Reply, Tally, UnansweredError
from benchmarks.soak.cases import EVICTED, VICTIM, Cases
from benchmarks.soak.grpc_client import Channel, Stream
from benchmarks.soak.http_client import HttpClient
from benchmarks.soak.resources import Resources
from benchmarks.soak.sequences import run_sequence
from tests import models

OVERLOAD = 5
_OVERLOAD_SECONDS = 5
_MAX_OUTSTANDING = 2000
_CHANNELS = 4

Infer = Callable[[Case], Awaitable[Reply]]
Abandon = Callable[[Case, float], Awaitable[None]]
# The pause before each turn, and what a turn does.
Activity = tuple[float, Callable[[], Awaitable[object]]]


class Soak:
    def __init__(self, server: Server) -> None:
        self.tally, self.resources = Tally(), Resources(server.pid)
        self.events: Counter[str] = Counter()
        self._server = server
        self._cases, self._http = Cases(), HttpClient(int(server.url.rpartition(":")[2]))
        self._open_before: set[tuple[str, str]] = set()
        self._version = 1

    async def run(self, seconds: float) -> None:
        for path, body in self._cases.uploads:
            if await self._manage("PUT", path, body) is None:
                raise RuntimeError(f"the server did not take {path}")
        capacity = await self._capacity()
        channels = [Channel(self._server.grpc_address) for _ in range(_CHANNELS)]
        streams = [Stream(channel) for channel in channels]
        activities = [*self._over_http(), *self._over_grpc(channels, streams), *self._disturbances(capacity)]
        await _repeat(activities, seconds)
        for stream, channel in zip(streams, channels, strict=True):
            stream.close()
            await channel.channel.close()

    def problems(self) -> list[str]:
        found = self.tally.problems() + self.resources.problems()
        for role, pids in self.resources.pids.items():
            if len(pids) > 1 and role not in (f"worker {VICTIM}", "others"):
                found.append(f"{role}: replaced {len(pids) - 1} times, though it was never killed")
        return found if self.events["evictions seen"] else [*found, "no model was seen to be evicted"]

    def _over_either(self, transport: str, infer: Infer, abandon: Abandon) -> Iterator[Activity]:
        cases = self._cases
        large = cases.large + cases.large_pipelines
        impatient = [replace(case, parameters={"timeout": 1000}, encoded={}) for case in large]

        def calls(kind: str, among: Sequence[Case], may_expire: bool = False) -> Callable[[], Awaitable[str]]:
            return partial(self._call, f"{transport} {kind}", infer, among, may_expire)

        def hang_ups(kind: str, among: Sequence[Case], seconds: float) -> Callable[[], Awaitable[None]]:
            return partial(self._abandon, f"{transport} {kind}", abandon, among, seconds)

        yield from 6 * [(0.005, calls("ordinary", cases.ordinary))]
        yield 0.05, hang_ups("ordinary", cases.ordinary + cases.heavy, 0.005)
        yield 0.05, calls("bad requests", cases.bad)
        yield from 2 * [(0.01, calls("pipelines", cases.pipelines))]
        yield 0.1, hang_ups("pipelines", cases.pipelines, 0.005)
        yield from 2 * [(0.1, partial(run_sequence, self.tally, f"{transport} sequences", infer, abandon))]
        yield 0.3, calls("evicted models", cases.evicted)
        yield 0.5, hang_ups("evicted models", cases.evicted, 0.03)
        yield 0.5, calls("large payloads", large)
        yield 0.3, calls("large payloads", impatient, may_expire=True)
        yield 0.2, hang_ups("large payloads", large, 0.1)

    def _over_http(self) -> Iterator[Activity]:
        http, cases = self._http, self._cases
        yield from self._over_either("HTTP", http.infer, http.abandon)
        yield 0.1, partial(self._call, "HTTP bad requests", http.infer, cases.malformed)
        cut_short = partial(http.abandon, share_sent=0.5)
        yield 0.5, partial(self._abandon, "HTTP large payloads", cut_short, cases.large, 0.1)

    def _over_grpc(self, channels: list[Channel], streams: list[Stream]) -> Iterator[Activity]:
        """Each call takes any of the channels, so that every channel sees every kind of call."""
        cases = self._cases

        def infer(case: Case, deadline_seconds: float | None = None) -> Awaitable[Reply]:
            return random.choice(channels).infer(case, deadline_seconds)

        def abandon(case: Case, seconds: float) -> Awaitable[None]:
            return random.choice(channels).abandon(case, seconds)

        def abandon_stream(case: Case, seconds: float) -> Awaitable[None]:
            return random.choice(channels).abandon_stream([*random.sample(cases.ordinary, 8), case], seconds)

        def with_deadline(case: Case) -> Awaitable[Reply]:
            return infer(case, random.uniform(0.001, 0.05))

        yield from self._over_either("gRPC", infer, abandon)
        yield (
            0.01,
            partial(self._call, "gRPC deadlines", with_deadline, cases.ordinary + cases.pipelines, True),
        )
        yield 0.2, partial(self._call, "gRPC deadlines", with_deadline, cases.large + cases.evicted[:3], True)
        yield 0.5, partial(self._abandon, "gRPC streams", abandon_stream, cases.large + cases.heavy[:3], 0.05)
        for stream in streams:
            yield from 2 * [
                (0.01, partial(self._call, "gRPC streams", stream.infer, cases.ordinary + cases.pipelines))
            ]
            yield 0.5, partial(run_sequence, self.tally, "gRPC stream sequences", stream.infer, abandon)

    def _disturbances(self, capacity: float) -> Iterator[Activity]:
        yield 2, self._swap
        yield 11, self._kill
        yield 17, lambda: self._call("HTTP crashes", self._http.infer, [self._cases.crash()])
        # Work piles up, and its callers leave, while a long run holds a device.
        yield 7, partial(self._call, "HTTP long runs", self._http.infer, self._cases.slow)
        yield 2 * _OVERLOAD_SECONDS, partial(self._overload, OVERLOAD * capacity)
        yield 1, self._observe

    async def _call(self, kind: str, infer: Infer, among: Sequence[Case], may_expire: bool = False) -> str:
        case = random.choice(among)
        return await self.tally.check(kind, case, infer(case), may_expire)

    async def _abandon(self, kind: str, abandon: Abandon, among: Sequence[Case], seconds: float) -> None:
        await abandon(random.choice(among), random.uniform(0, seconds))
        self.tally.count(kind, "abandoned")

    async def _call_heavy(self) -> None:
        await self._call("HTTP overload", self._http.infer, self._cases.heavy)

    async def _capacity(self) -> float:
        """Requests a second of the heavy model, with the queues busy but never full."""
        began = time.monotonic()
        await _repeat(4 * [(0, self._call_heavy)], 2)
        return self.tally.counts["HTTP overload"]["right"] / (time.monotonic() - began)

    async def _overload(self, rate: float) -> None:
        """Sends on a schedule, whether or not answers come."""
        began, sent = time.monotonic(), 0
        outstanding: set[asyncio.Task[None]] = set()
        async with asyncio.TaskGroup() as group:
            while (elapsed := time.monotonic() - began) < _OVERLOAD_SECONDS:
                while sent < elapsed * rate and len(outstanding) < _MAX_OUTSTANDING:
                    outstanding.add(task := group.create_task(self._call_heavy()))
                    task.add_done_callback(outstanding.discard)
                    sent += 1
                await asyncio.sleep(0.005)
        self.events["overloads"] += 1

    async def _swap(self) -> None:
        self._version += 1
        path = "/v2/models/swapped/versions"
        if await self._manage(
            "PUT", f"{path}/{self._version}", models.plus(self._version).SerializeToString()
        ):
            await self._manage("DELETE", f"{path}/{self._version - 1}")
            self.events["swaps"] += 1
        change = {"max_batch_size": random.choice([1, 4, 32, None])}
        await self._manage("PATCH", "/v2/models/mlp/batching", json.dumps(change).encode())

    async def _kill(self) -> None:
        victims = {each["pid"] for each in await self._devices() if each["name"] == VICTIM}
        for pid in victims & {
            child.pid for child in psutil.Process(self._server.pid).children(recursive=True)
        }:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
                self.events["workers killed"] += 1

    async def _observe(self) -> None:
        if devices := await self._devices():
            await asyncio.to_thread(self.resources.sample, {each["pid"]: each["name"] for each in devices})
            lasting = [each for each in devices if each["name"] != VICTIM]
            now_open = {
                (each["name"], name) for each in lasting for name in each["models"] if name in EVICTED
            }
            self.events["evictions seen"] += len(self._open_before - now_open)
            self.events["worker restarts"] = sum(each["restarts"] for each in devices)
            self._open_before = now_open

    async def _devices(self) -> Any:
        return (await self._manage("GET", "/v2/devices") or {}).get("devices", [])

    async def _manage(self, method: str, path: str, body: bytes = b"") -> Any:
        """The reply's JSON, or None after a failure, which is counted."""
        try:
            reply = await self._http.manage(method, path, body)
        except UnansweredError as error:
            self.tally.count("HTTP management", "unanswered", f"{method} {path}: {error}")
            return None
        outcome = "right" if reply.status == 200 else "innocent failure"
        self.tally.count("HTTP management", outcome, f"{method} {path}: {reply}")
        return json.loads(reply.message) if reply.status == 200 else None


async def _repeat(activities: Sequence[Activity], seconds: float) -> None:
    deadline = time.monotonic() + seconds

    async def repeat(pause: float, action: Callable[[], Awaitable[object]]) -> None:
        while time.monotonic() + pause < deadline:
            await asyncio.sleep(pause)
            await action()

    await asyncio.gather(*(repeat(*each) for each in activities))
