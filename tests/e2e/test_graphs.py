"""Layouts, pipelines, state and variants, through HTTP."""

import io
import os
import signal

import numpy as np
import pytest
import safetensors.numpy

from tests import models
from tests.harness import Server, arrays, error, eventually, request, together

STATE = {"state": [{"input": "before", "output": "after"}]}


def step(model, x, y, **more):
    return {"model": model, "inputs": {"x": x}, "outputs": {"y": y}, **more}


def add(server, name, sequence_id, amount, **flags):
    parameters = {"sequence_id": sequence_id, **{f"sequence_{flag}": value for flag, value in flags.items()}}
    return server.call(name, {"x": np.float32([[amount, 0]])}, parameters=parameters)


def total(reply):
    return arrays(reply)["y"][0, 0]


def accumulate(server, name, setting=STATE):
    server.upload(name, models.accumulator())
    assert server.put(f"/v2/models/{name}/state", json=setting).status_code == 200


def test_reformat_runs_on_a_device_and_is_timed(server):
    x = np.arange(2 * 3 * 3 * 6, dtype=np.int16).reshape(2, 3, 3, 6)
    blocked = arrays(
        server.post("/v2/reformat", json=request({"x": x}, parameters={"from": "NHWC", "to": "NCHWc4"}))
    )["x"]
    assert blocked.shape == (2, 2, 3, 3, 4) and blocked[1, 1, 2, 0].tolist() == [*x[1, 2, 0, 4:], 0, 0]
    back = request({"x": blocked}, parameters={"from": "NCHWc4", "to": "NHWC", "channels": 6})
    np.testing.assert_array_equal(arrays(server.post("/v2/reformat", json=back))["x"], x)
    assert "KCRS" in error(
        server.post("/v2/reformat", json=request({"x": x}, parameters={"from": "NHWC", "to": "KCRS"})), 400
    )
    eventually(
        lambda: server.metric("opserve_op_duration_seconds_count", model="_reformat", op_type="Transpose")
    )
    assert server.json("/v2/models/_reformat/profile")["runs"]


def test_layout_parameters_convert_around_the_run(server, name):
    scales = np.float32([1, 10, 100]).reshape(3, 1, 1)
    server.upload(
        name, models.parse("(float[N, 3, H, W] x) => (float[N, 3, H, W] y) { y = Mul(x, s) }", s=scales)
    )
    x, layout = models.floats(2, 4, 5, 3), {"layout": "NHWC", "model_layout": "NCHW"}
    body = request({"x": x}, outputs=[{"name": "y", "parameters": layout}])
    body["inputs"][0]["parameters"] = layout
    np.testing.assert_array_equal(
        arrays(server.post(f"/v2/models/{name}/infer", json=body))["y"], x * scales.ravel()
    )
    body["inputs"][0]["parameters"] = {"layout": "NHWC"}
    assert "model_layout" in error(server.post(f"/v2/models/{name}/infer", json=body), 400)


def test_a_pipeline_across_devices_survives_export(two_devices):
    server, x = two_devices, models.floats(5, 4)
    join = models.parse("(float[N, 3] a, float[N, 4] b) => (float[N, 7] y) { y = Concat<axis=1>(a, b) }")
    for name, model in {"left": models.mlp(), "right": models.plus(1), "join": join}.items():
        server.upload(name, model)
    server.batching("left", max_batch_size=2)
    last = {"model": "join", "inputs": {"a": "l", "b": "r"}, "outputs": {"y": "both"}}
    steps = [last, step("left", "in", "l", device="cpu:0"), step("right", "in", "r", device="cpu:1")]
    defined = server.put("/v2/pipelines/fork", json={"steps": steps, "outputs": ["both"]}).json()
    assert (defined["inputs"], defined["platform"]) == (
        [{"name": "in", "datatype": "FP32", "shape": [-1, 4]}],
        "ensemble",
    )
    by_hand = {"both": np.hstack([models.reference(models.mlp(), {"x": x})["y"], x + 1])}
    models.assert_close(server.infer("fork", {"in": x}), by_hand)
    for name, device in (("left", "cpu:0"), ("right", "cpu:1")):
        assert [each.labels["device"] for each in server.samples("opserve_batch_rows_count", model=name)] == [
            device
        ]
    eventually(
        lambda: (
            {"Tanh", "Add", "Concat"}
            <= {op["op_type"] for op in server.json("/v2/models/fork/profile")["ops"]}
        )
    )
    assert [task["op_type"] for task in server.json("/v2/models/fork/plan")["tasks"]][-1] == "Concat"
    assert server.get("/v2/models/fork/graph?format=svg").status_code == 200

    with Server("--devices", "cpu:0,cpu:1") as fresh:
        fresh.upload("copy", server.get("/v2/models/fork/export").content)
        for _ in range(2):
            models.assert_close(fresh.infer("copy", {"in": x}), by_hand)
            assert fresh.infer("right", {"x": x})["y"].tolist() == (x + 1).tolist()
            assert fresh.batching("left")["max_batch_size"] == 2
            fresh.restart()


