"""python -m benchmarks.gpu: opserve on cuda:0 against the bare engine and a plain FastAPI server."""

import argparse
import os
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np
import onnxruntime

from benchmarks import calls, load, processes
from benchmarks.compare import Plan, compare, is_clean, table
from benchmarks.contenders import Cores, Measure, opserve_serving
from benchmarks.load import Result
from benchmarks.models import MODELS
from benchmarks.processes import Server
from benchmarks.workloads import IMAGE, TEXT, Tensors, Workload

WORKLOADS = {
    "image": replace(IMAGE, connections=512),
    "text": replace(TEXT, connections=2048, encoding="binary", distinct_requests=512),
    "image-single": replace(IMAGE, connections=1),
    "text-single": replace(TEXT, connections=1, encoding="binary"),
}
GENERATORS = 3


def under_load(server: Server, workload: Workload) -> Measure:
    """One wrk cannot send as fast as a GPU answers, so several share the connections."""
    prepared = calls.prepare(workload)
    calls.check(server, replace(workload, connections=min(64, workload.connections)), prepared)
    count = min(GENERATORS, workload.connections)

    def measure(seconds: int) -> Result:
        with ThreadPoolExecutor(count) as threads:
            parts = list(
                threads.map(
                    lambda _: load.wrk(server, prepared, workload.connections // count, (), seconds),
                    range(count),
                )
            )
        latencies = max(part.p50_ms for part in parts), max(part.p99_ms for part in parts)
        return Result(sum(part.rate for part in parts), *latencies, sum(part.failed for part in parts))

    return measure


@contextmanager
def on_opserve(workload: Workload, cores: Cores, http_workers: int) -> Iterator[Measure]:
    with opserve_serving(
        workload, cores, "--devices", "cuda:0", "--http-workers", str(http_workers)
    ) as server:
        yield under_load(server, workload)


@contextmanager
def on_fastapi(workload: Workload, cores: Cores) -> Iterator[Measure]:
    (port,) = processes.free_ports(1)
    url = f"http://127.0.0.1:{port}"
    command = [
        sys.executable,
        "-m",
        "uvicorn",
        "benchmarks.plain_server:app",
        "--port",
        port,
        "--no-access-log",
    ]
    with processes.running(
        command, processes.answers(f"{url}/docs"), env={"MODEL": str(MODELS[workload.model]())}
    ):
        # More connections only make it slower.
        yield under_load(Server(url), replace(workload, connections=min(24, workload.connections)))


def padded(requests: list[Tensors]) -> Tensors:
    def joined(arrays: list[np.ndarray]) -> np.ndarray:
        length = max(array.shape[1] for array in arrays)
        return np.concatenate(
            [
                np.pad(array, [(0, 0), (0, length - array.shape[1])] + [(0, 0)] * (array.ndim - 2))
                for array in arrays
            ]
        )

    return {name: joined([request[name] for request in requests]) for name in requests[0]}


@contextmanager
def on_engine(workload: Workload, cores: Cores) -> Iterator[Measure]:
    """`session.run` on ready-made batches in host memory, sorted by length, at the best size."""
    onnxruntime.preload_dlls()
    session = onnxruntime.InferenceSession(
        MODELS[workload.model](), providers=[("CUDAExecutionProvider", {"use_tf32": 0})]
    )
    distinct = workload.inputs()
    requests = [distinct[index % len(distinct)] for index in range(max(32, workload.connections))]
    requests.sort(key=lambda request: next(iter(request.values())).shape)

    def at_size(size: int) -> Measure:
        batches = [padded(requests[start : start + size]) for start in range(0, len(requests), size)]
        measure = partial(load.loop, lambda: [session.run(None, batch) for batch in batches], len(requests))
        measure(0.01)
        return measure

    sizes = [size for size in (64, 128, 256, 512) if size <= workload.connections] or [1]
    yield max(map(at_size, sizes), key=lambda measure: measure(0.3).rate)


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(WORKLOADS)} (default: all)")
    parser.add_argument("--seconds", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--http-workers", type=int, default=max(1, len(os.sched_getaffinity(0)) // 2))
    options = parser.parse_args()
    contenders = {
        "opserve": partial(on_opserve, http_workers=options.http_workers),
        "engine": on_engine,
        "FastAPI": on_fastapi,
    }
    plan = Plan(Cores((), ()), options.seconds, options.rounds)
    rows = {
        name: (WORKLOADS[name], compare(WORKLOADS[name], contenders, plan))
        for name in options.workloads or WORKLOADS
    }
    print(table(list(contenders), rows))
    return 0 if all(is_clean(outcomes["opserve"]) for _, outcomes in rows.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
