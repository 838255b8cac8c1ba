"""What FILE|NAME stands for: a model on a running server, or a file on a private one."""

import asyncio
import functools
import os
import re
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from opserve.runtime.core.errors import InvalidError, OpserveError
from opserve.runtime.ipc.process import describe_exit, die_with
from opserve.service.cli import terminal, uploads
from opserve.service.cli.client import Address, Client, model_path

# The environment variables that a private server inherits. None sets where it listens or what it serves.
_INHERITED = re.compile(
    "(?!OPSERVE_).*|OPSERVE_(REDUCED_PRECISION|RUN_TIMEOUT|HTTP_WORKERS|MEMORY_BUDGET|MAX_.*)"
)
_PRIVATE_NAME = "model"


@dataclass(frozen=True)
class Target:
    client: Client
    metadata: Any
    version: str
    # The version to compare with.
    baseline: str | None = None
    file: Path | None = None

    @property
    def path(self) -> str:
        return model_path(self.metadata["name"], self.version)

    @property
    def title(self) -> str:
        return str(self.file or f"'{self.metadata['name']}' version {self.version}")


@contextmanager
def opened(model: str, address: Address, devices: str, baseline: str | None = None) -> Iterator[Target]:
    if not _is_file(model, address):
        numbered = re.fullmatch(r"(.+):([0-9]+)", model)
        with closing(Client(address)) as client:
            metadata = client.json("GET", model_path(*numbered.groups()) if numbered else model_path(model))
            yield Target(client, metadata, max(metadata["versions"], key=int), baseline)
        return
    if baseline and not os.path.exists(baseline):
        raise InvalidError(f"with a FILE, --compare takes another file, and '{baseline}' does not exist")
    with _private_server(devices) as private, closing(Client(private)) as client:
        if baseline:
            baseline = uploads.upload(client, Path(baseline), _PRIVATE_NAME)["version"]
        metadata = uploads.upload(client, Path(model), _PRIVATE_NAME)
        yield Target(client, metadata, metadata["version"], baseline, Path(model))


def check_destination(path: Path | None) -> None:
    """Checks that `path` can be written, so that the command fails before its work and not after."""
    if path and (path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK)):
        raise InvalidError(f"cannot write '{path}': expected a file's name in a writable folder")


def _is_file(model: str, address: Address) -> bool:
    is_path = "/" in model or bool(uploads.SUFFIXES.search(model))
    if not model or (is_path and not os.path.exists(model)):
        raise InvalidError(f"'{model}' does not exist")
    # A served model often has the name of a local file or folder. A typed address selects the served one.
    return is_path or (os.path.exists(model) and not address.is_typed)


def _exit_in_order(received: int, _: object) -> None:
    """Exits by raising SystemExit, so that clean-up runs.

    Inside an event loop the exit is scheduled, because uvloop swallows exceptions from protocol callbacks.
    """
    try:
        asyncio.get_running_loop().call_soon_threadsafe(sys.exit, 128 + received)
    except RuntimeError:
        sys.exit(128 + received)


@contextmanager
def _private_server(devices: str) -> Iterator[Address]:
    key = secrets.token_hex(16)
    environment = {name: value for name, value in os.environ.items() if _INHERITED.fullmatch(name)}
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, _exit_in_order)
    with tempfile.TemporaryDirectory(prefix="opserve-private-") as folder:
        log = Path(folder, "log")
        options = ["--port", "0", "--store", f"{folder}/store", "--devices", devices, "--no-tuning"]
        with log.open("wb") as output:
            server = subprocess.Popen(
                [sys.executable, "-P", "-m", "opserve", "serve", *options],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=environment | {"OPSERVE_API_KEY": key, "TMPDIR": folder},
                process_group=0,
                preexec_fn=functools.partial(die_with, os.getpid()),
            )
        try:
            with terminal.waiting("Starting a private server"):
                url = _await_url(server, log)
            yield Address(url, key)
        finally:
            server.terminate()
            try:
                server.wait(5)
            except subprocess.TimeoutExpired:
                server.kill()
                server.wait()


def _await_url(server: "subprocess.Popen[bytes]", log: Path) -> str:
    while not (listening := re.search(r"listening on (\S+) ", log.read_text(errors="replace"))):
        if (code := server.poll()) is not None:
            lines = log.read_text(errors="replace").strip().splitlines() or [describe_exit(code)]
            raise OpserveError(f"the private server did not start: {lines[-1].removeprefix('opserve: ')}")
        time.sleep(0.02)
    return listening[1]