@pytest.mark.parametrize(
    ("steps", "cause"),
    [
        ([step("p_plus", "a", "b"), step("p_plus", "b", "a")], "cycle"),
        ([step("p_absent", "a", "b")], "p_absent"),
        ([{"model": "p_plus", "inputs": {"z": "a"}, "outputs": {"y": "b"}}], "no input 'z'"),
        ([step("p_plus", "a", "c")], "no step writes the output 'b'"),
        ([step("p_plus", "a", "c"), step("p_gather", "c", "b")], "INT64"),
        ([step("p_mlp", "a", "c"), step("p_mlp", "c", "b")], "[-1, 4]"),
        ([step("p_plus", "a", "b", device="cuda:3")], "cuda:3"),
    ],
)
def test_a_pipeline_is_checked_when_it_is_defined(server, steps, cause):
    for name, model in {"p_plus": models.plus(1), "p_mlp": models.mlp(), "p_gather": models.gather()}.items():
        server.upload(f"{name}/versions/1", model)
    assert cause in error(server.put("/v2/pipelines/broken", json={"steps": steps, "outputs": ["b"]}), 400)
    assert server.status("/v2/models/broken") == 404


def test_loading_a_pipeline_brings_back_the_steps_that_went_with_it(server, name):
    server.upload(f"{name}_step", models.plus(1))
    for pipeline, called in ((f"{name}_inner", f"{name}_step"), (name, f"{name}_inner")):
        body = {"steps": [step(called, "x", "y")], "outputs": ["y"]}
        assert server.put(f"/v2/pipelines/{pipeline}", json=body).status_code == 200
    control, x = f"/v2/repository/models/{name}", {"x": np.float32([[1, 2]])}
    assert (
        server.post(f"{control}/unload", json={"parameters": {"unload_dependents": True}}).status_code == 200
    )
    assert "unloaded" in error(server.call(f"{name}_step", x), 404)
    assert server.post(f"{control}/load").status_code == 200
    assert server.infer(name, x)["y"].tolist() == [[2, 3]]


def test_sequences_are_kept_apart_readable_and_never_restart_silently(server, name):
    accumulate(server, name)

    def count(sequence_id):
        return [
            total(add(server, name, sequence_id, len(str(sequence_id)), start=turn == 0))
            for turn in range(10)
        ]

    ids = [1, "1", 22, "three"]
    assert together(count, ids) == [[len(str(each)) * turn for turn in range(1, 11)] for each in ids]
    assert server.json(f"/v2/models/{name}/state/three")["inputs"][0]["data"] == [50, 0]
    assert len(server.json(f"/v2/models/{name}/state")["sequences"]) == 4
    assert server.delete(f"/v2/models/{name}/state/three").status_code == 200
    assert list(arrays(add(server, name, 22, 1, end=True))) == ["y"]
    for gone in ("three", 22, "never"):
        assert "no open sequence" in error(add(server, name, gone, 1), 400)
    error(server.call(name, {"x": models.floats(1, 3)}, parameters={"sequence_id": 1}), 400)
    assert total(add(server, name, 1, 1)) == 11


def test_initial_state_and_expiry(server, name):
    accumulate(
        server,
        name,
        {"state": [{"input": "before", "output": "after", "initial": [[5, 6]]}], "idle_seconds": 0.3},
    )
    assert total(add(server, name, 1, 1, start=True)) == 6
    eventually(lambda: not server.json(f"/v2/models/{name}/state")["sequences"])
    assert "expired" in error(add(server, name, 1, 1), 400)


