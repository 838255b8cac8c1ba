"""What the queues admit, and what work that ends badly gives back."""

import asyncio
import gc
import weakref

import numpy as np
import pytest

from opserve.runtime.core import errors
from opserve.runtime.core.model import Pipeline, PipelineStep, State, StateLink
from opserve.runtime.core.tensors import StoredTensor, Tensor
from opserve.runtime.serving import sequences as state
from tests.runtime.serving.rig import MB, Rig, in_loop, model, until, value_of, x_of

SUMS = State((StateLink("s", "y", StoredTensor("s", "FP32", (1, 1), bytes(4))),))
START = {"sequence_id": 1, "sequence_start": True}


def pipeline(key, *steps):
    """Each step is a model's key, the tensor that it reads and the one that it writes."""
    made = tuple(PipelineStep(f"m{called}", {"x": source}, {"y": target}) for called, source, target in steps)
    return model(key, pipeline=Pipeline(made, ("y",)))


def flood(rig, key, inputs=None, **options):
    sent = []
    with pytest.raises(errors.UnavailableError, match="full"):
        for _ in range(5000):
            sent.append(rig.send(key, inputs, **options))
    return sent


@pytest.mark.parametrize("shape", [(1, 1), (5000, 1), (1, MB)], ids=["flood", "many rows", "many bytes"])
@in_loop
async def test_a_model_that_fills_the_queue_leaves_another_its_room(shape):
    async with Rig(max_rows=50, max_bytes=MB) as rig:
        await rig.add(model(1), model(2))
        first, second = flood(rig, 1, x_of(1, *shape)), flood(rig, 2, x_of(2))
        assert len(second) >= 49
        assert [await value_of(result) for _, result in first + second] == [1] * len(first) + [2] * len(
            second
        )
        assert rig.pool.read_queues().fill_by_device == {"cpu": 0}


@in_loop
async def test_a_flood_on_a_pipeline_leaves_its_steps_to_their_own_callers():
    async with Rig(max_rows=20) as rig:
        await rig.add(model(1), pipeline(2, (1, "x", "y")))
        await rig.occupy(1)
        assert len(flood(rig, 2)) == 20
        await until(lambda: rig.pool.read_queues().waiting_by_device["cpu"] >= 19)
        assert len(flood(rig, 1)) >= 18


@pytest.mark.parametrize("width", [0, MB // 4])
@in_loop
async def test_abandoned_bytes_count_until_the_worker_has_dropped_them(width):
    async with Rig(max_bytes=4 * MB if width else 20_000) as rig:
        await rig.add(model(1), model(2))
        await rig.occupy(1)
        with pytest.raises(errors.UnavailableError, match="full"):
            for _ in range(50):
                work, _ = rig.send(2, x_of(width=width))
                await asyncio.sleep(0)
                work.cancel()
        rig.card.may_run.set()
        await until(lambda: rig.pool.read_queues().fill_by_device == {"cpu": 0})
        assert await rig.infer(2) == 1


@in_loop
async def test_the_worker_keeps_no_tensor_of_cancelled_or_finished_work():
    async with Rig() as rig:
        await rig.add(model(1), eager=False)
        rig.card.may_open.clear()
        _, patient = rig.send(1)
        await until(lambda: rig.card.opened)
        shared = rig.pool._links["cpu"]._requests

        def is_in_use():
            shared.trim()
            return bool(shared._blocks)

        work, _ = rig.send(1, x_of(width=MB))
        await until(is_in_use)
        work.cancel()
        await until(lambda: not is_in_use())
        rig.card.may_open.set()
        assert await value_of(patient) == await rig.infer(1, x_of(width=MB)) == 1
        await until(lambda: not is_in_use())


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


KINDS = {
    "plain": (1, {}),
    "chain": (3, {}),
    "branches": (4, {}),
    "sequence": (2, START),
    "sequence in line": (2, {"sequence_id": 9, "sequence_start": True}),
    "layout": (1, {"input_layouts": {"x": {"layout": "NC", "model_layout": "CN"}}}),
}


@pytest.mark.parametrize("ending", ["cancelled", "timed out", "failed"])
@pytest.mark.parametrize("kind", KINDS)
@in_loop
async def test_work_that_ends_badly_frees_its_tensors_without_the_collector(no_collector, kind, ending):
    async with Rig() as rig:
        chain, branches = pipeline(3, (1, "x", "a"), (1, "a", "y")), pipeline(4, (1, "x", "a"), (1, "x", "y"))
        await rig.add(model(1), model(2, state=SUMS), chain, branches)
        await rig.occupy(2, sequence_id=9, sequence_start=True)
        array, (key, options) = np.full((1, 5000), -1, np.float32), KINDS[kind]
        seconds = 0.01 if ending == "timed out" else 0
        work, result = rig.send(key, [Tensor.of("x", array)], timeout_seconds=seconds, **options)
        alive = weakref.ref(array)
        del array
        if ending == "cancelled":
            await asyncio.sleep(0.01)
            work.cancel()
        elif ending == "timed out":
            assert isinstance(await value_of(result), errors.DeadlineError)
        else:
            rig.card.may_run.set()
            assert "negative" in str(await value_of(result))
        del work, result
        await until(lambda: alive() is None)
        rig.card.may_run.set()
        await until(lambda: rig.pool.read_queues().fill_by_device == {"cpu": 0})


@in_loop
async def test_a_sequences_waiting_steps_are_bounded_and_keep_their_order():
    async with Rig(max_rows=10) as rig:
        await rig.add(model(1, state=SUMS))
        await rig.occupy(1, **START)
        steps = flood(rig, 1, sequence_id=1)
        assert len(steps) == 9
        await asyncio.sleep(0)
        for work, _ in steps[::2]:
            work.cancel()
        rig.card.may_run.set()
        assert [await value_of(result) for _, result in steps[1::2]] == [2, 3, 4, 5]


@in_loop
async def test_a_sequence_waits_only_for_the_models_whose_state_it_uses():
    async with Rig() as rig:
        await rig.add(model(1, state=SUMS), model(3), pipeline(4, (3, "x", "a"), (2, "a", "y")))
        await rig.add(model(2, state=SUMS), eager=False)
        rig.card.may_open.clear()
        results = [rig.send(4, **START)[1], *(rig.send(key, sequence_id=1)[1] for key in (2, 4, 2))]
        assert await rig.infer(1, x_of(7), **START) == await rig.infer(3, x_of(7), **START) == 7
        assert isinstance(await rig.infer(2, sequence_id=1, timeout_seconds=0.01), errors.DeadlineError)
        rig.card.may_open.set()
        assert [await value_of(each) for each in results] == [1, 2, 3, 4]


@in_loop
async def test_one_models_sequences_leave_room_for_anothers(monkeypatch):
    monkeypatch.setattr(state, "MAX_SEQUENCES", 8)
    async with Rig() as rig:
        await rig.add(model(1, state=SUMS), model(2, state=SUMS))
        for key in (1, 2):
            results = [await rig.infer(key, sequence_id=each, sequence_start=True) for each in range(1, 10)]
            assert results[:8] == [1] * 8 and isinstance(results[8], errors.UnavailableError)
        assert await rig.infer(1, sequence_id=1) == 2
