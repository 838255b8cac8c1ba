"""A worker changes a version's build while the version serves."""

import asyncio

import numpy as np
import onnx
import pytest

from opserve.runtime.core import errors
from opserve.runtime.core.build import Build
from opserve.runtime.core.device import Device
from opserve.runtime.core.model import State, StateLink
from opserve.runtime.core.tensors import StoredTensor, Tensor
from opserve.runtime.engines.session import Session
from tests import models
from tests.runtime.serving.rig import Rig, build, in_loop, model, until, value_of, x_of

on_each_device = pytest.mark.parametrize("device", [{}, {"provider": "Fake"}], ids=["cpu", "accelerator"])


@on_each_device
@pytest.mark.parametrize(("budget_mb", "most_open"), [(25, 2), (15, 1)], ids=["room for two", "room for one"])
@in_loop
async def test_swaps_under_load_fail_no_request_and_keep_the_budget(device, budget_mb, most_open):
    async with Rig(budget_mb=budget_mb, **device) as rig:
        await rig.add(model(1))
        serving, answers = 0, 0

        async def call(value):
            nonlocal answers
            while serving < 20:
                oldest = serving
                assert oldest <= await rig.infer(1, x_of(value)) - value <= serving + 1
                answers += 1

        async def swap():
            nonlocal serving
            for adds in range(1, 21):
                await until(lambda adds=adds: answers >= 100 * adds)
                await rig.main.host(model(1), build(adds))
                serving = adds

        await asyncio.gather(swap(), *(call(100 * index) for index in range(8)))
        assert await rig.infer(1) == 21 and rig.card.peak == most_open
        await until(lambda: rig.card.open_keys() == [1])


@on_each_device
@in_loop
async def test_the_old_build_serves_while_the_new_one_opens_and_a_sequence_goes_on(device):
    counter = model(
        1, state=State((StateLink("s", "y", StoredTensor.copy(Tensor.of("s", np.float32([[0]])))),))
    )
    async with Rig(**device) as rig:
        await rig.add(counter)
        assert await rig.infer(1, sequence_id=7, sequence_start=True) == 1
        rig.card.may_open.clear()
        swap = asyncio.create_task(rig.main.host(counter, build(100)))
        await until(lambda: rig.card.opened == [1, 1])
        assert await rig.infer(1, sequence_id=7) == 2
        rig.card.may_open.set()
        await swap
        assert await rig.infer(1, sequence_id=7) == 103


@on_each_device
@pytest.mark.parametrize("budget_mb", [25, 15])
@in_loop
async def test_a_build_that_cannot_open_leaves_the_old_one_serving(device, budget_mb):
    async with Rig(budget_mb=budget_mb, **device) as rig:
        await rig.add(model(1))
        rig.card.broken.add(100)
        rig.card.may_open.clear()
        swap = asyncio.create_task(rig.main.host(model(1), build(100)))
        await until(lambda: rig.card.opened == [1, 1])
        _, meanwhile = rig.send(1)
        await until(lambda: meanwhile.done() or rig.main.residency.models[1].queue.active)
        rig.card.may_open.set()
        with pytest.raises(errors.InvalidError, match="cannot be loaded"):
            await swap
        assert await value_of(meanwhile) == await rig.infer(1) == 1


@pytest.mark.parametrize("last", [0, 200], ids=["back to the first", "a third"])
@in_loop
async def test_the_build_that_was_sent_last_wins(last):
    async with Rig() as rig:
        await rig.add(model(1))
        rig.card.may_open.clear()
        overtaken = asyncio.create_task(rig.main.host(model(1), build(100)))
        await until(lambda: rig.card.opened == [1, 1])
        winner = asyncio.create_task(rig.main.host(model(1), build(last)))
        with pytest.raises(errors.ConflictError):
            await overtaken
        rig.card.may_open.set()
        await winner
        await until(lambda: not rig.main.residency._opening and rig.card.open_keys() == [1])
        assert await rig.infer(1) == 1 + last


@in_loop
async def test_a_swap_closes_an_idle_model_rather_than_the_build_that_serves():
    async with Rig(budget_mb=25) as rig:
        await rig.add(model(1), model(2))
        rig.card.may_open.clear()
        swap = asyncio.create_task(rig.main.host(model(1), build(100)))
        await until(lambda: rig.card.opened == [1, 2, 1])
        assert rig.card.open_keys() == [1] and await rig.infer(1) == 1
        rig.card.may_open.set()
        await swap


@in_loop
async def test_a_version_that_is_dropped_during_a_swap_leaves_nothing_open():
    async with Rig() as rig:
        await rig.add(model(1))
        rig.card.may_open.clear()
        swap = asyncio.create_task(rig.main.host(model(1), build(100)))
        await until(lambda: rig.card.opened == [1, 1])
        await rig.main.do(rig.main.worker.drop, 1)
        rig.card.may_open.set()
        with pytest.raises(errors.UnavailableError):
            await swap
        await until(lambda: not (rig.main.residency._opening or rig.card.sessions))


@in_loop
async def test_the_spare_worker_changes_builds_without_holding_both():
    async with Rig() as rig:
        await rig.add(model(1), eager=False)
        rig.pool.quarantine(1)
        assert await rig.infer(1) == 1
        await rig.spare.host(model(1), build(100), eager=False)
        assert await rig.infer(1) == 101 and rig.card.peak == 1


def test_a_builds_options_reach_onnxruntime(tmp_path):
    text = "(float[N, 4] x) => (float[N, 4] y) { p = Gemm(x, w) y = Relu(p) }"
    onnx.save(models.parse(text, w=models.floats(4, 4)), tmp_path / "model.onnx")

    def op_types(**options):
        session = Session.of(Build(str(tmp_path / "model.onnx"), options=options), Device(), profile=True)
        session.run({"x": models.floats(1, 4)})
        return [node.op_type for node in session.traces([1])[0].nodes]

    assert op_types() == ["FusedGemm"]
    assert op_types(**{"optimization.disable_specified_optimizers": "GemmActivationFusion"}) == [
        "Gemm",
        "Relu",
    ]
