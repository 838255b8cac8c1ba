"""What only gRPC has: streams, typed contents, standard health, and keys as metadata."""

import queue
import signal

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from tritonclient.grpc import InferResult, service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tests.e2e.triton.support import ZERO, Client, GrpcServer, put
from tests.harness import eventually
from tests.models import floats, parse, plus, spin

Status = health_pb2.HealthCheckResponse
INTEGERS = {
    f"{sign}int{bits}": np.iinfo(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)
}
VALUES = {
    "bool": np.array([True, False]),
    "string": np.array(["日本\0語".encode(), b""], object),
    "float16": np.float16([1.5, np.inf]),
    "float": np.float32([0.1, np.nan]),
    "double": np.float64([0.1, -np.inf]),
    **{kind: np.array([limits.min, limits.max], kind) for kind, limits in INTEGERS.items()},
}


@pytest.fixture
def client(served):
    made = Client("grpc", served.grpc_address)
    with made.real:
        yield made


@pytest.fixture
def channel(served):
    with grpc.insecure_channel(served.grpc_address) as opened:
        yield opened


def stream(client, **options):
    replies = queue.Queue()
    client.start_stream(lambda result, error: replies.put(error or result), **options)
    return lambda: replies.get(timeout=60)


def message(model, datatype="FP32", shape=(1, 1), raw=(), **contents):
    tensor = {"name": "x", "datatype": datatype, "shape": shape, "contents": contents}
    return service_pb2.ModelInferRequest(model_name=model, inputs=[tensor], raw_input_contents=raw)


def every_type(kinds):
    taken, given = (", ".join(f"{kind}[N] {side}_{kind}" for kind in kinds) for side in "xy")
    return parse(f"({taken}) => ({given}) {{ {' '.join(f'y_{k} = Identity(x_{k})' for k in kinds)} }}")


def test_every_datatype_as_raw_bytes(served, client):
    served.upload("types", every_type(VALUES))
    result = client.call("types", {f"x_{kind}": values for kind, values in VALUES.items()})
    for kind, values in VALUES.items():
        np.testing.assert_array_equal(result.as_numpy(f"y_{kind}"), values, strict=True)


def test_messages_of_any_length_cross_also_beyond_the_window(served, client):
    served.upload("long", parse("(uint8[N] x) => (uint8[N] y) { y = Identity(x) }"))
    reply = stream(client)
    for length in (0, 127, 128, 16_383, 16_384, 1 << 21, 40 << 20):
        x = np.random.default_rng(length).integers(0, 256, length, np.uint8)
        client.async_stream_infer("long", client.inputs({"x": x}), request_id="streamed")
        for result, request_id in ((reply(), "streamed"), (client.call("long", {"x": x}), "")):
            assert result.get_response().id == request_id and np.array_equal(result.as_numpy("y"), x)


def test_typed_contents(served, channel):
    fields = {"bool": "bool", "string": "bytes", "float": "fp32", "double": "fp64"}
    fields |= {kind: kind if "64" in kind else kind.rstrip("0123456789") for kind in INTEGERS}
    served.upload("typed", every_type(fields))
    request = service_pb2.ModelInferRequest(model_name="typed")
    for kind, field in fields.items():
        contents = {f"{field}_contents": VALUES[kind].tolist()}
        datatype = np_to_triton_dtype(VALUES[kind].dtype)
        request.inputs.add(name=f"x_{kind}", datatype=datatype, shape=[2], contents=contents)
    result = InferResult(service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer(request))
    for kind in fields:
        np.testing.assert_array_equal(result.as_numpy(f"y_{kind}"), VALUES[kind], strict=True)


