"""`opserve serve`: starts everything in the right order, and drains it in the reverse."""

import asyncio
import contextlib
import functools
import importlib.util
import json
import logging
import math
import os
import resource
import signal
import socket
import time
from collections.abc import Sequence

from opserve.runtime.core import errors, host
from opserve.runtime.core.background import Background
from opserve.runtime.ipc.process import address_of, private_listener
from opserve.runtime.runtime import Supervisor
from opserve.service import logs
from opserve.service.dataplane import Dataplane
from opserve.service.metrics.totals import Totals
from opserve.service.reporting import Reporter
from opserve.service.settings import Settings

log = logging.getLogger(__name__)

# A wrapper process may pass on a signal that the server also got. A repeat this soon is ignored.
_ECHO_SECONDS = 1.0
_GRPC_MODULES = ("hpack", "grpc_health", "grpc_reflection")


async def serve(settings: Settings) -> None:
    """Returns after SIGTERM or Ctrl-C, once all in flight is answered. A second signal does not wait."""
    stop, totals = asyncio.Event(), Totals()
    _stop_on_signals(stop)
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    logs.configure(settings.log_format)
    async with contextlib.AsyncExitStack() as cleanup:
        if settings.grpc_port is not None and not all(map(importlib.util.find_spec, _GRPC_MODULES)):
            raise errors.InvalidError("--grpc-port needs opserve's 'grpc' extra")
        ports = [port for port in (settings.port, settings.grpc_port) if port is not None]
        bound = [[cleanup.enter_context(each) for each in _bind(settings, port)] for port in ports]
        sockets = list(zip(*bound, strict=True))
        reporter = Reporter(settings.access_log)
        cleanup.callback(reporter.close)
        supervisor = Supervisor(settings.runtime, totals)
        cleanup.push_async_callback(supervisor.stop)
        # FastAPI takes as long to import as the workers take to start, so the two overlap.
        await asyncio.gather(
            supervisor.start(), asyncio.to_thread(importlib.import_module, "opserve.service.http.app")
        )
        await _listen(
            settings,
            supervisor,
            totals,
            Dataplane(supervisor.executor, totals, reporter, supervisor.find),
            sockets,
            stop,
        )


def _stop_on_signals(stop: asyncio.Event) -> None:
    first_at = math.inf

    def handle() -> None:
        nonlocal first_at
        if time.monotonic() > first_at + _ECHO_SECONDS:
            os._exit(1)
        first_at = min(first_at, time.monotonic())
        stop.set()

    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, handle)


async def _listen(
    settings: Settings,
    supervisor: Supervisor,
    totals: Totals,
    dataplane: Dataplane,
    sockets: Sequence[Sequence[socket.socket]],
    stop: asyncio.Event,
) -> None:
    """`sockets` holds a group of sockets for each HTTP process. The first group is this process's."""
    from opserve.service.followers import Followers
    from opserve.service.http.app import supervisor_app
    from opserve.service.http.front import Front
    from opserve.service.http.listener import Listener
    from opserve.service.listening import listen

    front, background = Front(settings, dataplane), Background()
    app = supervisor_app(front, supervisor, totals)

    async def answer_grpc(path: str, payload: bytes) -> bytes:
        from opserve.service.grpc.methods import Methods

        return await Methods(front, supervisor, totals).answer(path, payload)

    listen_here = functools.partial(listen, front, app, answer_grpc)
    serving = listen_here(sockets[0], stop)
    with private_listener() as private:
        followers = Followers(settings, supervisor, address_of(private), answer_grpc, listen_here)
        if len(sockets) > 1:
            totals.ask_followers = followers.hand_over
            followers.start(sockets[1:])
            background.start(
                Listener(front, app, is_public=False).serve_until(asyncio.Event(), private.dup())
            )
    http_port, *grpc_ports = (each.getsockname()[1] for each in sockets[0])
    url = f"{'https' if settings.tls_cert else 'http'}://{_shown(settings.host)}:{http_port}"
    for port in grpc_ports:
        log.info("listening for gRPC on %s:%d", _shown(settings.host), port)
    # Without scrapes, this is what drops the counts of models that are gone.
    background.every(30, lambda: totals.collect(supervisor))
    host.settle()
    log.info("listening on %s with %s", url, ", ".join(each.device.name for each in supervisor.devices))
    if settings.runtime.demo:
        print(_demo_lines(url, bool(settings.api_key)), flush=True)
    await stop.wait()
    front.is_draining = True
    log.info("draining")
    await asyncio.gather(serving, followers.drain())
    await background.stop()


def _bind(settings: Settings, port: int) -> list[socket.socket]:
    """One socket for each HTTP process; the kernel spreads connections among them."""
    try:
        family, *_, address = socket.getaddrinfo(settings.host, port, type=socket.SOCK_STREAM)[0]
        is_dual = family == socket.AF_INET6 and socket.has_dualstack_ipv6()
        create = functools.partial(socket.create_server, family=family, backlog=4096, dualstack_ipv6=is_dual)
        # The first bind is exclusive, or a second server could share the port unnoticed.
        only = create(address)
        if settings.runtime.feeders == 1:
            return [only]
        with only:
            address = only.getsockname()
        return [create(address, reuse_port=True) for _ in range(settings.runtime.feeders)]
    except OSError as error:
        raise errors.InvalidError(f"cannot listen on {settings.host}:{port}: {error.strerror}") from None


def _shown(host: str) -> str:
    return "localhost" if host in ("0.0.0.0", "::") else f"[{host}]" if ":" in host else host


def _demo_lines(url: str, has_key: bool) -> str:
    features = {
        "name": "features",
        "datatype": "FP32",
        "shape": [1, 30],
        "data": [index % 3 for index in range(30)],
    }
    body = json.dumps({"inputs": [features]}, separators=(",", ":"))
    curl = 'curl -H "Authorization: Bearer $OPSERVE_API_KEY"' if has_key else "curl"
    return (
        f"\nThe console is at {url}/. Call the demo model, see its ops, and upload your own:\n\n"
        f"  {curl} {url}/v2/models/demo/infer -d '{body}'\n"
        f"  sleep 2; {curl} -s {url}/metrics | grep opserve_op_duration_seconds_sum\n"
        f"  {curl} -T model.onnx {url}/v2/models/mine\n"
    )
