"""On a live server: callers that leave, the memory budget after a crash, and many models."""

import json
import socket
import threading

import numpy as np
import onnx
import psutil
import pytest

from tests import models
from tests.harness import Server, error, eventually, request

MB = 1_000_000


def test_a_step_whose_caller_has_left_is_dropped_in_any_http_process():
    one = {"x": np.ones((1, 2), np.float32)}
    with Server("--http-workers", 2, "--max-queue-rows", 200) as server:
        server.upload("sum", models.accumulator())
        state = {"state": [{"input": "before", "output": "after"}]}
        assert server.put("/v2/models/sum/state", json=state).status_code == 200
        server.infer("sum", one, parameters={"sequence_id": 1, "sequence_start": True})
        body = json.dumps(request(one, parameters={"sequence_id": 1})).encode()
        worker = psutil.Process(server.devices()[0]["pid"])
        worker.suspend()
        try:
            # The system deals connections out among the HTTP processes.
            callers = [socket.create_connection(("127.0.0.1", server.port)) for _ in range(20)]
            for each in callers:
                each.sendall(b"POST /v2/models/sum/infer HTTP/1.1\r\nContent-Length: %d\r\n\r\n" % len(body))
                each.sendall(body)
            eventually(lambda: server.metric("opserve_queue_fill_ratio") >= 0.2)
            assert "timeout" in error(
                server.call("sum", one, parameters={"sequence_id": 1, "timeout": 1}), 504
            )
            for each in callers:
                each.close()
            eventually(lambda: server.metric("opserve_queue_fill_ratio") < 0.01)
        finally:
            worker.resume()
        assert server.infer("sum", one, parameters={"sequence_id": 1})["y"].tolist() == [[2, 2]]


@pytest.mark.slow
def test_a_model_is_in_memory_once_under_profiling_and_after_a_crash():
    graph = "(int32[N] a, int32[N] b) => (float[N] y) { at = Div(a, b) y = Gather(table, at) }"
    fine = {"a": np.int32([6]), "b": np.int32([3])}
    with Server("--memory-budget", "250MB", "--profile-interval", 1) as server:
        server.upload("table", models.parse(graph, table=np.full(50 * MB, 7, np.float32)))
        done, copies = threading.Event(), []

        def holds_model(process):
            try:
                return "worker" in process.cmdline()[-1] and process.memory_info().rss > 200 * MB
            except (psutil.Error, IndexError):
                return False

        def watch():
            while not done.wait(0.02):
                copies.append(sum(map(holds_model, psutil.Process(server.process.pid).children())))

        worker = psutil.Process(server.devices()[0]["pid"])
        eventually(lambda: worker.memory_info().rss < 350 * MB)
        for _ in range(150):
            assert server.infer("table", fine)["y"] == 7 and worker.memory_info().rss < 350 * MB
            done.wait(0.02)
        (watcher := threading.Thread(target=watch)).start()
        try:
            error(server.call("table", {"a": np.int32([-(2**31)]), "b": np.int32([-1])}), 500)
            assert server.infer("table", fine)["y"] == 7
        finally:
            done.set()
            watcher.join()
        assert max(copies) == 1


@pytest.mark.slow
def test_threads_and_descriptors_do_not_grow_with_the_models(tmp_path):
    for index in range(150):
        onnx.save(models.plus(index), tmp_path / f"m{index}.onnx")
    with Server(tmp_path) as server:
        worker, x = psutil.Process(server.devices()[0]["pid"]), np.zeros((1, 1), np.float32)
        assert len(eventually(lambda: server.devices()[0]["models"])) == 150
        assert worker.num_fds() < 100
        assert all(server.infer(f"m{index}", {"x": x})["y"] == index for index in range(150))
        assert worker.num_fds() < 100 and worker.num_threads() < 10 + 34 * (psutil.cpu_count() - 1)
        eventually(
            lambda: (
                server.call("m0", {"x": x})
                and server.samples("opserve_op_duration_seconds_count", model="m0")
            )
        )
