"""Which silent processes count as stalled. Ticks are given at once, so no test waits for them."""

import contextlib
import signal
import subprocess

import psutil
import pytest

from opserve.runtime.ipc.stalls import Limits, Silence, StallError
from tests.harness import eventually


@contextlib.contextmanager
def process(status, *command, then=None):
    with subprocess.Popen(command) as child:
        try:
            if then:
                child.send_signal(then)
            eventually(lambda: psutil.Process(child.pid).status() == status)
            yield child.pid
        finally:
            child.kill()


def tick(silence, pid, times):
    for _ in range(times):
        silence.tick([pid])


def test_a_stopped_process_has_stalled_whatever_the_limits():
    with process("stopped", "sleep", "60", then=signal.SIGSTOP) as pid:
        tick(silence := Silence(Limits(1000, 1000)), pid, 2)
        with pytest.raises(StallError, match="stopped"):
            tick(silence, pid, 1)


def test_a_sleeping_process_has_stalled_at_its_limit():
    with process("sleeping", "sleep", "60") as pid:
        tick(silence := Silence(Limits(5, 1000)), pid, 4)
        with pytest.raises(StallError, match="slept"):
            tick(silence, pid, 2)


def test_a_process_that_gets_few_turns_outlasts_its_limits_but_not_for_ever():
    with process("running", "sh", "-c", "while :; do :; done") as pid:
        tick(silence := Silence(Limits(1, 20)), pid, 40)
        with pytest.raises(StallError, match="computed"):
            tick(silence, pid, 200)