@pytest.mark.parametrize(
    ("payload", "named"),
    [
        (message("plain", fp32_contents=[1, 2]), "2 values in fp32_contents"),
        (message("plain", fp64_contents=[1]), "0 values in fp32_contents"),
        (message("plain", "INT8", int_contents=[300]), "cannot hold 300"),
        (message("plain", "FP16"), "only in raw_input_contents"),
        (message("plain", "REAL"), "unknown datatype"),
        (message("plain", shape=(-1, 1)), "none negative"),
        (message("plain", raw=[b"123"]), "3 bytes"),
        (message("plain", raw=[b"1234"] * 2), "2 entries for 1 inputs"),
        (message("plain", raw=[b"1234"], fp32_contents=[1]), "cannot be mixed"),
        (message("text", "BYTES", raw=[b"\xff\0\0\0"]), "4-byte length"),
        (service_pb2.ModelInferRequest(model_name="plain", inputs=[{"name": "語" * 9000}]), "input '語語"),
        (service_pb2.ModelInferRequest(model_name="plain", inputs=[{}] * 5000), "at most 4096 inputs"),
        (b"\xff\xff", "not a ModelInferRequest"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_message_is_refused_with_its_cause(channel, payload, named):
    with pytest.raises(grpc.RpcError) as refusal:
        channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")(
            payload if isinstance(payload, bytes) else payload.SerializeToString()
        )
    assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT and named in refusal.value.details()


def test_a_stream_keeps_its_order_and_outlives_failures(client):
    reply = stream(client)
    targets = {100: ("absent", ""), 200: ("plain", "x"), 300: ("text", "")}
    for index in range(600):
        model, version = targets.get(index, ("plain", ""))
        client.async_stream_infer(
            model, client.inputs({"x": ZERO["x"] + index}), version, request_id=str(index)
        )
    for index in range(600):
        result = reply()
        if index in targets:
            assert isinstance(result, InferenceServerException)
        else:
            assert (result.get_response().id, result.as_numpy("y").item()) == (str(index), index + 1)


def test_a_sequence_sent_down_a_stream_without_waiting(client):
    reply = stream(client)
    for index in range(50):
        flags = {"sequence_start": index == 0, "sequence_end": index == 49}
        client.async_stream_infer("summing", client.inputs({"x": ZERO["x"] + 1}), sequence_id=50, **flags)
    client.stop_stream()
    assert [reply().as_numpy("y").item() for _ in range(50)] == list(range(101, 151))


def test_a_cancelled_stream_leaves_nothing_behind(client, served):
    reply = stream(client)
    for _ in range(300):
        client.async_stream_infer("plain", client.inputs({"x": floats(1, 5000)}))
    reply()
    client.stop_stream(cancel_requests=True)
    eventually(lambda: served.devices()[0]["queue_depth"] == 0)
    assert client.call("plain", ZERO).as_numpy("y").item() == 1
    assert "Traceback" not in served.log


def test_a_call_past_its_deadline_counts_as_cancelled(client, served, name):
    served.upload(name, spin())
    with pytest.raises(InferenceServerException, match="DEADLINE_EXCEEDED"):
        client.call(name, {"turns": np.int64([20_000])}, client_timeout=0.3)
    eventually(lambda: served.metric("opserve_requests_total", model=name, status="499") == 1)
    assert client.call(name, {"turns": np.int64([1])}).as_numpy("y").item() == 1


def test_standard_health(channel):
    health = health_pb2_grpc.HealthStub(channel)
    for service in ("", "inference.GRPCInferenceService"):
        assert health.Check(health_pb2.HealthCheckRequest(service=service)).status == Status.SERVING
    other = health_pb2.HealthCheckRequest(service="other")
    with pytest.raises(grpc.RpcError) as refusal:
        health.Check(other)
    assert refusal.value.code() == grpc.StatusCode.NOT_FOUND
    assert next(health.Watch(other)).status == Status.SERVICE_UNKNOWN


def test_keys_limits_and_health_from_a_corrupt_start_to_shutdown(tmp_path):
    def refusal(method, *arguments, **options):
        with pytest.raises(InferenceServerException) as raised:
            method(*arguments, **options)
        return raised.value.status().removeprefix("StatusCode.")

    user, admin, wrong = ({"authorization": f"Bearer {key}"} for key in ("user", "admin", "wrong"))
    put(tmp_path, "only", b"junk")
    options = "--api-key", "user", "--admin-key", "admin", "--max-request-bytes", "1MB", "--run-timeout", 600
    with GrpcServer(tmp_path, *options, wait=False) as server:
        eventually(
            lambda: server.status("/v2/health/live") and "failed" in server.get("/v2/health/ready").text
        )
        client = Client("grpc", server.grpc_address)
        watch = health_pb2_grpc.HealthStub(grpc.insecure_channel(server.grpc_address)).Watch(
            health_pb2.HealthCheckRequest()
        )
        assert next(watch).status == Status.NOT_SERVING
        assert client.is_server_live() and not client.is_server_ready() and not client.is_model_ready("only")

        put(tmp_path, "only", plus(1))
        for method in (client.load_model, client.unload_model):
            assert refusal(method, "only") == "UNAUTHENTICATED"
            assert refusal(method, "only", headers=user) == "PERMISSION_DENIED"
        client.load_model("only", headers=admin)
        assert next(watch).status == Status.SERVING

        for method, *arguments in [
            (client.call, "only", ZERO),
            (client.get_server_metadata,),
            (client.get_model_metadata, "only"),
            (client.get_model_config, "only"),
            (client.get_inference_statistics,),
            (client.get_model_repository_index,),
        ]:
            assert (
                refusal(method, *arguments) == refusal(method, *arguments, headers=wrong) == "UNAUTHENTICATED"
            )
            assert method(*arguments, headers=user) and method(*arguments, headers=admin)
        large = {"x": floats(1, 1 << 20)}
        assert refusal(client.call, "only", large, headers=user) == "RESOURCE_EXHAUSTED"
        assert "UNAUTHENTICATED" in stream(client)().status()
        client.stop_stream()
        reply = stream(client, headers=user)
        client.async_stream_infer("only", client.inputs(large))
        assert "RESOURCE_EXHAUSTED" in reply().status()
        client.stop_stream()

        # Neither an idle stream nor a watcher holds the server up.
        reply = stream(client, headers=user)
        client.async_stream_infer("only", client.inputs(ZERO))
        assert reply().as_numpy("y").item() == 1
        assert server.stop(signal.SIGTERM) == 0
        assert [each.status for each in watch] == [Status.NOT_SERVING]
        assert "UNAVAILABLE" in reply().status()
        client.close()
        assert "Traceback" not in server.log
