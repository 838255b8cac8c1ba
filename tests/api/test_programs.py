"""Whole programs that use the Python API, each in a process of its own and without a main guard."""

import os
import subprocess
import sys

import psutil
import pytest

from tests import models
from tests.api.scripts import EXAMPLES, run_script, write_ranker
from tests.harness import eventually


def test_the_examples_of_the_manual_work(tmp_path):
    write_ranker(tmp_path)
    assert run_script(tmp_path, "\n".join(EXAMPLES)).splitlines() == [
        "{'y': array([[2.5, 3. ]], dtype=float32)}",
        "100",
        "(-1, -1)",
        "input 'x' is FP32 and cannot hold 'two'; expected a number within its range",
    ]


def test_importing_the_package_loads_no_library():
    script = "import sys; old = set(sys.modules); import opserve; print(*set(sys.modules) - old)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert {each.partition(".")[0] for each in loaded} - sys.stdlib_module_names == {"opserve"}


UNTIDY = """
import gc, logging, multiprocessing, os, pathlib, resource, signal, sys, threading, time

def state():
    handlers = [signal.getsignal(each) for each in signal.valid_signals()]
    limits = resource.getrlimit(resource.RLIMIT_NOFILE), sys.getswitchinterval()
    logs = logging.root.level, logging.root.handlers[:]
    return dict(os.environ), handlers, limits, logs, gc.get_threshold(), gc.get_freeze_count()

sys.path.append(pathlib.Path("not a str"))
before = state()
import opserve, psutil
runtime = opserve.Runtime(devices="cpu")
runtime.add("ranker", "ranker.onnx")
runtime.add("spin", "spin.onnx")
assert state() == before
assert not {"onnx", "onnxruntime", "fastapi", "opserve.service"} & set(sys.modules)

threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
try:
    while True:
        runtime.infer("spin", {"turns": 2000})
except KeyboardInterrupt:
    print("interrupted")

def after_the_main_thread():
    threading.main_thread().join()
    runtime.add("late", "ranker.onnx")
    print(runtime.infer("late", {"x": [[1]]})["y"].item())
    print(*(each.pid for each in psutil.Process().children(recursive=True)))

threading.Thread(target=after_the_main_thread).start()
"""


def test_a_program_is_left_as_it_is_and_need_not_close_its_runtime(tmp_path):
    write_ranker(tmp_path)
    (tmp_path / "spin.onnx").write_bytes(models.spin().SerializeToString())
    (temporary := tmp_path / "tmp").mkdir()
    env = {"PYTHONPATH": os.pathsep.join(sys.path), "TMPDIR": str(temporary)}
    interrupted, answer, pids = run_script(tmp_path, UNTIDY, env=env).splitlines()
    assert (interrupted, answer) == ("interrupted", "2.0")
    assert pids
    eventually(lambda: not any(map(is_running, pids.split())) and not os.listdir(temporary))


def is_running(pid):
    try:
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


FORKING = """
import multiprocessing, warnings
import opserve

warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)

def in_fork():
    try:
        runtime.models()
    except opserve.ClosedError as error:
        runtime.close()
        with opserve.Runtime(devices="cpu") as own:
            return str(error), own.models()

runtime = opserve.Runtime(devices="cpu")
runtime.add("ranker", "ranker.onnx")
with multiprocessing.get_context("fork").Pool(1) as pool:
    print(*pool.apply(in_fork))
    print(runtime.infer("ranker", {"x": [[1]]})["y"].item())
    runtime.close()
"""


@pytest.mark.slow
def test_a_fork_is_told_to_make_its_own_runtime_and_does_not_hold_up_closing(tmp_path):
    write_ranker(tmp_path)
    assert run_script(tmp_path, FORKING).splitlines() == [
        "a runtime cannot be used after a fork; make one in each process []",
        "2.0",
    ]
