"""One set of requests, sent to real Triton and to opserve. Where they differ, docs/triton.md says so.

NVIDIA's wheel has no ONNX backend, so Triton runs the same files through onnxruntime in its Python backend.
The two repositories differ only in the `backend` of their configs.
"""

import gzip
import json
import re
import shutil
import zlib

import grpc
import httpx
import numpy as np
import onnx
import pytest
from google.protobuf.json_format import MessageToDict
from tritonclient.grpc import service_pb2, service_pb2_grpc

from benchmarks.triton import add_ensemble, add_model, triton
from tests.e2e.triton.support import GrpcServer
from tests.harness import eventually, request, tensor
from tests.models import floats, identity, mlp, parse, plus

pytestmark = pytest.mark.slow

# Triton names its Python backend, has no properties, and gives an ensemble's replies sequence parameters.
LISTED = ("platform", "properties", "parameters")
LENGTH = "inference-header-content-length"
X = floats(2, 4)
ROW = np.float32([[0.5, -2, 8]])
PAIR = """(int64[N, 1] a, int64[N, 1] b) => (int64[N, 1] sum, bool[N, 1] less) {
    sum = Add(a, b) less = Less(a, b)
}"""
SQUARE = "(float[N, 2, 2] x) => (float[N, 2, 2] y) { y = Transpose<perm = [0, 2, 1]>(x) }"
GATHER = "(int64[N, 1] x) => (float[N, 1] y) { y = Gather(table, x) }"


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    root = tmp_path_factory.mktemp("replay")
    theirs, ours = root / "triton", root / "opserve"

    def add(name, model, **config):
        onnx.save(model, root / f"{name}.onnx")
        add_model(theirs, name, root / f"{name}.onnx", **config)

    labelled = [{"name": "y", "data_type": "TYPE_FP32", "dims": [-1], "label_filename": "labels"}]
    square = {"data_type": "TYPE_FP32", "dims": [4], "reshape": {"shape": [2, 2]}}
    unbatched = {"data_type": "TYPE_FP32", "dims": [-1, 3]}
    add("mlp", mlp(), max_batch_size=4)
    add("counted", mlp())
    add("plus", plus(1), output=labelled, version_policy={"all": {}})
    (theirs / "plus/labels").write_text("cat\ndog\n")
    shutil.copytree(theirs / "plus/1", theirs / "plus/2")
    onnx.save(plus(2), theirs / "plus/2/model.onnx")
    add("text", identity("string", "[N, 1]"))
    add("half", identity("float16"))
    add("small", identity("int8"))
    add("gather", parse(GATHER, table=floats(10)))
    add("pair", parse(PAIR))
    add("square", parse(SQUARE), input=[{"name": "x", **square}], output=[{"name": "y", **square}])
    add(
        "whole",
        identity(),
        max_batch_size=0,
        input=[{"name": "x", **unbatched}],
        output=[{"name": "y", **unbatched}],
    )
    steps = [
        {"model": "plus", "inputs": {"x": read}, "outputs": {"y": written}}
        for read, written in [("x", "between"), ("between", "y")]
    ]
    add_ensemble(theirs, "chain", steps, root / "plus.onnx")
    shutil.copytree(theirs, ours)
    for config in ours.glob("*/config.pbtxt"):
        config.write_text(config.read_text().replace('"python"', '"onnxruntime"'))
    with triton(theirs, "--model-control-mode=explicit", "--load-model=*") as real, GrpcServer(ours) as own:
        yield real, own


def get(path):
    return {"method": "GET", "url": f"/v2/{path}"}


def post(path, content=b"", **headers):
    content = content if isinstance(content, bytes) else json.dumps(content).encode()
    headers = {name.replace("_", "-"): str(value) for name, value in headers.items()}
    return {"method": "POST", "url": f"/v2/{path}", "content": content, "headers": headers}


def infer(model, inputs, **more):
    return post(f"models/{model}/infer", request(inputs, **more))


