"""Every model file under a PATH is served, or named with the reason; and names in any spelling."""

import hashlib
import os
import shutil
import unicodedata

import pytest

from tests.e2e.triton.support import ZERO, Client, GrpcServer, amount, ensemble, put, reason
from tests.harness import Server, error, eventually
from tests.models import plus

SERVED = {
    "optimum/model.onnx": "optimum",
    "xenova/onnx/model.onnx": "xenova",
    "SHOUT.ONNX": "SHOUT",
    "upper/MODEL.ONNX": "upper",
    "zero/0/model.onnx": "zero/versions/0",
    "zero/1/model.onnx": "zero",
    "versioned/1/model.onnx": "versioned",
    "policy/2/model.onnx": "policy",
    "clash/model.onnx": "clash",
    "cafe\u0301.onnx": "caf\u00e9",
    "th\u00e9/1/model.onnx": "the\u0301",
    "मॉडल.onnx": "मॉडल",
}
UNSERVED = {
    "optimum/model_quantized.onnx": "here 'model.onnx'",
    "xenova/onnx/model_fp16.onnx": "here 'onnx/model.onnx'",
    "upper/OTHER.ONNX": "here 'MODEL.ONNX'",
    "whisper/encoder.onnx": "which is missing",
    "whisper/decoder.onnx": "which is missing",
    "runs/detect/train/weights/best.onnx": "move it to NAME.onnx",
    "versioned/stray.onnx": "outside the model's version folders",
    "versioned/1/backup.ort": "here '1/model.onnx'",
    "versioned/02/model.onnx": "such as '2'",
    "versioned/v3/model.onnx": "such as '3'",
    "policy/1/model.onnx": "version_policy { all {} }",
    "clash.onnx": "name is taken",
    "caf\u00e9.onnx": "name is taken",
    ".staging/model.onnx": "begin with a dot",
}


def write(path, added):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(plus(added).SerializeToString())


def checksum(key, content):
    value = hashlib.md5(content).hexdigest()
    agent = f'name: "checksum" parameters {{ key: "{key}" value: "{value}" }}'
    return f"model_repository_agents {{ agents {{ {agent} }} }}"


def notices(index):
    return {each["name"]: each["reason"] for each in index if not each.get("version")}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("untidy")
    for added, file in enumerate(
        [*SERVED, *UNSERVED, "deep/down/given.onnx", os.fsdecode(b"latin\xe9.onnx")]
    ):
        write(root / file, added)
    (root / "policy/config.pbtxt").write_text("max_batch_size: 2")
    (root / "versioned/latest").symlink_to("1")
    (root / "versioned/up").symlink_to("../..")
    (root / "optimum/._model.onnx").write_bytes(b"macOS")
    put(root, "chain", None, ensemble("caf\u00e9", "the\u0301"))
    put(root, "summed", plus(1), checksum("MD5:1/model.onnx", plus(1).SerializeToString()))
    put(root, "missummed", plus(1), checksum("MD5:1/model.onnx", b"other"))
    return root


@pytest.fixture(scope="module")
def untidy(root):
    with GrpcServer(root, root / "deep/down/given.onnx") as running:
        yield running


def test_each_file_is_served_or_named_once_with_its_cure(untidy):
    assert [amount(untidy, name) for name in SERVED.values()] == list(range(len(SERVED)))
    assert untidy.call("zero/versions/0", ZERO).json()["model_version"] == "0"
    named = notices(untidy.post("/v2/repository/index").json())
    assert named.keys() == {*UNSERVED, "latin\\xe9.onnx"}
    assert [file for file, cure in UNSERVED.items() if cure not in named[file]] == []
    assert "'decoder.onnx', 'encoder.onnx'" in reason(untidy, "whisper")
    client = Client("grpc", untidy.grpc_address)
    with client.real:
        assert notices(client.index()) == named
    assert not notices(untidy.post("/v2/repository/index", json={"ready": True}).json())
    assert not notices(untidy.json("/v2/models")["models"])


def test_notices_follow_the_files(untidy, root):
    def named():
        return notices(untidy.post("/v2/repository/index").json())

    write(root / "late/v1/model.onnx", 7)
    write(root / "ordinary/1/model.onnx", 8)
    eventually(lambda: "late/v1/model.onnx" in named())
    (root / "late/v1").rename(root / "late/1")
    eventually(lambda: amount(untidy, "late") == 7 and "late/v1/model.onnx" not in named())
    logged = [line for line in untidy.log.splitlines() if "not serving" in line]
    assert len(logged) == len(named()) + 1 and untidy.status("/v2/health/ready") == 200


def test_checksums_are_verified_at_every_load(untidy, root, tmp_path):
    assert amount(untidy, "summed") == 1 and amount(untidy, "missummed") is None
    assert "'1/model.onnx' has the MD5 checksum" in reason(untidy, "missummed")
    for name, status in (("summed", 200), ("missummed", 400)):
        with open(shutil.make_archive(tmp_path / name, "zip", root, name), "rb") as archive:
            assert untidy.put("/v2/models/zipped", content=archive.read()).status_code == status
    untidy.upload("exported", untidy.get("/v2/models/summed/export").content)
    write(root / "summed/1/model.onnx", 2)
    assert "checksum" in error(untidy.post("/v2/repository/models/summed/load"), 400)
    assert amount(untidy, "summed") == 1


@pytest.mark.parametrize("transport", ["http", "grpc"])
@pytest.mark.parametrize("form", ["NFC", "NFD"])
def test_a_name_from_a_path_works_in_either_spelling(untidy, transport, form):
    client = Client(transport, untidy.grpc_address if transport == "grpc" else untidy.address)
    name = unicodedata.normalize(form, "café")
    with client.real:
        client.unload_model(name)
        assert not client.is_model_ready(name)
        client.load_model(name)
        assert client.is_model_ready(name, "1") and client.call(name, ZERO).as_numpy("y").item() == 9
        assert client.config(name)["name"] == client.get_model_metadata(name)["name"]
        assert len(client.get_inference_statistics(name)["model_stats"]) == 1
    assert amount(untidy, "chain") == 19
    assert "PATH" in error(untidy.put(f"/v2/models/{name}", content=plus(1).SerializeToString()), 409)


@pytest.mark.parametrize("name", ["résumé", "हिन्दी", "한글", "می\u200cشود"])
def test_uploads_in_either_spelling_are_one_model(untidy, name):
    decomposed = unicodedata.normalize("NFD", name)
    assert untidy.upload(decomposed, plus(1))["name"] == name
    assert untidy.upload(name, plus(2))["versions"] == ["1", "2"]
    assert untidy.batching(decomposed, max_batch_size=3) == untidy.batching(name)
    assert untidy.delete(f"/v2/models/{decomposed}/versions/2").status_code == 200
    assert amount(untidy, name) == amount(untidy, decomposed) == 1


@pytest.mark.slow
def test_stored_names_that_are_not_composed_stay_reachable():
    """The first release took Hangul in either spelling, and kept the two apart."""
    alone, twin = (unicodedata.normalize("NFD", each) for each in ("모델", "한글"))
    with Server() as server:
        for added, name in enumerate(["alone", "twin", "한글"]):
            server.upload(name, plus(added))
        server.stop()
        for old, new in (("alone", alone), ("twin", twin)):
            (server.store / f"index/{old}@1.version").rename(server.store / f"index/{new}@1.version")
        server.start()
        assert [amount(server, name) for name in (alone, "모델", twin, "한글")] == [0, 0, 1, 2]
        assert server.upload("모델", plus(5))["versions"] == ["1", "2"]
