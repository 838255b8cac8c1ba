"""Starts real servers for tests, and talks to them without any of the server's code."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.utils import np_to_triton_dtype, triton_to_np_dtype

ROOT = Path(__file__).parent.parent


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def eventually(check, seconds=30):
    """Waits until `check` returns something true, and returns that."""
    deadline = time.monotonic() + seconds
    while not (result := check()):
        assert time.monotonic() < deadline, "the awaited condition never came true"
        time.sleep(0.02)
    return result


def together(function, arguments):
    arguments = list(arguments)
    with ThreadPoolExecutor(len(arguments)) as pool:
        return list(pool.map(function, arguments))


def tensor(name, array):
    array = np.asarray(array)
    datatype = "BYTES" if array.dtype.kind in "OU" else np_to_triton_dtype(array.dtype)
    return {"name": name, "datatype": datatype, "shape": list(array.shape), "data": array.ravel().tolist()}


def request(inputs, **more):
    return {"inputs": [tensor(name, array) for name, array in inputs.items()], **more}


def arrays(reply):
    assert reply.status_code == 200, reply.text
    return {
        each["name"]: np.array(each["data"], triton_to_np_dtype(each["datatype"])).reshape(each["shape"])
        for each in reply.json()["outputs"]
    }


def error(reply, status):
    assert reply.status_code == status, (reply.status_code, reply.text)
    return reply.json()["error"]


class Server:
    """`opserve serve` with the given options. Use it in a `with` block.

    TEST_HTTP_WORKERS=2 runs every server with that many HTTP processes.
    """

    def __init__(
        self, *options, store=None, port=None, env=None, wait=True, command=None, scheme="http", **client
    ):
        self._folder = tempfile.TemporaryDirectory(prefix="test-server-")
        self.folder = Path(self._folder.name)
        self.store = store or self.folder / "store"
        self.temporary = self.folder / "tmp"
        self.temporary.mkdir()
        self.port = port or free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.url = f"{scheme}://{self.address}"
        self.options, self._wait = [str(each) for each in options], wait
        self._command = command or [sys.executable, "-m", "opserve"]
        self._env = {
            **os.environ,
            "TMPDIR": str(self.temporary),
            "OPSERVE_DEVICES": "cpu",
            "OPSERVE_HTTP_WORKERS": os.environ.get("TEST_HTTP_WORKERS", "1"),
            **(env or {}),
        }
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=64)
        self.http = httpx.Client(
            base_url=self.url, timeout=120, limits=limits, trust_env=False, **{"verify": False, **client}
        )
        self.get, self.put, self.post = self.http.get, self.http.put, self.http.post
        self.patch, self.delete = self.http.patch, self.http.delete

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_):
        self.http.close()
        self.stop()
        self._folder.cleanup()

    def start(self):
        command = [
            *self._command,
            "serve",
            "--port",
            str(self.port),
            "--store",
            str(self.store),
            *self.options,
        ]
        with (self.folder / "log").open("a") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log, env=self._env, cwd=ROOT)
        if self._wait:
            eventually(lambda: self.status("/v2/health/ready") == 200, 120)
        return self

    def status(self, path):
        """None while nothing listens yet."""
        assert self.process.poll() is None, f"the server ended:\n{self.log}"
        try:
            return self.get(path).status_code
        except httpx.TransportError:
            return None

    def stop(self, how=signal.SIGTERM):
        self.process.send_signal(how)
        try:
            return self.process.wait(90)
        finally:
            self.process.kill()

    def restart(self, how=signal.SIGTERM):
        self.stop(how)
        self.start()

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def upload(self, name, model):
        """`model` is a ModelProto, a path or bytes."""
        if isinstance(model, Path):
            model = model.read_bytes()
        reply = self.put(
            f"/v2/models/{name}", content=model if isinstance(model, bytes) else model.SerializeToString()
        )
        assert reply.status_code == 200, reply.text
        return reply.json()

    def call(self, name, inputs, **more):
        return self.post(f"/v2/models/{name}/infer", content=json.dumps(request(inputs, **more)))

    def send(self, name, inputs):
        """Sends a request without waiting for its reply; returns the socket."""
        body = json.dumps(request(inputs)).encode()
        head = f"POST /v2/models/{name}/infer HTTP/1.1\r\nContent-Length: {len(body)}\r\n\r\n"
        connection = socket.create_connection(("127.0.0.1", self.port))
        connection.sendall(head.encode() + body)
        return connection

    def infer(self, name, inputs, **more):
        return arrays(self.call(name, inputs, **more))

    def json(self, path):
        reply = self.get(path)
        assert reply.status_code == 200, reply.text
        return reply.json()

    def batching(self, name, **changes):
        path = f"/v2/models/{name}/batching"
        reply = self.patch(path, json=changes) if changes else self.get(path)
        assert reply.status_code == 200, reply.text
        return reply.json()

    def samples(self, name, **labels):
        families = text_string_to_metric_families(self.get("/metrics").text)
        every = (sample for family in families for sample in family.samples)
        return [each for each in every if each.name == name and labels.items() <= each.labels.items()]

    def metric(self, name, **labels):
        return sum(each.value for each in self.samples(name, **labels))

    def devices(self):
        return self.json("/v2/devices")["devices"]
