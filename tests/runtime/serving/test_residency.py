"""Which models a worker opens and closes: under a budget, on a full device, and with many models."""

import asyncio
import errno

import pytest

from opserve.runtime.core import errors
from opserve.runtime.worker import budget, residency, threads, windows
from tests.runtime.serving.rig import Rig, in_loop, model, until, value_of, x_of

# An accelerator's runs have a thread of their own.
on_each_device = pytest.mark.parametrize("device", [{}, {"provider": "Fake"}], ids=["cpu", "accelerator"])


async def tidy_until(worker, check):
    async with asyncio.timeout(30):
        while not check():
            await worker.tidy()
            await asyncio.sleep(0.005)


@on_each_device
@in_loop
async def test_callers_that_leave_during_a_reopening_strand_nobody(device):
    async with Rig(budget_mb=15, **device) as rig:
        await rig.add(model(1), model(2), model(3), eager=False)
        rig.card.may_open.clear()
        leavers, (_, result) = [rig.send(key)[0] for key in (1, 2)], rig.send(3)
        await until(lambda: rig.card.opened)
        for work in leavers:
            work.cancel()
        await until(lambda: rig.pool._links["cpu"].size_bytes == 4)
        rig.card.may_open.set()
        assert await value_of(result) == 1
        assert rig.card.opened == [1, 3]


@on_each_device
@pytest.mark.parametrize("limit", ["budget", "device"])
@in_loop
async def test_busy_models_take_turns_in_room_for_one(device, limit):
    async with Rig(budget_mb=15 if limit == "budget" else 100, **device) as rig:
        rig.card.places = 1
        await rig.add(model(1), model(2), model(3), eager=False)

        async def call(key, value):
            for turn in range(20):
                result = await rig.infer(key, x_of(value, width=1 + turn % 2))
                assert result == value if value > 0 else isinstance(result, errors.InvalidError)

        await asyncio.gather(*(call(key, value) for key in (1, 2, 3) for value in (-1, key, 9)))
        assert rig.card.peak == 1


@on_each_device
@in_loop
async def test_a_full_device_evicts_the_least_recently_used_first(device):
    async with Rig(**device) as rig:
        await rig.add(*map(model, (1, 2, 3, 4)))
        await rig.add(model(5), eager=False)
        for key in (3, 1, 4, 2):
            await rig.infer(key)
        rig.card.places = 4
        assert await rig.infer(5) == 1
        assert rig.card.open_keys() == [1, 2, 4, 5]
        rig.card.places_in_run = 2
        assert await rig.infer(1) == 1
        assert rig.card.open_keys() == [1, 5]


@on_each_device
@pytest.mark.parametrize("full_for", ["places", "places_in_run"])
@in_loop
async def test_a_device_that_stays_full_blames_no_request(device, full_for):
    async with Rig(**device) as rig:
        await rig.add(model(1))
        await rig.add(model(2), eager=False)
        setattr(rig.card, full_for, 0)
        for _, result in [rig.send(2) for _ in range(5)]:
            failure = await value_of(result)
            assert isinstance(failure, errors.UnavailableError) and "memory is full" in str(failure)
        setattr(rig.card, full_for, 2)
        assert await rig.infer(2) == await rig.infer(1) == 1


@pytest.mark.parametrize(
    "failure",
    [OSError(errno.EMFILE, "Too many open files"), errors.InvalidError("the model cannot be loaded")],
    ids=["descriptors", "engine"],
)
@in_loop
async def test_a_model_that_cannot_reopen_is_unavailable_until_it_can(failure):
    def refuse(_):
        raise failure

    async with Rig() as rig:
        await rig.add(model(1), eager=False)
        rig.card.before_opening = refuse
        assert isinstance(await rig.infer(1), errors.UnavailableError)
        rig.card.before_opening = lambda _: None
        assert await rig.infer(1) == 1 and rig.put_back == [1]


@in_loop
async def test_a_model_opens_unprofiled_where_no_trace_can_be_written():
    def refuse_profiling(profile):
        if profile:
            raise OSError(errno.ENOSPC, "No space left on device")

    async with Rig(profile_seconds=60) as rig:
        rig.card.before_opening = refuse_profiling
        await rig.add(model(1), eager=False)
        assert await rig.infer(1) == 1


@pytest.mark.parametrize(
    ("budget_mb", "is_other_stale", "is_profiled"), [(55, False, True), (45, False, False), (45, True, True)]
)
@in_loop
async def test_a_profile_window_stays_within_the_budget(budget_mb, is_other_stale, is_profiled):
    async with Rig(budget_mb=budget_mb, profile_seconds=1e-6) as rig:
        await rig.add(model(1))
        await rig.add(model(2), size_mb=30)
        if is_other_stale:
            rig.main.residency.models[2].used_at -= 1000
        for _ in range(20):
            await rig.infer(1)
        rig.main.worker._windows._budget._free_at = 0
        await rig.main.tidy()
        await until(lambda: not rig.main.residency._opening)
        assert rig.card.opened.count(1) == 1 + is_profiled
        assert (2 in rig.card.open_keys()) != is_other_stale


@in_loop
async def test_the_spare_worker_borrows_its_room_and_gives_it_back(monkeypatch):
    monkeypatch.setattr(budget, "SPARE_IDLE_SECONDS", 0)
    monkeypatch.setattr(residency, "LOAN_SECONDS", 1000)
    async with Rig(budget_mb=15) as rig:
        await rig.add(model(2), model(1))
        rig.pool.quarantine(1)
        assert await rig.infer(1) == 1
        _, other = rig.send(2)
        await tidy_until(rig.spare, other.done)
        assert await value_of(other) == 1 and rig.card.peak == 1


@in_loop
async def test_a_spare_that_keeps_its_room_does_not_lock_other_models_out(monkeypatch):
    monkeypatch.setattr(residency, "LOAN_SECONDS", 0.05)
    async with Rig(budget_mb=15) as rig:
        await rig.add(model(2), model(1))
        rig.pool.quarantine(1)
        await rig.infer(1)
        _, other = rig.send(2)
        await tidy_until(rig.main, other.done)
        assert await value_of(other) == 1


@in_loop
async def test_threads_and_windows_go_to_the_models_in_use():
    async with Rig(profile_seconds=1e-6, threads=4) as rig:
        await rig.add(*(model(key) for key in range(1, 101)))

        def threaded():
            return {each.key for each in rig.card.sessions if each.threads == 4}

        def profiled():
            return {each.key for each in rig.card.sessions if each.is_profiled}

        await rig.main.tidy()
        assert len(threaded()) == threads.FREE_PLACES and 50 not in threaded()
        assert len(profiled()) == windows.MAX_WINDOWS and 50 not in profiled()
        rig.card.run_seconds = 0.06
        assert await rig.infer(50) == 1
        await tidy_until(
            rig.main,
            lambda: (
                50 in threaded()
                and len(threaded()) == threads.FREE_PLACES
                and len(rig.card.open_keys()) == 100
            ),
        )
        assert 50 in profiled() and len(profiled()) <= windows.MAX_WINDOWS + 1
