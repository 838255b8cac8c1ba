"""Every supported method, through the unmodified tritonclient over HTTP and over gRPC."""

import asyncio
import gzip
import json
import re
import time
import zlib

import numpy as np
import pytest
import tritonclient.grpc.aio
import tritonclient.http.aio
from tritonclient.utils import InferenceServerException

from tests.e2e.triton.support import ZERO, Client, amount, ensemble, put
from tests.harness import error, request
from tests.models import floats, gather, plus

SCORES = {"x": np.array([[0.5, 2, -1], [3, 1, 3.5]], np.float32)}


def states(client, name):
    return {each["version"]: each["state"] for each in client.index() if each["name"] == name}


def test_health_and_readiness(client):
    assert client.is_server_live() and client.is_server_ready()
    assert client.is_model_ready("all") and client.is_model_ready("all", "2")
    for name, version in [("absent", ""), ("corrupt", ""), ("all", "4"), ("all", "9"), ("all", "0")]:
        assert not client.is_model_ready(name, version)


def test_the_server_lists_no_extension_that_it_lacks(client):
    described = client.get_server_metadata()
    assert described["name"] == "opserve" and re.match(r"\d+\.\d+", described["version"])
    assert {"classification", "model_repository", "statistics"} <= set(described["extensions"])
    assert not [each for each in described["extensions"] if re.search("shared_memory|trace|logging", each)]
    for method in (
        client.get_system_shared_memory_status,
        client.get_trace_settings,
        client.get_log_settings,
    ):
        with pytest.raises(InferenceServerException, match=r"404|UNIMPLEMENTED"):
            method()


def test_metadata_and_config(client):
    described = client.get_model_metadata("scores")
    assert (described["name"], described["platform"]) == ("scores", "onnxruntime_onnx")
    (tensor,) = described["inputs"]
    assert (tensor["name"], tensor["datatype"], list(map(int, tensor["shape"]))) == ("x", "FP32", [-1, 3])
    assert client.get_model_metadata("all", "2")["versions"] == ["2"]
    config = client.config("scores")
    assert config["max_batch_size"] == 4 and config["output"][0]["label_filename"] == "animals.txt"
    assert config["dynamic_batching"]["preferred_batch_size"] == [2, 4]
    for method in (client.get_model_metadata, client.get_model_config, client.get_inference_statistics):
        with pytest.raises(InferenceServerException, match=r"(404|NOT_FOUND)\] Request for unknown model"):
            method("absent")


def test_inference_with_its_options(client):
    options = {"request_id": "näme", "priority": 1, "timeout": 60_000_000, "parameters": {"own": "value"}}
    result = client.call("all", ZERO, model_version="2", **options)
    reply = result.get_response(as_json=True) if client.is_grpc else result.get_response()
    assert (reply["id"], reply["model_name"], reply["model_version"]) == ("näme", "all", "2")
    assert result.as_numpy("y").tolist() == [[2]]
    with pytest.raises(InferenceServerException, match=r"(400|INVALID_ARGUMENT)\] .*no input 'z'"):
        client.call("all", {"z": ZERO["x"]})


def test_a_tensor_above_the_default_message_limit(client):
    large = floats(3, 1 << 20)
    np.testing.assert_array_equal(client.call("plain", {"x": large}).as_numpy("y"), large + 1)


def test_asynchronous_calls(client, served):
    async def call():
        module = tritonclient.grpc.aio if client.is_grpc else tritonclient.http.aio
        address = served.grpc_address if client.is_grpc else served.address
        async with module.InferenceServerClient(address) as own:
            assert await own.is_model_ready("plain") and await own.get_model_repository_index()
            calls = (own.infer("plain", client.inputs({"x": ZERO["x"] + each})) for each in range(16))
            return [each.as_numpy("y").item() for each in await asyncio.gather(*calls)]

    assert asyncio.run(call()) == list(range(1, 17))


