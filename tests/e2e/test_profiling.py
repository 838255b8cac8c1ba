"""Per-op timings: in the metrics, on demand, and in logs and spans."""

import json
import shutil
import subprocess
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, HTTPServer
from xml.etree import ElementTree

import numpy as np
import onnxruntime
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from benchmarks import assets
from tests import models
from tests.harness import Server, error, eventually, request

X = {"x": models.floats(4, 4)}
OPS = "opserve_op_duration_seconds_count"


def sampled(server, name, inputs=X):
    server.infer(name, inputs)
    return eventually(lambda: (profile := server.json(f"/v2/models/{name}/profile"))["runs"] and profile)


def test_the_first_request_is_sampled_and_warm_ups_are_not(server, name):
    server.upload(name, models.mlp())
    profile = sampled(server, name)
    assert (profile["runs"], profile["batch_rows"], profile["timing"]) == (1, 4, "compute")
    assert {
        each.labels["op_type"]: each.value
        for each in server.samples(OPS, model=name, version="1", device="cpu")
    } == {"MatMul": 2, "Tanh": 1}
    assert sum(op["share"] for op in profile["ops"]) == pytest.approx(1)
    estimated = server.metric("opserve_op_estimated_seconds_total", model=name)
    assert estimated == pytest.approx(server.metric("opserve_run_duration_seconds_sum", model=name))
    assert not list(server.temporary.rglob("*trace*"))


def test_series_come_from_models_alone_and_go_with_them(server, name):
    server.upload(name, models.mlp())
    sampled(server, name)
    error(server.call(name, {"x": models.floats(1, 9)}), 400)
    error(server.call("made_up_by_a_client", X), 404)
    statuses = {
        each.labels["status"]: each.value for each in server.samples("opserve_requests_total", model=name)
    }
    assert statuses == {"200": 1, "400": 1}
    server.delete(f"/v2/models/{name}")
    text = server.get("/metrics").text
    assert name not in text and "made_up" not in text


def test_a_busy_model_keeps_getting_samples():
    with Server("--profile-interval", 0.5) as server:
        server.upload("mlp", models.mlp())
        windows = set()

        def has_three_windows():
            server.infer("mlp", X)
            windows.add(server.metric(OPS, model="mlp"))
            return len(windows) > 3

        eventually(has_three_windows)
        assert server.samples("opserve_profile_age_seconds", model="mlp")


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool, from Debian's prometheus package")
def test_promtool_finds_nothing_wrong(server, name):
    server.upload(name, models.mlp())
    sampled(server, name)
    lines = [
        line for line in server.get("/metrics").text.splitlines(keepends=True) if "nv_inference" not in line
    ]
    checked = subprocess.run(
        ["promtool", "check", "metrics"], input="".join(lines), capture_output=True, text=True
    )
    assert (checked.returncode, checked.stdout + checked.stderr) == (0, "")


def test_on_demand_with_a_trace_and_a_comparison(server, name):
    server.upload(name, models.mlp())
    server.upload(name, models.heavy(4))
    path = f"/v2/models/{name}/profile"
    profile = server.post(f"{path}?runs=5&compare=1", json=request({"x": models.floats(64, 4)})).json()
    assert (profile["runs"], profile["batch_rows"], profile["ops"][0]["op_type"]) == (5, 64, "MatMul")
    assert [64, 512] in profile["nodes"][0]["output_shapes"] and profile["nodes"][0][
        "provider"
    ] == "CPUExecutionProvider"
    matmul = next(op for op in profile["comparison"]["ops"] if op["op_type"] == "MatMul")
    assert (matmul["calls"], matmul["baseline_calls"]) == (6, 2)
    events = server.post(f"{path}?runs=2&format=chrome").json()["traceEvents"]
    assert Counter(event["cat"] for event in events if event["ph"] == "X") == {"run": 2, "compute": 20}
    assert "takes [-1, 4]" in error(server.post(path, json=request({"x": models.floats(1, 9)})), 400)


def test_a_measurement_is_never_shown_as_live_traffic(server, name):
    server.upload(name, models.mlp())
    path = f"/v2/models/{name}"
    assert server.json(f"{path}/profile?source=measured")["runs"] == 0
    measured = server.post(f"{path}/profile?runs=5").json()
    assert measured["source"] == "measured" and server.json(f"{path}/profile?source=measured") == measured
    assert (server.json(f"{path}/profile")["runs"], server.json(f"{path}/graph")["runs"]) == (0, 0)
    assert not server.samples(OPS, model=name)
    assert not server.samples("opserve_profile_age_seconds", model=name)
    assert "mean of 5 measured" in server.get(f"{path}/graph?source=measured&format=svg").text
    live = sampled(server, name)
    assert (live["source"], live["runs"]) == ("live", 1)


