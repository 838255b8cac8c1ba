"""`opserve.Runtime` and `opserve.AsyncRuntime`, with real workers."""

import asyncio
import gc
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import psutil
import pytest

import opserve
from tests import models
from tests.harness import eventually, together

ONE = {"x": [[1]]}


@pytest.fixture(scope="module")
def runtime():
    """Made on a thread that has ended since, which must not take the workers with it."""
    with ThreadPoolExecutor(1) as pool:
        made = pool.submit(opserve.Runtime, devices="cpu").result()
    with made:
        yield made


def plus(amount):
    return models.plus(amount).SerializeToString()


def children():
    return set(psutil.Process().children(recursive=True))


@pytest.mark.parametrize("form", ["str", "external data", "folder", "archive"])
def test_a_model_is_copied_from_any_form(runtime, name, tmp_path, form):
    (folder := tmp_path / "model").mkdir()
    file, x = folder / "net.onnx", {"x": models.floats(3, 4)}
    onnx.save(models.mlp(), file, save_as_external_data=form != "str", size_threshold=0)
    archive = shutil.make_archive(tmp_path / "packed", "gztar", folder)
    runtime.add(name, {"str": str(file), "external data": file, "folder": folder, "archive": archive}[form])
    for each in folder.iterdir():
        each.write_bytes(b"")
    models.assert_close(runtime.infer(name, x), models.reference(models.mlp(), x))


def test_versions_are_described_called_and_removed(runtime, name):
    first, second = runtime.add(name, plus(1)), runtime.add(name, plus(2))
    assert (first.version, second.version) == (1, 2)
    assert first.inputs == {"x": opserve.TensorInfo(np.dtype(np.float32), (-1, -1))}
    assert [each for each in runtime.models() if each.name == name] == [first, second]
    assert (runtime.describe(name), runtime.describe(name, version=1)) == (second, first)
    assert [runtime.infer(name, ONE, version=each)["y"].item() for each in (None, 1, 2)] == [3, 2, 3]
    runtime.remove(name, version=2)
    assert runtime.infer(name, ONE)["y"].item() == 2
    runtime.remove(name)
    for call in (runtime.remove, runtime.describe, lambda name: runtime.infer(name, ONE)):
        with pytest.raises(opserve.NotFoundError, match=name):
            call(name)


def test_text_and_chosen_outputs(runtime, name):
    graph = """(string[N] text, int8[N] n) => (string[N] same, int8[N] less)
        { same = Identity(text) less = Neg(n) }"""
    runtime.add(name, models.parse(graph).SerializeToString())
    inputs = {"n": 3, "text": "007 é"}
    assert {key: each.tolist() for key, each in runtime.infer(name, inputs).items()} == {
        "same": ["007 é"],
        "less": [-3],
    }
    assert list(runtime.infer(name, inputs, outputs=["less"])) == ["less"]
    assert list(runtime.infer(name, inputs, outputs="same")) == ["same"]


