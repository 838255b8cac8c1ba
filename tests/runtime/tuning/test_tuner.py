"""Searches, swaps, live checks and restarts, on real workers and sandboxes."""

import asyncio
import contextlib
import itertools
import os
import time

import numpy as np
import pytest

from opserve.runtime.core.errors import InvalidError, NotFoundError
from opserve.runtime.core.request import Options
from opserve.runtime.core.tensors import Tensor
from opserve.runtime.graphs import calls
from opserve.runtime.lifecycle.tuning import search, tuner
from opserve.runtime.runtime import RuntimeSettings, Supervisor
from tests import models
from tests.runtime.tuning import candidates

SEEDS = itertools.count()


@pytest.fixture(autouse=True)
def stand_ins(monkeypatch):
    for name in ("list_candidates", "try_candidate", "make_build"):
        monkeypatch.setattr(calls, name, getattr(candidates, name))


def request(scale=1.0, k=2):
    x = scale * np.abs(models.floats(1, 4, seed=next(SEEDS)))
    return [Tensor.of("x", x), Tensor.of("k", np.int32([[k]]))]


async def until(check):
    async with asyncio.timeout(60):
        while not await check():
            await asyncio.sleep(0.02)


class Served:
    def __init__(self, supervisor, version):
        self.supervisor, self.version, self.tuner = supervisor, version, supervisor.tuner
        self.answers = 0

    async def gain(self, scale=1.0, k=2):
        """Sends a new request. Returns the answer over the right one: 1, or 1.01 from the narrower build."""
        inputs = request(scale, k)
        answer = await self.supervisor.executor.infer(self.version.base.name, None, inputs, (), Options())
        self.answers += 1
        return round(float((answer.outputs[0].array() * k / inputs[0].array()).mean()), 3)

    async def tune(self, tolerance=None, samples=4):
        if tolerance is not None:
            await self.tuner.set_tolerance(self.version, tolerance)
        await self.tuner.tune(self.version, [request() for _ in range(samples)])

    async def report(self):
        return await self.tuner.report(self.version)

    async def serving(self):
        (only,) = [each for each in (await self.report()).candidates if each.serving]
        return only

    async def reasons(self):
        return {each.name: each.reason for each in (await self.report()).candidates}

    async def is_reverted(self):
        return (await self.report()).state == "reverted"

    @contextlib.asynccontextmanager
    async def under_load(self, scale=1.0):
        """Yields the set of the gains seen. Any request that fails, fails the test."""
        gains, stop = set(), asyncio.Event()

        async def call():
            while not stop.is_set():
                gains.add(await self.gain(scale))

        callers = asyncio.gather(*(call() for _ in range(4)))
        try:
            yield gains
        finally:
            stop.set()
            await callers


def start(store=None, devices=("cpu",), **settings):
    return Supervisor(RuntimeSettings(store=store and str(store), devices=devices, **settings))


async def add(supervisor, name, folder):
    (folder / "upload.onnx").write_bytes(candidates.original().SerializeToString())
    return Served(supervisor, await supervisor.uploads.add(name, None, folder / "upload.onnx"))


def test_a_narrower_build_serves_until_traffic_drifts_or_the_tolerance_falls(tmp_path):
    async def run():
        async with start() as supervisor:
            served = await add(supervisor, "crash.unopenable.same.clip", tmp_path)
            async with served.under_load() as gains:
                await served.tune(0.02)
                assert await served.gain() == 1.01
                reasons = await served.reasons()
                assert "crashed" in reasons["crash"] and "could not be opened" in reasons["unopenable"]

                async def is_checked():
                    return (await served.serving()).live_error and served.answers > 2000

                await until(is_checked)
                assert (await served.serving()).live_error == pytest.approx(0.01, rel=0.01)
                (reading,) = supervisor.tuner.read()
                assert reading.live_error and not reading.is_reverted
            assert gains == {1.0, 1.01}

            await served.tuner.set_tolerance(served.version, 0.005)
            assert await served.gain() == 1.0 and (await served.serving()).name == "original"

            await served.tune(0.02, samples=0)
            assert "on 64 samples" in (await served.serving()).reason and await served.gain() == 1.01
            async with served.under_load(scale=100):
                await until(served.is_reverted)
            assert await served.gain(100) == 1.0 and "live traffic" in (await served.reasons())["clip"]
            assert [each.is_reverted for each in supervisor.tuner.read()] == [True]

    asyncio.run(run())


def test_a_request_that_only_the_tuned_build_fails_is_answered_by_the_original(tmp_path):
    async def run():
        async with start() as supervisor:
            served = await add(supervisor, "picky", tmp_path)
            await served.tune(samples=0)
            uneven = [Tensor.of("x", models.floats(2, 4)), Tensor.of("k", np.ones((3, 1), np.int32))]
            with pytest.raises(InvalidError):
                await supervisor.executor.infer("picky", None, uneven, (), Options())
            assert await served.gain() == 1.0 and (await served.serving()).name == "picky"
            assert await asyncio.gather(*(served.gain(k=k) for k in range(1, 41))) == [1.0] * 40
            await until(served.is_reverted)

    asyncio.run(run())


@pytest.mark.slow
def test_a_tuned_build_that_keeps_crashing_its_worker_is_withdrawn(tmp_path):
    async def run():
        async with start() as supervisor:
            served = await add(supervisor, "fatal", tmp_path)
            await served.tune()
            assert (await served.serving()).name == "fatal"

            async def survives_and_reverts():
                assert await served.gain(k=-1) == 1.0
                return await served.is_reverted()

            await until(survives_and_reverts)
            assert supervisor.devices[0].restarts >= 2

    asyncio.run(run())