@pytest.mark.parametrize("algorithm", ["gzip", "deflate"])
def test_compression(client, served, algorithm):
    zeros = {"x": np.zeros((1, 5000), np.float32)}
    names = ["compression_algorithm"]
    if not client.is_grpc:
        names = ["request_compression_algorithm", "response_compression_algorithm"]
        packed = (gzip if algorithm == "gzip" else zlib).compress(json.dumps(request(zeros)).encode())
        headers = {"content-encoding": algorithm, "accept-encoding": algorithm}
        reply = served.post("/v2/models/plain/infer", content=packed, headers=headers)
        assert reply.headers["content-encoding"] == algorithm and reply.num_bytes_downloaded < 1000
    assert client.call("plain", zeros, **dict.fromkeys(names, algorithm)).as_numpy("y").sum() == 5000


@pytest.mark.parametrize(
    ("model", "given", "count", "expected"),
    [
        ("scores", SCORES, 2, [["2.000000:1:dog", "0.500000:0:cat"], ["3.500000:2:émeu", "3.000000:0:cat"]]),
        ("plain", {"x": SCORES["x"][:1]}, 9, [["3.000000:1", "1.500000:0", "0.000000:2"]]),
        ("unbatched", {"x": SCORES["x"][:, :2].copy()}, 2, ["3.000000:2", "2.000000:1"]),
    ],
)
def test_classification(client, model, given, count, expected):
    wanted = [client.module.InferRequestedOutput("y", class_count=count)]
    classes = client.call(model, given, outputs=wanted).as_numpy("y")
    assert np.char.decode(classes.astype(bytes), "utf-8").tolist() == expected


def test_strings_have_no_classes(client):
    wanted = [client.module.InferRequestedOutput("y", class_count=1)]
    with pytest.raises(InferenceServerException, match="classification needs numbers"):
        client.call("text", {"x": np.array([["a"]], object)}, outputs=wanted)


def test_raw_binary_requests(served):
    def raw(model, body):
        headers = {"inference-header-content-length": "0"}
        return served.post(f"/v2/models/{model}/infer", content=body, headers=headers)

    def output(reply):
        length = int(reply.headers["inference-header-content-length"])
        return tritonclient.http.InferResult.from_response_body(reply.content, header_length=length).as_numpy(
            "y"
        )

    assert output(raw("plain", np.float32([1, 2, 3]).tobytes())).tolist() == [[2, 3, 4]]
    assert output(raw("reshaped", np.float32([1, 2, 3, 4]).tobytes())).tolist() == [[10]]
    assert output(raw("text", "日本語".encode())).tolist() == [["日本語".encode()]]
    assert "5" in error(raw("plain", b"12345"), 400)
    assert "one input" in error(raw("summing", b"1234"), 400)


def test_statistics_and_metrics_count_what_happened(client, served, name):
    client.load_model(name, config="{}", files={"file:1/model.onnx": gather().SerializeToString()})
    for rows in (1, 3, 3):
        client.call(name, {"x": np.zeros(rows, np.int64)})
    (before,) = client.get_inference_statistics(name, "1")["model_stats"]
    assert (int(before["inference_count"]), int(before["execution_count"])) == (7, 3)
    sizes = {int(each["batch_size"]): int(each["compute_infer"]["count"]) for each in before["batch_stats"]}
    assert sizes == {1: 1, 3: 2}
    assert abs(int(before["last_inference"]) / 1000 - time.time()) < 3600
    with pytest.raises(InferenceServerException):
        client.call(name, {"x": np.int64([99])})

    (own,) = [each for each in client.get_inference_statistics()["model_stats"] if each["name"] == name]
    stages = own["inference_stats"]
    assert int(stages["fail"]["count"]) == 1 and {"cache_hit", "cache_miss"} <= stages.keys()
    for stage in ("success", "queue", "compute_input", "compute_infer", "compute_output"):
        assert int(stages[stage]["count"]) == 3 and int(stages[stage]["ns"]) > 0

    # From the text itself: Prometheus's parser would add a suffix to the names of counters.
    lines = re.findall(
        rf'^nv_inference_(\w+){{(.*model="{name}".*)}} (\d+)$', served.get("/metrics").text, re.M
    )
    metrics = {metric: sum(int(value) for each, _, value in lines if each == metric) for metric, *_ in lines}
    durations = {f"{each}_duration_us" for each in ("request", "queue", "compute_input", "compute_infer")}
    assert durations | {"compute_output_duration_us", "exec_count"} <= metrics.keys()
    counts = ("request_success", "request_failure", "count", "pending_request_count")
    assert [metrics[each] for each in counts] == [3, 1, 7, 0]
    assert metrics["request_duration_us"] == pytest.approx(int(stages["success"]["ns"]) / 1000, abs=1)
    assert all('version="1"' in labels for _, labels, _ in lines)


