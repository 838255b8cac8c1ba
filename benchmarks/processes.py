"""Starts servers on loopback and ends them again."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx

ROOT = Path(__file__).resolve().parents[1]
STOP_SECONDS = 20


@dataclass(frozen=True)
class Server:
    url: str
    grpc_address: str = ""
    metrics_url: str = ""
    pid: int = 0


def free_ports(count: int) -> list[int]:
    listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [listener.getsockname()[1] for listener in listeners]
    for listener in listeners:
        listener.close()
    return ports


def pinned(command: Sequence[object], cores: Sequence[int] = ()) -> list[str]:
    prefix = ["taskset", "-c", ",".join(map(str, cores))] if cores else []
    return [*prefix, *map(str, command)]


def answers(url: str, any_status: bool = False) -> Callable[[], bool]:
    client = httpx.Client(verify=False, trust_env=False, limits=httpx.Limits(max_keepalive_connections=0))

    def probe() -> bool:
        with suppress(httpx.TransportError):
            return client.get(url).status_code == 200 or any_status
        return False

    return probe


@contextmanager
def running(
    command: Sequence[object],
    ready: Callable[[], bool],
    *,
    env: Mapping[str, str] | None = None,
    cwd: Path = ROOT,
    start_seconds: float = 600,
    log_path: Path | None = None,
) -> Iterator[subprocess.Popen[bytes]]:
    """Runs `command` for the length of the block, which begins once `ready()` holds."""
    with log_path.open("w+b") if log_path else tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            pinned(command),
            env={**os.environ, **(env or {})},
            cwd=cwd,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            deadline = time.monotonic() + start_seconds
            while not ready():
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise RuntimeError(
                        f"{process.args} did not start:\n{log.read()[-4000:].decode('latin-1')}"
                    )
                time.sleep(0.02)
            yield process
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(STOP_SECONDS)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


@contextmanager
def opserve(
    *arguments: object, cores: Sequence[int] = (), grpc: bool = False, log_path: Path | None = None
) -> Iterator[Server]:
    """`opserve serve` on the CPU, with an empty store and otherwise default settings."""
    port, grpc_port = free_ports(2)
    url = f"http://127.0.0.1:{port}"
    with tempfile.TemporaryDirectory() as store:
        serve = [
            sys.executable,
            "-m",
            "opserve",
            "serve",
            "--port",
            port,
            "--store",
            store,
            "--devices",
            "cpu",
            *(("--grpc-port", grpc_port) if grpc else ()),
        ]
        ready = answers(f"{url}/v2/health/ready")
        with running(pinned([*serve, *arguments], cores), ready, log_path=log_path) as process:
            yield Server(url, f"127.0.0.1:{grpc_port}" if grpc else "", f"{url}/metrics", process.pid)
