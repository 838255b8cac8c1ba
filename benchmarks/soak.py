"""Mixed traffic, swaps, worker kills, bad requests and overload, with every answer checked.

`python -m benchmarks.soak --minutes 10`; docs/security.md describes the method.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import os
import random
import signal
import statistics
import sys
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt
import psutil
import uvloop

from benchmarks import processes
from tests import models
from tests.harness import request

QUEUE_ROWS = 256
OVERLOAD = 5
CYCLE_SECONDS = 15
ANSWER_SECONDS = 60
MAX_OUTSTANDING = 2000
# Only this device's worker is killed, so that a restart cannot hide a leak in the other.
VICTIM = "cpu:1"
GROWTH_ALLOWED = 1.1
FAILURES = ("wrong", "unanswered", "innocent 500")

Array = npt.NDArray[Any]


@dataclass(frozen=True)
class Case:
    model: str
    body: bytes
    # Output `y` by the version that answered, or the statuses that a bad request may get.
    expected: Callable[[int], Array] | tuple[int, ...]


def encoded(inputs: dict[str, Array], **more: Any) -> bytes:
    return json.dumps(request(inputs, **more)).encode()


def checked_by_engine(name: str, model: Any, requests: list[dict[str, Array]]) -> list[Case]:
    """The reference is onnxruntime in this process, given each request alone."""
    return [
        Case(name, encoded(inputs), lambda _, y=outputs["y"]: y)
        for inputs, outputs in zip(requests, models.reference(model, requests), strict=True)
    ]


class Soak:
    def __init__(self, server: processes.Server) -> None:
        self.server, self.port = server, int(server.url.rpartition(":")[2])
        self.counts: Counter[str] = Counter()
        self.memory: list[dict[str, int]] = []
        self.capacity = self.deadline = 0.0
        self._random = random.Random(0)
        self._idle: list[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = []

    async def run(self, seconds: float) -> None:
        good, bad, heavy, crash = await self._prepare()
        self.capacity = await self._capacity(heavy)
        self.deadline = time.monotonic() + seconds
        await asyncio.gather(
            *(self._repeat(0.005, lambda: self._try(self._random.choice(good))) for _ in range(12)),
            self._repeat(0.02, lambda: self._try(self._random.choice(bad))),
            self._repeat(0.1, lambda: self._abandon(self._random.choice(heavy))),
            self._repeat(2, self._swap),
            self._repeat(11, self._kill),
            self._repeat(17, lambda: self._try(crash())),
            self._repeat(CYCLE_SECONDS * 2 / 3, lambda: self._overload(heavy)),
            self._repeat(1, self._weigh),
        )
        self.counts["restarts"] = sum(each["restarts"] for each in await self._devices())

    async def _prepare(self) -> tuple[list[Case], list[Case], list[Case], Callable[[], Case]]:
        rng = np.random.default_rng(0)

        def rows(count: int = 0) -> Array:
            return rng.standard_normal((count or rng.integers(1, 5), 4)).astype(np.float32)

        def pair(a: int, b: int) -> dict[str, Array]:
            return {"a": np.int32([a]), "b": np.int32([b])}

        served = {
            "mlp": (models.mlp(), lambda: {"x": rows()}),
            "fixed": (models.mlp(rows=2), lambda: {"x": rows(2)}),
            "mixing": (
                models.parse("(float[N, 4] x) => (float[N, 4] y) { y = Softmax<axis = 0>(x) }"),
                lambda: {"x": rows()},
            ),
            "gather": (models.gather(), lambda: {"x": rng.integers(0, 10, rng.integers(1, 5))}),
            "divide": (models.divide(), lambda: pair(*rng.integers(1, 1000, 2))),
            "heavy": (models.heavy(), lambda: {"x": rows(32)}),
        }
        cases = {}
        for name, (model, inputs) in served.items():
            await self._manage("PUT", f"/v2/models/{name}", model.SerializeToString())
            cases[name] = checked_by_engine(name, model, [inputs() for _ in range(64)])
        await self._swap()
        # Version v of this model adds v.
        cases["swapped"] = [
            Case("swapped", encoded({"x": x}), lambda version, x=x: x + np.float32(version))
            for x in (rows() for _ in range(64))
        ]
        heavy = cases.pop("heavy")
        bad = [
            Case("gather", encoded({"x": np.int64([1, 999])}), (400,)),
            Case("mlp", encoded({"x": np.zeros((1, 5), np.float32)}), (400,)),
            Case("mlp", encoded({"z": rows()}), (400,)),
            Case("mlp", cases["mlp"][0].body[:-9], (400,)),
            Case("mlp", rng.bytes(300), (400,)),
            Case("absent", cases["mlp"][0].body, (404,)),
        ]
        ids = itertools.count()

        def crash() -> Case:
            inputs = {"a": np.int32([-(2**31), next(ids)]), "b": np.int32([-1, 1])}
            return Case("divide", encoded(inputs, parameters={"device": VICTIM}), (400, 500))

        return list(itertools.chain(*cases.values())), bad, heavy, crash

    async def _capacity(self, heavy: list[Case]) -> float:
        """Requests a second of the heavy model, with the queues busy but never full."""
        began, before = time.monotonic(), self.counts["right"]
        self.deadline = began + 3
        await asyncio.gather(*(self._repeat(0, lambda case=case: self._try(case)) for case in heavy[:6]))
        return (self.counts["right"] - before) / (time.monotonic() - began)

    async def _overload(self, heavy: list[Case]) -> None:
        """Sends on a schedule, whether or not answers come."""
        began, sent = time.monotonic(), 0
        outstanding: set[asyncio.Task[None]] = set()
        while (elapsed := time.monotonic() - began) < CYCLE_SECONDS / 3:
            while sent < elapsed * OVERLOAD * self.capacity and len(outstanding) < MAX_OUTSTANDING:
                outstanding.add(task := asyncio.create_task(self._try(self._random.choice(heavy))))
                task.add_done_callback(outstanding.discard)
                sent += 1
            await asyncio.sleep(0.005)
        if outstanding:
            await asyncio.wait(outstanding)
        self.counts["overload requests"] += sent

    async def _repeat(self, pause: float, action: Callable[[], Awaitable[object]]) -> None:
        while time.monotonic() + pause < self.deadline:
            await asyncio.sleep(pause)
            await action()

    async def _try(self, case: Case) -> None:
        try:
            status, body = await self._send("POST", f"/v2/models/{case.model}/infer", case.body)
        except (OSError, EOFError) as error:
            return self._fault("unanswered", case, repr(error))
        if status == 503:
            self.counts["refused"] += 1
        elif isinstance(case.expected, tuple) and status in case.expected:
            self.counts["rejected"] += 1
        elif status == 200 and callable(case.expected) and _agrees(json.loads(body), case.expected):
            self.counts["right"] += 1
        else:
            self._fault("innocent 500" if status == 500 else "wrong", case, f"{status} {body[:300]!r}")

    def _fault(self, kind: str, case: Case, detail: str) -> None:
        self.counts[kind] += 1
        if self.counts[kind] <= 5:
            print(f"{kind}: {case.model}: {detail}", file=sys.stderr)

    async def _abandon(self, case: Case) -> None:
        """Hangs up within the body, or before the answer."""
        _, writer = await asyncio.open_connection("127.0.0.1", self.port)
        whole = _message("POST", f"/v2/models/{case.model}/infer", case.body)
        writer.write(whole[: self._random.choice([len(whole), len(whole) // 2])])
        writer.close()
        self.counts["hang-ups"] += 1

    async def _swap(self) -> None:
        self.counts["swaps"] += 1
        version = self.counts["swaps"]
        path = "/v2/models/swapped/versions"
        await self._manage("PUT", f"{path}/{version}", models.plus(version).SerializeToString())
        if version > 1:
            await self._manage("DELETE", f"{path}/{version - 1}")
        change = {"max_batch_size": self._random.choice([1, 4, 32, None])}
        await self._manage("PATCH", "/v2/models/mlp/batching", json.dumps(change).encode())

    async def _kill(self) -> None:
        (pid,) = (each["pid"] for each in await self._devices() if each["name"] == VICTIM)
        if pid in [child.pid for child in psutil.Process(self.server.pid).children(recursive=True)]:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
                self.counts["kills"] += 1

    async def _weigh(self) -> None:
        """Proportional set sizes, in which a page that several processes share counts once."""
        supervisor, sizes = psutil.Process(self.server.pid), {}
        for each in (supervisor, *supervisor.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                sizes[each.pid] = each.memory_full_info().pss
        (lasting,) = (each["pid"] for each in await self._devices() if each["name"] != VICTIM)
        self.memory.append(
            {
                "all processes": sum(sizes.values()),
                "supervisor": sizes[supervisor.pid],
                "unkilled worker": sizes.get(lasting, 0),
            }
        )

    async def _devices(self) -> Any:
        return json.loads(await self._manage("GET", "/v2/devices"))["devices"]

    async def _manage(self, method: str, path: str, body: bytes = b"") -> bytes:
        status, reply = await self._send(method, path, body)
        if status != 200:
            raise RuntimeError(f"{method} {path}: {status} {reply!r}")
        return reply

    async def _send(self, method: str, path: str, body: bytes) -> tuple[int, bytes]:
        """Bare HTTP, since a client library is too slow to overload the server from one core."""
        async with asyncio.timeout(ANSWER_SECONDS):
            if self._idle:
                reader, writer = self._idle.pop(0)
            else:
                reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
            writer.write(_message(method, path, body))
            head = (await reader.readuntil(b"\r\n\r\n")).lower()
            reply = await reader.readexactly(int(head.partition(b"content-length:")[2].split()[0]))
        self._idle.append((reader, writer))
        return int(head.split()[1]), reply


def _message(method: str, path: str, body: bytes) -> bytes:
    return (
        f"{method} {path} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {len(body)}\r\n\r\n".encode() + body
    )


def _agrees(reply: Any, expected: Callable[[int], Array]) -> bool:
    (output,), wanted = reply["outputs"], expected(int(reply["model_version"]))
    return output["shape"] == list(wanted.shape) and np.allclose(output["data"], wanted.ravel(), 1e-4, 1e-4)


def report(soak: Soak) -> bool:
    """Prints the results, and returns whether they pass."""
    print(f"{'capacity':18} {soak.capacity:9,.0f} heavy requests a second, overloaded {OVERLOAD}-fold")
    for kind in dict.fromkeys(("right", "rejected", "refused", *FAILURES, *sorted(soak.counts))):
        print(f"{kind:18} {soak.counts[kind]:9,}")
    # The first fifth is warm-up. Medians leave out the sandboxes, which come and go.
    fifth, is_flat = max(1, len(soak.memory) // 5), True
    for part in soak.memory[0]:
        early, late = (
            statistics.median(sample[part] for sample in window) / 1e6
            for window in (soak.memory[fifth : 2 * fifth] or soak.memory, soak.memory[-fifth:])
        )
        # A short run ends before the first overload has filled the buffers.
        has_grown = late > GROWTH_ALLOWED * early and fifth >= CYCLE_SECONDS
        is_flat &= not has_grown
        print(f"{part:18} {early:6.0f} MB early, {late:.0f} MB late{', GROWING' if has_grown else ''}")
    if fifth < CYCLE_SECONDS:
        print("memory is judged only in runs of 2 minutes or more")
    return is_flat and not any(soak.counts[kind] for kind in FAILURES)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    seconds = 60 * max(0.1, parser.parse_args().minutes)
    with processes.opserve("--devices", f"cpu:0,{VICTIM}", "--max-queue-rows", QUEUE_ROWS) as server:
        soak = Soak(server)
        uvloop.run(soak.run(seconds))
    sys.exit(0 if report(soak) else 1)


if __name__ == "__main__":
    main()
