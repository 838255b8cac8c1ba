"""Nothing in a request reads or writes outside its folder, runs as code, or draws out a server path."""

import base64
import io
import json
import os
import pickle
import random
import sys
import tarfile

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from tests import models
from tests.e2e.safety.wire import ask, message, tarred, zipped
from tests.harness import ROOT, error

MODEL = models.plus(1).SerializeToString()


def discreet(server, text):
    for secret in (str(server.folder), str(ROOT), sys.prefix, "Traceback", "/onnxruntime_src"):
        assert secret not in text
    return text


@pytest.mark.parametrize(
    "name",
    ["..", ".", "%2e%2e", "..%2fout", "..%5cout", "%2fout", "a%00b", "a%0a", "~a", "a@1", "stats", "é" * 101],
)
def test_names_that_cannot_be_stored(plain, name):
    before, path = sorted(plain.store.rglob("*")), name.replace("é", "%C3%A9")
    pipeline = b'{"steps":[{"model":"plus","inputs":{"x":"a"},"outputs":{"y":"b"}}],"outputs":["b"]}'
    for route, body in (("models", MODEL), ("pipelines", pipeline)):
        reply = ask(plain, message("PUT", f"/v2/{route}/{path}", body))
        assert reply.status in (400, 404)
        discreet(plain, reply.body.decode())
    assert sorted(plain.store.rglob("*")) == before


def test_static_files_are_only_the_consoles(plain):
    for path in ("../access.py", "..%2faccess.py", "%2e%2e/%2e%2e/pyproject.toml", "__init__.py"):
        assert ask(plain, message("GET", f"/static/{path}")).status == 404


def test_archive_members_stay_in_their_folder(plain, tmp_path):
    outside = tmp_path / "escaped"
    names = [str(outside), "../" * 20 + str(outside), "a/../../escaped", "..\\..\\escaped"]
    archives = [pack({"model.onnx": MODEL, name: b"x"}) for pack in (zipped, tarred) for name in names]
    for kind in (tarfile.SYMTYPE, tarfile.LNKTYPE, tarfile.FIFOTYPE):
        archives.append(
            tarred({"model.onnx": MODEL, "a": {"type": kind, "linkname": str(tmp_path)}, "a/escaped": b"x"})
        )
    for archive in archives:
        assert "archive member" in discreet(plain, error(plain.put("/v2/models/out", content=archive), 400))
    assert not [*tmp_path.iterdir(), *plain.folder.rglob("escaped")]


def test_files_of_a_load_request_stay_in_their_folder(plain, tmp_path):
    for name in (str(tmp_path / "escaped"), "1/" + "../" * 20 + str(tmp_path / "escaped")):
        files = {f"file:{each}": base64.b64encode(MODEL).decode() for each in ("1/model.onnx", name)}
        reply = plain.post("/v2/repository/models/out/load", json={"parameters": {"config": "{}"} | files})
        discreet(plain, error(reply, 400))
    assert not list(tmp_path.iterdir())


def with_external_data(place, location):
    """A model that answers with the first 8 bytes of a file."""
    tensor = TensorProto(name="w", data_type=TensorProto.FLOAT, dims=[2], data_location=TensorProto.EXTERNAL)
    tensor.external_data.add(key="location", value=location)
    model = models.parse("(bool go) => (float[2] y) { y = Identity(w) }")
    graph, node = model.graph, model.graph.node[0]
    constant = helper.make_node("Constant", [], ["w"], value=tensor)
    if place == "initializer":
        graph.initializer.append(tensor)
    elif place == "attribute":
        graph.node.insert(0, constant)
    elif place == "sparse":
        graph.sparse_initializer.add(values=tensor, indices=helper.make_tensor("i", 7, [2], [0, 1]), dims=[2])
    elif place == "subgraph":
        inner = helper.make_node("Identity", ["w"], ["z"])
        branch = helper.make_graph([inner], "b", [], [helper.make_tensor_value_info("z", 1, [2])], [tensor])
        node.CopyFrom(helper.make_node("If", ["go"], ["y"], then_branch=branch, else_branch=branch))
    else:
        function = model.functions.add(domain="own", name="F", output=["w"], opset_import=model.opset_import)
        if place == "function default":
            function.attribute_proto.append(helper.make_attribute("given", tensor))
            constant.attribute[0].CopyFrom(
                onnx.AttributeProto(name="value", ref_attr_name="given", type="TENSOR")
            )
        function.node.append(constant)
        model.opset_import.add(domain="own", version=1)
        node.CopyFrom(helper.make_node("F", [], ["y"], domain="own"))
    return model.SerializeToString()


