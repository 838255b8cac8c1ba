"""Holding, sharing, shadowing, promoting and rolling back. Version N adds N, so its replies identify it."""

import io
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from tests import models
from tests.e2e.text import folders
from tests.harness import arrays, error, eventually

X = {"x": np.array([[3, 4]], np.float32)}


def hold(server, name, model):
    reply = server.put(f"/v2/models/{name}?promote=false", content=model.SerializeToString())
    assert reply.status_code == 200, reply.text
    return reply.json()


def traffic(server, name, **change):
    path = f"/v2/models/{name}/traffic"
    reply = server.patch(path, json=change) if change else server.get(path)
    assert reply.status_code == 200, reply.text
    return reply.json()


def answering(server, name, **more):
    """The version that a reply names, after checking that this version computed it."""
    reply = server.call(name, X, **more)
    added, named = arrays(reply)["y"] - X["x"], int(reply.json()["model_version"])
    assert added.tolist() == [[named, named]]
    return named


def pipeline(server, name, step, version=None):
    steps = [{"model": step, "version": version, "inputs": {"x": "x"}, "outputs": {"y": "y"}}]
    assert server.put(f"/v2/pipelines/{name}", json={"steps": steps, "outputs": ["y"]}).status_code == 200


@pytest.fixture
def held(server, name):
    """A model whose version 1 serves and whose version 2 is held."""
    server.upload(name, models.plus(1))
    assert hold(server, name, models.plus(2))["promoted"] is False
    return name


def test_hold_share_promote_and_roll_back(server, held):
    assert traffic(server, held)["weights"] == {"1": 1}
    assert (answering(server, held), answering(server, f"{held}/versions/2")) == (1, 2)
    assert server.upload(held, models.plus(3))["promoted"] is False
    assert server.json(f"/v2/models/{held}")["version"] == "1"

    assert traffic(server, held, weights={"1": 1, "2": 3})["shares"] == {"1": 0.25, "2": 0.75}
    counts = Counter(answering(server, held) for _ in range(200))
    assert counts.keys() == {1, 2} and 15 < counts[1] < 90
    assert server.metric("opserve_traffic_ratio", model=held, version="2") == 0.75
    pipeline(server, f"{held}_p", held)
    assert {server.infer(f"{held}_p", X)["y"][0, 0] for _ in range(80)} == {4, 5}

    for weights, version in (({"2": 1, "3": 0}, 2), ({"1": 1}, 1), (None, 3)):
        assert traffic(server, held, weights=weights)["default_version"] == str(version)
        assert {answering(server, held) for _ in range(5)} == {version}


def test_bad_traffic_is_refused_and_changes_nothing(server, held):
    for change, words in (
        ({"weights": {"7": 1}}, "version 7"),
        ({"weights": {"1": 1, "7": 0}}, "version 7"),
        ({"weights": {}}, "above 0"),
        ({"weights": {"1": 0}}, "above 0"),
        ({"weights": {"1": -1}}, "weights"),
        ({"weights": {"one": 1}}, "weights"),
        ({"weights": {"1": "NaN"}}, "weights"),
        ({"weights": {"2": 1}, "shadow": {"version": 9}}, "shadow names version 9"),
        ({"shadow": {"version": 2, "share": 10}}, "share"),
        ({"shadow": {"share": 0.5}}, "version"),
        ({"shadow": {"version": 2, "ratio": 1}}, "unknown field 'ratio'"),
        ({"wieghts": None}, "unknown field 'wieghts'"),
    ):
        assert words in error(server.patch(f"/v2/models/{held}/traffic", json=change), 400), change
    assert (traffic(server, held)["weights"], traffic(server, held)["shadow"]) == ({"1": 1}, None)
    error(server.get("/v2/models/nobody/traffic"), 404)


def test_a_sequence_stays_put_whatever_the_weights(server, name):
    server.upload(name, models.accumulator())
    state = {"state": [{"input": "before", "output": "after"}]}
    assert server.put(f"/v2/models/{name}/state", json=state).status_code == 200
    hold(server, name, models.accumulator())
    traffic(server, name, weights={"1": 1, "2": 1}, shadow={"version": 2})

    def step(sequence, count):
        reply = server.call(name, X, parameters={"sequence_id": sequence, "sequence_start": count == 1})
        assert arrays(reply)["y"].tolist() == (count * X["x"]).tolist()
        return reply.json()["model_version"]

    began = [step(each, 1) for each in range(1, 21)]
    assert set(began) == {"1", "2"}
    assert [step(each, 2) for each in range(1, 21)] == began
    traffic(server, name, weights={"2": 1})
    assert [step(each, 3) for each in range(1, 21)] == began
    assert traffic(server, name)["comparison"]["requests"] == 0


def test_every_new_version_can_be_held_and_tells_its_changes(server, name):
    first = server.upload(name, models.mlp())
    assert (first["promoted"], first["compared_with"], first["changes"]) == (True, None, [])
    wider = hold(server, name, models.mlp(width=8))
    assert wider["compared_with"] == "1"
    assert [(each["message"], each["breaking"]) for each in wider["changes"]] == [
        ("input 'x' was FP32 [-1, 4] and is now FP32 [-1, 8]", True)
    ]
    assert traffic(server, name)["changes"] == {"2": wider["changes"]}
    np.savez(weights := io.BytesIO(), v=models.floats(8, 3))
    for route, body in (
        ("weights", {"content": weights.getvalue()}),
        ("adapt", {"json": {"outputs": {"y": {"top_k": 1}}}}),
    ):
        server.upload(other := f"{name}_{route}", models.mlp())
        reply = server.post(f"/v2/models/{other}/{route}?promote=false", **body).json()
        assert (reply["promoted"], bool(reply["changes"])) == (False, route == "adapt")
        assert traffic(server, other)["shares"] == {"1": 1}


