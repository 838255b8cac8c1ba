"""Infinity, an embedding server, in an environment of its own."""

import subprocess
import sys
from pathlib import Path

from benchmarks.assets import cached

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
