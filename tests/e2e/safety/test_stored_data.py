"""What was acknowledged survives kill -9, and a full disk damages nothing."""

import contextlib
import itertools
import random
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np
import pytest

from tests import models
from tests.harness import Server, error, eventually, request

X = {"x": np.float32([[0]])}


def padded(amount, size_bytes):
    model = models.plus(amount)
    model.doc_string = "." * size_bytes
    return model.SerializeToString()


def until_killed(action, numbers, acknowledged):
    with contextlib.suppress(httpx.TransportError):
        for number in numbers:
            action(number)
            acknowledged.append(number)


@pytest.mark.parametrize("kills", [1, pytest.param(4, marks=pytest.mark.slow)])
def test_kill_9_during_uploads_and_changes(kills):
    def upload(number):
        server.upload(f"m/versions/{number}", padded(number, 4_000_000))

    def change(number):
        server.batching("tuned", max_batch_size=number, max_queue_delay_ms=number % 7)

    rng, uploaded, changed, numbers = random.Random(kills), [], [], itertools.count(1)
    with Server("--http-workers", 1) as server:
        server.upload("tuned", models.plus(1))
        for _ in range(kills):
            with ThreadPoolExecutor(2) as pool:
                sizes, before = itertools.count(max(changed, default=0) + 2), (len(uploaded), len(changed))
                writers = [
                    pool.submit(until_killed, upload, numbers, uploaded),
                    pool.submit(until_killed, change, sizes, changed),
                ]
                try:
                    eventually(lambda before=before: len(uploaded) > before[0] and len(changed) > before[1])
                    time.sleep(rng.uniform(0, 0.3))
                finally:
                    server.stop(signal.SIGKILL)
            for writer in writers:
                writer.result()
            server.start()

            versions = [
                int(each["version"]) for each in server.json("/v2/models")["models"] if each["name"] == "m"
            ]
            assert set(uploaded) <= set(versions)
            for number in versions:
                assert server.infer(f"m/versions/{number}", X)["y"] == number
            setting = server.batching("tuned")
            assert setting["max_batch_size"] in (changed[-1], changed[-1] + 1)
            assert setting["max_queue_delay_ms"] == setting["max_batch_size"] % 7


def test_the_highest_version_number(plain):
    plain.upload(f"last/versions/{2**63 - 1}", models.plus(1))
    assert "highest" in error(plain.put("/v2/models/last", content=padded(2, 0)), 409)
    assert "whole number" in error(plain.put(f"/v2/models/last/versions/{2**63}", content=padded(2, 0)), 400)


@pytest.fixture(scope="module")
def cramped(tmp_path_factory):
    """Its store and its TMPDIR are file systems of 8 MB, which only it sees."""
    folder = tmp_path_factory.mktemp("cramped")
    script = 'for d in "$0/store" "$0/tmp"; do mkdir -p "$d"; mount -t tmpfs -o size=8m fs "$d"; done'
    script += '; exec "$@"'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-ec", script, str(folder)]
    if not shutil.which("unshare") or subprocess.run([*command, "true"], capture_output=True).returncode:
        pytest.skip("a small file system needs a mount namespace, which this machine does not allow")
    command += [sys.executable, "-m", "opserve"]
    with Server(store=folder / "store", env={"TMPDIR": str(folder / "tmp")}, command=command) as server:
        server.disks = Path(f"/proc/{server.process.pid}/root{folder}")
        yield server


@contextlib.contextmanager
def filled(disk, free_bytes=0):
    filler = disk / "filler"
    filler.write_bytes(bytes(shutil.disk_usage(disk).free - free_bytes))
    yield
    filler.unlink()


@pytest.mark.parametrize("disk", ["store", "tmp"])
def test_a_full_disk(cramped, disk):
    path = f"/v2/models/{disk}"
    cramped.upload(disk, padded(1, 100_000))
    cramped.batching(disk, max_batch_size=3)
    files = sorted((cramped.disks / "store").rglob("*"))
    for free_bytes in (0, 4096, 500_000):
        with filled(cramped.disks / disk, free_bytes):
            for size_bytes in (free_bytes + 10, 3_000_000):
                refusal = error(cramped.put(path, content=padded(2, size_bytes)), 507)
                assert "disk is full" in refusal
            assert cramped.infer(disk, X)["y"] == 1
    with filled(cramped.disks / disk):
        if disk == "store":
            error(cramped.patch(f"{path}/batching", json={"max_batch_size": 4}), 507)
            error(cramped.put(f"{path}/example", json=request(X)), 507)
        else:
            error(cramped.get(f"{path}/export"), 507)
        assert cramped.batching(disk)["max_batch_size"] == 3
    assert sorted((cramped.disks / "store").rglob("*")) == files
    assert cramped.upload(disk, padded(2, 0))["version"] == "2"
    assert cramped.infer(disk, X)["y"] == 2


def test_a_store_with_room_for_the_file_but_not_its_record(cramped):
    with filled(cramped.disks / "store", 4096):
        blobs = set((cramped.disks / "store").glob("blobs/*"))
        error(cramped.put("/v2/models/half", content=padded(1, 0)), 507)
        assert set((cramped.disks / "store").glob("blobs/*")) == blobs
    assert cramped.status("/v2/models/half") == 404


def test_deleting_relieves_a_full_store(cramped):
    cramped.upload("old", padded(1, 1_000_000))
    with filled(cramped.disks / "store"):
        assert cramped.delete("/v2/models/old").status_code == 200
        cramped.upload("new", padded(2, 500_000))