def test_mistakes_name_their_cause(runtime, name, tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        runtime.add(name, tmp_path / "absent.onnx")
    with pytest.raises(opserve.InvalidError, match="HTML"):
        runtime.add(name, b"<html>")
    runtime.add(name, plus(1))
    for inputs, options, message in [
        ({"z": [[1]]}, {}, "has no input 'z'; it takes 'x'"),
        ({}, {}, "needs the input 'x'"),
        ({"x": [1]}, {}, r"has shape \[1\]"),
        ([[1]], {}, "dict by input name"),
        (ONE, {"outputs": ["z"]}, "has no output 'z'"),
        (ONE, {"version": "1"}, "version is an int"),
        (ONE, {"timeout": float("nan")}, "timeout is a number of seconds"),
    ]:
        with pytest.raises(opserve.InvalidError, match=message):
            runtime.infer(name, inputs, **options)


def test_threads_get_their_own_answers_which_stay_valid(runtime, name):
    runtime.add(name, plus(1))

    def call(thread):
        # Every fiftieth input is large enough to travel in shared memory.
        sent = [np.full((1, 3 if at % 50 else 100_000), 1000 * thread + at, np.float32) for at in range(300)]
        return [(x, runtime.infer(name, {"x": x})["y"]) for x in sent]

    for pairs in together(call, range(8)):
        for x, y in pairs:
            assert np.array_equal(y, x + 1) and y.flags.writeable and y.flags.owndata


def test_a_timeout_or_a_crash_fails_one_call(runtime, name):
    runtime.add(name, models.spin().SerializeToString())
    with pytest.raises(opserve.DeadlineError, match=r"within 0\.001 s"):
        runtime.infer(name, {"turns": 2000}, timeout=0.001)
    assert runtime.infer(name, {"turns": 3}, timeout=100)["y"] == 3
    runtime.add(name, models.divide().SerializeToString())
    with pytest.raises(opserve.CrashError):
        runtime.infer(name, {"a": [-(2**31)], "b": [-1]})
    assert runtime.infer(name, {"a": [6], "b": [3]})["y"] == 2


def test_blocking_calls_work_inside_an_event_loop(runtime, name):
    async def notebook_cell():
        runtime.add(name, plus(1))
        return runtime.infer(name, ONE)

    assert asyncio.run(notebook_cell())["y"].item() == 2


def test_async_calls_are_batched_and_can_be_cancelled(monkeypatch):
    rows_run = []
    runtime = opserve.AsyncRuntime(devices="cpu")
    observer = runtime._embedded._supervisor._observer
    monkeypatch.setattr(observer, "ran", lambda device, report: rows_run.append(report.rows))
    inputs = [{"x": models.floats(1, 4, seed=seed)} for seed in range(400)]

    async def call():
        tasks = [asyncio.create_task(runtime.infer("mlp", each)) for each in inputs]
        await asyncio.sleep(0)
        for task in tasks[::2]:
            task.cancel()
        return await asyncio.gather(*tasks[1::2])

    try:
        # Each step has an event loop of its own.
        added = asyncio.run(runtime.add("mlp", models.mlp().SerializeToString()))
        assert asyncio.run(runtime.models()) == [asyncio.run(runtime.describe("mlp"))] == [added]
        for answer, expected in zip(
            asyncio.run(call()), models.reference(models.mlp(), inputs[1::2]), strict=True
        ):
            models.assert_close(answer, expected)
        assert max(rows_run) > 1
        asyncio.run(runtime.remove("mlp"))
        assert asyncio.run(runtime.models()) == []
    finally:
        asyncio.run(runtime.close())


def test_closing_fails_the_calls_in_flight_and_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    before, threads = children(), set(threading.enumerate())
    runtime = opserve.Runtime(devices="cpu")
    runtime.add("spin", models.spin().SerializeToString())
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(runtime.infer, "spin", {"turns": 10**9})
        eventually(lambda: runtime._thread._calls)
        runtime.close()
        with pytest.raises(opserve.ClosedError):
            call.result()
    runtime.close()
    with pytest.raises(opserve.ClosedError):
        runtime.models()
    assert not os.listdir(tmp_path)
    eventually(lambda: children() <= before and set(threading.enumerate()) <= threads)


def test_a_runtime_that_nothing_refers_to_ends():
    before = children()
    runtime = opserve.Runtime(devices="cpu")
    own = children() - before
    assert own
    del runtime
    gc.collect()
    eventually(lambda: not own & children())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"devices": "abacus"}, "abacus"),
        ({"store": "ftp://place"}, "folder or s3"),
        ({"store": __file__, "devices": "cpu"}, "cannot be read"),
        ({"run_timeout": 0}, "run_timeout"),
        ({"memory_budget": "4GB"}, "bytes"),
    ],
)
def test_a_start_that_fails_says_why_and_leaves_no_process(options, message):
    before = children()
    with pytest.raises(opserve.OpserveError, match=message):
        opserve.Runtime(**options)
    assert children() <= before
