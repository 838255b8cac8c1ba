"""What proxies, Prometheus and Kubernetes expect of any HTTP server."""

import contextlib
import email.utils
import json
import socket
import subprocess
import time

import httpx
import numpy as np
import pytest

from tests import models
from tests.e2e.safety.wire import Wire, chunked, head, message
from tests.harness import Server, eventually, free_port, request


def dates_of(server, data):
    with (
        socket.create_connection(("127.0.0.1", server.port), 60) as connection,
        connection.makefile("rb") as file,
    ):
        connection.sendall(data)
        lines = [line.decode() for line in iter(lambda: file.readline().strip(), b"")]
    dates = [line[5:] for line in lines if line.lower().startswith("date:")]
    return [email.utils.parsedate_to_datetime(each).timestamp() for each in dates]


def test_every_reply_has_one_date_that_moves_on(server, name):
    server.upload(name, models.plus(1))
    path, inputs = f"/v2/models/{name}/infer", {"x": np.float32([[1]])}
    body = json.dumps(request(inputs)).encode()
    binary = json.dumps(request(inputs, parameters={"binary_data_output": True})).encode()
    requests = [
        *(message("POST", path, each) for each in (body, binary, b"{")),
        chunked("POST", path, body),
        *(message("GET", each) for each in ("/", "/metrics", "/v2/health/live", "/nowhere")),
        b"not HTTP\r\n\r\n",
    ]
    began = time.time()
    for each in requests:
        (date,) = dates_of(server, each)
        assert began - 10 < date <= time.time()
    assert eventually(lambda: dates_of(server, requests[0])[0] > date)


@pytest.mark.parametrize(
    ("accepted", "coding"),
    [
        ("gzip", "gzip"),
        ("deflate, gzip, br, zstd", "gzip"),
        ("identity", None),
        ("gzip;q=0", None),
        ("", None),
    ],
)
def test_metrics_are_compressed_when_the_client_accepts_it(server, accepted, coding):
    reply = server.get("/metrics", headers={"Accept-Encoding": accepted})
    assert reply.headers.get("content-encoding") == coding
    assert "opserve_store_up 1" in reply.text
    assert (reply.num_bytes_downloaded < len(reply.content)) == bool(coding)


def service_links(service, port, protocol="tcp"):
    """The variables that the kubelet sets for a Service."""
    prefix, address = service.upper().replace("-", "_"), "10.96.0.7"
    url, link = f"{protocol}://{address}:{port}", f"{prefix}_PORT_{port}_{protocol.upper()}"
    return {
        f"{prefix}_SERVICE_HOST": address,
        f"{prefix}_SERVICE_PORT": str(port),
        f"{prefix}_SERVICE_PORT_HTTP": str(port),
        f"{prefix}_PORT": url,
        link: url,
        f"{link}_PROTO": protocol,
        f"{link}_PORT": str(port),
        f"{link}_ADDR": address,
    }


def test_service_links_do_not_stop_the_start():
    links = service_links("opserve", 80) | service_links("opserve-grpc", 81, "udp")
    with Server(env=links | service_links("opserve-store", 82)) as server:
        assert "gRPC" not in server.log


def test_a_port_variable_that_holds_a_number_still_counts():
    port = free_port()
    with Server(env=service_links("opserve", 80) | {"OPSERVE_GRPC_PORT": str(port)}) as server:
        assert eventually(lambda: f":{port}" in server.log)


def test_an_idle_tls_client_does_not_hold_up_a_shutdown_and_a_slow_one_gets_its_reply(tmp_path):
    cert, key = tmp_path / "cert", tmp_path / "key"
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=localhost"]
    subprocess.run([*command, "-keyout", key, "-out", cert], check=True, capture_output=True)
    x = models.floats(1, 3_000_000)
    with Server("--tls-cert", cert, "--tls-key", key, scheme="https") as server:
        server.upload("same", models.identity())
        headers = {"Inference-Header-Content-Length": "0"}
        with (
            httpx.Client(verify=False, trust_env=False, timeout=60) as slow,
            slow.stream(
                "POST", f"{server.url}/v2/models/same/infer", content=x.tobytes(), headers=headers
            ) as reply,
        ):
            server.process.terminate()
            assert eventually(lambda: "draining" in server.log)
            time.sleep(0.5)
            assert reply.read().endswith(x.tobytes())
        assert server.process.wait(25) == 0  # The TLS layer would wait 30 s for the idle `server.http`.


@pytest.mark.slow
@pytest.mark.parametrize("size", [7 << 20, 60 << 20], ids=["fast path", "ASGI"])
def test_a_flood_of_bodies_for_one_model_leaves_room_for_another(size):
    one_process = {"OPSERVE_HTTP_WORKERS": "1"}
    with Server("--max-request-bytes=64MiB", env=one_process) as server, contextlib.ExitStack() as flood:
        for name in ("flooded", "other"):
            server.upload(name, models.identity())
        for _ in range((270 << 20) // size + 1):
            wire = flood.enter_context(Wire(server))
            with contextlib.suppress(OSError):
                wire.send(
                    head("POST", "/v2/models/flooded/infer", {"Content-Length": size}) + bytes(size - 1)
                )

        def status(name):
            headers = {"Inference-Header-Content-Length": "0"}
            with contextlib.suppress(httpx.TransportError):
                return server.post(
                    f"/v2/models/{name}/infer", content=bytes(48 << 20), headers=headers
                ).status_code

        assert status("flooded") != 200
        assert status("other") == 200
        flood.close()
        assert eventually(lambda: status("flooded") == 200)
