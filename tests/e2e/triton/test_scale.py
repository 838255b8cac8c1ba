"""Many models, large models, and memory that must come back."""

import tarfile

import numpy as np
import onnx
import psutil
import pytest

from tests.e2e.triton.support import put
from tests.harness import Server, eventually, together
from tests.models import parse

pytestmark = pytest.mark.slow

MB = 1_000_000
LOOK_UP = "(int64[N] at) => (float[N] y) { y = Gather(table, at) }"


def table_of(value, size_bytes):
    return parse(LOOK_UP, table=np.full(size_bytes // 4, value, np.float32))


def look_up(server, name, at=0):
    return server.infer(name, {"at": np.int64([at])})["y"].item()


def resident_bytes(server):
    """Of the supervisor and its device's worker; sandboxes come and go."""
    processes = server.process.pid, server.devices()[0]["pid"]
    return sum(psutil.Process(pid).memory_info().rss for pid in processes)


def test_two_hundred_models_under_a_budget_that_holds_twenty(tmp_path):
    for index in range(200):
        onnx.save(table_of(index, 4 * MB), tmp_path / f"m{index}.onnx")
    with Server(tmp_path, "--memory-budget", "86MB") as server:
        assert [each["state"] for each in server.json("/v2/models")["models"]] == ["READY"] * 200
        before = resident_bytes(server)

        def call_all(seed):
            for index in np.random.default_rng(seed).permutation(200):
                assert look_up(server, f"m{index}") == index
                assert len(server.devices()[0]["models"]) <= 20

        together(call_all, range(4))
        assert len(server.devices()[0]["models"]) > 10
        # All open at once would take 800 MB.
        eventually(lambda: resident_bytes(server) < before + 150 * MB)


def test_memory_comes_back_after_every_unload(tmp_path):
    put(tmp_path, "large", table_of(3, 100 * MB))
    with Server(tmp_path) as server:
        loaded = resident_bytes(server)
        for _ in range(50):
            assert server.post("/v2/repository/models/large/unload").status_code == 200
            assert server.post("/v2/repository/models/large/load").status_code == 200
            assert look_up(server, "large") == 3
        server.post("/v2/repository/models/large/unload")
        eventually(lambda: resident_bytes(server) < loaded - 60 * MB)
        eventually(lambda: not list(server.temporary.rglob("*.onnx")))


def test_a_model_over_two_gigabytes_from_a_folder_and_from_an_archive(tmp_path):
    count = (1 << 29) + (1 << 20)
    model = table_of(0, 4)
    table = model.graph.initializer[0]
    table.ClearField("raw_data")
    table.dims[:], table.data_location = [count], table.EXTERNAL
    table.external_data.add(key="location", value="weights.bin")
    folder = put(tmp_path / "repository", "huge", model)
    with (folder / "1/weights.bin").open("wb") as weights:
        weights.seek(4 * (count - 1))
        weights.write(np.float32(42).tobytes())
    archive = tmp_path / "huge.tar"
    try:
        with tarfile.open(archive, "w") as packed:
            packed.add(folder, "huge")
        with Server(folder) as server, archive.open("rb") as body:
            assert look_up(server, "huge", count - 1) == 42
            reply = server.put("/v2/models/uploaded", content=body)
            assert reply.status_code == 200, reply.text
            assert look_up(server, "uploaded", count - 1) == 42
    finally:
        archive.unlink(missing_ok=True)
