"""The store on a real folder: writers that race, and writers that die between any two system calls."""

import asyncio
import itertools
import os
import subprocess
import sys

from opserve.runtime.core.bundle import VersionSettings
from opserve.runtime.store.store import MAX_VERSION, Store
from tests.harness import ROOT

# Exits without cleaning up, as kill -9 would make it, just before its Nth operation on a file.
WRITER = """
import asyncio, itertools, os, sys
from pathlib import Path
from opserve.runtime.core.bundle import VersionSettings
from opserve.runtime.store.store import Store

async def write(store):
    await store.commit("m", None, Path(sys.argv[1], "upload"), "digest", VersionSettings())
    os.write(1, b"c")
    for size in (1, 2):
        await store.save_setting("m", 1, "batching", {"max_batch_size": size}, "digest")
        os.write(1, b"s")
    await store.delete("m", 1)
    os.write(1, b"d")

for last in itertools.count():
    if not os.fork():
        count, root = itertools.count(), f"{sys.argv[1]}/{last}"
        sys.addaudithook(lambda _, args: root in str(args) and next(count) == last and os._exit(9))
        asyncio.run(write(Store(root)))
        os._exit(0)
    status = os.wait()[1]
    os.write(1, b"\\n")
    if os.waitstatus_to_exitcode(status) != 9:
        sys.exit(status != 0)
"""


async def content_of(store, folder):
    """The upload and its batch size, or None for whichever is absent."""
    record = await store.record("m", 1)
    if not (record and record.blob):
        return None, None
    await store.download(record, folder / "download")
    setting = await store.setting("m", 1, "batching")
    return (folder / "download").read_bytes(), setting and setting.settings.batching["max_batch_size"]


def test_a_writer_that_dies_at_each_step(tmp_path):
    (tmp_path / "upload").write_bytes(b"whole")
    written = subprocess.run(
        [sys.executable, "-c", WRITER, tmp_path], cwd=ROOT, check=True, capture_output=True
    )
    acknowledged = written.stdout.splitlines()
    assert set(acknowledged) == {b"", b"c", b"cs", b"css", b"cssd"}
    states = [(None, None), (b"whole", None), (b"whole", 1), (b"whole", 2), (None, None)]
    for step, done in enumerate(acknowledged):
        store = Store(str(tmp_path / str(step)))
        assert asyncio.run(content_of(store, tmp_path)) in states[len(done) : len(done) + 2], step
        number = asyncio.run(store.commit("m", None, tmp_path / "upload", "digest", VersionSettings()))
        assert number == 2 or not done


def test_replicas_never_share_a_number(tmp_path):
    async def race(version):
        commits = (
            Store(str(tmp_path / "s")).commit("m", version, file, "", VersionSettings()) for _ in range(12)
        )
        return await asyncio.gather(*commits)

    (file := tmp_path / "upload").write_bytes(b"x")
    assert sorted(asyncio.run(race(None))) == list(range(1, 13))
    assert list(filter(None, asyncio.run(race(MAX_VERSION)))) == [MAX_VERSION]
    assert not any(asyncio.run(race(None)))
    assert len(list((tmp_path / "s/blobs").iterdir())) == 13


def test_a_sweep_takes_only_old_leftovers(tmp_path):
    (tmp_path / "upload").write_bytes(b"x")
    store, root = Store(str(tmp_path / "s")), tmp_path / "s"
    asyncio.run(store.commit("m", None, tmp_path / "upload", "", VersionSettings()))
    (root / "blobs/notes.txt").touch()
    kept = {*root.rglob("*"), root / "blobs" / ("b" * 32)}
    for folder in ("blobs", "staging"):
        (root / folder / ("a" * 32)).touch()
    for path in itertools.chain(root.glob("blobs/*"), root.glob("staging/*")):
        os.utime(path, (0, 0))
    (root / "blobs" / ("b" * 32)).touch()
    asyncio.run(store.sweep())
    assert set(root.rglob("*")) == kept
