"""Closed-loop load: wrk for HTTP, h2load for gRPC, a plain loop for code in this process."""

import json
import re
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np

from benchmarks.calls import Call, call_grpc
from benchmarks.processes import Server, pinned


@dataclass(frozen=True)
class Result:
    """`rate` counts successful requests a second; `failed` counts error statuses and broken connections."""

    rate: float
    p50_ms: float | None = None
    p99_ms: float | None = None
    failed: int = 0


def wrk(server: Server, calls: list[Call], connections: int, cores: Sequence[int], seconds: int) -> Result:
    url = urlsplit(server.url)
    with tempfile.NamedTemporaryFile() as file:
        for call in calls:
            headers = {"Host": url.netloc, "Content-Length": len(call.body), **call.headers}
            lines = [
                f"POST {url.path}{call.path} HTTP/1.1",
                *(f"{k}: {v}" for k, v in headers.items()),
                "",
                "",
            ]
            head = "\r\n".join(lines).encode()
            file.writelines([b"%d\n" % (len(head) + len(call.body)), head, call.body])
        file.flush()
        # One thread, so that requests leave in the order of the file.
        options = ["-t1", f"-c{connections}", f"-d{seconds}", "--timeout=30"]
        script = Path(__file__).with_name("wrk.lua")
        output = _run(["wrk", *options, "-s", script, server.url, "--", file.name], cores)
    return Result(**json.loads(output.splitlines()[-1]))


def h2load(server: Server, calls: list[Call], connections: int, cores: Sequence[int], seconds: int) -> Result:
    call = calls[0]
    frame_bytes = 5 + call_grpc(server, call).get_response().ByteSize()
    with tempfile.TemporaryDirectory() as folder:
        body, log = Path(folder, "body"), Path(folder, "log")
        body.write_bytes(call.body)
        options = [f"-c{connections}", f"-D{seconds}", "-d", body, f"--log-file={log}"]
        headers = ["-H", "content-type: application/grpc", "-H", "te: trailers"]
        output = _run(["h2load", *options, *headers, f"http://{server.grpc_address}{call.path}"], cores)
        microseconds = np.loadtxt(log, usecols=2, ndmin=1)
    # gRPC sends its errors as HTTP 200 without a message, so successes are counted by the bytes that came.
    received_bytes = int(re.findall(r"\((\d+)\) data", output)[0])
    succeeded = min(len(microseconds), received_bytes // frame_bytes)
    p50_ms, p99_ms = np.percentile(microseconds, [50, 99]) / 1e3
    return Result(succeeded / seconds, p50_ms, p99_ms, len(microseconds) - succeeded)


def loop(work: Callable[[], object], requests_per_call: int, seconds: float) -> Result:
    calls, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds:
        work()
        calls += 1
    return Result(calls * requests_per_call / elapsed)


def _run(command: Sequence[object], cores: Sequence[int]) -> str:
    return subprocess.run(pinned(command, cores), check=True, stdout=subprocess.PIPE, text=True).stdout
