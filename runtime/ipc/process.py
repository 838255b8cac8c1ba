"""Child processes that never outlive their parent, and private sockets to reach them."""

import asyncio
import contextlib
import ctypes
import os
import secrets
import signal
import socket
import struct
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from opserve.runtime.core import host
from opserve.runtime.core.environment import set_library_defaults
from opserve.runtime.ipc.peer import Peer

_PR_SET_PDEATHSIG = 1
_POLL_SECONDS = 0.005
_END_SECONDS = 5.0


class Child:
    """A fresh interpreter running `main(connection, *inherited)`, where each argument is a socket.

    The child ignores SIGTERM. systemd sends that signal to every process at once, and the parent still needs
    its children to answer the requests in flight.
    """

    def __init__(
        self,
        main: str,
        title: str,
        inherited: Sequence[socket.socket] = (),
        environment: Mapping[str, str] | None = None,
    ) -> None:
        self._connection, theirs = socket.socketpair()
        descriptors = [theirs.fileno(), *(each.fileno() for each in inherited)]
        # The child gets the parent's import path, so no module in the working directory can shadow one.
        path = [each for each in sys.path if isinstance(each, str)]
        code = (
            f"import signal, sys; signal.signal({signal.SIGTERM:d}, signal.SIG_IGN); "
            f"sys.path[:] = {path!a}; from {__name__} import enter; "
            f"enter({main!r}, {os.getpid()}, {descriptors!r})"
        )
        variables = {name: value for name, value in os.environ.items() if not name.startswith("OPSERVE_")}
        set_library_defaults(variables)
        with theirs, contextlib.ExitStack() as on_failure:
            on_failure.enter_context(self._connection)
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", code, f"opserve-{title}"],
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
                env={**variables, **(environment or {})},
                process_group=0,  # Ctrl-C must reach only the parent, which then drains.
            )
            on_failure.pop_all()
        self.pid = self._process.pid

    async def connect(self, handler: object = None) -> Peer[Any]:
        try:
            return await Peer.over(self._connection, handler)
        except BaseException:
            self.kill()
            raise

    def kill(self) -> None:
        self._process.kill()

    async def end(self) -> str:
        """Kills the process if it still runs, and says how it ended."""
        self.kill()
        # Polling needs no thread or descriptor, so it works when those have run out.
        for _ in range(int(_END_SECONDS / _POLL_SECONDS)):
            if (code := self._process.poll()) is not None:
                return describe_exit(code)
            await asyncio.sleep(_POLL_SECONDS)
        # The process is blocked in a driver or on a disk. `subprocess` reaps it later.
        return "a kill that is still pending"


def describe_exit(code: int) -> str:
    return f"signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exit status {code}"


def enter(main: str, parent: int, descriptors: list[int]) -> None:
    """The first thing that a child runs."""
    die_with(parent)
    host.collect_seldom()
    resolve(main)(*(socket.socket(fileno=descriptor) for descriptor in descriptors))


def resolve(name: str) -> Callable[..., object]:
    module, _, attribute = name.partition(":")
    function: Callable[..., object] = getattr(__import__(module, fromlist=[attribute]), attribute)
    return function


def die_with(parent: int) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


def private_listener() -> socket.socket:
    """A listening socket with an abstract address, so no file. Check each client with `is_same_user`."""
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(f"\0opserve-{secrets.token_hex(16)}")
    listener.listen(1024)
    return listener


def address_of(listener: socket.socket) -> str:
    return str(listener.getsockname().decode())


def is_same_user(connection: socket.socket) -> bool:
    _, user, _ = struct.unpack("3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return bool(user == os.getuid())
