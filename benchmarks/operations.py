"""What a server costs to run, apart from its requests. Each function takes the server's name."""

import compileall
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import httpx
import psutil

from benchmarks import calls, processes, triton
from benchmarks.compare import PEER
from benchmarks.contenders import Cores, export, manage, opserve_serving, triton_repository, triton_serving
from benchmarks.models import MODELS
from benchmarks.workloads import IMAGE, SMALL, TEXT, WIDE, Workload

SERVING = {"opserve": opserve_serving, PEER: triton_serving}
IDLE_SECONDS = 10
# opserve keeps the process that inspects uploads for 10 s after the last.
QUIET_DOWN_SECONDS = 15

Figures = dict[str, float]


def seconds_taken(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def load_time(workload: Workload, name: str, cores: Cores) -> Figures:
    """Triton's Python backend takes no uploads, so an upload is set against its load from a folder."""
    model, route = MODELS[workload.model](), f"/v2/repository/models/{workload.model}/load"
    if name == PEER:
        explicit = "--model-control-mode=explicit"
        with (
            triton_repository(workload) as folder,
            triton.triton(folder, explicit, cores=cores.server) as server,
        ):
            loaded = uploaded = seconds_taken(partial(manage, server, "POST", route))
    else:
        with tempfile.TemporaryDirectory() as empty, processes.opserve(empty, cores=cores.server) as server:
            export(workload, Path(empty))
            loaded = seconds_taken(partial(manage, server, "POST", route))
        with processes.opserve(cores=cores.server) as server:
            uploaded = seconds_taken(
                partial(manage, server, "PUT", "/v2/models/new", content=model.read_bytes())
            )
    title = f"{workload.model} ({model.stat().st_size / 1e6:.1f} MB)"
    return {f"Load {title} from a folder, s": loaded, f"Upload and load {title}, s": uploaded}


def start_up(name: str, cores: Cores) -> Figures:
    first_call = calls.prepare(SMALL)[:1]
    triton.environment()
    # As pip does when it installs a package, and has done for Triton's.
    for package in ("runtime", "service"):
        compileall.compile_dir(processes.ROOT / package, quiet=1)
    with triton_repository(SMALL) as folder:
        if name == PEER:
            starting = triton.triton(folder, cores=cores.server)
        else:
            starting = processes.opserve(
                (folder / "mlp/1/model.onnx").rename(folder / "mlp.onnx"), cores=cores.server
            )
        start = time.perf_counter()
        with starting as server:
            calls.check(server, SMALL, first_call)
            return {"Start to first answer, s": time.perf_counter() - start}


def at_rest(workload: Workload, name: str, cores: Cores) -> Figures:
    with SERVING[name](workload, cores) as server, httpx.Client(timeout=60, trust_env=False) as client:
        call_every_model = partial(calls.check, server, workload, calls.prepare(workload))
        call_every_model()
        time.sleep(QUIET_DOWN_SECONDS)
        root = psutil.Process(server.pid)

        def tree() -> list[psutil.Process]:
            return [root, *root.children(recursive=True)]

        def cpu_seconds() -> float:
            # A child's time passes to its parent when it ends.
            return sum(sum(process.cpu_times()[:4]) for process in tree())

        before = cpu_seconds()
        time.sleep(IDLE_SECONDS)
        figures = {
            "idle CPU, % of a core": (cpu_seconds() - before) / IDLE_SECONDS * 100,
            "idle memory (PSS), MB": sum(process.memory_full_info().pss for process in tree()) / 1e6,
        }
        scrape = partial(client.get, server.metrics_url, headers={"Accept-Encoding": "identity"})
        figures["/metrics scrape, ms"] = median(seconds_taken(scrape) for _ in range(21)) * 1e3
        after_calls = []
        for _ in range(5):
            call_every_model()
            after_calls.append(seconds_taken(scrape))
        figures["/metrics scrape after a call to each, ms"] = median(after_calls) * 1e3
        figures["/metrics size, kB"] = len(scrape().raise_for_status().content) / 1e3
    models = f"{workload.copies} model{'s' * (workload.copies > 1)}"
    return {f"{models}: {label}": value for label, value in figures.items()}


OPERATIONS: dict[str, Callable[[str, Cores], Figures]] = {
    "start-up": start_up,
    "load-mlp": partial(load_time, SMALL),
    "load-resnet18": partial(load_time, IMAGE),
    "load-minilm": partial(load_time, TEXT),
    "idle": partial(at_rest, SMALL),
    "idle-100": partial(at_rest, WIDE["100-models"]),
}