@pytest.mark.parametrize(
    "place", ["initializer", "attribute", "sparse", "subgraph", "function", "function default"]
)
def test_external_data_stays_in_its_folder(plain, tmp_path, name, place):
    secret, data = tmp_path / "secret", np.float32([4, 2]).tobytes()
    secret.write_bytes(data)
    for location in (str(secret), "../" * 20 + str(secret), "../../../../../log"):
        reply = plain.put(f"/v2/models/{name}", content=with_external_data(place, location))
        assert "external data" in discreet(plain, error(reply, 400)).lower()
    plain.upload(name, zipped({"model.onnx": with_external_data(place, "data/w"), "data/w": data}))
    assert plain.infer(name, {"go": np.array(True)})["y"].tolist() == [4, 2]


def test_a_config_names_only_its_own_files(plain, tmp_path):
    (tmp_path / "secret").write_text("hidden")
    output = f'output {{ name: "y" data_type: TYPE_FP32 dims: [-1, -1] label_filename: "{tmp_path}/secret" }}'
    archive = zipped({"1/model.onnx": MODEL, "config.pbtxt": output})
    assert "relative path" in error(plain.put("/v2/models/out", content=archive), 400)


def test_nothing_is_unpickled(plain, tmp_path):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "unpickled"),)

    npz = io.BytesIO()
    np.savez(npz, amount=np.array(Marker(), object))
    for content in (pickle.dumps(Marker()), npz.getvalue(), zipped({"a/data.pkl": pickle.dumps(Marker())})):
        error(plain.put("/v2/models/pickled", content=content), 400)
        error(plain.post("/v2/models/plus/weights", content=content), 400)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "settings",
    [
        {"batching": {"max_batch_size": -1, "other": []}},
        {"example": [["x", "FP32", [1, 9], "AAAA"]]},
        {"example": [["x", "FP32", [-1, -1], ""]]},
        {"state": {"links": [{"input": "x", "output": "y", "initial": ["x", "FP32", [1, 9], "AAAA"]}]}},
    ],
    ids=str,
)
def test_a_manifest_with_wrong_settings(plain, settings):
    archive = zipped({"model.onnx": MODEL, "opserve.json": json.dumps({"settings": settings})})
    assert "opserve.json" in error(plain.put("/v2/models/manifest", content=archive), 400)


def test_an_export_leaves_nothing_behind(plain):
    for headers in ({}, {"Range": "bytes=99999999-"}, {"Range": "nonsense"}):
        assert plain.get("/v2/models/plus/export", headers=headers).content.startswith(b"PK")
    assert not list(plain.temporary.rglob("archive.zip"))


def test_a_model_with_unreadable_names_or_types(plain):
    untyped = onnx.load_from_string(with_external_data("initializer", "w"))
    untyped.graph.initializer[0].ClearField("data_type")
    assert "datatype" in error(plain.put("/v2/models/odd", content=untyped.SerializeToString()), 400)
    assert "UTF-8" in error(plain.put("/v2/models/odd", content=MODEL.replace(b"\1N", b"\1\xff")), 400)


@pytest.mark.parametrize("count", [15, pytest.param(150, marks=pytest.mark.slow)])
def test_a_damaged_model_is_served_or_refused_discreetly(plain, count):
    rng = random.Random(count)
    samples = [MODEL, models.gather().SerializeToString(), with_external_data("subgraph", "w")]
    for _ in range(count):
        content = bytearray(rng.choice(samples))
        content[rng.randrange(len(content))] = rng.choice([0, 1, 2, 0x7F, 0xFF, rng.randrange(256)])
        reply = plain.put("/v2/models/damaged", content=zipped({"model.onnx": bytes(content), "w": bytes(8)}))
        assert reply.status_code in (200, 400), (reply.text, content.hex())
        discreet(plain, reply.text)
        plain.delete("/v2/models/damaged")