def test_load_with_a_config_and_unload(client, served, repository, name):
    folder = put(repository, name, {1: plus(1), 2: plus(2)}, "max_batch_size: 8")
    client.load_model(name)
    assert states(client, name) == {"2": "READY"}
    client.load_model(name, config=json.dumps({"version_policy": {"specific": {"versions": [1]}}}))
    assert states(client, name) == {"1": "READY"} and amount(served, name) == 1
    with pytest.raises(InferenceServerException, match="input 'z' is not one of the model's: x"):
        client.load_model(name, config='{"input": [{"name": "z"}]}')
    assert amount(served, name) == 1

    client.unload_model(name)
    assert [each.get("reason") for each in client.index() if each["name"] == name] == ["unloaded"]
    ready = served.post("/v2/repository/index", json={"ready": True}).json()
    assert name not in {each["name"] for each in ready} and not client.is_model_ready(name)
    with pytest.raises(InferenceServerException, match="Request for unknown model"):
        client.call(name, ZERO)
    client.load_model(name)
    assert states(client, name) == {"2": "READY"}
    assert (folder / "config.pbtxt").read_text() == "max_batch_size: 8"


def test_load_with_files(client, served, repository, name):
    def load(config="{}", **models):
        files = {
            f"file:{key[1:]}/model.onnx": each and each.SerializeToString() for key, each in models.items()
        }
        client.load_model(name, config=config, files=files)

    with pytest.raises(InferenceServerException, match="is empty"):
        load(v1=b"")
    assert states(client, name) == {}
    load(v1=plus(1))
    load(v1=plus(5))
    assert amount(served, name) == 5 and not (repository / name).exists()
    with pytest.raises(InferenceServerException, match="is empty"):
        load('{"version_policy": {"all": {}}}', v1=b"", v2=plus(2))
    assert amount(served, name) == 5
    load('{"max_batch_size": 3}')
    load(json.dumps(client.config(name) | {"max_batch_size": 2}))
    assert client.config(name)["max_batch_size"] == 2 and amount(served, name) == 5
    assert "never written to" in error(served.put(f"/v2/models/{name}", content=b"x"), 409)


@pytest.mark.parametrize(
    ("parameters", "named"),
    [
        ({"file:1/model.onnx": ""}, "needs the 'config'"),
        ({"config": "{}", "file:../model.onnx": ""}, "within the model's folder"),
        ({"config": "{}", "file:1": "", "file:1/model.onnx": ""}, "both a file and a folder"),
        ({"config": "{}", "file:1/model.onnx": "A"}, "base64"),
        ({"config": "max_batch_size: 3"}, "JSON"),
        ({"config": '{"inputs": []}'}, "inputs"),
        ({"config": {}}, "must be a string"),
        ({"other": 1}, "'other'"),
    ],
)
def test_a_bad_load_request_changes_nothing(served, parameters, named):
    assert named in error(
        served.post("/v2/repository/models/plain/load", json={"parameters": parameters}), 400
    )
    assert amount(served, "plain") == 1


def test_an_ensemble_loads_its_steps_and_can_take_them_along(served, repository, name):
    client = Client("http", served.address)
    put(repository, f"{name}_step", plus(2))
    put(repository, name, None, ensemble(f"{name}_step", f"{name}_step"))
    for _ in range(2):
        client.load_model(name)
        assert amount(served, name) == 4
        client.unload_model(name, unload_dependents=True)
        assert not client.is_model_ready(f"{name}_step")


def test_an_upload_can_be_unloaded_and_loaded_but_not_replaced(client, served, name):
    served.upload(name, plus(7))
    client.unload_model(name)
    assert amount(served, name) is None
    client.load_model(name)
    with pytest.raises(InferenceServerException, match="never changes"):
        client.load_model(name, config="{}")
    assert amount(served, name) == 7
    with pytest.raises(InferenceServerException, match="Request for unknown model"):
        client.load_model("absent")