def test_a_sequence_stays_on_its_version(server, name):
    accumulate(server, name)
    add(server, name, 1, 5, start=True)
    server.upload(name, models.accumulator())
    old, new = add(server, name, 1, 1), add(server, name, 2, 1, start=True)
    assert [(total(each), each.json()["model_version"]) for each in (old, new)] == [(6, "1"), (1, "2")]
    server.delete(f"/v2/models/{name}/versions/1")
    assert "lost" in error(add(server, name, 1, 1), 400)


def test_a_failed_pipeline_leaves_the_state_untouched(server, name):
    accumulate(server, name)
    server.upload(name + "_lookup", models.gather())
    steps = [step(name, "x", "y"), step(name + "_lookup", "index", "row")]
    assert (
        server.put(f"/v2/pipelines/{name}_both", json={"steps": steps, "outputs": ["y", "row"]}).status_code
        == 200
    )

    def call(index, start=False):
        inputs = {"x": np.float32([[1, 0]]), "index": np.int64([index])}
        return server.call(name + "_both", inputs, parameters={"sequence_id": 7, "sequence_start": start})

    assert total(call(0, start=True)) == 1
    assert "step 2" in error(call(999), 400)
    assert total(call(0)) == 2


def test_each_step_is_applied_once_across_worker_crashes():
    with Server() as server:
        accumulate(server, "sum")

        def work(sequence_id):
            for turn in range(1, 61):
                assert total(add(server, "sum", sequence_id, 1, start=turn == 1)) == turn
                if sequence_id == 1 and turn % 20 == 10:
                    os.kill(eventually(lambda: server.devices()[0]["pid"]), signal.SIGKILL)

        together(work, range(1, 5))
        assert server.metric("opserve_worker_restarts_total") >= 2


def test_new_weights_make_a_new_version(server, name):
    server.upload(name, models.mlp())
    v, x = models.floats(8, 3, seed=9), models.floats(2, 4)
    assert (
        server.post(f"/v2/models/{name}/weights", content=safetensors.numpy.save({"v": v})).json()["version"]
        == "2"
    )
    np.testing.assert_allclose(
        server.infer(name, {"x": x})["y"], np.tanh(x @ models.floats(4, 8, seed=1)) @ v, atol=1e-5
    )
    np.savez(wrong := io.BytesIO(), v=v.T)
    assert "'v'" in error(server.post(f"/v2/models/{name}/weights", content=wrong.getvalue()), 400)


def test_adapt_takes_images_as_clients_hold_them(server, name):
    server.upload(
        name,
        models.parse("(float[N, 3, 4, 4] x) => (float[N, 3] y) { p = GlobalAveragePool(x) y = Flatten(p) }"),
    )
    steps = {
        "layout": "NHWC",
        "model_layout": "NCHW",
        "datatype": "UINT8",
        "scale": 1 / 255,
        "mean": [0.1, 0.5, 0.3],
        "deviation": 2,
    }
    adapted = server.post(
        f"/v2/models/{name}/adapt", json={"inputs": {"x": steps}, "outputs": {"y": {"top_k": 1}}}
    ).json()
    assert adapted["inputs"] == [{"name": "x", "datatype": "UINT8", "shape": [-1, 4, 4, 3]}]
    image = np.random.default_rng(0).integers(0, 256, (2, 4, 4, 3), np.uint8)
    scores, outputs = ((image / 255 - steps["mean"]) / 2).mean((1, 2)), server.infer(name, {"x": image})
    np.testing.assert_allclose(outputs["y"][:, 0], scores.max(1), atol=1e-6)
    assert outputs["y_indices"][:, 0].tolist() == scores.argmax(1).tolist()
    assert server.batching(name)["merging"]


def test_quantize_publishes_nothing_beyond_the_tolerance(server, name):
    server.upload(name, models.heavy(2))
    samples = [request({"x": models.floats(32, 4, seed=seed)}) for seed in range(8)]
    report = server.post(f"/v2/models/{name}/quantize", json={"requests": samples, "tolerance": 1e-6}).json()
    assert not report["accepted"] and report["version"] is None and report["error"] > 1e-6
    assert server.json(f"/v2/models/{name}")["versions"] == ["1"]
