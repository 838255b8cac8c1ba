"""Memory grows in step with the input, and health checks go on meanwhile. `-s` shows the times too."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests import models
from tests.e2e.safety.wire import Wire, message, peak_megabytes, reset_peak
from tests.harness import Server

pytestmark = pytest.mark.slow


def in_json(model, datatype, item, width):
    def build(size_bytes):
        count = size_bytes // (len(item) + 1)
        shape = [count, width] if width else [count]
        start = json.dumps({"name": "x", "datatype": datatype, "shape": shape})[:-1].encode()
        body = b'{"inputs":[%b,"data":[%b%b]}]}' % (start, (item + b",") * (count - 1), item)
        return message("POST", f"/v2/models/{model}/infer", body)

    return build


def in_binary(size_bytes):
    entry = {"name": "x", "datatype": "FP32", "shape": [1, size_bytes // 4]}
    entry["parameters"] = {"binary_data_size": size_bytes}
    text = json.dumps({"inputs": [entry], "parameters": {"binary_data_output": True}}).encode()
    headers = {"Inference-Header-Content-Length": len(text)}
    return message("POST", "/v2/models/floats/infer", text + bytes(size_bytes), headers)


def upload(size_bytes):
    return message("PUT", "/v2/models/large", models.mlp(width=size_bytes // 32).SerializeToString())


# How to make the request, and the HTTP process's peak memory as a multiple of its size.
KINDS = {
    "JSON numbers": (in_json("floats", "FP32", b",".join([b"0.123456789"] * 100), 100), 5),
    "nested JSON": (in_json("floats", "FP32", b"[%b]" % b",".join([b"0.123456789"] * 100), 100), 5),
    "JSON with NaN": (in_json("floats", "FP32", b",".join([b"0.123456789"] * 99 + [b"NaN"]), 100), 6),
    "JSON strings": (in_json("strings", "BYTES", b'"%b"' % (b"a few words, " * 8), 0), 9),
    "binary": (in_binary, 5),
    "upload": (upload, 0.5),
}


@pytest.fixture(scope="module")
def server():
    with Server("--http-workers", 1) as running:
        running.upload("floats", models.identity())
        running.upload("strings", models.identity("string", "[N]"))
        yield running


def health_waits(server, request):
    """How long each health check took that was answered while `request` was under way."""
    waits = []
    with ThreadPoolExecutor(1) as pool, Wire(server) as busy, Wire(server) as health:
        reply = pool.submit(busy.ask, request)
        while not reply.done():
            began = time.monotonic()
            assert health.ask(message("GET", "/v2/health/ready")).status == 200
            waits.append(time.monotonic() - began)
            time.sleep(0.005)
    assert reply.result().status == 200, reply.result().body
    return waits


@pytest.mark.parametrize("kind", KINDS)
def test_ten_times_the_size(server, kind):
    build, multiple = KINDS[kind]
    for megabytes in (10, 100):
        request = build(megabytes * 10**6)
        before, began = reset_peak(server), time.monotonic()
        waits = health_waits(server, request)
        seconds, grown = time.monotonic() - began, peak_megabytes(server) - before
        print(
            f"\n{kind}, {megabytes} MB: {seconds:.2f} s, {grown:.0f} MB; health within {max(waits):.2f} s",
            end="",
        )
        assert grown <= multiple * megabytes + 30
    assert len(waits) >= 5
