"""Crashes, hangs and signals: the request at fault fails, and nobody else does."""

import os
import signal
import threading
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil
import pytest

from tests import models
from tests.harness import Server, error, eventually, together

POISON = {"a": np.int32([-(2**31)]), "b": np.int32([-1])}


@pytest.fixture(scope="module")
def fragile():
    with Server("--run-timeout", 1) as server:
        server.upload("plus", models.plus(1))
        yield server


@contextmanager
def bystanders(server, divide=None):
    """Callers whose every request must be answered, rightly, for as long as the block lasts."""
    done, failures, answered = threading.Event(), [], []

    def call(seed):
        x = models.floats(2, 3, seed=seed)
        try:
            while not done.wait(0.002):
                np.testing.assert_array_equal(server.infer("plus", {"x": x})["y"], x + 1)
                if divide:
                    assert (
                        server.infer(divide, {"a": np.int32([6 * seed]), "b": np.int32([3])})["y"] == 2 * seed
                    )
                answered.append(seed)
        except Exception as failure:
            failures.append(failure)

    threads = [threading.Thread(target=call, args=[seed]) for seed in range(3)]
    for thread in threads:
        thread.start()
    try:
        eventually(lambda: answered or failures)
        yield
    finally:
        done.set()
        for thread in threads:
            thread.join()
    assert not failures


def test_a_request_that_kills_the_engine_fails_alone_and_cannot_repeat_it(fragile, name):
    fragile.upload(name, models.divide())
    restarts = fragile.metric("opserve_worker_restarts_total")
    with bystanders(fragile, name):
        assert "crashed" in error(fragile.call(name, POISON), 500)
        eventually(lambda: fragile.devices()[0]["state"] == "READY")
        pid = fragile.devices()[0]["pid"]
        for _ in range(20):
            assert "crashed" in error(fragile.call(name, POISON), 500)
        for other in range(3):
            error(fragile.call(name, {"a": np.int32([-(2**31), other]), "b": np.int32([-1, 1])}), 500)
    assert fragile.devices()[0]["pid"] == pid
    assert fragile.metric("opserve_worker_restarts_total") > restarts


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
def test_a_killed_or_frozen_worker_is_replaced_and_no_request_notices(fragile, how):
    with bystanders(fragile):
        before = fragile.devices()[0]["pid"]
        os.kill(before, how)
        eventually(lambda: (now := fragile.devices()[0])["pid"] != before and now["state"] == "READY")
    eventually(lambda: "plus" in fragile.devices()[0]["models"])


def test_an_endless_loop_ends_at_the_run_timeout(fragile, name):
    fragile.upload(name, models.spin())
    with bystanders(fragile):
        for _ in range(3):
            assert "run timeout" in error(fragile.call(name, {"turns": np.int64(10**12)}), 504)
        assert fragile.infer(name, {"turns": np.int64(5)})["y"] == 5


def test_a_single_node_that_overstays_is_ended_too(fragile, name):
    graph = """(int64[4] size) => (float y) {
        m = ConstantOfShape(size) p = MaxPool<kernel_shape=[999, 999]>(m) y = ReduceSum<keepdims=0>(p) }"""
    fragile.upload(name, models.parse(graph))
    with bystanders(fragile):
        assert "run timeout" in error(fragile.call(name, {"size": np.int64([1, 1, 3000, 3000])}), 504)


def test_a_request_that_wants_100_gb_fails_alone(fragile, name):
    fragile.upload(
        name,
        models.parse(
            "(int64[1] size) => (float y) { m = ConstantOfShape(size) y = ReduceSum<keepdims=0>(m) }"
        ),
    )
    pid = fragile.devices()[0]["pid"]
    with bystanders(fragile):
        assert "memory" in error(fragile.call(name, {"size": np.int64([25 * 10**9])}), 400)
    assert fragile.infer(name, {"size": np.int64([10])})["y"] == 0
    assert fragile.devices()[0]["pid"] == pid


def test_the_other_device_takes_a_dead_ones_work():
    with Server("--devices", "cpu:0,cpu:1") as server:
        server.upload("plus", models.plus(1))
        with bystanders(server):
            for device in server.devices():
                os.kill(device["pid"], signal.SIGKILL)
                eventually(
                    lambda device=device: server.metric(
                        "opserve_worker_restarts_total", device=device["name"]
                    )
                )


def test_sigterm_answers_what_is_in_flight():
    with Server() as server:
        server.upload("spin", models.spin())

        def work(turns):
            if turns:
                return server.infer("spin", {"turns": np.int64(turns)})["y"]
            eventually(lambda: server.metric("opserve_queue_depth") == 2)
            return server.stop()

        assert together(work, [20_000, 20_001, 20_002, 0]) == [20_000, 20_001, 20_002, 0]
        assert not any(server.temporary.iterdir())


def test_sigkill_leaves_no_process_file_or_shared_memory():
    shared = set(Path("/dev/shm").iterdir())
    with Server() as server:
        server.upload("spin", models.spin())
        with server.send("spin", {"turns": np.int64(10**12)}):
            eventually(lambda: server.metric("opserve_queue_fill_ratio"))
            children = psutil.Process(server.process.pid).children(recursive=True)
            server.stop(signal.SIGKILL)

        def is_gone(child):
            try:
                return child.status() == psutil.STATUS_ZOMBIE
            except psutil.NoSuchProcess:
                return True

        eventually(lambda: all(map(is_gone, children)) and not any(server.temporary.iterdir()))
    assert not any("opserve" in path.name for path in set(Path("/dev/shm").iterdir()) - shared)


def test_a_long_loop_under_the_profiler_does_not_fill_memory():
    counter = models.parse(
        """(int64 turns) => (int64 y) { go = Constant<value = bool {1}>() y = Loop(turns, go, zero) <
        body = step (int64 i, bool on, int64 c) => (bool still, int64 n) {
            still = Identity(on) n = Add(c, one) }> }""",
        zero=np.int64(0),
        one=np.int64(1),
    )
    with Server() as server:
        server.upload("count", counter)
        assert server.infer("count", {"turns": np.int64(10**6)})["y"] == 10**6
        assert psutil.Process(server.devices()[0]["pid"]).memory_info().rss < 1 << 30
