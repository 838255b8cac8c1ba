import os

import pytest

from opserve.runtime.core import host


@pytest.fixture
def many_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))


@pytest.mark.parametrize(
    ("quota", "threads"),
    [("200000 100000", 2), ("250000 100000", 2), ("50000 100000", 1), ("max 100000", 64)],
)
def test_threads_fit_the_cgroup_quota(tmp_path, many_cores, quota, threads):
    (tmp_path / "cpu.max").write_text(quota)
    assert host.cpu_count(tmp_path) == threads


def test_memory_follows_the_cgroup_limit(tmp_path):
    (tmp_path / "memory.max").write_text("1000000\n")
    assert host.memory_bytes(tmp_path) == 1_000_000
