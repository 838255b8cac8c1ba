"""A real pool, executor and worker loop in one process, around engines that are fakes."""

import asyncio
import contextlib
import functools
import sys
import threading
import time
from concurrent.futures import Future
from types import SimpleNamespace

import numpy as np
import uvloop

from opserve.runtime.core.build import Build
from opserve.runtime.core.device import Device
from opserve.runtime.core.errors import InvalidError
from opserve.runtime.core.messages import Hosting, WorkerSettings
from opserve.runtime.core.model import Model
from opserve.runtime.core.request import Options
from opserve.runtime.core.rows import RowPlan
from opserve.runtime.core.tensors import Tensor, TensorSpec
from opserve.runtime.engines.failures import DeviceFullError
from opserve.runtime.engines.ort import OrtEngine
from opserve.runtime.ipc.process import address_of, private_listener
from opserve.runtime.serving.executor import Executor
from opserve.runtime.serving.pool import Endpoint, Pool, PoolSettings
from opserve.runtime.worker.worker import Worker

MB = 1 << 20
ROWS = RowPlan(True, "", {"x": 0, "s": 0}, {"y": 0})


def model(key, **more):
    """Its fake session answers y = x + s, where `s` is optional, and refuses a negative x."""
    x, y = (TensorSpec(name, "FP32", (-1, -1)) for name in "xy")
    inputs = x, TensorSpec("s", "FP32", (-1, -1), optional=True)
    fields = {"inputs": inputs, "outputs": (y,), "rows": ROWS, "confirmed": True, **more}
    return Model(key=key, name=f"m{key}", version=1, **fields)


def build(adds=0, size_mb=10):
    """Its fake session adds a number to every answer, which shows the build that ran."""
    return Build("fake.onnx", size_mb * MB, options={"adds": str(adds)})


def x_of(value=1, rows=1, width=1):
    return [Tensor.of("x", np.full((rows, width), value, np.float32))]


async def until(check):
    async with asyncio.timeout(30):
        while not check():
            await asyncio.sleep(0.002)


class Card:
    """The fake sessions' device. Its gates hold up loads or runs while they are cleared."""

    def __init__(self):
        self.sessions, self.opened, self.peak = [], [], 0
        self.may_open, self.may_run, self.is_running = threading.Event(), threading.Event(), False
        self.may_open.set()
        self.may_run.set()
        # How many models fit, and how many may be open during a run.
        self.places = self.places_in_run = 10**6
        self.run_seconds = 0
        # What the builds that fail to open would add.
        self.broken = set()
        self.before_opening = lambda profile: None

    def open_keys(self):
        return sorted(each.key for each in self.sessions)

    def open(self, key, adds, threads, profile):
        self.opened.append(key)
        self.may_open.wait()
        self.before_opening(profile)
        if adds in self.broken:
            raise InvalidError("the model cannot be loaded")
        if len(self.sessions) >= self.places:
            raise DeviceFullError("the device's memory is full")
        run = functools.partial(self.run, adds)
        session = SimpleNamespace(key=key, threads=threads, is_profiled=profile, run=run, placement=list)

        def traces(*_):
            session.is_profiled = False
            return []

        session.traces = traces
        self.sessions.append(session)
        self.peak = max(self.peak, len(self.sessions))
        return session

    def run(self, adds, feeds, *_):
        self.is_running = True
        self.may_run.wait()
        time.sleep(self.run_seconds)
        self.is_running = False
        if len(self.sessions) > self.places_in_run:
            raise DeviceFullError("the device's memory is full")
        if (feeds["x"] < 0).any():
            raise InvalidError("x is negative")
        return {"y": feeds["x"] + feeds.get("s", 0) + adds}


class LocalWorker:
    def __init__(self, card, device, budget_mb, profile_seconds, is_spare, supervisor):
        class FakeEngine(OrtEngine):
            def open(self, hosting, device, profile):
                return card.open(
                    hosting.model.key, int(hosting.build.options["adds"]), device.threads, profile
                )

            def close(self):
                card.sessions[:] = [each for each in card.sessions if each is not self._session]
                super().close()

        self.listener = private_listener()
        settings = WorkerSettings(device, 60, 1 << 30, budget_mb * MB, profile_seconds, is_spare)
        self.worker = Worker(settings, self.listener, supervisor)
        self.residency = self.worker.residency
        self.residency.loader.factory = FakeEngine
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def _serve(self):
        with contextlib.suppress(SystemExit):
            self.worker.serve()

    def post(self, function, *arguments):
        """Calls `function` on the worker's loop."""
        future = Future()
        self.worker.runner.post(lambda: future.set_result(function(*arguments)))
        return future

    async def do(self, function, *arguments):
        return await asyncio.wrap_future(self.post(function, *arguments))

    async def host(self, model, build, eager=True):
        if load := await self.do(self.worker.host, Hosting(model=model, build=build, eager=eager), True):
            await asyncio.wrap_future(load)

    async def tidy(self):
        await self.do(self.worker.tidy)

    def stop(self):
        self.worker.runner.post(sys.exit)
        self._thread.join(30)
        self.listener.close()


class Rig:
    def __init__(self, max_rows=1000, max_bytes=1 << 30, budget_mb=10**5, profile_seconds=0, **device):
        self.card, self.put_back, self.stepped = Card(), [], []
        supervisor = SimpleNamespace(
            profiled=lambda *_: None,
            judged=lambda *_: None,
            borrow=lambda keys: self.main.post(self.main.residency.lend, keys).result(),
            put_back=lambda key: self.main.post(self.put_back.append, key),
        )
        arguments = self.card, Device(**device), budget_mb
        self.main = LocalWorker(*arguments, profile_seconds, False, supervisor)
        self.spare = LocalWorker(*arguments, 0, True, supervisor)
        endpoint = Endpoint("cpu", address_of(self.main.listener), address_of(self.spare.listener))
        self.pool = Pool(PoolSettings((endpoint,), max_rows, max_bytes, 60), lambda *_: None)
        self.executor = Executor(self.pool, self._note_step)

    def _note_step(self, subject, rows, result):
        self.stepped.append((subject.key, rows, isinstance(result, Exception)))

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        self.card.may_open.set()
        self.card.may_run.set()
        self.pool.close()
        self.main.stop()
        self.spare.stop()

    async def add(self, *models, eager=True, size_mb=10):
        for each in models:
            self.executor.publish(each)
            if not each.pipeline:
                await self.spare.host(each, build(size_mb=size_mb), eager=False)
                await self.main.host(each, build(size_mb=size_mb), eager)

    def send(self, key, inputs=None, **options):
        """Submits at once. Returns the work, and a future of its answer or error."""
        result = asyncio.get_running_loop().create_future()
        binder = self.executor.catalog.find(f"m{key}")
        work, _ = self.executor.submit(
            binder, False, inputs or x_of(), ("y",), Options(**options), result.set_result
        )
        return work, result

    async def infer(self, key, inputs=None, **options):
        return await value_of(self.send(key, inputs, **options)[1])

    async def occupy(self, key, **options):
        """Starts a run that lasts until `card.may_run` is set."""
        self.card.may_run.clear()
        sent = self.send(key, **options)
        await until(lambda: self.card.is_running)
        return sent


async def value_of(result):
    """The first number of an answer, or the error."""
    answer = await asyncio.wait_for(result, 30)
    return answer if isinstance(answer, Exception) else answer.outputs[0].array().flat[0]


def in_loop(test):
    """Lets pytest run a coroutine function, on the event loop that the server uses."""

    @functools.wraps(test)
    def run(*arguments, **named):
        uvloop.run(test(*arguments, **named))

    return run
