"""HTTP byte by byte, for what client libraries will not send; and archives of any content."""

import contextlib
import http.client
import io
import json
import socket
import tarfile
import zipfile
from typing import NamedTuple

import psutil


class Reply(NamedTuple):
    status: int
    headers: dict
    body: bytes

    def error(self, status):
        assert self.status == status, self
        return json.loads(self.body)["error"]


def head(method, path, headers=None, version="1.1"):
    fields = "".join(
        f"{name}: {value}\r\n" for name, value in ({"Host": "localhost"} | (headers or {})).items()
    )
    return f"{method} {path} HTTP/{version}\r\n{fields}\r\n".encode()


def message(method, path, body=b"", headers=None, version="1.1"):
    """As it is, an inference request takes the fast path."""
    return head(method, path, {"Content-Length": len(body)} | (headers or {}), version) + body


def chunked(method, path, body, headers=None, size=37):
    """Always goes through ASGI."""
    chunks = [body[start : start + size] for start in range(0, len(body), size)]
    framed = b"".join(b"%x\r\n%b\r\n" % (len(each), each) for each in [*chunks, b""])
    return head(method, path, {"Transfer-Encoding": "chunked"} | (headers or {})) + framed


class Wire(contextlib.AbstractContextManager):
    def __init__(self, server):
        self.socket = socket.create_connection(("127.0.0.1", server.port), timeout=60)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.send, self.file = self.socket.sendall, self.socket.makefile("rb")

    def __exit__(self, *_):
        self.file.close()
        self.socket.close()

    def reply(self):
        status = int(self.file.readline().split()[1])
        headers = {name.lower(): value for name, value in http.client.parse_headers(self.file).items()}
        assert headers.pop("date", None) or status == 100  # Without it, equal replies compare as equal.
        return Reply(status, headers, self.file.read(int(headers.get("content-length", 0))))

    def ask(self, data):
        self.send(data)
        return self.reply()

    def is_closed(self):
        """Waits for the server's next move."""
        try:
            return self.file.read(1) == b""
        except ConnectionResetError:
            return True


def connect(server, process="supervisor"):
    """A connection that the "supervisor" took, or a "follower". The kernel chooses, so this retries."""
    for _ in range(2000):
        wire = Wire(server)
        assert wire.ask(message("GET", "/v2/health/live")).status == 200
        peers = [each.raddr for each in psutil.Process(server.process.pid).net_connections("tcp")]
        if (wire.socket.getsockname() in peers) == (process == "supervisor"):
            return wire
        wire.__exit__()
    raise AssertionError(f"no connection reached a {process}")


def ask(server, data):
    with Wire(server) as wire:
        return wire.ask(data)


@contextlib.contextmanager
def memory_bounded(server, megabytes):
    """The supervisor's peak memory may rise by this much within the block."""
    before = reset_peak(server)
    yield
    assert peak_megabytes(server) - before <= megabytes


def reset_peak(server):
    with open(f"/proc/{server.process.pid}/clear_refs", "w") as file:
        file.write("5")
    return peak_megabytes(server)


def peak_megabytes(server):
    with open(f"/proc/{server.process.pid}/status") as file:
        return int(file.read().partition("VmHWM:")[2].split()[0]) / 1000


def zipped(files, compression=zipfile.ZIP_DEFLATED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", compression) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def tarred(files, compression="", **options):
    """A member's content is bytes, or a dict of its header's fields."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=f"w:{compression}", **options) as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            for field, value in (content if isinstance(content, dict) else {"size": len(content)}).items():
                setattr(member, field, value)
            archive.addfile(member, None if isinstance(content, dict) else io.BytesIO(content))
    return buffer.getvalue()
