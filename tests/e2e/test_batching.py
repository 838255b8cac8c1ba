"""Batching never changes an answer. Each caller's reference is onnxruntime on that request alone."""

import threading

import numpy as np
import pytest
import tritonclient.http as triton

from tests import models
from tests.harness import Server, arrays, error, eventually, request, together
from tests.mixers import MIXERS


def gathered(server, name, requests):
    """Sends the requests at once to a model that waits for company, so that they merge if they may."""
    server.batching(name, max_queue_delay_ms=150, max_batch_size=256)
    return together(lambda inputs: server.call(name, inputs), requests)


def all_nodes(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from all_nodes(attribute.g)


def runs(server, name):
    return server.metric("opserve_batch_rows_count", model=name)


def check_together(server, name, model, requests, tolerance=1e-5):
    """Returns how many runs the requests took."""
    before = runs(server, name)
    for reply, expected in zip(
        gathered(server, name, requests), models.reference(model, requests), strict=True
    ):
        models.assert_close(arrays(reply), expected, tolerance)
    return runs(server, name) - before


def test_independent_rows_merge(server, name):
    server.upload(name, models.mlp())
    assert server.batching(name)["merging"]
    requests = [{"x": models.floats(1 + seed % 3, 4, seed=seed)} for seed in range(12)]
    assert check_together(server, name, models.mlp(), requests) < 6
    server.batching(name, mode="off")
    assert server.batching(name)["reason"] == "mode is off"
    assert check_together(server, name, models.mlp(), requests) == 12


@pytest.mark.parametrize("mixer", MIXERS)
def test_models_that_mix_rows_give_each_caller_its_solo_answer(server, name, mixer):
    model = MIXERS[mixer]()
    server.upload(name, model)
    state = server.batching(name)
    assert not state["merging"]
    assert any(
        node.op_type in state["reason"]
        for graph in (model.graph, *model.functions)
        for node in all_nodes(graph)
    )
    rows = [
        models.floats(2, 4),
        1000 * models.floats(2, 4, seed=1),
        np.full((3, 4), 42, np.float32),
        0.01 * models.floats(2, 4),
    ]
    if "random" not in mixer:
        assert check_together(server, name, model, [{"x": x} for x in rows]) == len(rows)


def test_mode_on_overrides_unless_replies_could_not_be_split(server, name):
    server.upload(name, models.parse("(float[N, 4] x) => (float[N, 4] y) { y = Softmax<axis=0>(x) }"))
    assert "Softmax" in server.batching(name)["reason"]
    assert server.batching(name, mode="on")["merging"]
    server.upload(name, MIXERS["sum_of_rows"]())
    state = server.batching(name, mode="on")
    assert not state["merging"] and "could not be split" in state["reason"]


def test_inputs_without_a_batch_axis_merge_only_when_equal(server, name):
    model = models.parse("(float[N, 2] x, float k) => (float[N, 2] y) { y = Mul(x, k) }")
    server.upload(name, model)
    requests = [
        {"x": models.floats(1, 2, seed=seed), "k": np.array(seed % 2 + 2, np.float32)} for seed in range(10)
    ]
    assert 2 <= check_together(server, name, model, requests) < 10


def test_a_batch_axis_other_than_the_first(server, name):
    model = models.parse("(float[T, N, 2] x) => (float[T, N, 2] y) { y = CumSum(x, axis) }", axis=np.int64(0))
    server.upload(name, model)
    requests = [{"x": models.floats(3 + seed % 2, 1 + seed % 3, 2, seed=seed)} for seed in range(10)]
    assert check_together(server, name, model, requests) < 10


def test_real_requests_or_an_example_confirm_what_generated_inputs_cannot(server, name):
    blind = models.parse(
        "(float[N, 2] x) => (float[N, 2] y) { s = Sub(x, far) y = Relu(s) }", far=np.float32(1000)
    )
    telling = {"x": np.float32([[2000, 0], [3000, 0]])}
    for suffix in ("live", "example"):
        server.upload(name + suffix, blind)
        assert not server.batching(name + suffix)["merging"]
    for row in telling["x"]:
        server.infer(name + "live", {"x": row[None]})
    eventually(lambda: server.batching(name + "live")["merging"])
    assert server.put(f"/v2/models/{name}example/example", json=request(telling)).json()["merging"]
    assert server.json(f"/v2/models/{name}example/example") == request(telling)


def test_no_run_exceeds_the_limit(server, name):
    server.upload(name, models.mlp())
    server.batching(name, max_batch_size=32)
    requests = [{"x": models.floats(rows, 4, seed=rows)} for rows in (*[32] * 11, 1000, 33, 5)]
    for got, expected in zip(
        together(lambda each: server.infer(name, each), requests),
        models.reference(models.mlp(), requests),
        strict=True,
    ):
        models.assert_close(got, expected)
    assert server.metric("opserve_batch_rows_bucket", model=name, le="32") == runs(server, name)


@pytest.mark.parametrize("exported", [1, 16])
def test_a_fixed_batch_serves_any_number_of_rows(server, name, exported):
    server.upload(name, models.mlp(exported))
    requests = [{"x": models.floats(rows, 4, seed=rows)} for rows in (1, 5, 16, 32, 1000)]
    check_together(server, name, models.mlp(), requests)


def test_a_fixed_batch_that_mixes_rows_is_refused_with_the_reason(server, name):
    server.upload(name, models.parse("(float[16, 4] x) => (float[16, 4] y) { y = Softmax<axis=0>(x) }"))
    assert server.infer(name, {"x": models.floats(16, 4)})["y"].sum() == pytest.approx(4)
    assert "Softmax" in error(server.call(name, {"x": models.floats(5, 4)}), 400)


@pytest.mark.parametrize("exported", [16, "N"])
@pytest.mark.parametrize("where", ["server", "two_devices"])
def test_fp16_convolution_at_1_16_and_32_rows(request, name, exported, where):
    server = request.getfixturevalue(where)
    server.upload(name, models.conv_relu(exported))
    server.batching(name, max_batch_size=16)
    with triton.InferenceServerClient(server.address) as client:
        for rows in (1, 16, 32):
            x = models.floats(rows, 64, 32, 32, seed=rows).astype(np.float16)
            result = client.infer(
                name, [triton.InferInput("x", list(x.shape), "FP16").set_data_from_numpy(x)]
            )
            models.assert_close(
                {"y": result.as_numpy("y")}, models.reference(models.conv_relu(), {"x": x}), 4e-3
            )
    assert len(server.samples("opserve_batch_rows_count", model=name)) == len(server.devices())


def test_one_bad_request_fails_alone(server, name):
    server.upload(name, models.gather())
    indices = [1, 999, 2, 3, 4, 77, 5]
    replies = gathered(server, name, [{"x": np.int64([index])} for index in indices])
    for index, reply in zip(indices, replies, strict=True):
        assert (
            str(index) in error(reply, 400)
            if index > 9
            else arrays(reply)["y"].tolist() == [[2 * index, 2 * index + 1]]
        )


def test_changing_the_limit_under_load_drops_nothing(server, name):
    server.upload(name, models.plus(1))
    done = threading.Event()

    def work(seed):
        if not seed:
            for changes in 5 * [
                {"max_batch_size": 1},
                {"mode": "off"},
                {"max_batch_size": 7, "mode": "on"},
                {"max_batch_size": None},
            ]:
                server.batching(name, **changes)
            done.set()
        x = models.floats(3 * seed + 1, 2, seed=seed)
        while not done.is_set():
            np.testing.assert_array_equal(server.infer(name, {"x": x})["y"], x + 1)

    together(work, range(6))
    assert "max_batch_size" in error(
        server.patch(f"/v2/models/{name}/batching", json={"max_batch_size": 0}), 400
    )


def test_timeouts_departed_callers_and_a_full_queue():
    one = {"x": models.floats(1, 2)}
    with Server("--max-queue-rows", 6, "--run-timeout", 4, "--http-workers", 1) as server:
        for name, model in {"spin": models.spin(), "plus": models.plus(1), "other": models.plus(2)}.items():
            server.upload(name, model)
        holder = server.send("spin", {"turns": np.int64(10**9)})
        eventually(
            lambda: server.metric("opserve_queue_fill_ratio") and not server.metric("opserve_queue_depth")
        )
        assert "timeout" in error(server.call("plus", one, parameters={"timeout": 50_000}), 504)
        waiting = [server.send("plus", one) for _ in range(5)]
        eventually(lambda: server.metric("opserve_queue_depth") == 5)
        refused = server.call("plus", one)
        assert "full" in error(refused, 503) and refused.headers["retry-after"]
        waiting.append(server.send("other", one))
        eventually(lambda: server.metric("opserve_queue_depth") == 6)
        for connection in waiting[:5]:
            connection.close()
        eventually(lambda: server.metric("opserve_queue_depth") == 1)
        for connection, status in ((holder, b"504"), (waiting[5], b"200")):
            with connection:
                assert connection.recv(12).endswith(status)
        assert runs(server, "plus") == 0
        assert server.metric("opserve_requests_total", model="plus", status="499") == 5


def test_priority_and_other_models_overtake_a_flood(server, name):
    server.upload(name, models.spin())
    server.upload(name + "_fast", models.plus(1))
    finished = []

    def work(role):
        if role != "flood":
            eventually(lambda: server.metric("nv_inference_pending_request_count", model=name) >= 10)
        if role == "fast":
            server.infer(name + "_fast", {"x": models.floats(1, 2)})
        else:
            server.infer(name, {"turns": np.int64(2500)}, parameters={"priority": int(role == "urgent")})
        finished.append(role)

    together(work, [*["flood"] * 20, "urgent", "fast"])
    assert finished[-2:] == ["flood", "flood"]


def test_a_split_request_whose_reply_would_be_too_large_fails_early(server, name):
    graph = "(float[N, 1] x) => (float[N, 100000] y) { y = Add(x, wide) }"
    server.upload(name, models.parse(graph, wide=np.zeros(100_000, np.float32)))
    server.batching(name, max_batch_size=16)
    assert "a reply may hold" in error(server.call(name, {"x": models.floats(20_000, 1)}), 413)
    # The run is counted just after the error is sent.
    eventually(lambda: runs(server, name))
    assert runs(server, name) == 1


def test_a_trial_that_times_out_is_tried_again_on_real_requests(server, name):
    """Generated inputs ask this model for hours of work."""
    model = models.parse(
        """(float[N, 2] x, float effort) => (float[N, 2] y) {
            size = Abs(effort) scaled = Mul(size, many) turns = Cast<to = 7>(scaled)
            y = Loop(turns, go, x) <body = turn (int64 i, bool on, float[N, 2] old)
                => (bool still, float[N, 2] new) { still = Identity(on) new = Neg(old) }> }""",
        many=np.float32(1e12),
        go=np.True_,
    )
    server.upload(name, model)
    assert "real requests" in server.batching(name)["reason"]
    server.infer(name, {"x": models.floats(3, 2), "effort": np.array(0, np.float32)})
    eventually(lambda: server.batching(name)["merging"])


def test_string_tokens_are_padded_and_lists_of_other_lengths_still_merge(server, name):
    model = models.parse(
        """(string[N, L] words, float[N, L] mask, int64[N, K] items) => (float[N, K] y) {
            ids = ai.onnx.ml.LabelEncoder<keys_strings = ["alpha", "echo"], values_int64s = [1, 2]>(words)
            scores = Gather(table, ids) kept = Mul(scores, mask) total = ReduceSum(kept, one)
            offsets = Gather(table, items) y = Add(total, offsets) }""",
        table=models.floats(100),
        one=np.int64([1]),
    )
    server.upload(name, model)
    assert server.batching(name)["padding"]
    random = np.random.default_rng(0)
    for sizes in ([(20 + at, 20 + at) for at in range(4)], [(6, 3)] * 4):
        requests = [
            {
                "words": random.choice(np.array(["alpha", "echo", "é"], object), (1, length)),
                "mask": np.ones((1, length), np.float32),
                "items": random.integers(0, 100, (1, count)),
            }
            for length, count in sizes
        ]
        assert check_together(server, name, model, requests) < 4
