"""Rollouts while requests keep coming, on several replicas and HTTP processes, and with bad candidates."""

import contextlib
import signal
import threading
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor

import httpx
import numpy as np
import pytest

from tests import models
from tests.e2e.test_rollouts import X, answering, hold, traffic
from tests.e2e.triton.support import Client, GrpcServer
from tests.harness import Server, arrays, eventually, request

pytestmark = pytest.mark.slow


def over_http(server):
    """Each request has a connection of its own, so that every HTTP process gets some."""
    with httpx.Client(
        base_url=server.url, trust_env=False, headers={"connection": "close"}, timeout=60
    ) as http:
        while True:
            reply = http.post("/v2/models/m/infer", json=request(X))
            yield arrays(reply)["y"], reply.json()["model_version"]


def over_grpc(server):
    client = Client("grpc", server.grpc_address)
    with client.real:
        while True:
            reply = client.call("m", X)
            yield reply.as_numpy("y"), reply.get_response().model_version


@contextlib.contextmanager
def load(callers):
    """Yields a function that counts the versions of each caller's next replies. No request may fail."""
    stop, logs = threading.Event(), [[] for _ in callers]

    def call(caller, log):
        with contextlib.closing(caller):
            for y, version in caller:
                assert (y - X["x"]).tolist() == [[int(version)] * 2]
                log.append(int(version))
                if stop.is_set():
                    return

    def next_versions(count):
        starts = [len(log) + 1 for log in logs]  # One request may have been under way.

        def is_enough():
            for ended in filter(Future.done, running):
                ended.result()
            return all(len(log) >= start + count for log, start in zip(logs, starts, strict=True))

        eventually(is_enough, 120)
        return [Counter(log[start:]) for log, start in zip(logs, starts, strict=True)]

    with ThreadPoolExecutor(len(callers)) as pool:
        running = [pool.submit(call, *each) for each in zip(callers, logs, strict=True)]
        try:
            yield next_versions, logs
        finally:
            stop.set()
        for each in running:
            each.result()


def test_a_whole_rollout_on_two_replicas_fails_no_request():
    with GrpcServer("--http-workers", 2) as first, GrpcServer(store=first.store) as second:

        def change(server, shares, **fields):
            traffic(server, "m", **fields)
            eventually(lambda: all(traffic(each, "m")["shares"] == shares for each in (first, second)))

        first.upload("m", models.plus(1))
        callers = [call(server) for server in (first, second) for call in (over_http, over_grpc)]
        with load(callers) as (next_versions, logs):
            next_versions(20)
            hold(second, "m", models.plus(2))
            first.upload("m", models.plus(3))
            assert [answering(each, "m/versions/3") for each in (first, second)] == [3, 3]

            change(first, {"1": 1}, shadow={"version": 2, "share": 0.5})
            for each in (first, second):
                eventually(
                    lambda each=each: (traffic(each, "m")["comparison"] or {}).get("requests", 0) > 50, 90
                )
                compared = traffic(each, "m")["comparison"]
                assert (compared["failures"], compared["error"]) == (0, pytest.approx((2 / 41) ** 0.5))
            assert all(set(log) == {1} for log in logs)

            change(second, {"1": 0.9, "2": 0.1}, weights={"1": 9, "2": 1}, shadow=None)
            for counts in next_versions(300):
                assert counts.keys() == {1, 2} and 0.02 < counts[2] / counts.total() < 0.2
            change(first, {"2": 1}, weights={"2": 1})
            assert all(counts.keys() == {2} for counts in next_versions(50))
            change(second, {"1": 1}, weights={"1": 1})
            assert all(counts.keys() == {1} for counts in next_versions(50))
        assert not any(3 in log for log in logs)

        first.restart(signal.SIGKILL)
        with load([over_http(first)]) as (next_versions, logs):
            next_versions(100)
        assert set(logs[0]) == {1} and first.json("/v2/models/m")["versions"] == ["1", "2", "3"]
        assert "Traceback" not in first.log + second.log


@pytest.mark.parametrize("fault", ["crash", "timeout"])
def test_a_shadow_that_crashes_or_hangs_hurts_no_caller(fault):
    if fault == "crash":
        serving = models.parse("(int32[N] a, int32[N] b) => (int32[N] y) { y = Max(a, b) }")
        candidate, inputs, expected = models.divide(), {"a": np.int32([-(2**31)]), "b": np.int32([-1])}, -1
    else:
        serving = models.parse("(int64 turns) => (int64 y) { y = Identity(turns) }")
        candidate, inputs, expected = models.spin(), {"turns": np.int64(10**12)}, 10**12
    with Server("--run-timeout", 3) as server:
        server.upload("m", serving)
        hold(server, "m", candidate)
        traffic(server, "m", shadow={"version": 2, "share": 1})
        worker = server.devices()[0]["pid"]

        def has_failed():
            assert all(server.infer("m", inputs)["y"].item() == expected for _ in range(30))
            return traffic(server, "m")["comparison"]["failures"]

        eventually(has_failed, 90)
        eventually(lambda: has_failed() and traffic(server, "m")["comparison"]["dropped"], 90)
        assert server.devices()[0]["pid"] == worker
        assert fault in traffic(server, "m")["comparison"]["last_failure"]
        assert server.metric("opserve_requests_total", model="m", version="2") == 0
