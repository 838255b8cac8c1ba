"""Classes, scalars and shapes by Triton's rules, and the configs that uploads bring."""

import io
import json
import subprocess
import sys
import zipfile

import numpy as np
import pytest

from tests.e2e.triton.support import amount, save_with_external_data
from tests.harness import ROOT, Server, error
from tests.models import gather, identity, parse, plus

LABELS = "ant\nbee\ncat\ndog\n"
SCORES = np.float32([[0.1, 0.2, 0.9, 0.5], [0.3, 0.8, 0, 0.1]])
BEST = [["0.900000:2:cat", "0.500000:3:dog"], ["0.800000:1:bee", "0.300000:0:ant"]]
SCALED = "(float[N, 2] x, float k) => (float y) { p = Mul(x, k) y = ReduceSum<keepdims = 0>(p) }"
PICKED = """(float[N, 4] x) => (float[N, 4] y, int64[N] best) {
    y = Relu(x) best = ArgMax<axis = 1, keepdims = 0>(x) }"""


def archive(model, config=None, **files):
    files |= {"1/model.onnx": model.SerializeToString()} | ({"config.pbtxt": config} if config else {})
    with zipfile.ZipFile(content := io.BytesIO(), "w") as zipped:
        for name, data in files.items():
            zipped.writestr(name, data)
    return content.getvalue()


def classes(server, name, scores=SCORES):
    outputs = server.infer(name, {"x": scores}, outputs=[{"name": "y", "parameters": {"classification": 2}}])
    assert list(outputs) == ["y"]
    return outputs["y"].tolist()


@pytest.mark.parametrize(("shape", "dims"), [("1, 4", [4]), ("1, 4, 1, 1", [4]), ("1, 4", [2, 2])])
def test_a_reshaped_output_without_batching_is_ranked_whole(client, served, name, shape, dims):
    form = f"dims: {dims} reshape {{ shape: [{shape}] }}"
    config = f'input {{ name: "x" {form} }} output {{ name: "y" {form} label_filename: "names" }}'
    served.upload(name, archive(identity(shape=f"[{shape}]"), config, names=LABELS))
    wanted = [client.module.InferRequestedOutput("y", class_count=2)]
    got = client.call(name, {"x": SCORES[0].reshape(dims)}, outputs=wanted).as_numpy("y")
    assert [each.decode() for each in got] == BEST[0]


@pytest.mark.parametrize("dims", [[1], [1, 1]])
def test_scalars_are_listed_with_sizes_of_one(client, served, name, dims):
    config = f'input [{{ name: "x" dims: [-1, 2] }}, {{ name: "k" dims: {dims} }}]'
    config += f'output {{ name: "y" dims: {dims} }}'
    served.upload(name, archive(parse(SCALED), config))
    y = client.call(name, {"x": np.float32([[1, 2]]), "k": np.full(dims, 3, np.float32)}).as_numpy("y")
    assert (list(y.shape), y.item()) == (dims, 9)
    assert "[2]" in error(
        served.put(f"/v2/models/{name}", content=archive(parse(SCALED), 'input { name: "k" dims: 2 }')), 400
    )


def test_a_scalar_output_of_undeclared_rank_comes_in_its_listed_shape(served, name):
    model = parse("(float[N] x, int64[M] to) => (float[] y) { y = Reshape(x, to) }")
    served.upload(name, archive(model, 'output { name: "y" dims: 1 }'))
    assert served.infer(name, {"x": np.float32([4]), "to": np.int64([])})["y"].tolist() == [4]


@pytest.mark.parametrize(
    ("model", "config"),
    [
        (parse(SCALED), None),
        (parse(SCALED), 'input { name: "k" dims: 1 }'),
        (parse(PICKED), None),
        (parse(PICKED), 'max_batch_size: 4 output { name: "best" dims: 1 reshape {} }'),
        (gather(), "max_batch_size: 4"),
        (
            parse("(float[N, 2] x, float[2] b) => (float[N, 2] y) { y = Add(x, b) }", b=np.float32([1, 2])),
            None,
        ),
    ],
    ids=["scalars", "listed scalar", "bare output", "column", "bare input", "optional input"],
)
def test_metadata_and_config_agree_on_shapes(client, served, name, model, config):
    served.upload(name, archive(model, config))
    metadata, described = client.get_model_metadata(name), client.config(name)
    batch = [-1] if described.get("max_batch_size") else []
    for side in ("input", "output"):
        shapes = {each["name"]: list(map(int, each.get("shape", []))) for each in metadata[f"{side}s"]}
        assert shapes == {
            each["name"]: batch + list(map(int, each.get("dims", []))) for each in described[side]
        }


