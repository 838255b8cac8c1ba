"""Three servers that share nothing but a store: a real S3 server, or a folder."""

import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest
from onnx.parser import parse_model

from benchmarks.processes import answers, free_ports, running
from tests.deploy.programs import adder, amount_added, call_adder, client, program
from tests.deploy.seaweed import BUCKET, Seaweed
from tests.harness import Server, eventually, together

pytestmark = pytest.mark.deploy
CONVERGE_SECONDS = 5
# Nothing is retried, so the proxy cannot hide a request that a replica dropped.
PROXY_CONFIG = """
defaults
    mode http
    retries 0
    timeout connect 10s
    timeout client 60s
    timeout server 60s
listen opserve
    bind 127.0.0.1:{port}
    balance roundrobin
    option httpchk GET /v2/health/ready
    timeout check 5s
    http-response set-header Replica %s
    default-server check inter 200ms fall 1 rise 1
"""


class Replica(Server):
    def __init__(self, store, env, **options):
        super().__init__("--drain-seconds=2", store=store, env=env, **options)

    def add(self, name, amount):
        return str(self.upload(name, adder(amount))["version"])

    def sees_the_store(self):
        return self.metric("opserve_store_up") == 1

    def serves(self):
        """Asked by the listing, which unlike a call does not send the replica to the store."""
        models = self.get("/v2/models").json()["models"]
        return {
            (model["name"], str(model["version"])) for model in models if model["state"].upper() == "READY"
        }


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    server = Seaweed(tmp_path_factory.mktemp("s3"))
    server.start()
    yield server
    server.crash()


@pytest.fixture(scope="module", params=["folder", "s3"])
def store(request, tmp_path_factory):
    if request.param == "folder":
        return tmp_path_factory.mktemp("store"), {}
    return f"s3://{BUCKET}/replicas", request.getfixturevalue("s3").env


@pytest.fixture(scope="module")
def replicas(store):
    with ExitStack() as started:
        three = [started.enter_context(Replica(*store)) for _ in range(3)]
        yield three
        together(Replica.stop, three)


on_s3 = pytest.mark.parametrize("store", ["s3"], indirect=True)


@contextmanager
def proxy(folder, replicas):
    (port,) = free_ports(1)
    servers = "".join(f"    server {replica.port} 127.0.0.1:{replica.port}\n" for replica in replicas)
    (folder / "haproxy.cfg").write_text(PROXY_CONFIG.format(port=port) + servers)
    url = f"http://127.0.0.1:{port}"
    with running(
        [program("haproxy"), "-db", "-f", folder / "haproxy.cfg"], answers(f"{url}/v2/health/ready")
    ):
        yield url


@contextmanager
def load(url, path, answers_by_kind):
    """Calls without pause, and counts (replica, version, amount added), or the failure."""
    stop, lock = threading.Event(), threading.Lock()

    def call_on():
        with client(url) as http:
            while not stop.is_set():
                reply = call_adder(http, path)
                kind = (reply.status_code, reply.text)
                if reply.is_success:
                    kind = (int(reply.headers["Replica"]), reply.json()["model_version"], amount_added(reply))
                with lock:
                    answers_by_kind[kind] += 1

    with ThreadPoolExecutor(8) as threads:
        callers = [threads.submit(call_on) for _ in range(8)]
        try:
            yield
        finally:
            stop.set()
    for caller in callers:
        caller.result()


def test_an_upload_and_a_delete_reach_every_replica(replicas):
    uploaded = ("spread", replicas[0].add("spread", 1))
    assert eventually(lambda: all(uploaded in replica.serves() for replica in replicas), CONVERGE_SECONDS)
    replicas[1].delete("/v2/models/spread").raise_for_status()
    assert eventually(lambda: not any(uploaded in replica.serves() for replica in replicas), CONVERGE_SECONDS)


def test_a_replica_looks_in_the_store_for_a_model_it_has_not_seen(replicas):
    for amount in range(3):
        replicas[0].add(f"fresh{amount}", amount)
        assert amount_added(call_adder(replicas[1], f"/v2/models/fresh{amount}")) == amount
        version = replicas[0].add("fresh0", amount + 10)
        assert amount_added(call_adder(replicas[2], f"/v2/models/fresh0/versions/{version}")) == amount + 10
    assert call_adder(replicas[1], "/v2/models/nowhere").status_code == 404