def altered(model, array, **changes):
    return post(f"models/{model}/infer", {"inputs": [tensor("x", array) | changes]})


def binary(model, array, surplus=b"", **more):
    described = tensor("x", array) | {"parameters": {"binary_data_size": array.nbytes}}
    del described["data"]
    head = json.dumps({"inputs": [described], **more}).encode()
    return post(f"models/{model}/infer", head + array.tobytes() + surplus, **{LENGTH: len(head)})


def wanted(name="y", **parameters):
    return [{"name": name, "parameters": parameters}]


def compressed(module, name):
    body = module.compress(json.dumps(request({"x": ROW})).encode())
    return post("models/plus/infer", body, content_encoding=name, accept_encoding=name)


INTEGERS = {"a": np.int64([[2**62 + 1], [3]]), "b": np.int64([[1], [4]])}
SAME = {
    "metadata of a pinned version": get("models/plus/versions/1"),
    **{f"metadata of {name}": get(f"models/{name}") for name in ("plus", "text", "square", "whole", "chain")},
    **{f"unknown model{path}": get(f"models/absent{path}") for path in ("", "/config")},
    "unknown version": infer("plus/versions/7", {"x": ROW}),
    "unknown route": get("nothing"),
    "wrong method": get("models/mlp/infer"),
    "json": infer("mlp", {"x": X}, id="näme"),
    "nested json": altered("mlp", X, data=X.tolist()),
    "empty id": infer("mlp", {"x": X}, id=""),
    "newest version": infer("plus", {"x": ROW}),
    "older version": infer("plus/versions/1", {"x": ROW}),
    "not finite": infer("plus", {"x": np.float32([[np.nan, np.inf, -np.inf]])}),
    "no elements": infer("plus", {"x": np.zeros((1, 0), np.float32)}),
    "strings": infer("text", {"x": [["日本語"], [""], ['"\\']]}),
    "strings as bytes": infer("text", {"x": [["日本語"], [""]]}, outputs=wanted(binary_data=True)),
    "large integers": infer("pair", INTEGERS),
    "one output of two": infer("pair", INTEGERS, outputs=[{"name": "less"}]),
    "mixed outputs": infer("pair", INTEGERS, outputs=[{"name": "less"}, *wanted("sum", binary_data=True)]),
    "reshape": infer("square", {"x": X}),
    "no batch axis": infer("whole", {"x": floats(5, 3)}),
    "ensemble": infer("chain", {"x": ROW}),
    "scheduling parameters": infer("mlp", {"x": X}, parameters={"priority": 1, "timeout": 10**8, "own": "a"}),
    "binary in": binary("mlp", X),
    "binary both ways": binary("plus", ROW, parameters={"binary_data_output": True}),
    "binary half": binary("half", np.float16([[1.5, 2]]), outputs=wanted(binary_data=True)),
    "raw": post("models/plus/infer", ROW.tobytes(), **{LENGTH: 0}),
    "raw string": post("models/text/infer", "日本語".encode(), **{LENGTH: 0}),
    "gzip": compressed(gzip, "gzip"),
    "deflate": compressed(zlib, "deflate"),
    "classes": infer("plus", {"x": np.vstack([ROW, -ROW])}, outputs=wanted(classification=2)),
    "too many classes": infer("plus", {"x": ROW}, outputs=wanted(classification=9, binary_data=True)),
    "classes of integers": infer("small", {"x": np.int8([[-128, 5, 127]])}, outputs=wanted(classification=3)),
    "classes without a batch": infer("whole", {"x": floats(2, 3)}, outputs=wanted(classification=4)),
    "classes of an ensemble": infer("chain", {"x": ROW}, outputs=wanted(classification=3)),
    "wrong name": infer("mlp", {"z": X}),
    "wrong datatype": infer("mlp", {"x": X.astype(np.float64)}),
    "wrong shape": infer("mlp", {"x": ROW}),
    "missing input": infer("pair", {"a": INTEGERS["a"]}),
    "unknown output": infer("mlp", {"x": X}, outputs=[{"name": "z"}]),
    "surplus bytes": binary("mlp", X, b"1234"),
    "unload of an unknown model": post("repository/models/absent/unload"),
    "index": post("repository/index", {"ready": True}),
}
# With Triton's status and ours.
DIFFERENT = {
    "above max_batch_size": (infer("mlp", {"x": floats(9, 4)}), 400, 200),
    "unequal batch sizes": (infer("pair", INTEGERS | {"b": np.int64([[1]])}), 400, 200),
    "no rows": (infer("mlp", {"x": floats(0, 4)}), 400, 200),
    "FP16 in JSON": (infer("half", {"x": np.float16([[1.5]])}), 400, 200),
    "reserved parameter": (infer("mlp", {"x": X}, parameters={"triton_own": 1}), 400, 200),
    "integer too large": (altered("small", np.int8([[1]]), data=[300]), 200, 400),
    "malformed JSON": (post("models/mlp/infer", b"{"), 500, 400),
    "too few values": (altered("mlp", X, data=[1]), 500, 400),
    "rejected by the engine": (infer("gather", {"x": np.int64([[99]])}), 500, 400),
    "unknown encoding": (post("models/mlp/infer", request({"x": X}), content_encoding="br"), 501, 400),
    "load of an unknown model": (post("repository/models/absent/load"), 500, 404),
    "statistics of an unknown model": (get("models/absent/stats"), 400, 404),
    "readiness of an unknown model": (get("models/absent/ready"), 400, 404),
    "trace": (get("trace/setting"), 200, 404),
    "logging": (get("logging"), 200, 404),
    "shared memory": (get("systemsharedmemory/status"), 200, 404),
}


