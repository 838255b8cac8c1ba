"""The executor and the dataplane above it: pipelines, sequences, layouts, and the retiring of versions."""

import asyncio
import threading

import msgspec
import numpy as np
import pytest

from opserve.runtime.core import errors
from opserve.runtime.core.conversions import CONVERSIONS
from opserve.runtime.core.model import Pipeline, PipelineStep, State, StateLink
from opserve.runtime.core.request import Options
from opserve.runtime.core.tensors import StoredTensor, Tensor
from opserve.service.dataplane import Call, Dataplane
from opserve.service.metrics.ledger import Ledger
from opserve.service.protocol.request import InferRequest
from opserve.service.reporting import Reporter
from tests.runtime.serving.rig import Rig, in_loop, model, until, value_of, x_of

SUMMING = State((StateLink("s", "y", StoredTensor.copy(Tensor.of("s", np.float32([[0]])))),))


def second_version(of, key):
    return msgspec.structs.replace(of, key=key, version=2)


def chain(key, first, second):
    steps = (
        PipelineStep(f"m{first}", {"x": "x"}, {"y": "t"}),
        PipelineStep(f"m{second}", {"x": "t"}, {"y": "y"}),
    )
    return model(key, pipeline=Pipeline(steps, ("y",)))


@in_loop
async def test_a_pipeline_reports_each_step_and_names_the_one_that_failed():
    async with Rig() as rig:
        await rig.add(model(1), model(2), chain(3, 1, 2))
        assert await rig.infer(3, x_of(5, rows=2)) == 5
        assert "step 1 ('m1'): x is negative" in str(await rig.infer(3, x_of(-1)))
        assert rig.stepped == [(1, 2, False), (2, 2, False), (1, 1, True)]


@in_loop
async def test_pipelines_that_have_come_to_call_each_other_end_in_an_error():
    async with Rig() as rig:
        await rig.add(model(1), chain(2, 1, 3), chain(3, 1, 2))
        assert "nested more than" in str(await rig.infer(2))
        assert rig.pool.held.rows == 0


@in_loop
async def test_a_failed_or_cancelled_request_changes_no_state():
    async with Rig() as rig:
        await rig.add(model(1, state=SUMMING), model(2), chain(3, 1, 4))
        assert await rig.infer(1, sequence_id=7, sequence_start=True) == 1
        assert isinstance(await rig.infer(1, x_of(-1), sequence_id=7), errors.InvalidError)
        # The stateful step succeeds, but the second step's model does not exist.
        assert isinstance(await rig.infer(3, sequence_id=7), errors.NotFoundError)
        work, _ = await rig.occupy(1, sequence_id=7)
        work.cancel()
        rig.card.may_run.set()
        assert await rig.infer(1, sequence_id=7) == 2


@in_loop
async def test_a_sequence_stays_on_its_version_until_that_is_retired():
    first = model(1, state=SUMMING)
    async with Rig() as rig:
        await rig.add(first)
        await rig.infer(1, sequence_id=7, sequence_start=True)
        await rig.add(second_version(first, key=2))
        going_on = await rig.send(1, sequence_id=7)[1]
        starting = await rig.send(1, sequence_id=8, sequence_start=True)[1]
        assert (going_on.answered_by.key, starting.answered_by.key) == (1, 2)
        await rig.executor.retire(1)
        assert "was lost" in str(await rig.infer(1, sequence_id=7))


@pytest.mark.parametrize("key", [1, 2], ids=["model", "pipeline"])
@in_loop
async def test_retiring_turns_new_requests_away_and_waits_for_the_others(key):
    async with Rig() as rig:
        await rig.add(model(1), chain(2, 1, 1))
        _, result = await rig.occupy(key)
        retiring = asyncio.create_task(rig.executor.retire(key))
        await asyncio.sleep(0.02)
        with pytest.raises(errors.NotFoundError):
            rig.send(key)
        assert not retiring.done()
        rig.card.may_run.set()
        await retiring
        assert await value_of(result) == 1


@pytest.mark.parametrize("device", [{}, {"provider": "Fake"}], ids=["cpu", "accelerator"])
@in_loop
async def test_layouts_are_converted_by_a_worker_that_hosts_no_model_for_it(device):
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    async with Rig(**device) as rig:
        await rig.add(model(1))

        async def infer(array):
            options = Options(input_layouts={"x": {"layout": "CN", "model_layout": "NC"}})
            return await rig.executor.infer("m1", None, [Tensor.of("x", array)], (), options)

        np.testing.assert_array_equal((await infer(x)).outputs[0].array(), x.T)
        with pytest.raises(errors.InvalidError, match="tensor 'x'"):
            await infer(x.ravel())
        assert rig.stepped == [(CONVERSIONS.key, 1, False), (CONVERSIONS.key, 1, True)]
        assert list(rig.main.residency.models) == [1]


@in_loop
async def test_a_request_keeps_the_version_that_it_resolved_while_it_is_decoded():
    is_decoding, may_decode = threading.Event(), threading.Event()
    reply = asyncio.get_running_loop().create_future()

    class SlowCall(Call):
        def decode(self, model):
            is_decoding.set()
            may_decode.wait(30)
            return InferRequest(x_of())

        def encode(self, request, name, version, outputs):
            return version

        def deliver(self, version, timeline):
            reply.set_result(version)

    async with Rig() as rig:
        await rig.add(model(1))
        SlowCall(Dataplane(rig.executor, Ledger(), Reporter(False), None), ("m1", None), {}).start(
            is_large=True
        )
        await until(is_decoding.is_set)
        await rig.add(second_version(model(1), key=2))
        retiring = asyncio.create_task(rig.executor.retire(1))
        await asyncio.sleep(0.02)
        assert not retiring.done()
        may_decode.set()
        assert await reply == 1
        await retiring
