"""The tuning routes and command, with the real candidates."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest

import opserve
from tests import models
from tests.harness import ROOT, Server, error, eventually, request, together


def serving(report):
    (only,) = [each for each in report["candidates"] if each["serving"]]
    return only


def command(*arguments):
    done = subprocess.run(
        [sys.executable, "-m", "opserve", *map(str, arguments)], capture_output=True, text=True, cwd=ROOT
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_tolerance_is_a_setting_like_any_other(server, name):
    server.upload(name, models.mlp())
    path = f"/v2/models/{name}/tuning"
    report = server.json(path)
    assert (report["tolerance"], report["state"], serving(report)["name"]) == (0, "waiting", "original")

    for bad in (
        '{"tolerance": -0.1}',
        '{"tolerance": "a"}',
        '{"tolerance": "nan"}',
        '{"tolerence": 0.1}',
        "{}",
    ):
        assert "toler" in error(server.patch(path, content=bad), 400)
    assert "'x'" in error(server.post(path, json={"requests": [request({"x": models.floats(1, 5)})]}), 400)

    assert server.patch(path, json={"tolerance": 0.02}).json()["tolerance"] == 0.02
    server.upload(name, models.mlp(width=5))
    server.upload(f"{name}_copy", server.get(f"/v2/models/{name}/export").content)
    assert (
        server.json(path)["tolerance"] == server.json(f"/v2/models/{name}_copy/tuning")["tolerance"] == 0.02
    )
    assert server.patch(path, json={"tolerance": None}).json()["tolerance"] == 0


def test_the_python_api_checks_its_tolerance():
    with pytest.raises(opserve.InvalidError, match="tolerance"):
        opserve.Runtime(tolerance=-1)


@pytest.mark.slow
def test_a_batch_of_one_merges_once_tuned_and_still_does_after_a_restart(tmp_path):
    # The weights are so large that several rows take hardly longer than one.
    model = models.parse(
        "(float[1, 4] x) => (float[1, 4] y) "
        "{ a = MatMul(x, u) b = Tanh(a) c = MatMul(b, w) d = Tanh(c) y = MatMul(d, v) }",
        u=models.floats(4, 1024),
        w=models.floats(1024, 1024, seed=1) / 32,
        v=models.floats(1024, 4, seed=2) / 32,
    )
    onnx.save(model, tmp_path / "one.onnx")
    inputs = [{"x": models.floats(1, 4, seed=seed)} for seed in range(16)]
    expected = models.reference(model, inputs)

    def check_answers():
        for actual, wanted in zip(
            together(lambda each: server.infer("one", each), inputs), expected, strict=True
        ):
            models.assert_close(actual, wanted, 1e-4)
        several = server.infer("one", {"x": np.concatenate([each["x"] for each in inputs])})
        np.testing.assert_allclose(several["y"], np.concatenate([each["y"] for each in expected]), atol=1e-4)

    with Server(tmp_path / "one.onnx") as server:
        check_answers()
        assert not server.batching("one")["merging"]
        table = command("tune", "one", "--url", server.url)
        winner = serving(server.json("/v2/models/one/tuning"))
        assert winner["exact"] and winner["name"] in table and server.batching("one")["merging"]
        runs = server.metric("opserve_batch_rows_count")
        check_answers()
        assert server.metric("opserve_batch_rows_count") - runs < 2 * len(inputs)
        assert server.metric("opserve_requests_total", status="200") == 2 * (len(inputs) + 1)

        server.restart()
        assert serving(server.json("/v2/models/one/tuning")) == winner and server.batching("one")["merging"]
        check_answers()
        assert "--tolerance 0.02" in command("profile", "one", "--url", server.url).splitlines()[-1]


@pytest.mark.slow
def test_a_real_narrower_build_exports_its_error_and_gives_way_to_the_original():
    model = models.heavy(layers=4)
    inputs = [{"x": models.floats(8, 4, seed=seed)} for seed in range(32)]
    with Server("--tolerance", 0.2, "--no-tuning") as server:
        server.upload("m", model)
        assert server.json("/v2/models/m/tuning")["state"] == "off"
        reply = server.post(
            "/v2/models/m/tuning", content=json.dumps({"requests": list(map(request, inputs))})
        )
        assert reply.status_code == 200, reply.text
        if (winner := serving(reply.json()))["exact"]:
            pytest.skip(f"no narrower build is faster on this processor: {reply.text}")

        def live_error():
            server.infer("m", inputs[0])
            return server.metric("opserve_build_error_ratio", model="m", device="cpu")

        assert 0 < winner["error"] <= 0.2 and 0 < eventually(live_error) <= 0.2
        assert serving(server.patch("/v2/models/m/tuning", json={"tolerance": 0}).json())["exact"]
        models.assert_close(server.infer("m", inputs[0]), models.reference(model, inputs[0]), 1e-4)
        assert not server.samples("opserve_build_error_ratio")
