"""The things that are compared. Each starts up, has its answers checked, and yields a way to measure it."""

import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import httpx
import numpy as np
import onnxruntime

from benchmarks import calls, load, processes, triton
from benchmarks.load import Result
from benchmarks.models import MODELS
from benchmarks.processes import Server
from benchmarks.workloads import Workload


@dataclass(frozen=True)
class Cores:
    server: Sequence[int]
    load: Sequence[int]


# Takes the seconds to run for.
Measure = Callable[[int], Result]
Contender = Callable[[Workload, Cores], AbstractContextManager[Measure]]


@contextmanager
def opserve_serving(workload: Workload, cores: Cores, *arguments: str) -> Iterator[Server]:
    """Models are uploaded, as only uploaded ones can be given new versions and settings."""
    (grpc_port,) = processes.free_ports(1)
    if workload.encoding == "grpc":
        arguments += ("--grpc-port", str(grpc_port))
    if workload.key:
        arguments += ("--api-key", workload.key)
    with processes.opserve(*arguments, cores=cores.server) as server:
        send = partial(manage, server, "PUT", key=workload.key)
        for name, path in workload.files().items():
            send(f"/v2/models/{name}", content=path.read_bytes())
        if workload.first_step:
            send("/v2/pipelines/pipeline", json={"steps": workload.steps(), "outputs": ["y"]})
        if workload.state:
            state = [{"input": name, "output": output} for name, output in workload.state.items()]
            send(f"/v2/models/{workload.model}/state", json={"state": state})
        yield replace(server, grpc_address=f"127.0.0.1:{grpc_port}")


@contextmanager
def triton_repository(workload: Workload) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        for name, path in workload.files().items():
            triton.add_model(Path(folder), name, path, state=workload.state)
        if workload.first_step:
            triton.add_ensemble(Path(folder), "pipeline", workload.steps(), like=MODELS[workload.model]())
        yield Path(folder)


@contextmanager
def triton_serving(workload: Workload, cores: Cores) -> Iterator[Server]:
    keys = [f"--http-restricted-api=inference:Authorization=Bearer {workload.key}"] if workload.key else []
    with triton_repository(workload) as folder, triton.triton(folder, *keys, cores=cores.server) as server:
        yield server


def export(workload: Workload, repository: Path) -> None:
    """Writes the workload's models where another server can load them."""
    for name, path in workload.files().items():
        (repository / name / "1").mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, repository / name / "1/model.onnx")


def manage(server: Server, method: str, path: str, key: str = "", **body: object) -> httpx.Response:
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    reply = httpx.request(
        method, server.url + path, headers=headers, timeout=600, trust_env=False, verify=calls.TLS, **body
    )
    if reply.status_code != 200:
        raise calls.WrongAnswerError(f"{method} {path}: {reply.status_code} {reply.text[:200]}")
    return reply


def checked(server: Server, workload: Workload, cores: Cores, tolerance: float = calls.TOLERANCE) -> Measure:
    prepared = calls.prepare(workload)
    calls.check(server, workload, prepared, tolerance)
    generator = load.h2load if workload.encoding == "grpc" else load.wrk
    return partial(generator, server, prepared, workload.connections, cores.load)


def tuned(server: Server, workload: Workload, cores: Cores, tolerance: float = calls.TOLERANCE) -> Measure:
    """Has the search that opserve would spread over the measurement done before it, on the same traffic."""
    measure = checked(server, workload, cores, tolerance)
    # Among many copies, none gets enough traffic to start a search.
    if workload.copies == 1:
        measure(1)
        for name in workload.files():
            search(server, name, workload.key)
    return checked(server, workload, cores, tolerance)


def search(server: Server, model: str, key: str = "") -> None:
    began = time.monotonic()
    report = manage(server, "POST", f"/v2/models/{model}/tuning", key).json()
    print(f"  {model}, after a search of {time.monotonic() - began:.0f} s:", file=sys.stderr)
    for each in report["candidates"]:
        print(f"    {'*' if each['serving'] else ' '} {each['name']}: {each['reason']}", file=sys.stderr)


@contextmanager
def on_opserve(workload: Workload, cores: Cores, arguments: Sequence[str] = ()) -> Iterator[Measure]:
    with opserve_serving(workload, cores, *arguments) as server:
        yield (checked if "--no-tuning" in arguments else tuned)(server, workload, cores)


@contextmanager
def on_triton(workload: Workload, cores: Cores) -> Iterator[Measure]:
    with triton_serving(workload, cores) as server:
        yield checked(server, workload, cores)


@contextmanager
def at_url(url: str, workload: Workload, cores: Cores) -> Iterator[Measure]:
    if workload.encoding == "grpc":
        raise calls.WrongAnswerError("only HTTP is measured at a URL")
    yield checked(Server(url.rstrip("/")), workload, cores)


@contextmanager
def on_engine(workload: Workload, cores: Cores) -> Iterator[Measure]:
    """onnxruntime with no server, on ready-made batches of the best size that the connections could fill."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(cores.server)
    with _on_cores(cores.server):
        session = onnxruntime.InferenceSession(MODELS[workload.model](), options)
    # A sample keeps one pass short on slow models, and still holds the mix of lengths.
    requests = workload.inputs()[:32]

    def at_size(size: int) -> Callable[[float], Result]:
        batches = [{name: np.concatenate([array] * size) for name, array in one.items()} for one in requests]
        return in_process(lambda: [session.run(None, batch) for batch in batches], len(batches) * size, cores)

    sizes = [size for size in (1, 4, 16, 64) if size <= workload.connections]
    yield max(map(at_size, sizes), key=lambda measure: measure(0.3).rate)


def in_process(work: Callable[[], object], requests_per_call: int, cores: Cores) -> Callable[[float], Result]:
    def measure(seconds: float) -> Result:
        with _on_cores(cores.server):
            return load.loop(work, requests_per_call, seconds)

    return measure


@contextmanager
def _on_cores(cores: Sequence[int]) -> Iterator[None]:
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)