@pytest.mark.slow
def test_a_hanging_candidate_costs_only_its_place_and_a_deletion_ends_the_search(tmp_path, monkeypatch):
    monkeypatch.setattr("opserve.runtime.ipc.sandbox._ASLEEP_SECONDS", 3)

    async def run():
        async with start() as supervisor:
            served = await add(supervisor, "hang.same", tmp_path)
            async with served.under_load():
                await served.tune()
            assert (await served.serving()).name == "same"
            assert "without answering" in (await served.reasons())["hang"]

            searching = asyncio.create_task(served.tune())
            await asyncio.sleep(0.5)
            await supervisor.uploads.delete("hang.same", None)
            with pytest.raises(NotFoundError):
                await searching

            async def has_no_files():
                return not list(supervisor.scratch.root.glob("*/*.onnx"))

            await until(has_no_files)

    asyncio.run(run())


@pytest.mark.slow
def test_the_choice_survives_a_restart_but_no_sample_does(tmp_path, monkeypatch):
    store = tmp_path / "store"

    async def after_restart(**settings):
        async with start(store, **settings) as supervisor:
            served = Served(supervisor, await supervisor.find("same.clip"))
            return (await served.serving()).name, await served.gain()

    async def run():
        async with start(store) as supervisor:
            served = await add(supervisor, "same.clip", tmp_path)
            await served.tuner.set_tolerance(served.version, 0.02)
            await served.tuner.tune(served.version, [secret := request()])
            files = [each for root in (store, supervisor.scratch.root) for each in root.rglob("*")]
            assert not any(secret[0].data in each.read_bytes() for each in files if each.is_file())
        monkeypatch.delattr(calls, "try_candidate")
        assert await after_restart() == ("clip", 1.01)
        assert await after_restart(tunes_unasked=False) == ("original", 1.0)
        with monkeypatch.context() as elsewhere:
            elsewhere.setattr(
                "opserve.runtime.lifecycle.tuning.choices._platform", lambda: ["another processor"]
            )
            assert await after_restart() == ("original", 1.0)

        async with start(store) as supervisor:
            served = Served(supervisor, await supervisor.find("same.clip"))
            async with served.under_load(scale=100):
                await until(served.is_reverted)
        assert await after_restart() == ("original", 1.0)
        async with start(store) as supervisor:
            await supervisor.uploads.delete("same.clip", None)
        assert not list((store / "tuning").iterdir())

    asyncio.run(run())


@pytest.mark.slow
def test_an_unasked_search_needs_traffic_that_is_worth_it_and_does_not_flap(tmp_path, monkeypatch):
    monkeypatch.setattr(search, "TIME_SHARE", 1)
    # At the real priority, a loaded machine would starve the search.
    monkeypatch.setattr("opserve.runtime.ipc.sandbox._LOWEST_PRIORITY", priority := min(19, os.nice(0) + 1))

    async def run():
        async with start(tolerance=0.02) as supervisor:
            idle, served = (
                await add(supervisor, "same", tmp_path),
                await add(supervisor, "same.clip", tmp_path),
            )
            async with served.under_load():
                await asyncio.sleep(2.5)
                assert (await served.report()).state == "waiting"  # Its runs take microseconds.
                monkeypatch.setattr(tuner, "_NARROWER_AFTER_SECONDS", 0)

                async def is_tuned():
                    return (await served.report()).state == "tuned"

                await until(is_tuned)
            assert (await served.reasons())["clip"].endswith(f"at priority {priority}")
            async with served.under_load(scale=100):
                await until(served.is_reverted)
            async with served.under_load() as gains:
                await asyncio.sleep(2.5)
            assert gains == {1.0} and await served.is_reverted()
            assert (await idle.report()).state == "waiting"

    asyncio.run(run())


@pytest.mark.slow
def test_a_narrower_build_needs_room_for_the_original_too(tmp_path):
    async def run():
        async with start(memory_budget_bytes=400_000) as supervisor:
            served = await add(supervisor, "same.clip", tmp_path)
            await served.tune(0.02)
            assert (await served.serving()).name == "same" and await served.gain() == 1.0
            assert "memory budget" in (await served.reasons())["clip"]

            # A window that closes as its build is replaced says nothing about the new build.
            placement, device = served.version.placements["cpu"], supervisor.devices[0].device
            supervisor.profiled(device, served.version.base.key, served.version.original, [None])
            assert None not in placement.samples

    asyncio.run(run())


@pytest.mark.slow
def test_each_device_is_tuned_and_another_replica_can_lower_the_tolerance(tmp_path):
    async def run():
        async with (
            start(tmp_path / "store", ("cpu:0", "cpu:1")) as first,
            start(tmp_path / "store") as second,
        ):
            served = await add(first, "clip", tmp_path)

            async def in_use():
                return {each.device: each.name for each in (await served.report()).candidates if each.serving}

            async def is_original():
                return await in_use() == {"cpu:0": "original", "cpu:1": "original"}

            await served.tune(0.02)
            assert await in_use() == {"cpu:0": "clip", "cpu:1": "clip"}
            async with served.under_load():
                await second.tuner.set_tolerance(await second.find("clip"), 0)
                await until(is_original)
            assert await served.gain() == 1.0

    asyncio.run(run())


def test_an_unasked_search_waits_on_a_busy_device_only():
    async def run():
        pacer = search.Pacer()
        pacer.spend(0.3 * search.TIME_SHARE, began := time.monotonic())
        await pacer.wait(is_idle=lambda: False)
        assert time.monotonic() - began >= 0.29
        pacer.spend(3600, time.monotonic())
        await asyncio.wait_for(pacer.wait(is_idle=lambda: True), 30)

    asyncio.run(run())
