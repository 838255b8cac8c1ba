"""The Open Inference Protocol, through curl-like JSON and the unmodified tritonclient."""

import asyncio
import json

import ml_dtypes
import numpy as np
import onnx
import pytest
import tritonclient.http as triton
import tritonclient.http.aio as triton_aio
from skl2onnx import to_onnx
from sklearn.ensemble import RandomForestClassifier
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tests import models
from tests.harness import error, request

EDGES = {
    "bool": np.array([True, False, True]),
    **{
        kind: np.array([np.iinfo(kind).min, 1, np.iinfo(kind).max], kind)
        for kind in (f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
    },
    "float16": np.array([1.5, -65504, 6e-8], np.float16),
    "bfloat16": np.array([1.5, -3e38, 0.1], ml_dtypes.bfloat16),
    "float": np.array([0.1, -3.4e38, 1e-45], np.float32),
    "double": np.array([0.1, -1.7e308, 5e-324]),
    "string": np.array(["日本語", "", "a\0b"], object),
}


@pytest.fixture(scope="module")
def every_type(server):
    inputs = ", ".join(f"{kind}[N] x_{kind}" for kind in EDGES)
    outputs = inputs.replace("x_", "y_")
    nodes = " ".join(f"y_{kind} = Identity(x_{kind})" for kind in EDGES)
    server.upload("every_type", models.parse(f"({inputs}) => ({outputs}) {{ {nodes} }}"))
    for kind in EDGES:
        server.upload(f"identity_{kind}", models.identity(kind, "[]"))
    return "every_type"


def binary_inputs(arrays, module=triton):
    return [
        module.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
        for name, array in arrays.items()
    ]


def send(server, kind, datatype, shape, data):
    body = f'{{"inputs":[{{"name":"x","datatype":"{datatype}","shape":{shape},"data":{data}}}]}}'
    return server.post(f"/v2/models/identity_{kind}/infer", content=body)


def test_every_datatype_in_binary(server, every_type):
    with triton.InferenceServerClient(server.address) as client:
        result = client.infer(
            every_type, binary_inputs({f"x_{kind}": array for kind, array in EDGES.items()})
        )
    for kind, array in EDGES.items():
        expected = [each.encode() for each in array] if kind == "string" else array.tolist()
        assert result.as_numpy(f"y_{kind}").tolist() == expected


def test_every_datatype_in_json(server, every_type):
    outputs = server.infer(every_type, {f"x_{kind}": array for kind, array in EDGES.items()})
    for kind, array in EDGES.items():
        assert outputs[f"y_{kind}"].dtype == array.dtype
        assert outputs[f"y_{kind}"].tolist() == array.tolist()


def test_the_async_client_with_health_and_metadata(server, name):
    model, x = models.mlp(), models.floats(5, 4)
    onnx.helper.set_model_props(model, {"trained_on": "noise"})
    server.upload(name, model)

    async def talk():
        async with triton_aio.InferenceServerClient(server.address) as client:
            assert await client.is_server_live() and await client.is_server_ready()
            assert await client.is_model_ready(name, "1") and not await client.is_model_ready(name, "2")
            assert "binary_tensor_data" in (await client.get_server_metadata())["extensions"]
            with pytest.raises(InferenceServerException, match="Request for unknown model"):
                await client.get_model_metadata("absent")
            return await client.get_model_metadata(name), await client.infer(
                name, binary_inputs({"x": x}, triton_aio), request_id="r1"
            )

    metadata, result = asyncio.run(talk())
    assert metadata == {
        "name": name,
        "versions": ["1"],
        "platform": "onnxruntime_onnx",
        "inputs": [{"name": "x", "datatype": "FP32", "shape": [-1, 4]}],
        "outputs": [{"name": "y", "datatype": "FP32", "shape": [-1, 3]}],
        "properties": {"trained_on": "noise"},
    }
    assert result.get_response()["id"] == "r1"
    models.assert_close({"y": result.as_numpy("y")}, models.reference(model, {"x": x}))


@pytest.mark.parametrize(
    ("kind", "datatype", "shape", "data", "named"),
    [
        ("int8", "INT8", [1], "[128]", "128"),
        ("uint8", "UINT8", [1], "[-1]", "-1"),
        ("int64", "INT64", [1], "[9223372036854775808]", "9223372036854775808"),
        ("uint64", "UINT64", [1], "[18446744073709551616]", "18446744073709551616"),
        ("int32", "INT32", [2], "[1, 2.5]", "2.5"),
        ("int64", "INT64", [1], "[NaN]", "NaN"),
        ("float16", "FP16", [1], "[70000]", "70000"),
        ("float", "FP32", [1], "[1e39]", "1e+39"),
        ("float", "FP32", [2], "[1, null]", "null"),
        ("float", "FP32", [1], '["1"]', '"1"'),
        ("float", "FP32", [3], "[1, 2]", "needs 3"),
        ("float", "FP32", [2, 2], "[[1, 2, 3], [4]]", "ragged"),
        ("float", "FP32", [3, 2], "[[1, 2, 3], [4, 5, 6]]", "nested"),
        ("float", "FP64", [1], "[1]", "takes FP32"),
        ("string", "BYTES", [1], "[1]", "strings"),
    ],
)
def test_a_value_that_does_not_fit_is_refused_by_name(server, every_type, kind, datatype, shape, data, named):
    message = error(send(server, kind, datatype, shape, data), 400)
    assert "'x'" in message and named in message


@pytest.mark.parametrize(
    ("shape", "data", "flat"),
    [
        ([2, 2], "[[1, 2], [3, 4]]", [1, 2, 3, 4]),
        ([], "[7]", [7]),
        ([], "7", [7]),
        ([0, 6], "[]", []),
        ([2, 0], "[[], []]", []),
    ],
)
def test_any_rank_nesting_and_empty_tensors(server, every_type, shape, data, flat):
    (output,) = send(server, "int32", "INT32", shape, data).json()["outputs"]
    assert (output["shape"], output["data"]) == (shape, flat)


def test_non_finite_numbers_travel_both_ways(server, name, every_type):
    server.upload(name, models.parse("(float[N] x) => (float[N] y) { y = Log(x) }"))
    assert '"data":[NaN,-Infinity,0.0]' in server.call(name, {"x": np.float32([-1, 0, 1])}).text
    assert (
        '"data":[NaN,Infinity,-Infinity]'
        in send(server, "float16", "FP16", [3], "[NaN, Infinity, -Infinity]").text
    )


def test_scalars_optional_inputs_and_a_subset_of_outputs(server, name):
    graph = """(float[N, 2] x, float k, float[2] bias) => (float[N, 2] y, float[N, 2] z) {
        y = Mul(x, k) z = Add(y, bias) }"""
    server.upload(name, models.parse(graph, bias=np.float32([10, 20])))
    x = np.float32([[1, 2]])
    assert server.infer(name, {"k": np.float32(2), "x": x})["z"].tolist() == [[12, 24]]
    only = server.infer(
        name, {"x": x, "k": np.float32([3]), "bias": np.float32([1, 1])}, outputs=[{"name": "z"}]
    )
    assert {key: value.tolist() for key, value in only.items()} == {"z": [[4, 7]]}
    assert "'k'" in error(server.call(name, {"x": x}), 400)
    assert "'w'" in error(server.call(name, {"x": x, "k": np.float32(1)}, outputs=[{"name": "w"}]), 400)


def test_an_input_of_optional_type(server, name):
    server.upload(name, models.parse("(optional(float[2]) x) => (bool y) { y = OptionalHasElement(x) }"))
    assert server.infer(name, {})["y"].tolist() is False
    assert server.infer(name, {"x": np.float32([1, 2])})["y"].tolist() is True


def test_a_filter_that_finds_nothing(server, name):
    graph = """(float[N, 6] x) => (float[K, 6] y) {
        top = ReduceMax<keepdims=0>(x, axes) keep = Greater(top, limit) y = Compress<axis=0>(x, keep) }"""
    server.upload(name, models.parse(graph, axes=np.int64([1]), limit=np.float32(100)))
    assert server.infer(name, {"x": models.floats(3, 6)})["y"].shape == (0, 6)


def test_a_sequence_output_is_stacked(server, name):
    server.upload(
        name, models.parse("(float[N] a, float[M] b) => (seq(float[]) y) { y = SequenceConstruct(a, b) }")
    )
    assert server.infer(name, {"a": np.float32([1, 2]), "b": np.float32([3, 4])})["y"].tolist() == [
        [1, 2],
        [3, 4],
    ]
    assert "differing shapes" in error(
        server.call(name, {"a": np.float32([1]), "b": np.float32([3, 4])}), 400
    )


def test_a_scikit_learn_classifier_with_its_zipmap(server, name):
    x = models.floats(200, 5)
    forest = RandomForestClassifier(8, random_state=0).fit(
        x, np.array(["fir", "oak", "ash"])[x[:, :3].argmax(1)]
    )
    exported = to_onnx(forest, x[:1])
    metadata = server.upload(name, exported)
    direct, served = models.reference(exported, {"X": x}), server.infer(name, {"X": x})
    classes = json.loads(metadata["properties"]["classes"])
    assert served["output_label"].tolist() == direct["output_label"].tolist()
    expected = [[row[each] for each in classes] for row in direct["output_probability"]]
    np.testing.assert_allclose(served["output_probability"], expected, atol=1e-6)
    assert server.batching(name)["merging"]
    planned = server.json(f"/v2/models/{name}/plan")["outputs"]
    assert [(each["datatype"], each["shape"]) for each in planned] == [("BYTES", [-1]), ("FP32", [-1, 3])]


def test_what_the_engine_rejects_names_the_node_and_shapes(server, name):
    model = models.gather()
    model.graph.node[0].name = "/embed/lookup"
    server.upload(name, model)
    message = error(server.call(name, {"x": np.int64([999])}), 400)
    assert "/embed/lookup" in message and "'x' [1]" in message and "onnxruntime_src" not in message


def test_large_tensors_cross_to_the_worker_and_back(server, name):
    server.upload(name, models.plus(1))
    with triton.InferenceServerClient(server.address) as client:
        for rows in (9, 300, 5000, 300):
            x = models.floats(rows, 1000, seed=rows)
            np.testing.assert_array_equal(client.infer(name, binary_inputs({"x": x})).as_numpy("y"), x + 1)
    x = models.floats(500, 1000)
    np.testing.assert_array_equal(server.infer(name, {"x": x})["y"], x + 1)


def test_the_same_json_before_other_bytes_gets_other_answers(server, name):
    server.upload(name, models.parse("(float[N] a, float[M] b) => (float[N] y) { y = Sub(a, b) }"))
    with triton.InferenceServerClient(server.address) as client:
        for seed in range(3):
            a, b = models.floats(5, seed=seed), models.floats(1, seed=seed + 9)
            np.testing.assert_array_equal(
                client.infer(name, binary_inputs({"b": b, "a": a})).as_numpy("y"), a - b
            )


def test_a_repeated_binary_request_is_still_checked(server, every_type):
    entry = {"name": "x", "datatype": "BOOL", "shape": [2], "parameters": {"binary_data_size": 2}}

    def post(kind, data, **changes):
        text = json.dumps({"inputs": [entry | changes]}).encode()
        headers = {"Inference-Header-Content-Length": str(len(text))}
        return server.post(f"/v2/models/identity_{kind}/infer", content=text + data, headers=headers)

    assert post("bool", b"\0\1").json()["outputs"][0]["data"] == [False, True]
    assert "neither 0 nor 1" in error(post("bool", b"\0\2"), 400)
    assert post("uint8", b"\0\2", datatype="UINT8").json()["outputs"][0]["data"] == [0, 2]
    assert "1 bytes are left" in error(post("uint8", b"\0", datatype="UINT8"), 400)
    assert "1 bytes follow" in error(post("uint8", b"\0\0\0", datatype="UINT8"), 400)


def test_server_timing_and_request_ids(server, name):
    server.upload(name, models.plus(1))
    path, body = f"/v2/models/{name}/infer", request({"x": models.floats(1, 2)})
    assert "server-timing" not in server.post(path, json=body).headers
    asked = server.post(path, json=body, headers={"Server-Timing": "1", "X-Request-ID": "abc"})
    assert asked.headers["x-request-id"] == "abc"
    for reply in (asked, server.post(f"{path}?timing", json=body)):
        stages = [each.split(";")[0] for each in reply.headers["server-timing"].split(", ")]
        assert stages == ["decode", "queue", "run", "encode", "total"]
