"""Each limit is a clear refusal that costs little memory, and a slow client holds nothing for long."""

import contextlib
import gzip
import json
import socket
import tarfile
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from tests import models
from tests.e2e.safety.wire import Wire, ask, chunked, connect, head, memory_bounded, message, tarred, zipped
from tests.harness import Server, error, eventually, request, together

INFER = "/v2/models/plus/infer"
LIVE = message("GET", "/v2/health/live")
MODEL = models.plus(1).SerializeToString()
SMALL = json.dumps(request({"x": np.float32([[1]])})).encode()
PROCESSES = ["supervisor", "follower"]


@pytest.mark.parametrize("process", PROCESSES)
@pytest.mark.parametrize("expect", [{}, {"Expect": "100-continue"}])
@pytest.mark.parametrize(
    ("method", "path", "limit"),
    [
        ("POST", INFER, 2_000_000),
        ("PUT", "/v2/models/large", 3_000_000),
        ("PATCH", "/v2/models/plus/batching", 1 << 20),
    ],
)
def test_a_declared_size_is_refused_before_the_body(strict, process, expect, method, path, limit):
    with connect(strict, process) as wire:
        assert str(limit) in wire.ask(head(method, path, {"Content-Length": limit + 1} | expect)).error(413)


@pytest.mark.parametrize("process", PROCESSES)
@pytest.mark.parametrize(("method", "path"), [("POST", INFER), ("PUT", "/v2/models/large")])
def test_a_chunked_body_is_refused_at_the_limit_and_the_connection_goes_on(strict, process, method, path):
    with connect(strict, process) as wire:
        assert "limit" in wire.ask(chunked(method, path, bytes(6_000_000), size=1 << 16)).error(413)
        assert wire.ask(message("POST", INFER, SMALL)).status == 200


def test_a_body_at_the_limit_is_taken(strict):
    assert ask(strict, message("POST", INFER, SMALL.ljust(2_000_000))).status == 200


def test_a_compressed_bomb_costs_no_memory(plain):
    piece = gzip.compress(bytes(1 << 24))
    bombs = ("POST", INFER, 65), ("PUT", "/v2/models/plus/example", 5), ("PUT", "/v2/pipelines/p", 5)
    with memory_bounded(plain, 100):
        for method, path, pieces in bombs:
            reply = ask(plain, message(method, path, piece * pieces, {"Content-Encoding": "gzip"}))
            assert "inflates" in reply.error(413)


def test_a_large_compressed_body_below_the_limit(plain):
    content = gzip.compress(SMALL.ljust(40_000_000), 1)
    assert ask(plain, message("POST", INFER, content, {"Content-Encoding": "gzip"})).status == 200


def body(shape=b"[1,1]", data=b"[1]", datatype=b"FP32", more=b""):
    return b'{"inputs":[{"name":"x","datatype":"%b","shape":%b,"data":%b}]%b}' % (datatype, shape, data, more)


