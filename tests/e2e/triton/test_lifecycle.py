"""Models that change while they are served: watched folders, swaps and rollbacks, archives."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from tests.e2e.triton.support import (
    PLUS_TENSORS,
    ZERO,
    Client,
    GrpcServer,
    amount,
    ensemble,
    entries,
    put,
    reason,
    save_with_external_data,
    traffic,
)
from tests.harness import error, eventually, together
from tests.models import plus, spin

CONFIG = f"max_batch_size: 8 {PLUS_TENSORS}"
TWOS = np.full(4096, 2, np.float32).tobytes()


def save_as_ort(model, path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(path)
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return path


def change_files(server, root, scratch):
    (root / "loose.onnx").write_bytes(plus(1).SerializeToString())
    eventually(lambda: amount(server, "loose") == 1)
    put(scratch, "loose", plus(2)).rename(root / "loose")
    (root / "loose.onnx").unlink()
    eventually(lambda: amount(server, "loose") == 2)
    shutil.rmtree(root / "loose")
    eventually(lambda: not entries(server, "loose"))


def roll_back_by_removing_a_version(server, root, scratch):
    with traffic(server, "versioned", callers=1) as seen:
        put(root, "versioned", {2: plus(2)})
        eventually(lambda: (2, 2) in seen and 1 not in entries(server, "versioned"))
        (root / "versioned/2/model.onnx").unlink()
        eventually(lambda: "model.onnx" in reason(server, "versioned"))
        assert amount(server, "versioned") == 2
        (root / "versioned/2").rmdir()
        eventually(lambda: seen[-1] == (1, 1))
    assert set(seen) == {(1, 1), (2, 2)}


def overwrite_the_step_of_an_ensemble(server, root, scratch):
    put(root, "outer", None, ensemble("inner"))
    eventually(lambda: amount(server, "outer"))
    with traffic(server, "outer", callers=1) as seen:
        put(root, "inner", plus(2))
        eventually(lambda: (1, 2) in seen)
    assert set(seen) == {(1, 1), (1, 2)}


def copy_in_two_halves(name, file, whole, cut, cause, check):
    """The writer stops, and closes the file, between the halves."""

    def scenario(server, root, scratch):
        (root / name / file).write_bytes(whole[:cut])
        eventually(lambda: cause in reason(server, name))
        assert amount(server, name) == 1 and server.batching(name)["max_batch_size"] == 8
        (root / name / file).write_bytes(whole)
        eventually(lambda: check(server, name) and not reason(server, name))

    return scenario


def stall_with_the_file_open(server, root, scratch):
    """What has been written so far would load, and be wrong."""
    with (
        (root / "stalled/1/weights.bin").open("wb") as weights,
        (root / "stalled_config/config.pbtxt").open("w") as config,
    ):
        weights.truncate(4 * 4096)
        print("max_batch_size: 1", end="", file=config, flush=True)
        for later in ("first", "second"):  # Each shows that the folder has been looked at again.
            put(root, later, plus(1))
            eventually(lambda later=later: amount(server, later))
        assert amount(server, "stalled") == 1 and server.batching("stalled_config")["max_batch_size"] == 8
        weights.write(TWOS)
        config.write("6")
    eventually(lambda: amount(server, "stalled") == 2)
    eventually(lambda: server.batching("stalled_config")["max_batch_size"] == 16)


def keep_a_log_and_a_loop_beside_the_model(server, root, scratch):
    for link in ("a", "b"):
        (root / "cluttered" / link).symlink_to(".")
    with (root / "cluttered/training.log").open("w"):
        put(root, "cluttered", plus(2))
        eventually(lambda: amount(server, "cluttered") == 2)


def stay_unloaded(server, root, scratch):
    server.post("/v2/repository/models/resting/unload")
    put(root, "resting", plus(2))
    put(root, "witness", plus(1))
    eventually(lambda: amount(server, "witness"))
    assert reason(server, "resting") == "unloaded"


def test_a_watched_folder(served, repository, tmp_path):
    """The scenarios run side by side, since each spends seconds waiting for the folder to be looked at."""

    def adds_two(server, name):
        return amount(server, name) == 2

    def takes_sixteen(server, name):
        return server.batching(name)["max_batch_size"] == 16

    for name in (
        "versioned",
        "cut_model",
        "cut_config",
        "empty_config",
        "stalled_config",
        "cluttered",
        "resting",
        "inner",
    ):
        put(repository, name, plus(1), CONFIG)
        assert served.post(f"/v2/repository/models/{name}/load").status_code == 200
    for name in ("cut_data", "stalled"):
        save_with_external_data(1, put(repository, name, None, CONFIG) / "1/model.onnx")
        assert served.post(f"/v2/repository/models/{name}/load").status_code == 200
    config = CONFIG.replace("8", "16").encode()
    scenarios = [
        change_files,
        roll_back_by_removing_a_version,
        copy_in_two_halves("cut_model", "1/model.onnx", plus(2).SerializeToString(), 60, "cut off", adds_two),
        copy_in_two_halves("cut_data", "1/weights.bin", TWOS, 1000, "'weights.bin' is cut off", adds_two),
        copy_in_two_halves("cut_config", "config.pbtxt", config, 50, "not valid", takes_sixteen),
        copy_in_two_halves("empty_config", "config.pbtxt", config, 0, "empty", takes_sixteen),
        stall_with_the_file_open,
        keep_a_log_and_a_loop_beside_the_model,
        stay_unloaded,
        overwrite_the_step_of_an_ensemble,
    ]
    together(lambda scenario: scenario(served, repository, tmp_path), scenarios)


def test_uploads_swap_and_roll_back_under_load(served, name):
    served.upload(name, plus(1))
    with traffic(served, name) as seen:
        for number in (2, 3):
            served.upload(name, plus(number))
            assert amount(served, name) == number
            eventually(lambda number=number: (number, number) in seen)
            assert "cut off" in error(
                served.put(f"/v2/models/{name}", content=plus(9).SerializeToString()[:60]), 400
            )
            assert amount(served, f"{name}/versions/1") == 1
            served.delete(f"/v2/models/{name}/versions/{number}")
            assert amount(served, name) == 1
    assert set(seen) == {(1, 1), (2, 2), (3, 3)}


def test_the_load_route_swaps_and_rolls_back_under_load(served, name):
    def load(number, added):
        client.load_model(
            name, config="{}", files={f"file:{number}/model.onnx": plus(added).SerializeToString()}
        )
        assert amount(served, name) == added

    client, steps = Client("grpc", served.grpc_address), [(1, 1), (2, 2), (2, 20), (1, 10)]
    load(*steps[0])
    with client.real, traffic(served, name) as seen:
        for step in steps[1:]:
            load(*step)
            eventually(lambda step=step: step in seen)
    assert set(seen) == set(steps)


def test_loads_that_race_leave_one_model_and_no_files(served, name):
    def load(added):
        client = Client("grpc", served.grpc_address)
        with client.real:
            files = {"file:1/model.onnx": plus(added).SerializeToString(), f"file:{name}": b""}
            client.load_model(name, config="{}", files=files)

    together(load, range(1, 5))
    assert amount(served, name) in range(1, 5)
    assert sum(name in files for _, _, files in os.walk(served.temporary)) == 1


@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_an_archive_with_external_data_labels_and_config(served, name, tmp_path, kind):
    config = 'output [{ name: "y" dims: [-1] label_filename: "names" }]'
    folder = put(tmp_path, "packed", None, config, names="only\n")
    save_with_external_data(4, folder / "1/model.onnx")
    served.upload(name, Path(shutil.make_archive(tmp_path / "archive", kind, tmp_path, "packed")))
    served.upload(f"{name}_again", served.get(f"/v2/models/{name}/export").content)
    wanted = [{"name": "y", "parameters": {"classification": 1}}]
    assert served.infer(f"{name}_again", ZERO, outputs=wanted)["y"].tolist() == [["4.000000:0:only"]]
    assert "weights.bin" in error(
        served.put(f"/v2/models/{name}", content=(folder / "1/model.onnx").read_bytes()), 400
    )
    assert amount(served, name) == 4


def test_an_ort_file_as_an_upload(served, name, tmp_path):
    served.upload(name, save_as_ort(plus(3), tmp_path / "model.ort"))
    assert amount(served, name) == 3


def test_other_layouts_are_served_and_never_written_to(tmp_path):
    root = tmp_path / "models"
    save_with_external_data(1, root / "nested/1/model.onnx/model.onnx")
    save_with_external_data(2, root / "flat/anything.onnx")
    put(
        root, "named", None, 'default_model_filename: "net.bin"', **{"1/net.bin": plus(3).SerializeToString()}
    )
    save_as_ort(plus(4), root / "compiled.ort")
    (root / "twice.onnx").write_bytes(plus(5).SerializeToString())
    save_as_ort(plus(0), root / "twice.ort")
    (tmp_path / "alone").symlink_to(put(tmp_path, "release-7", plus(6)))
    before = {path: path.stat().st_ctime_ns for path in tmp_path.rglob("*")}
    with GrpcServer(root, tmp_path / "alone") as server:
        names = ["nested", "flat", "named", "compiled", "twice", "alone"]
        assert [amount(server, each) for each in names] == [1, 2, 3, 4, 5, 6]
        assert "twice.ort': its name is taken" in server.log
    assert before == {path: path.stat().st_ctime_ns for path in tmp_path.rglob("*")}


def test_the_server_stays_ready_while_another_model_loads(served, repository, name):
    """The warm-up is a long loop, so the load is seen under way."""
    sample = 'inputs { key: "turns" value { data_type: TYPE_INT64 input_data_file: "turns" } }'
    put(
        repository,
        name,
        spin(),
        f"model_warmup [{{ {sample} }}]",
        **{"warmup/turns": np.int64(3000).tobytes()},
    )
    states = set()
    with ThreadPoolExecutor() as pool:
        loading = pool.submit(served.post, f"/v2/repository/models/{name}/load")
        while not loading.done():
            states.update(each["state"] for each in entries(served, name).values())
            assert served.status("/v2/health/ready") == 200 and amount(served, "plain") == 1
    assert "LOADING" in states and loading.result().status_code == 200
