"""The fast path and ASGI answer alike, however requests are mixed on a connection and cut into packets."""

import gzip
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.e2e.safety.wire import Wire, chunked, message
from tests.harness import request


def random_request(rng):
    """A path, a body and headers; about half are wrong in some way."""
    x = np.float32([[rng.choice([0, 1.5, -3e9, np.nan, np.inf]) for _ in range(3)]] * rng.choice([1, 2, 900]))
    content, headers, tail = request({"x": x}, id=str(rng.random())), {}, b""
    if rng.random() < 0.3:
        content["parameters"] = {"binary_data_output": True}
    if rng.random() < 0.3:
        tail = x.tobytes()
        content["inputs"][0] |= {"data": None, "parameters": {"binary_data_size": len(tail)}}
    body = bytearray(json.dumps(content).encode())
    if rng.random() < 0.3:
        body[rng.randrange(len(body))] = rng.choice(b'"[]{},:0-ex\r\n\xff')
    if tail:
        headers["Inference-Header-Content-Length"] = rng.choice([len(body)] * 5 + [1, 10**9, "x"])
    body += tail
    if rng.random() < 0.2:
        body, headers["Content-Encoding"] = gzip.compress(body), rng.choice(["gzip", "gzip", "deflate", "br"])
    extras = [{}] * 3 + [
        {"Accept-Encoding": "deflate"},
        {"X-Request-Id": "r1"},
        {"Origin": "http://other.test"},
    ]
    model = rng.choice(
        ["plus"] * 8 + ["pl%75s", "plus/versions/1", "plus/versions/0", "plus/versions/9", "no"]
    )
    return f"/v2/models/{model}/infer", bytes(body), headers | rng.choice(extras)


def send_in_packets(wire, stream, rng):
    start = 0
    while start < len(stream):
        size = rng.choice([1, 2, 30, 200, 1500, 70_000])
        wire.send(stream[start : start + size])
        start += size
        time.sleep(rng.choice([0, 0.001]))


@pytest.mark.parametrize("seed", range(8))
def test_the_two_paths_answer_alike(plain, seed):
    rng = random.Random(seed)
    requests = [random_request(rng) for _ in range(60)]
    with Wire(plain) as fast, Wire(plain) as asgi:
        expected = [fast.ask(message("POST", *each)) for each in requests]
        assert [asgi.ask(chunked("POST", *each)) for each in requests] == expected
    assert {200, 400} <= {each.status for each in expected} <= {200, 400, 403, 404}

    stream = b"".join(rng.choice([message] * seed + [chunked])("POST", *each) for each in requests)
    with Wire(plain) as wire, ThreadPoolExecutor(1) as pool:
        sending = pool.submit(send_in_packets, wire, stream, rng)
        assert [wire.reply() for _ in requests] == expected
        sending.result()


@pytest.mark.parametrize("framing", [message, chunked])
def test_a_request_cut_at_every_byte(plain, framing):
    whole = framing("POST", "/v2/models/plus/infer", json.dumps(request({"x": np.float32([[1]])})).encode())
    with Wire(plain) as wire:
        for cut in range(1, len(whole)):
            wire.send(whole[:cut])
            time.sleep(0.0005)
            assert json.loads(wire.ask(whole[cut:]).body)["outputs"][0]["data"] == [2]