def many(item, size=12_000_000):
    return b"[%b%b]" % ((item + b",") * (size // (len(item) + 1)), item)


SWOLLEN = {
    "inputs": (lambda: b'{"inputs":%b}' % many(b'{"name":"","datatype":"","shape":[]}'), 400, "at most 4096"),
    "outputs": (lambda: body(more=b',"outputs":' + many(b'{"name":""}')), 413, "limit"),
    "parameters": (lambda: body(more=b',"parameters":{"data":%b}' % many(b"[]")), 413, "limit"),
    "input parameters": (lambda: body(data=b'[1],"parameters":{"a":%b}' % many(b"{}")), 413, "limit"),
    "id": (lambda: body(more=b',"id":"%b"' % many(b"a")), 413, "limit"),
    "long shape": (lambda: body(shape=many(b"1000")), 413, "limit"),
    "rank": (lambda: body(shape=many(b"1", 100)), 400, "dimensions"),
    "declared size": (lambda: body(shape=b"[100000,100000]"), 400, "needs 10000000000"),
    "overflowing size": (lambda: body(shape=b"[4294967296,4294967296]", data=b"[]"), 400, "too large"),
    "vast and empty": (lambda: body(shape=b"[0,99999999999999999999]", data=b"[]"), 400, "too large"),
    "surplus data": (lambda: body(data=many(b"0"), datatype=b"FP64"), 400, "needs 1"),
    "lists for numbers": (lambda: body(data=many(b"[]")), 400, "needs 1"),
    "lists for strings": (lambda: body(data=many(b"[]"), datatype=b"BYTES"), 400, "needs 1"),
    "objects for strings": (lambda: body(data=many(b"{}"), datatype=b"BYTES"), 400, "other than strings"),
    "nested data": (lambda: body(data=b"[" * 40 + b"1" + b"]" * 40), 400, "nested"),
    "bottomless data": (lambda: body(data=b"[" * 3_000_000 + b"]" * 3_000_000), 400, "nested"),
    "bottomless parameters": (lambda: body(more=b',"parameters":' + b'{"a":' * 100_000), 400, "nested"),
}


@pytest.mark.parametrize("kind", SWOLLEN)
def test_json_that_would_swell_is_refused(plain, kind):
    build, status, words = SWOLLEN[kind]
    with memory_bounded(plain, 80):
        assert words in error(plain.post(INFER, content=build()), status)


def test_an_empty_tensor_of_very_many_rows_holds_nothing_up(plain):
    with memory_bounded(plain, 20):
        reply = plain.post(INFER, content=body(shape=b"[1000000000000,0]", data=b"[]"), timeout=10)
    assert reply.status_code in (200, 400)
    assert ask(plain, message("POST", INFER, SMALL)).status == 200


def test_an_integer_beyond_64_bits_is_answered(plain):
    content = request({"x": np.float32([[1]])}, parameters={"from": "NC", "to": "CN", "channels": 10**30})
    error(plain.post("/v2/reformat", json=content, timeout=10), 400)


def test_long_names_are_not_remembered(plain):
    with memory_bounded(plain, 40):
        for index in range(100):
            content = request({f"{index:900000}": np.float32([[1]])}, parameters={"from": "NC", "to": "CN"})
            assert "name" in error(plain.post("/v2/reformat", json=content), 400)


@pytest.mark.parametrize(
    "start",
    [head("POST", INFER)[:-2], head("POST", INFER, {"Transfer-Encoding": "chunked"}) + b"1\r\n{\r\n0\r\n"],
    ids=["headers", "trailers"],
)
def test_endless_headers(plain, start):
    assert "headers" in ask(plain, start + b"a: b\r\n" * 14_000).error(431)


def test_long_headers_below_the_limit(plain):
    assert ask(plain, message("POST", INFER, SMALL, {"Cookie": "a" * 65_000})).status == 200


ARCHIVES = {
    "zip members": (lambda: zipped({str(each): b"" for each in range(10_001)}), 413, "members"),
    "tar members": (
        lambda: tarred({str(each): {"type": tarfile.DIRTYPE} for each in range(10_001)}, "gz"),
        413,
        "members",
    ),
    "zip size": (lambda: zipped({"model.onnx": MODEL, "w": bytes(3_000_001)}), 413, "unpacks"),
    "tar size": (lambda: tarred({"model.onnx": MODEL, "w": bytes(3_000_001)}, "gz"), 413, "unpacks"),
    "tar header": (lambda: tarred({"m": {"pax_headers": {"a": "b" * 17_000_000}}}, "gz"), 400, "tar"),
    "bzip2 in zip": (lambda: zipped({"model.onnx": MODEL}, zipfile.ZIP_BZIP2), 400, "deflated"),
    "path length": (lambda: zipped({"/".join(["a" * 250] * 20): b""}), 400, "too long"),
}


@pytest.mark.parametrize("kind", ARCHIVES)
def test_archive_limits(strict, kind):
    build, status, words = ARCHIVES[kind]
    assert words in error(strict.put("/v2/models/bomb", content=build()), status)


@pytest.mark.parametrize("one", [LIVE, message("POST", INFER, SMALL)], ids=["ASGI", "fast path"])
def test_a_pipelining_client_cannot_run_far_ahead(plain, one):
    logged = len(plain.log)
    with memory_bounded(plain, 30), ThreadPoolExecutor(1) as pool, Wire(plain) as wire:
        pool.submit(wire.send, one * (60_000_000 // len(one)))
        statuses = {wire.reply().status for _ in range(1500)}
        wire.socket.shutdown(socket.SHUT_RDWR)
    assert statuses == {200}
    assert "Traceback" not in plain.log[logged:]


def holds(server, wire):
    supervisor = psutil.Process(server.process.pid)
    return wire.socket.getsockname() in [each.raddr for each in supervisor.net_connections("tcp")]


def test_slow_clients_are_dropped_and_steady_ones_served(strict):
    def stalls(start, process="supervisor"):
        with connect(strict, process) as wire:
            assert "stalled" in wire.ask(start).error(408)

    def trickles():
        with Wire(strict) as wire, pytest.raises(OSError):
            wire.send(head("POST", INFER, {"Content-Length": 9999}))
            for _ in range(300):
                wire.send(b" ")
                time.sleep(0.1)

    def never_reads():
        content = request({"x": np.ones((1, 200_000), np.float32) / 3})
        content["inputs"][0]["data"] = [0.1] * 200_000
        with connect(strict) as wire:
            with contextlib.suppress(OSError):
                wire.send(message("POST", INFER, json.dumps(content, separators=",:").encode()) * 20)
            eventually(lambda: not holds(strict, wire))

    def is_steady():
        with Wire(strict) as wire:
            wire.send(head("POST", INFER, {"Content-Length": 35 * 5000 + len(SMALL)}))
            for _ in range(35):
                wire.send(b" " * 5000)
                time.sleep(0.1)
            assert wire.ask(SMALL).status == 200

    upload = message("PUT", "/v2/models/stalled", MODEL)[:-5]
    starts = [LIVE[:-3], message("POST", INFER, SMALL)[:-5], chunked("POST", INFER, SMALL)[:-5], upload]
    clients = [trickles, never_reads, is_steady, lambda: stalls(upload, "follower")]
    together(lambda client: client(), clients + [lambda start=start: stalls(start) for start in starts])
    eventually(lambda: not list(strict.temporary.rglob("upload")))
    assert strict.status("/v2/models/stalled") == 404


@pytest.mark.slow
def test_connections_beyond_the_limit_are_refused_until_idle_ones_give_way():
    with Server("--max-connections", 8, "--http-workers", 1) as server, contextlib.ExitStack() as stack:
        wires = [stack.enter_context(Wire(server)) for _ in range(12)]
        refusal = wires[-1].reply()
        assert "8 connections" in refusal.error(503)
        assert "retry-after" in refusal.headers
        eventually(lambda: ask(server, LIVE).status == 200)


@pytest.mark.slow
def test_large_bodies_share_a_bound_that_small_ones_pass():
    whole = message("POST", INFER, SMALL.ljust(100_000_000))
    with Server("--max-request-bytes", "100MB", "--http-workers", 1) as server:
        server.upload("plus", MODEL)
        with Wire(server) as first, Wire(server) as second:
            first.send(whole[:-1])
            second.send(whole[:-1])
            assert "at once" in ask(server, whole).error(503)
            assert ask(server, chunked("POST", INFER, SMALL)).status == 200
            assert first.ask(b" ").status == 200
        assert [ask(server, whole).status for _ in range(3)] == [200] * 3
