"""What a release has written, every later one opens; what a later one has written is left alone."""

import json
import shutil

import numpy as np
import pytest

from tests.harness import Server, error, request
from tests.runtime.store import first_release

X = np.float32([[1, 2]])


def write_store(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def read_store(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_store_of_the_first_release(tmp_path):
    (tmp_path / "local.onnx").write_bytes(first_release.LOCAL_MODEL)
    with Server(
        tmp_path / "local.onnx", store=write_store(tmp_path / "store", first_release.FILES)
    ) as server:
        listed = {
            (each["name"], each["version"], each["state"]) for each in server.json("/v2/models")["models"]
        }
        assert listed == {(name, "1", "READY") for name in ("local", "neg", "sum", "twice")} | {
            ("neg", "2", "READY")
        }
        assert server.infer("neg", {"x": X})["y"].tolist() == [[-1, -2]]
        assert server.infer("twice", {"a": X})["c"].tolist() == [[1, 2]]
        assert json.loads(server.json("/v2/models/neg")["properties"]["classes"]) == ["cat", "dog"]

        changed = {"max_batch_size": 7, "max_queue_delay_ms": 1.5, "mode": "off"}
        assert server.batching("neg/versions/1").items() >= changed.items()
        assert server.batching("neg")["max_batch_size"] == 5
        assert server.batching("local")["max_batch_size"] == 3
        assert server.json("/v2/models/neg/example") == request({"x": np.float32([[1, 2], [3, 4]])})
        start = {"sequence_id": 1, "sequence_start": True}
        assert server.infer("sum", {"x": X}, parameters=start)["y"].tolist() == [[11, 22]]
        assert server.json("/v2/models/sum/state")["idle_seconds"] == 90
        assert read_store(server.store) == first_release.FILES

        model = first_release.LOCAL_MODEL
        assert "deleted" in error(server.put("/v2/models/neg/versions/3", content=model), 409)
        assert server.upload("neg/versions/1", model)["version"] == "1"
        assert server.upload("neg", model)["version"] == "4"


def test_a_newer_format_is_refused_and_left_alone(tmp_path):
    files = first_release.FILES | {"format.json": b'{"format":2,"more":true}'}
    with Server(store=write_store(tmp_path, files), wait=False) as server:
        assert server.process.wait(60) != 0
        assert "format 2" in server.log
        assert "Traceback" not in server.log
    assert read_store(tmp_path) == files


@pytest.mark.slow
def test_damage_is_named_and_spares_the_other_models(tmp_path):
    blob = "blobs/" + json.loads(first_release.FILES["index/neg@1.version"])["blob"]
    damage = {blob: first_release.FILES[blob].replace(b"Neg", b"Abs"), "index/sum@1.state": b"\xff{"}
    with Server(store=write_store(tmp_path / "store", first_release.FILES | damage)) as server:
        assert "checksum" in error(server.call("neg/versions/1", {"x": X}), 404)
        assert "damaged" in error(server.call("sum", {"x": X}), 404)
        assert server.infer("neg", {"x": X})["y"].tolist() == [[-1, -2]]

        shutil.rmtree(server.store)
        server.store.write_bytes(b"")
        refusal = error(server.put("/v2/models/new", content=first_release.LOCAL_MODEL), 503)
        assert str(tmp_path) not in refusal
        assert server.infer("neg", {"x": X})["y"].tolist() == [[-1, -2]]