def test_concurrent_uploads_take_distinct_versions(replicas):
    amounts = range(100, 106)
    versions = together(lambda amount: replicas[amount % 3].add("raced", amount), amounts)
    assert len(set(versions)) == len(amounts)
    for replica in replicas:
        added = [amount_added(call_adder(replica, f"/v2/models/raced/versions/{one}")) for one in versions]
        assert added == list(amounts)


def test_a_sequence_lives_on_the_replica_that_started_it(replicas):
    header = '<ir_version: 9, opset_import: ["" : 17]>'
    graph = "total (float[1] x, float[1] before) => (float[1] y, float[1] after)"
    replicas[0].upload("total", parse_model(f"{header} {graph} {{ y = Add(x, before) after = Identity(y) }}"))
    state = {"state": [{"input": "before", "output": "after"}]}
    replicas[0].put("/v2/models/total/state", json=state).raise_for_status()

    def step(replica, sequence, **flags):
        return replica.call("total", {"x": np.ones(1, "f")}, parameters={"sequence_id": sequence, **flags})

    assert eventually(lambda: step(replicas[1], 1, sequence_start=True).is_success)
    assert amount_added(step(replicas[0], 2, sequence_start=True)) == 1
    assert step(replicas[1], 2).status_code == 400
    assert amount_added(step(replicas[0], 2)) == 2


@on_s3
def test_an_upload_and_a_rolling_restart_under_load_fail_no_request(replicas, tmp_path):
    seen = Counter()
    first = replicas[0].add("rolled", 1)
    with proxy(tmp_path, replicas) as url, client(url) as http, load(url, "/v2/models/rolled", seen):
        assert eventually(lambda: len(seen) >= 3)
        second = str(http.put("/v2/models/rolled", content=adder(2)).raise_for_status().json()["version"])
        for replica in replicas:
            replica.stop()
            newest = (replica.port, second, 2)
            before = seen[newest]
            replica.start()
            assert ("rolled", second) in replica.serves()
            assert eventually(lambda: seen[newest] > before)  # noqa: B023
    assert {kind[1:] for kind in seen} == {(first, 1), (second, 2)}, seen


@on_s3
def test_serving_goes_on_while_the_store_hangs(replicas, s3):
    path = f"/v2/models/kept/versions/{replicas[0].add('kept', 5)}"
    assert amount_added(call_adder(replicas[1], path)) == 5
    s3.process.send_signal(signal.SIGSTOP)
    try:
        # Long enough for the replica to poll the store and be left waiting.
        until = time.monotonic() + CONVERGE_SECONDS
        while time.monotonic() < until:
            assert amount_added(call_adder(replicas[1], "/v2/models/kept")) == 5
            assert replicas[1].status("/v2/health/ready") == 200
    finally:
        s3.process.send_signal(signal.SIGCONT)
    assert eventually(lambda: all(map(Replica.sees_the_store, replicas)))


@on_s3
def test_serving_goes_on_while_the_store_is_down_and_a_new_replica_waits_for_it(replicas, store, s3):
    kept = ("outlived", replicas[0].add("outlived", 3))
    assert eventually(lambda: all(kept in replica.serves() for replica in replicas))
    s3.crash()
    with Replica(*store, wait=False) as newcomer:
        assert eventually(lambda: newcomer.status("/v2/health/live") == 200)
        assert replicas[0].put("/v2/models/outlived", content=adder(4)).status_code == 503
        assert eventually(lambda: not any(map(Replica.sees_the_store, replicas)))
        for replica in replicas:
            assert replica.status("/v2/health/ready") == 200
            assert amount_added(call_adder(replica, "/v2/models/outlived")) == 3
        assert newcomer.status("/v2/health/ready") != 200

        s3.start()
        assert eventually(lambda: newcomer.status("/v2/health/ready") == 200)
        assert kept in newcomer.serves()
        later = ("outlived", replicas[0].add("outlived", 4))
        assert eventually(lambda: later in newcomer.serves())
