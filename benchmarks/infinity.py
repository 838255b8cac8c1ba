"""Infinity, an embedding server, in an environment of its own."""

import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from benchmarks.assets import cached
from benchmarks.processes import Server, answers, free_ports, pinned, running

VERSION = "0.0.78"
# Infinity and the libraries under it report to their makers unless they are told not to.
NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "INFINITY_ANONYMOUS_USAGE_STATS": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "ORT_DISABLE_TELEMETRY": "1",
}


def environment() -> Path:
    def install(folder: Path) -> None:
        subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
        packages = ["torch==2.13.0", f"infinity-emb[server,optimum,logging]=={VERSION}"]
        pip = [folder / "bin/python", "-m", "pip", "install", "--quiet", "--no-compile"]
        subprocess.run([*pip, *packages], check=True)

    return cached(f"infinity-{VERSION}", install)


@contextmanager
def infinity(model_folder: Path, cores: Sequence[int]) -> Iterator[Server]:
    """Serves a copy of the folder, since Infinity writes an optimized model beside the original."""
    (port,) = free_ports(1)
    url = f"http://127.0.0.1:{port}"
    # The environment was moved after it was installed, so its scripts name a path that is gone.
    program = [environment() / "bin/python", environment() / "bin/infinity_emb", "v2"]
    options = ["--model-id", ".", "--engine", "optimum", "--device", "cpu", "--no-bettertransformer"]
    # Its own warm-up is a long benchmark. Every contender is warmed with the real load anyway.
    options.append("--no-model-warmup")
    # Left to itself, it takes the first token.
    options += ["--pooling-method", "mean"]
    command = pinned([*program, *options, "--host", "127.0.0.1", "--port", port], cores)
    with tempfile.TemporaryDirectory() as scratch:
        folder = shutil.copytree(model_folder, Path(scratch, "model"))
        with running(command, answers(f"{url}/health"), env=NO_TELEMETRY, cwd=folder) as process:
            yield Server(url, pid=process.pid)