def test_what_is_needed_is_deleted_only_by_force(server, held):
    path = f"/v2/models/{held}"
    pipeline(server, inner := f"{held}_inner", held, 2)
    pipeline(server, outer := f"{held}_outer", inner)
    assert "weights" in error(server.delete(f"{path}/versions/1"), 409)
    assert inner in error(server.delete(f"{path}/versions/2"), 409)
    assert inner in error(server.delete(path), 409)
    assert outer in error(server.delete(f"/v2/models/{inner}/versions/1"), 409)

    assert server.delete(f"{path}/versions/1?force=true").status_code == 200
    assert "held" in error(server.call(held, X), 404)
    assert traffic(server, held)["weights"] == {}

    assert server.delete(f"{path}?force=true").status_code == 200
    index, listed = server.post("/v2/repository/index").json(), server.json("/v2/models")["models"]
    for broken in (inner, outer):
        assert server.status(f"/v2/models/{broken}/ready") != 200
        assert server.metric("opserve_model_ready", model=broken) == 0
        rows = [each for each in index + listed if each["name"] == broken]
        assert [(each["state"], held in each["reason"]) for each in rows] == [("UNAVAILABLE", True)] * 2
    assert server.upload(held, models.plus(3))["promoted"]
    assert answering(server, held) == 3


def test_a_shadow_is_compared_and_counts_nowhere_else(server, held):
    traffic(server, held, shadow={"version": "2", "share": 1})
    pipeline(server, f"{held}_p", held)
    assert {answering(server, held) for _ in range(20)} == {1}
    server.infer(f"{held}_p", X)
    answering(server, f"{held}/versions/1")

    def settled():
        compared = traffic(server, held)["comparison"]
        return compared["requests"] + compared["dropped"] == 21 and compared

    compared = eventually(settled, 60)
    assert compared["error"] == pytest.approx(np.linalg.norm([1, 1]) / np.linalg.norm([4, 5]))
    assert (compared["failures"], compared["top1_agreement"]) == (0, 1)
    assert compared["serving_run_ms"] > 0 and compared["candidate_run_ms"] > 0
    own = {"model": held, "version": "2"}
    assert server.metric("opserve_shadow_requests_total", result="compared", **own) == compared["requests"]
    assert server.metric("opserve_shadow_error_ratio", **own) == pytest.approx(compared["error"])
    for metric in ("opserve_requests_total", "opserve_batch_rows_count", "nv_inference_exec_count"):
        assert server.metric(metric, **own) == 0
    assert server.delete(f"/v2/models/{held}/versions/2").status_code == 200
    assert traffic(server, held)["shadow"] is None


def test_the_commands(server, name, tmp_path):
    def run(*arguments):
        command = [sys.executable, "-m", "opserve", *arguments, "--url", server.url]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        return done.stdout + done.stderr

    server.upload(name, models.mlp())
    (file := tmp_path / f"{name}.onnx").write_bytes(models.mlp(width=8).SerializeToString())
    pushed = run("push", file, "--no-promote")
    assert "by its number only" in pushed and "is now FP32 [-1, 8]" in pushed
    shown = run("traffic", name, "--weights", "1=90%, 2=10%", "--shadow", "2=0.5")
    assert "90.0%" in shown and "is now FP32 [-1, 8]" in shown and "shadows 50%" in shown
    assert traffic(server, name)["shares"] == {"1": 0.9, "2": 0.1}
    assert "--weights cannot take 'two'" in run("traffic", name, "--weights", "two")


def test_the_task_routes_follow_the_weights_and_are_shadowed(server, name, tmp_path):
    folder = folders.write(tmp_path / name, files={"modules.json": folders.steps("Pooling", "Normalize")})
    archive = Path(shutil.make_archive(str(folder), "zip", folder))
    texts = [folders.text(words, words) for words in (5, 1, 12)]
    for version, pooling in enumerate(("mean", "cls", "mean"), 1):
        server.upload(name, archive)
        server.patch(
            f"/v2/models/{name}/versions/{version}/task", json={"pooling": pooling}
        ).raise_for_status()
    expected = {pooling: folders.embeddings(texts, pooling) for pooling in ("mean", "cls")}

    def poolings_used():
        data = server.post("/v1/embeddings", json={"model": name, "input": texts}).json()["data"]
        vectors = [each["embedding"] for each in data]
        return tuple(each for each, wanted in expected.items() if np.allclose(vectors, wanted, atol=1e-4))

    traffic(server, name, weights={"1": 1, "2": 1}, shadow={"version": 3})
    assert {poolings_used() for _ in range(40)} == {("mean",), ("cls",)}
    eventually(lambda: traffic(server, name)["comparison"]["requests"], 60)
    compared = traffic(server, name)["comparison"]
    assert compared["error"] < 1e-4
    assert compared["dropped"] and "task settings" in compared["last_failure"]