def send(server, asked):
    with httpx.Client(base_url=server.url, trust_env=False, verify=False) as client:
        del client.headers["accept-encoding"]
        return client.request(**asked)


def comparable(reply):
    """Leaves out the wording of errors, the fields of LISTED, and how many digits a float is given."""
    if reply.status_code != 200:
        return reply.status_code
    length = int(reply.headers.get(LENGTH, len(reply.content)))
    body = json.loads(reply.content[:length] or "{}")
    if isinstance(body, dict):
        body = {key: value for key, value in body.items() if key not in LISTED}
        for output in body.get("outputs", ()):
            if output["datatype"] == "FP32" and "data" in output:
                output["data"] = np.float32(output["data"]).round(5).astype(str).tolist()
        body.get("outputs", []).sort(key=lambda output: output["name"])
    return body, reply.content[length:], reply.content and reply.headers["content-type"]


@pytest.mark.parametrize("case", SAME)
def test_the_replies_agree(servers, case):
    theirs, ours = (comparable(send(each, SAME[case])) for each in servers)
    assert ours == theirs


@pytest.mark.parametrize("case", DIFFERENT)
def test_the_listed_differences_are_real(servers, case):
    asked, *statuses = DIFFERENT[case]
    assert [send(each, asked).status_code for each in servers] == statuses


@pytest.mark.parametrize("model", ["mlp", "plus", "square", "whole", "chain"])
def test_configs_agree(servers, model):
    theirs, ours = (send(each, get(f"models/{model}/config")).json() for each in servers)
    for config in (theirs, ours):
        # The backend, the defaults that Triton writes into tuning fields, and a field newer than its release.
        for field in (
            "backend",
            "platform",
            "default_model_filename",
            "optimization",
            "model_transaction_policy",
        ):
            config.pop(field, None)
        config.get("dynamic_batching", {}).pop("preferred_batch_size", None)
        config.get("ensemble_scheduling", {}).pop("max_inflight_requests", None)
        for group in config["instance_group"]:
            del group["name"]
    assert ours == theirs


