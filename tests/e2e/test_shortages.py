"""With no descriptors or room left, or TMPDIR cleaned, nothing is lost and the server recovers by itself."""

import base64
import contextlib
import itertools
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import psutil
import pytest

from tests import models
from tests.e2e.processes import Caller, assert_adds, children, supervisor, without_descriptors
from tests.harness import Server, error, eventually

WEIGHTS = models.floats(64, 64)
# With this budget each model closes the one before it.
ONE_OPEN = "--memory-budget", 1
ALONE = "--http-workers", 1, "--client-timeout", 300


def save_split(path):
    model = models.parse("(float[N, 64] x) => (float[N, 64] y) { y = MatMul(x, w) }", w=WEIGHTS)
    onnx.save(model, path, save_as_external_data=True, location="weights.bin", size_threshold=0)


def assert_multiplies(server):
    models.assert_close(server.infer("split", {"x": np.eye(64, dtype=np.float32)}), {"y": WEIGHTS})


def worker(server):
    return psutil.Process(server.devices()[0]["pid"])


def states(server):
    return {each["name"]: each["state"] for each in server.post("/v2/repository/index").json()}


def test_closed_models_of_every_origin_reopen_after_a_cleaner(tmp_path):
    (volume := tmp_path / "volume").mkdir()
    save_split(volume / "split.onnx")
    with Server(volume / "split.onnx", *ONE_OPEN) as server:
        server.upload("uploaded", models.plus(1))
        file = base64.b64encode(models.plus(2).SerializeToString()).decode()
        parameters = {"config": "{}", "file:1/model.onnx": file}
        assert server.post("/v2/repository/models/sent/load", json={"parameters": parameters}).is_success
        shutil.rmtree(volume)
        shutil.rmtree(server.store)
        (root,) = server.temporary.iterdir()

        def delete(pattern):
            for path in [each for each in root.rglob(pattern) if each.is_file()]:
                path.unlink()

        for clean in (lambda: delete("*.bin"), lambda: delete("*"), lambda: root.rename(tmp_path / "gone")):
            clean()
            shutil.rmtree(tmp_path / "gone", ignore_errors=True)
            assert_multiplies(server)
            assert_adds(server, "uploaded", 1)
            assert_adds(server, "sent", 2)
        shutil.rmtree(server.temporary)
        server.upload("later", models.plus(3))
        worker(server).kill()
        assert_multiplies(server)
        assert server.post("/v2/repository/models/sent/load").is_success
        assert_adds(server, "sent", 2)
        assert set(states(server).values()) == {"READY"}
        assert server.stop() == 0
        assert not any(server.temporary.iterdir())


def test_without_descriptors_nothing_is_unloaded_and_ready_tells_the_truth(tmp_path):
    onnx.save(models.plus(1), tmp_path / "old.onnx")
    with Server(tmp_path, *ALONE) as server, contextlib.closing(Caller(server)) as caller:
        process = worker(server)
        with without_descriptors(supervisor(server)):
            onnx.save(models.plus(2), tmp_path / "new.onnx")
            assert caller.status("/v2/models/up", "PUT", models.plus(3).SerializeToString()) == 503
            assert b"descriptors" in caller.body
            time.sleep(3)  # Two looks at the folder would unload a model that seemed to be gone.
            caller.send("old", {"x": np.float32([[1]])})
            assert caller.receive() == [2]
            process.kill()
            eventually(lambda: caller.status("/v2/health/ready") == 503)
            assert caller.status("/v2/models/old/ready") == 503
            assert caller.status("/v2/health/live") == 200
            caller.send("old", {"x": np.float32([[2]])})
        assert caller.receive() == [3]
        eventually(lambda: server.status("/v2/models/new/ready") == 200)
        assert server.status("/v2/health/ready") == 200
        assert "no longer serving" not in server.log
        assert "Traceback" not in server.log


@pytest.mark.slow
def test_a_worker_or_sandbox_without_descriptors_blames_nobody(tmp_path):
    with Server(tmp_path, *ONE_OPEN) as server:
        server.upload("closed", models.plus(1))
        server.upload("open", models.plus(2))
        with contextlib.ExitStack() as stack:
            for each in children(server, "opserve-sandbox"):
                stack.enter_context(without_descriptors(each))
            onnx.save(models.plus(3), tmp_path / "new.onnx")
            eventually(lambda: server.status("/v2/models/new/ready") == 200)
        assert_adds(server, "open", 2)
        with without_descriptors(old := worker(server)):
            assert "descriptors" in error(server.call("closed", {"x": models.floats(1, 1)}), 503)
            eventually(lambda: not old.is_running(), 60)
        assert_adds(server, "closed", 1)


@pytest.mark.slow
def test_live_fails_once_no_worker_has_started_for_long():
    with Server(*ALONE) as server, contextlib.closing(Caller(server)) as caller:
        process = worker(server)
        with without_descriptors(supervisor(server)):
            process.kill()
            eventually(lambda: time.sleep(0.5) or caller.status("/v2/health/live") == 503, 90)
        eventually(lambda: caller.status("/v2/health/live") == caller.status("/v2/health/ready") == 200)


@pytest.mark.slow
@pytest.mark.parametrize("content", [b"", bytes(1 << 16)], ids=["inodes", "disk"])
def test_closed_models_reopen_with_a_full_tmpdir(tmp_path, content):
    mount = 'mount -t tmpfs -o size=2m,nr_inodes=200 none "$TMPDIR" && exec "$@"'
    private = ["unshare", "-Urm", "sh", "-c", mount, "sh"]
    if subprocess.run([*private, "true"], env={"TMPDIR": tmp_path, "PATH": "/usr/bin:/bin"}).returncode:
        pytest.skip("this user may not mount a tmpfs in a namespace")
    save_split(tmp_path / "split.onnx")
    with Server(tmp_path, *ONE_OPEN, command=[*private, sys.executable, "-m", "opserve"]) as server:
        server.upload("plus", models.plus(1))
        temporary = Path(f"/proc/{server.process.pid}/root{server.temporary}")
        (filler := temporary / "filler").mkdir()
        numbers = itertools.count()
        for _ in range(3):  # Closing a model frees its profiler's file.
            with pytest.raises(OSError, match="No space left"):
                for number in numbers:
                    (filler / str(number)).write_bytes(content)
            assert_multiplies(server)
            assert_adds(server, "plus", 1)
        error(server.put("/v2/models/refused", content=models.plus(3).SerializeToString()), 507)
        worker(server).kill()
        assert_multiplies(server)
        assert_adds(server, "plus", 1)
        assert server.status("/v2/health/ready") == 200

        # A pinned file's room stays taken, so it cannot be written again yet.
        next(temporary.rglob("weights.bin")).unlink()
        eventually(lambda: server.status("/v2/health/ready") == 503)
        assert server.status("/v2/models/split/ready") == 503
        error(server.call("split", {"x": models.floats(1, 64)}), 503)
        onnx.save(models.plus(2), tmp_path / "new.onnx")
        eventually(lambda: states(server).get("new") == "UNAVAILABLE")
        shutil.rmtree(filler)
        assert_multiplies(server)
        eventually(lambda: server.status("/v2/health/ready") == server.status("/v2/models/new/ready") == 200)
