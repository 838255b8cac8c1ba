"""What clients other than grpcio send and expect: h2, curl (nghttp2) and grpcurl (Go)."""

import json
import shutil
import socket
import subprocess

import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest, ServerReflectionResponse
from h2.settings import SettingCodes
from hyperframe.frame import Frame, GoAwayFrame

from tests.e2e.grpc.support import INFER, LIVE, H2Client, ask, framed, values


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"needs {program} on the PATH")


@pytest.mark.parametrize(
    ("path", "headers", "status", "named"),
    [
        (INFER, {"grpc_encoding": "snappy"}, "UNIMPLEMENTED", "snappy"),
        (INFER, {"grpc_timeout": "5 seconds"}, "INVALID_ARGUMENT", "grpc-timeout"),
        (INFER, {"content_type": "text/plain"}, "INVALID_ARGUMENT", "only gRPC calls"),
        ("/no.Such/Method", {}, "UNIMPLEMENTED", "/no.Such/Method"),
    ],
)
def test_a_refused_call_names_its_cause_and_spares_the_connection(client, path, headers, status, named):
    refusal = client.call(path, framed(ask("plus")), **headers)
    assert refusal.status == status and named in refusal.details
    assert refusal.headers[":status"] == ("415" if "content_type" in headers else "200")
    assert "gzip" in refusal.headers["grpc-accept-encoding"]
    assert client.call(LIVE, framed(b""), grpc_encoding="identity").status == "OK"


def test_padding_priorities_long_headers_and_a_message_in_single_bytes(client):
    stream = client.open(INFER, x_long="~" * 40_000, content_type="application/grpc+proto")
    client.h2.prioritize(stream, weight=3)
    for index, byte in enumerate(framed(ask("plus", 4))):
        client.h2.send_data(stream, bytes([byte]), pad_length=index % 3 or None)
    client.h2.end_stream(stream)
    assert values(client.outcome(stream).messages()[0]) == 5


def test_replies_keep_within_windows_and_tables_that_the_client_changes(client):
    client.h2.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: 0, SettingCodes.HEADER_TABLE_SIZE: 0})
    client.ping()
    stream = client.open(INFER)
    client.send(stream, framed(ask("plus", 1, size=100_000)), end=True)
    client.wait(lambda: client.outcomes[stream].headers)
    assert not client.outcomes[stream].body
    client.h2.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: 7001})
    reply = values(client.outcome(stream).messages()[0])
    assert reply.size == 100_000 and (reply == 2).all()


def test_a_flood_of_resets_is_survived_and_streams_past_the_limit_are_refused(client):
    for _ in range(2000):
        client.h2.reset_stream(client.open(INFER))
    assert client.h2.remote_settings.max_concurrent_streams == 1024
    client.h2.remote_settings.max_concurrent_streams = 2000
    client.h2.remote_settings.acknowledge()
    *accepted, refused = [client.open(INFER) for _ in range(1025)]
    assert client.outcome(refused).reset_code == 7
    client.send(accepted[-1], framed(ask("plus")), end=True)
    assert client.outcome(accepted[-1]).status == "OK"


def test_a_client_that_stalls_within_a_message_is_dropped(served):
    with H2Client(served) as client:
        client.send(client.open(INFER), framed(ask("plus"))[:-1])
        with pytest.raises((AssertionError, ConnectionError), match=r"closed|reset"):
            client.wait(lambda: False)


def test_a_client_that_pings_and_never_reads_is_held_back(served):
    with H2Client(served) as client:
        client.h2.ping(b"12345678")
        pings = client.h2.data_to_send() * 60_000
        client.socket.settimeout(2)
        with pytest.raises((TimeoutError, ConnectionError)):
            for _ in range(64):
                client.socket.sendall(pings)
        assert served.status("/v2/health/live") == 200


def test_http_1_on_the_grpc_port_is_told_so(served):
    host, port = served.grpc_address.split(":")
    with socket.create_connection((host, int(port)), timeout=60) as connection:
        connection.sendall(b"GET / HTTP/1.1\r\n\r\n")
        rest = memoryview(b"".join(iter(lambda: connection.recv(4096), b"")))
    while rest:
        frame, length = Frame.parse_frame_header(rest[:9])
        frame.parse_body(rest[9 : 9 + length])
        rest = rest[9 + length :]
    assert isinstance(frame, GoAwayFrame) and b"needs HTTP/2" in frame.additional_data


@pytest.mark.parametrize("version", ["v1", "v1alpha"])
def test_reflection(channel, version):
    describe = channel.stream_stream(
        f"/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo",
        ServerReflectionRequest.SerializeToString,
        ServerReflectionResponse.FromString,
    )
    (listed,) = describe(iter([ServerReflectionRequest(list_services="")]))
    names = [each.name for each in listed.list_services_response.service]
    assert {"inference.GRPCInferenceService", "grpc.health.v1.Health"} <= set(names)
    *found, absent = describe(ServerReflectionRequest(file_containing_symbol=each) for each in [*names, "no"])
    for name, reply in zip(names, found, strict=True):
        schema = FileDescriptorProto.FromString(reply.file_descriptor_response.file_descriptor_proto[0])
        assert name in [f"{schema.package}.{each.name}" for each in schema.service]
    assert absent.error_response.error_code == 5


@needs("grpcurl")
def test_grpcurl_needs_no_schema(served):
    def grpcurl(*options, then):
        command = ["grpcurl", "-plaintext", "-max-time", "60", *options, served.grpc_address, then]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    assert "rpc ModelStreamInfer" in grpcurl(then="describe")
    tensor = {"name": "x", "datatype": "FP32", "shape": [1, 1], "contents": {"fp32_contents": [1]}}
    request = json.dumps({"model_name": "plus", "inputs": [tensor]})
    reply = json.loads(grpcurl("-d", request, then=INFER[1:]))
    assert reply["raw_output_contents"] == ["AAAAQA=="]  # 2.0


@needs("curl")
def test_curl_with_a_large_tensor(served):
    command = ["curl", "-sS", "--noproxy", "*", "--http2-prior-knowledge", "--data-binary", "@-"]
    command += ["-H", "content-type: application/grpc", f"http://{served.grpc_address}{INFER}"]
    run = subprocess.run(command, input=framed(ask("plus", 1, 5 << 20)), capture_output=True, check=True)
    assert int.from_bytes(run.stdout[1:5]) == len(run.stdout) - 5
    assert run.stdout.endswith(b"\0\0\0\x40" * (5 << 20))