def test_statistics_and_metrics_agree(servers):
    def without_times(value):
        if isinstance(value, dict):
            return {
                key: without_times(each) for key, each in value.items() if key not in ("ns", "last_inference")
            }
        return list(map(without_times, value)) if isinstance(value, list) else value

    def counted(server, metrics_url):
        for rows in (1, 2, 2):
            send(server, infer("counted", {"x": floats(rows, 4)}))
        text = httpx.get(metrics_url, trust_env=False).text
        lines = re.findall(r'^(nv_inference_\w+){(model="counted".*)} (\S+)$', text, re.M)
        metrics = {
            (name, *sorted(labels.split(","))): "_us" in name or float(value) for name, labels, value in lines
        }
        return without_times(send(server, get("models/counted/stats")).json()), metrics

    real, own = servers
    assert counted(own, f"{own.url}/metrics") == counted(real, real.metrics_url)


def test_unload_and_load(servers):
    def replies(server):
        assert send(server, post("repository/models/half/unload")).status_code == 200
        eventually(lambda: unloaded in send(server, post("repository/index")).json())
        refused = [get(f"models/half{path}") for path in ("", "/ready", "/versions/1", "/stats")]
        statuses = [send(server, each).status_code for each in (*refused, SAME["binary half"])]
        again = [post("repository/models/half/load"), SAME["binary half"], SAME["index"]]
        return statuses, [comparable(send(server, each)) for each in again]

    unloaded = {"name": "half", "version": "1", "state": "UNAVAILABLE", "reason": "unloaded"}
    (their_statuses, theirs), (our_statuses, ours) = map(replies, servers)
    assert ours == theirs
    assert (their_statuses, our_statuses) == ([404, 400, 503, 400, 404], [404] * 5)


def message(model="plus", version="", outputs=(), **tensor):
    given = {"name": "x", "datatype": "FP32", "shape": [1, 3]} | tensor
    raw = [] if "contents" in tensor else [ROW.tobytes()]
    fields = {"model_name": model, "model_version": version, "id": "asked", "outputs": outputs}
    return service_pb2.ModelInferRequest(**fields, inputs=[given], raw_input_contents=raw)


CLASSES = [{"name": "y", "parameters": {"classification": {"int64_param": 2}}}]
GRPC_CALLS = {
    "live": ("ServerLive", service_pb2.ServerLiveRequest()),
    "ready": ("ServerReady", service_pb2.ServerReadyRequest()),
    "model ready": ("ModelReady", service_pb2.ModelReadyRequest(name="plus", version="1")),
    "unknown model not ready": ("ModelReady", service_pb2.ModelReadyRequest(name="absent")),
    "metadata": ("ModelMetadata", service_pb2.ModelMetadataRequest(name="plus")),
    "index": ("RepositoryIndex", service_pb2.RepositoryIndexRequest(ready=True)),
    "raw": ("ModelInfer", message()),
    "contents": ("ModelInfer", message(version="1", contents={"fp32_contents": [1, 2, 3]})),
    "classes": ("ModelInfer", message(outputs=CLASSES)),
    "ensemble": ("ModelInfer", message("chain")),
    "unknown model": ("ModelInfer", message("absent")),
    "wrong shape": ("ModelInfer", message(shape=[3])),
    "stream": ("ModelStreamInfer", message()),
    "failure in a stream": ("ModelStreamInfer", message(name="z")),
}


@pytest.mark.parametrize("case", GRPC_CALLS)
def test_grpc_replies_agree(servers, case):
    def call(server):
        with grpc.insecure_channel(server.grpc_address) as channel:
            invoke = getattr(service_pb2_grpc.GRPCInferenceServiceStub(channel), method)
            try:
                reply = next(invoke(iter([asked]))) if "Stream" in method else invoke(asked)
            except grpc.RpcError as error:
                return error.code()
        fields = MessageToDict(reply)
        return {key: key == "errorMessage" or value for key, value in fields.items() if key not in LISTED}

    method, asked = GRPC_CALLS[case]
    assert call(servers[1]) == call(servers[0])
