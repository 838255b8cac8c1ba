"""KServe's Python clients. They pin other versions of our dependencies, so they are installed apart."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig

from benchmarks.assets import cached

PACKAGE = "kserve==0.21.0"


def install(folder):
    shutil.rmtree(folder, ignore_errors=True)
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--no-warn-conflicts"]
    subprocess.run([*pip, "--target", folder, PACKAGE], check=True)


def run_with_kserve(script, *arguments, given=None):
    """Runs a script in KServe's environment, with JSON on its input. Returns the JSON of its last line."""
    packages = cached(f"{PACKAGE.replace('==', '-')}-python{sysconfig.get_python_version()}", install)
    printed = subprocess.check_output(
        [sys.executable, "-S", script, *arguments],
        input=json.dumps(given).encode(),
        env={**os.environ, "PYTHONPATH": str(packages), "no_proxy": "127.0.0.1"},
    )
    return json.loads(printed.splitlines()[-1])
