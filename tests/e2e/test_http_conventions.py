"""What proxies, Prometheus and Kubernetes expect of any HTTP server."""

import email.utils
import json
import socket
import time

import numpy as np
import pytest

from tests import models
from tests.e2e.safety.wire import chunked, message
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
