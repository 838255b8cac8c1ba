"""Every process drains on SIGTERM, and is replaced if it stalls."""

import contextlib
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from tests import models
from tests.e2e.processes import (
    Caller,
    assert_adds,
    caller_of,
    children,
    stallable,
    supervisor,
    unstartable,
    without_descriptors,
)
from tests.harness import Server, error, eventually

TURNS = 4000
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    env = stallable(tmp_path_factory.mktemp("stalls"))
    with Server("--http-workers", 2, "--run-timeout", 3, "--client-timeout", 300, env=env) as server:
        server.upload("plus", models.plus(1))
        yield server


def follower(server):
    """The further HTTP process, once it serves."""
    (process,) = eventually(lambda: len(found := children(server, "opserve-http")) == 1 and found, 60)
    with caller_of(server, process):
        return process


def test_sigterm_to_every_process_drops_no_request():
    with Server("--http-workers", 2, "--drain-seconds", 3) as server, contextlib.ExitStack() as stack:
        server.upload("spin", models.spin())
        callers = [
            stack.enter_context(caller_of(server, each))
            for each in [supervisor(server), follower(server)] * 2
        ]
        for index, caller in enumerate(callers):
            caller.send("spin", {"turns": np.int64(TURNS + index)})
        # A wrapper such as tini passes its own SIGTERM on, so the server gets two.
        for each in (supervisor(server), *children(server), supervisor(server)):
            with contextlib.suppress(psutil.NoSuchProcess):
                each.terminate()
        eventually(lambda: server.status("/v2/health/ready") == 503)
        late = [stack.enter_context(contextlib.closing(Caller(server))) for _ in range(6)]
        for caller in late:
            caller.send("spin", {"turns": np.int64(7)})
        assert [each.receive() for each in callers] == [[TURNS + index] for index in range(4)]
        assert [each.receive() for each in late] == [[7]] * 6
        assert server.process.wait(90) == 0
        assert "error" not in server.log
        assert not any(server.temporary.iterdir())


def test_a_follower_that_alone_gets_sigterm_answers_and_is_replaced(pair):
    old, worker = follower(pair), psutil.Process(pair.devices()[0]["pid"])
    with caller_of(pair, old) as caller:
        worker.suspend()  # Keeps the request in flight until the follower has a successor.
        caller.send("plus", {"x": np.float32([[1]])})
        old.terminate()
        eventually(lambda: len(children(pair, "opserve-http")) == 2)
        with contextlib.suppress(psutil.NoSuchProcess):
            worker.resume()
        assert caller.receive() == [2]
    eventually(lambda: not old.is_running())
    assert follower(pair) != old


@pytest.mark.parametrize("how", [signal.SIGSTOP, pytest.param(signal.SIGUSR1, marks=slow)])
def test_a_stalled_follower_hangs_no_upload_and_is_replaced(pair, name, how):
    old = follower(pair)
    with caller_of(pair, supervisor(pair)) as caller:
        old.send_signal(how)
        assert caller.status(f"/v2/models/{name}", "PUT", models.plus(2).SerializeToString()) == 200
    eventually(lambda: not old.is_running(), 90)
    with caller_of(pair, follower(pair)) as caller:
        caller.send(name, {"x": np.float32([[1]])})
        assert caller.receive() == [3]


def test_a_stalled_supervisor_fails_live_while_inference_goes_on(pair):
    with caller_of(pair, follower(pair)) as caller:
        supervisor(pair).suspend()
        try:
            assert caller.status("/v2/health/live") == caller.status("/v2/health/ready") == 503
            caller.send("plus", {"x": np.float32([[1]])})
            assert caller.receive() == [2]
        finally:
            supervisor(pair).resume()
        eventually(lambda: caller.status("/v2/health/live") == caller.status("/v2/health/ready") == 200)


def test_a_supervisor_without_descriptors_is_still_live_to_its_follower(pair):
    with caller_of(pair, follower(pair)) as caller, without_descriptors(supervisor(pair)):
        assert caller.status("/v2/health/live") == 200


@slow
def test_the_supervisor_takes_the_connections_of_a_follower_that_cannot_start(tmp_path):
    env, broken = unstartable(tmp_path, "opserve-http")
    with Server("--http-workers", 2, env=env) as server:
        for _ in range(20):
            with contextlib.closing(Caller(server)) as caller:
                assert caller.is_served_by(supervisor(server))
        broken.unlink()

        def is_relieved():
            with contextlib.closing(Caller(server)) as caller:
                return not caller.is_served_by(supervisor(server))

        eventually(is_relieved, 60)


@slow
def test_requests_are_refused_while_no_worker_can_start(tmp_path):
    env, broken = unstartable(tmp_path, "opserve-worker-cpu")
    broken.unlink()
    with Server(env=env) as server:
        server.upload("plus", models.plus(1))
        broken.touch()
        psutil.Process(server.devices()[0]["pid"]).kill()
        assert "worker" in error(server.call("plus", {"x": models.floats(1, 1)}), 503)
        assert server.status("/v2/health/ready") == server.status("/v2/models/plus/ready") == 503
        broken.unlink()
        eventually(lambda: server.status("/v2/health/ready") == 200)
        assert_adds(server, "plus", 1)


@slow
@pytest.mark.parametrize("how", [signal.SIGUSR1, signal.SIGUSR2], ids=["asleep", "spinning"])
def test_a_worker_whose_loop_alone_has_stalled_is_replaced(pair, how):
    old = psutil.Process(pair.devices()[0]["pid"])
    old.send_signal(how)
    assert_adds(pair, "plus", 1)
    assert not old.is_running()


@slow
def test_a_stalled_spare_is_replaced(pair, name):
    pair.upload(name, models.divide())
    error(pair.call(name, {"a": np.int32([-(2**31)]), "b": np.int32([-1])}), 500)
    harmless = {"a": np.int32([6]), "b": np.int32([3])}
    assert pair.infer(name, harmless)["y"] == 2
    eventually(lambda: pair.devices()[0]["state"] == "READY")
    (spare,) = [each for each in children(pair, "opserve-worker") if each.pid != pair.devices()[0]["pid"]]
    spare.suspend()
    assert pair.infer(name, harmless)["y"] == 2
    assert not spare.is_running()


def test_a_stalled_sandbox_is_replaced_and_no_model_is_blamed(pair, name):
    pair.upload(name, models.plus(2))
    idle = children(pair, "opserve-sandbox")
    for each in idle:
        each.suspend()
        eventually(lambda each=each: each.status() == psutil.STATUS_STOPPED)
    pair.upload(name, models.plus(3))

    with ThreadPoolExecutor(1) as pool:
        for each in children(pair, "opserve-sandbox"):
            each.kill()
        eventually(lambda: not children(pair, "opserve-sandbox"))
        upload = pool.submit(pair.put, f"/v2/models/{name}", content=models.plus(4).SerializeToString())
        working = eventually(lambda: children(pair, "opserve-sandbox"))[0]
        working.suspend()
        assert "stopped" in error(upload.result(), 503)
    eventually(lambda: not working.is_running())
    assert_adds(pair, name, 3)
    pair.upload(name, models.plus(4))


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="this host has no IPv6")
def test_an_ipv6_socket_takes_ipv4_too():
    # Only a dual-stack socket can have this address, and unlike `::` it is on loopback.
    with Server("--host", "::ffff:127.0.0.1") as server:
        assert server.status("/v2/health/live") == 200
