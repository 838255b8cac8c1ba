"""A worker process's entry point, and the thread on which it takes orders from the supervisor."""

import asyncio
import logging
import os
import queue
import socket
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

import psutil

from opserve.runtime.core import host
from opserve.runtime.core.background import Background
from opserve.runtime.core.calls import SupervisorCalls, WorkerCalls
from opserve.runtime.core.messages import Hosting, Opened, Status, Usage, WorkerSettings
from opserve.runtime.core.tensors import StoredTensor
from opserve.runtime.engines import gauges
from opserve.runtime.engines.probe import Probe
from opserve.runtime.ipc.peer import Peer
from opserve.runtime.worker.hosted import Hosted
from opserve.runtime.worker.supervisor import SupervisorClient
from opserve.runtime.worker.worker import Worker

T = TypeVar("T")

_WATCH_SECONDS = 0.25
_SHRINK_AFTER_IDLE_SECONDS = 2.0


def main(connection: socket.socket, listener: socket.socket) -> None:
    logging.basicConfig(level=logging.WARNING, format="worker: %(message)s")
    started: queue.SimpleQueue[Worker] = queue.SimpleQueue()
    control = WorkerControl(listener, started)
    threading.Thread(
        target=asyncio.run, args=[control.listen(connection)], name="control", daemon=True
    ).start()
    worker = started.get()
    host.settle()
    try:
        worker.serve()
    except BaseException:
        logging.exception("the worker's loop failed")
    os._exit(1)  # Other threads may be inside the engine, and would hold up an orderly exit.


class WorkerControl(WorkerCalls):
    """Runs on a thread of its own, so that it answers while the device is busy."""

    def __init__(self, listener: socket.socket, started: queue.SimpleQueue[Worker]) -> None:
        self._listener = listener
        self._started = started
        self._background = Background()
        self._tidying = False
        self._shrunk_at = 0.0
        self._process = psutil.Process()

    async def listen(self, connection: socket.socket) -> None:
        self._supervisor: Peer[SupervisorCalls] = await Peer.over(connection, self)
        await self._supervisor.closed.wait()
        os._exit(0)

    async def start(self, settings: WorkerSettings, hostings: list[Hosting]) -> Status:
        self._device = device = settings.device
        if device.cores:
            for thread in os.listdir("/proc/self/task"):
                os.sched_setaffinity(int(thread), device.cores)
        if device.is_accelerator:
            # The device idles for as long as its thread waits for the interpreter's lock.
            sys.setswitchinterval(0.0002)
        self._probe = Probe(device, settings.memory_limit_bytes)
        self._worker = Worker(settings, self._listener, SupervisorClient(self._supervisor))
        for hosting in hostings:
            self._worker.host(hosting, make_room=False)
        self._started.put(self._worker)
        self._background.every(_WATCH_SECONDS, self._watch)
        return await self.status()

    async def host(self, hosting: Hosting, make_room: bool) -> Opened | None:
        loading = await self._on_loop(lambda: self._worker.host(hosting, make_room))
        return await asyncio.wrap_future(loading) if loading else None

    async def drop(self, key: int) -> None:
        await self._on_loop(lambda: self._worker.drop(key))

    async def lend(self, keys: list[int]) -> None:
        await asyncio.wrap_future(await self._on_loop(lambda: self._worker.residency.lend(keys)))

    async def samples(self, key: int) -> list[list[StoredTensor]]:
        hosted = self._worker.residency.models.get(key)
        return hosted.samples.requests() if hosted else []

    async def status(self) -> Status:
        worker = self._worker
        is_loop_late = self._tidying and not worker.runner.is_running
        if not self._tidying:
            self._tidying = True
            worker.runner.post(self._tidy)
        # A negative key is that of an original, which is open beside its tuned build.
        models = {key: hosted for key, hosted in list(worker.residency.models.items()) if key > 0}
        return Status(
            self._probe.provider,
            [key for key, hosted in models.items() if hosted.engine],
            time.monotonic() - worker.active_at,
            *gauges.read(self._device),
            is_loop_late=is_loop_late,
            cores_used=self._process.cpu_percent() / 100,
            usage={key: _usage(hosted) for key, hosted in models.items() if hosted.samples or hosted.checks},
        )

    async def _watch(self) -> None:
        running = self._worker.running_models()
        engines = filter(None, (each.engine for each in running))
        self._worker.runner.watch(max((each.extra_seconds for each in engines), default=0.0))
        for hosted in running:
            if (engine := hosted.engine) and engine.abandon_runaway_window():
                hosted.sampled_at = time.monotonic()

    def _tidy(self) -> None:
        self._tidying = False
        worker = self._worker
        worker.tidy()
        if self._shrunk_at < worker.active_at < time.monotonic() - _SHRINK_AFTER_IDLE_SECONDS:
            self._shrunk_at = time.monotonic()
            worker.residency.shrink_arenas()
            worker.runner.perform(self._probe.shrink_arena)

    async def _on_loop(self, function: Callable[[], T]) -> T:
        future: Future[T] = Future()
        self._worker.runner.post(lambda: future.set_result(function()))
        return await asyncio.wrap_future(future)


def _usage(hosted: Hosted) -> Usage:
    samples, pooled = hosted.samples, (checks := hosted.checks) and checks.pooled
    live_error = pooled.error if pooled and pooled.answers else None
    idle_seconds = time.monotonic() - hosted.used_at
    return Usage(len(samples), samples.engine_seconds, samples.batch_rows, idle_seconds, live_error)