def test_classes_after_top_k_last_through_variants_exports_and_restarts():
    listed = 'max_batch_size: 4 output { name: "y" dims: 4 label_filename: "names" }'
    zipped = """(float[N, 4] x) => (seq(map(string, float)) y) {
        y = ai.onnx.ml.ZipMap<classlabels_strings = ["ant", "bee", "cat", "dog"]>(x) }"""
    sources = {
        "file": archive(parse(PICKED), **{"labels.txt": LABELS}),
        "config": archive(parse(PICKED), listed, names=LABELS),
        "zipmap": parse(zipped),
    }
    with Server() as server:
        for name, source in sources.items():
            server.upload(name, source)
            assert classes(server, name) == BEST
            assert server.post(f"/v2/models/{name}/adapt", json={"outputs": {"y": {"top_k": 3}}}).is_success
        assert server.post("/v2/models/file/adapt", json={"inputs": {"x": {"datatype": "FP32"}}}).is_success
        server.upload("exported", server.get("/v2/models/config/export").content)
        for name, outputs in (("piped", ["y", "at"]), ("blind", ["y"])):
            step = {"model": "file", "inputs": {"x": "x"}, "outputs": {"y": "y", "y_indices": "at"}}
            assert server.put(f"/v2/pipelines/{name}", json={"steps": [step], "outputs": outputs}).is_success
        server.restart()
        for name in (*sources, "exported", "piped"):
            assert classes(server, name) == BEST, name
        wanted = [{"name": "y", "parameters": {"classification": 1}}]
        assert "needs their indices" in error(server.call("blind", {"x": SCORES}, outputs=wanted), 400)
        assert json.loads(server.json("/v2/models/exported")["properties"]["classes"]) == LABELS.split()


@pytest.mark.parametrize(
    ("config", "files", "named"),
    [
        ("version_policy { latest { num_versions: 1 } }", {}, "version_policy"),
        ("version_policy { specific { versions: 7 } }", {}, "version_policy"),
        ("version_policy { all {} }", {"2/model.onnx": plus(2).SerializeToString()}, "version_policy"),
        (
            'default_model_filename: "b.onnx"',
            {"1/b.onnx": plus(2).SerializeToString()},
            "default_model_filename",
        ),
        (None, {"1/config.pbtxt": "max_batch_size: 2", "notes": ""}, "1/config.pbtxt"),
        (None, {"opserve.json": '{"settings": {"bathing": {}}}'}, "bathing"),
    ],
)
def test_an_upload_refuses_what_it_would_ignore(served, name, config, files, named):
    assert named in error(served.put(f"/v2/models/{name}", content=archive(plus(1), config, **files)), 400)


def test_an_export_is_taken_whatever_policy_selected_it(served, name):
    served.upload(name, served.get("/v2/models/specific/export").content)
    assert amount(served, name) == 3
    assert served.json(f"/v2/models/{name}/config")["version_policy"] == {"all": {}}
    assert "from 1 up" in error(served.put(f"/v2/models/{name}/versions/0", content=archive(plus(1))), 400)


def test_a_graph_without_its_weights_points_to_push_which_works(served, tmp_path):
    model = save_with_external_data(6, tmp_path / "ne\u0301t.onnx")
    assert "opserve push" in error(served.put("/v2/models/n\u00e9t", content=model.read_bytes()), 400)
    command = [sys.executable, "-m", "opserve", "push", model, "--url", served.url]
    subprocess.run(command, cwd=ROOT, check=True, capture_output=True)
    assert amount(served, "n\u00e9t") == 6
