"""Starting the server, and the life of an uploaded model."""

import os
import re
import subprocess
import sys

import numpy as np
import onnx
import pytest

from tests import models
from tests.harness import ROOT, Server, error, eventually, together

ONE = {"x": np.float32([[1]])}


def answer(server, name):
    return server.infer(name, ONE)["y"].item()


def test_the_lines_that_the_demo_prints_work(tmp_path):
    onnx.save(models.plus(1), tmp_path / "model.onnx")
    with Server("--demo") as server:
        infer, metrics, upload = re.findall(r"^  (.*curl .*)$", server.log, re.MULTILINE)

        def run(line):
            return subprocess.run(line, shell=True, cwd=tmp_path, capture_output=True, text=True).stdout

        assert '"probabilities"' in run(infer)
        assert 'op_type="Softmax"' in eventually(lambda: run(metrics), 10)
        assert '"version":"1"' in run(upload)
        assert answer(server, "mine") == 2


def test_files_folders_and_uploads_are_served_again_after_a_restart(tmp_path):
    (tmp_path / "folder").mkdir()
    for path, amount in (("lone.onnx", 1), ("folder/a b.onnx", 2)):
        onnx.save(models.plus(amount), tmp_path / path)
    before = sorted(tmp_path.rglob("*"))
    with Server(tmp_path / "lone.onnx", tmp_path / "folder") as server:
        server.upload("sent", models.plus(3))
        server.upload("sent", models.plus(4))
        for name in ("sent", "lone"):
            server.batching(name, max_batch_size=7, mode="off")
        assert "PATH" in error(server.put("/v2/models/lone", content=b"x"), 409)
        assert "PATH" in error(server.delete("/v2/models/lone"), 409)
        server.restart()
        assert [answer(server, name) for name in ("lone", "a b", "sent/versions/1", "sent")] == [2, 3, 4, 5]
        listed = [
            (each["name"], each["version"], each["state"]) for each in server.json("/v2/models")["models"]
        ]
        assert listed == [
            ("a b", "1", "READY"),
            ("lone", "1", "READY"),
            ("sent", "1", "READY"),
            ("sent", "2", "READY"),
        ]
        for name in ("sent", "lone"):
            assert {"max_batch_size": 7, "mode": "off"}.items() <= server.batching(name).items()
    assert sorted(tmp_path.rglob("*")) == before


def test_a_version_never_changes_and_its_number_is_never_reused(server, name):
    assert server.upload(f"{name}/versions/5", models.plus(1))["version"] == "5"
    assert server.upload(f"{name}/versions/5", models.plus(1))["version"] == "5"
    other = models.plus(2).SerializeToString()
    assert "never changes" in error(server.put(f"/v2/models/{name}/versions/5", content=other), 409)
    assert server.upload(name, other)["version"] == "6"
    assert server.delete(f"/v2/models/{name}/versions/6").status_code == 200
    assert answer(server, name) == 2
    assert server.delete(f"/v2/models/{name}").status_code == 200
    assert "unknown model" in error(server.call(name, ONE), 404)
    error(server.delete(f"/v2/models/{name}"), 404)
    assert "deleted" in error(server.put(f"/v2/models/{name}/versions/6", content=other), 409)
    assert server.upload(name, other)["version"] == "7"


def test_a_new_version_inherits_settings_but_never_mode_on(server, name):
    server.upload(name, models.plus(1))
    server.batching(name, max_batch_size=3, mode="on")
    server.upload(name, models.plus(2))
    assert {"max_batch_size": 3, "mode": "auto"}.items() <= server.batching(name).items()
    assert server.batching(f"{name}/versions/1")["mode"] == "on"


@pytest.mark.parametrize(
    "graph",
    [
        "(float[N] x) => (float[7, 3] y) { y = Reshape(x, shape) }",
        """(float[N] x) => (float[N] y) {
            size = Size(x) go = Less(size, many) y = Loop(, go, x) <
            body = forever (int64 i, bool on, float[N] v) => (bool still, float[N] w) {
                still = Identity(on) w = Neg(v) }> }""",
    ],
    ids=["refused", "endless"],
)
def test_generated_inputs_never_fail_a_load(server, name, graph):
    server.upload(
        name, models.parse(graph.replace("Loop(, ", 'Loop("", '), shape=np.int64([7, 3]), many=np.int64(21))
    )
    assert server.infer(name, {"x": np.ones(21, np.float32)})["y"].sum() == 21


def test_work_reaches_both_devices_and_can_be_pinned(two_devices, name):
    two_devices.upload(name, models.heavy())
    x = {"x": models.floats(16, 4)}
    together(lambda _: [two_devices.infer(name, x) for _ in range(5)], range(8))
    runs = {
        each: two_devices.metric("opserve_batch_rows_count", model=name, device=each)
        for each in ("cpu:0", "cpu:1")
    }
    assert all(runs.values())
    two_devices.infer(name, x, parameters={"device": "cpu:1"})
    assert two_devices.metric("opserve_batch_rows_count", model=name, device="cpu:0") == runs["cpu:0"]
    assert two_devices.metric("opserve_batch_rows_count", model=name, device="cpu:1") > runs["cpu:1"]
    assert "cpu:0, cpu:1" in error(two_devices.call(name, x, parameters={"device": "cuda:0"}), 400)
    first, second = two_devices.devices()
    assert first["pid"] != second["pid"]
    if first["cores"]:
        assert os.sched_getaffinity(first["pid"]).isdisjoint(os.sched_getaffinity(second["pid"]))


def test_threads_follow_affinity():
    core = min(os.sched_getaffinity(0))
    with Server(command=["taskset", "-c", str(core), sys.executable, "-m", "opserve"]) as server:
        assert server.devices()[0]["threads"] == 1


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installation_outside_the_checkout_serves(tmp_path, source):
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)
    pip, requirement = [tmp_path / "env/bin/pip", "-q"], f"git+file://{ROOT}"
    if source == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", "-w", tmp_path, ROOT], check=True)
        requirement = next(tmp_path.glob("opserve-*.whl"))
    subprocess.run([*pip, "install", "--no-compile", requirement], check=True)
    with Server("--demo", command=["env", "-C", str(tmp_path), str(tmp_path / "env/bin/opserve")]) as server:
        server.upload("plus", models.plus(1))
        assert answer(server, "plus") == 2
        assert [server.status(path) for path in ("/", "/docs", "/v2/models/demo/config")] == [200] * 3
