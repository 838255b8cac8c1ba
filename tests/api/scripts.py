"""Runs users' programs, among them the examples of docs/python.md."""

import re
import subprocess
import sys

import onnx

from tests import models
from tests.harness import ROOT

EXAMPLES = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs/python.md").read_text())


def write_ranker(folder):
    """The model that the examples name. It adds 1."""
    onnx.save(models.plus(1), folder / "ranker.onnx")


def run_script(folder, text, python=sys.executable, env=None):
    """Returns what the script printed. It must exit well, and write nothing to stderr."""
    (folder / "script.py").write_text(text)
    command = [python, "-W", "error", "script.py"]
    ended = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=120)
    assert (ended.returncode, ended.stderr) == (0, "")
    return ended.stdout
