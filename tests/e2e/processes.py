"""A server's processes, and ways to put them in trouble."""

import contextlib
import http.client
import json
import os

import numpy as np
import psutil

from tests import models
from tests.harness import eventually, request

# Python runs a signal handler on the main thread, so these stall that thread alone.
_STALLS = """
import signal, time
def spin(*_):
    while True:
        pass
signal.signal(signal.SIGUSR1, lambda *_: time.sleep(3600))
signal.signal(signal.SIGUSR2, spin)
"""


def stallable(folder):
    """An environment in which SIGUSR1 puts a process's main thread to sleep, and SIGUSR2 makes it spin."""
    (folder / "sitecustomize.py").write_text(_STALLS)
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}


def unstartable(folder, title):
    """An environment in which processes of this title end at once, while the returned file exists."""
    (flag := folder / "broken").touch()
    env = stallable(folder)
    (folder / "sitecustomize.py").write_text(
        f"import os, sys\nif sys.orig_argv[-1] == {title!r} and os.path.exists({str(flag)!r}): os._exit(1)"
    )
    return env, flag


def supervisor(server):
    return psutil.Process(server.process.pid)


def children(server, title=""):
    found = []
    for each in supervisor(server).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if title in " ".join(each.cmdline()[-1:]):
                found.append(each)
    return found


@contextlib.contextmanager
def without_descriptors(process):
    """The process, and any that it starts meanwhile, can open nothing new."""
    limits = process.rlimit(psutil.RLIMIT_NOFILE)
    process.rlimit(psutil.RLIMIT_NOFILE, (3, limits[1]))
    try:
        yield
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.rlimit(psutil.RLIMIT_NOFILE, limits)


class Caller:
    """One connection, which stays with the HTTP process that accepted it."""

    def __init__(self, server):
        self.connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=90)
        self.status("/v2/health/live")

    def status(self, path, method="GET", body=None):
        self.connection.request(method, path, body)
        reply = self.connection.getresponse()
        self.body = reply.read()
        return reply.status

    def send(self, name, inputs):
        self.connection.request("POST", f"/v2/models/{name}/infer", json.dumps(request(inputs)))

    def receive(self):
        reply = self.connection.getresponse()
        body = reply.read()
        assert reply.status == 200, body
        return json.loads(body)["outputs"][0]["data"]

    def is_served_by(self, process):
        own = self.connection.sock.getsockname()
        return any(each.raddr == own for each in process.net_connections("tcp"))

    def close(self):
        self.connection.close()


def caller_of(server, process):
    def attempt():
        caller = Caller(server)
        return caller if caller.is_served_by(process) else caller.close()

    return contextlib.closing(eventually(attempt, 60))


def assert_adds(server, name, amount):
    x = models.floats(2, 3)
    np.testing.assert_array_equal(server.infer(name, {"x": x})["y"], x + np.float32(amount))