def test_versions_are_compared_on_equal_shapes_or_not_at_all(server, name):
    for shape in ((1, 8), (512, 8), (1, 64), (1, 8)):
        version = server.upload(name, models.plus(1))["version"]
        # On a slow host the measured cost would split the large request.
        server.batching(name, max_batch_size=512)
        sampled(server, f"{name}/versions/{version}", {"x": models.floats(*shape)})
    path = f"/v2/models/{name}/profile"
    alike, larger, longer = (server.json(f"{path}?compare={each}")["comparison"] for each in (1, 2, 3))
    assert (alike["declined"], alike["runs"]) == (None, 1)
    assert "x[512, 8]" in larger["declined"] and larger["run"]["ratio"] is None
    assert "x[1, 64]" in longer["declined"]
    # The two versions have different examples, and are measured on one of them.
    server.put(f"/v2/models/{name}/example", json=request({"x": models.floats(9, 8)})).raise_for_status()
    measured = server.post(f"{path}?runs=2&compare=1").json()["comparison"]
    assert (measured["declined"], measured["batch_rows"], measured["baseline_batch_rows"]) == (None, 9, 9)


def test_the_plan_and_the_graph(server, name):
    model = models.mlp()
    model.graph.node[1].name = '<script>"</script>'
    server.upload(name, model)
    sampled(server, name)
    plan = server.json(f"/v2/models/{name}/plan")
    assert [(task["op_type"], task["provider"]) for task in plan["tasks"]] == [
        (op, "CPUExecutionProvider") for op in ("MatMul", "Tanh", "MatMul")
    ]
    assert plan["weight_bytes"] == 4 * (4 * 8 + 8 * 3) and plan["load_seconds"]["open"] > 0
    assert sum(
        node["share"] for node in server.json(f"/v2/models/{name}/graph?format=json")["nodes"]
    ) == pytest.approx(1)
    picture = ElementTree.fromstring(server.get(f"/v2/models/{name}/graph?format=svg").text)
    assert '<script>"</script>' in "".join(picture.itertext())
    assert server.get(f"/v2/models/{name}/graph?format=dot").text.startswith("digraph")


def test_logs_and_spans_carry_ids_but_no_tensor_data():
    spans = []

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            exported = ExportTraceServiceRequest.FromString(
                self.rfile.read(int(self.headers["content-length"]))
            )
            spans.extend(
                span for each in exported.resource_spans for scope in each.scope_spans for span in scope.spans
            )
            self.send_response(200)
            self.end_headers()

    trace_id, parent_id = "ab" * 16, "cd" * 8
    with HTTPServer(("127.0.0.1", 0), Collector) as collector:
        threading.Thread(target=collector.serve_forever, daemon=True).start()
        endpoint = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{collector.server_port}"}
        with Server("--log-format", "json", "--access-log", env=endpoint) as server:
            server.upload("gather", models.gather())
            headers = {"traceparent": f"00-{trace_id}-{parent_id}-01"}
            server.post(
                "/v2/models/gather/infer", json=request({"x": np.int64([1])}, id="good"), headers=headers
            )
            error(server.call("gather", {"x": np.int64([987654321])}, id="bad"), 400)
            server.stop()
            log = server.log
        collector.shutdown()
    logged = {
        line["request_id"]: line["status"]
        for line in map(json.loads, log.splitlines())
        if "request_id" in line
    }
    assert logged == {"good": 200, "bad": 400} and "987654321" not in log
    traced = {span.name: span for span in spans if span.trace_id.hex() == trace_id}
    assert traced.keys() == {"infer", "decode", "queue", "run", "encode"}
    assert (
        traced["infer"].parent_span_id.hex() == parent_id
        and traced["run"].parent_span_id == traced["infer"].span_id
    )


def own_shares(path, inputs, folder):
    options = onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(folder / "own")
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    for _ in range(20):
        session.run(None, inputs)
    with open(session.end_profiling()) as file:
        events = json.load(file)
    warm_from, own = [event["ts"] for event in events if event["name"] == "model_run"][3], Counter()
    for event in events:
        if event["cat"] == "Node" and event["ts"] >= warm_from:
            own[event["args"]["op_name"]] += event["dur"]
    return {op_type: time / own.total() for op_type, time in own.items()}


def served_shares(server, name, path, inputs):
    """From the metrics of live traffic, and measured on demand."""
    version = server.upload(name, path)["version"]
    for _ in range(16):
        server.infer(name, inputs, parameters={"device": "cpu:0"})
    series = eventually(
        lambda: server.samples("opserve_op_duration_seconds_sum", model=name, version=version)
    )
    yield {each.labels["op_type"]: each.value / sum(one.value for one in series) for each in series}
    ops = server.post(f"/v2/models/{name}/profile", json=request(inputs)).json()["ops"]
    yield {op["op_type"]: op["share"] for op in ops}


@pytest.mark.slow
@pytest.mark.parametrize("model", ["minilm", "resnet18"])
def test_shares_agree_with_onnxruntimes_own_profile(two_devices, name, tmp_path, model):
    path = getattr(assets, model)()
    inputs = models.sentence(128, 0) if model == "minilm" else {"input": models.floats(1, 3, 224, 224)}

    def largest_gap():
        expected, served = (
            own_shares(path, inputs, tmp_path),
            list(served_shares(two_devices, name, path, inputs)),
        )
        assert all(shares.keys() == expected.keys() for shares in served)
        gap = max(abs(shares[op] - expected[op]) for shares in served for op in expected)
        print(model, "largest gap:", gap)
        return gap

    # Another process's time slice lands in whichever op is running, on either side.
    assert any(largest_gap() <= 0.05 for _ in range(4))
