"""A build is swapped under load, on real workers. No route does that, so the test drives the supervisor."""

import asyncio
import os
import signal

import numpy as np
import onnx
import pytest

from opserve.runtime.core.build import Build
from opserve.runtime.core.errors import OpserveError
from opserve.runtime.core.model import State, StateLink
from opserve.runtime.core.request import Options
from opserve.runtime.core.tensors import StoredTensor, Tensor
from opserve.runtime.runtime import RuntimeSettings, Supervisor
from opserve.service.metrics.totals import Totals
from tests import models

ONES = Tensor.of("x", np.ones((1, 2), np.float32))
SUM = State((StateLink("before", "after", StoredTensor.copy(Tensor.of("before", np.zeros((1, 2), "f4")))),))


async def swap_under_load(supervisor, totals, tmp_path):
    version = await supervisor.find("sum")
    await supervisor.settings_editor.change(version, "state", SUM)
    steps, stop = dict.fromkeys(range(1, 5), 0), asyncio.Event()

    async def step(sequence_id):
        """Checks the sequence's sum. Returns the sign of the answer, which tells the builds apart."""
        options = Options(sequence_id=sequence_id, sequence_start=not steps[sequence_id])
        answer = await supervisor.executor.infer("sum", None, [ONES], ("y",), options)
        steps[sequence_id] += 1
        total = answer.outputs[0].array()[0, 0]
        assert abs(total) == steps[sequence_id]
        return np.sign(total)

    async def load(sequence_id):
        while not stop.is_set() or steps[sequence_id] < 500:
            await step(sequence_id)

    async def planned_ops():
        return {task["op_type"] for task in (await supervisor.profiler.plan(version))["tasks"]}

    negating = Build(str(tmp_path / "negating.onnx"))
    callers = asyncio.gather(*map(load, (2, 3, 4)))
    assert "Neg" not in await planned_ops()
    for build, sign in [(negating, -1), (version.original, 1)] * 5 + [(negating, -1)]:
        await supervisor.registry.swap_build(version, "cpu", build)
        assert await step(1) == sign
    with pytest.raises(OpserveError):
        await supervisor.registry.swap_build(version, "cpu", Build(str(tmp_path / "broken.onnx")))
    assert await step(1) == -1 and "Neg" in await planned_ops()
    stop.set()
    await callers
    await totals.collect(supervisor)
    assert totals.counts[version.base.key].count("run", "cpu") == sum(steps.values())

    os.kill(supervisor.devices[0].pid, signal.SIGKILL)
    assert await step(1) == -1


def test_a_swap_fails_no_request_and_keeps_sequences_and_counters(tmp_path):
    onnx.save(model := models.accumulator(), tmp_path / "sum.onnx")
    model.graph.node[-1].op_type = "Neg"
    onnx.save(model, tmp_path / "negating.onnx")
    (tmp_path / "broken.onnx").write_text("no model")

    async def run():
        settings = RuntimeSettings(store=None, paths=(tmp_path / "sum.onnx",), devices=("cpu",))
        async with Supervisor(settings, totals := Totals()) as supervisor:
            await swap_under_load(supervisor, totals, tmp_path)

    asyncio.run(run())
