"""A caller's own padding is skipped where that cannot change the answer. The reference computes it all."""

import numpy as np
import pytest
from onnx import helper

from benchmarks import assets
from benchmarks.passages import passages
from tests import models
from tests.e2e.test_accelerators import SOFTWARE, needs_vulkan
from tests.harness import Server, arrays, error, eventually, together

POOLED = """
    (int64[N, L] ids, int64[N, L] attention_mask) => (float[N, 8] pooled, float[N, L, 8] states) {
        states = Gather(table, ids)
        mask = Cast<to=1>(attention_mask)
        weights = Unsqueeze(mask, last)
        kept = Mul(states, weights)
        total = ReduceSum<keepdims=0>(kept, middle)
        count = ReduceSum<keepdims=0>(weights, middle)
        pooled = Div(total, count)
    }"""
ONLY_POOLED = {"outputs": [{"name": "pooled"}]}


def pooled_model(*dropped):
    model = models.parse(POOLED, table=models.floats(50, 8), last=np.int64([2]), middle=np.int64([1]))
    kept = [each for each in model.graph.output if each.name not in dropped]
    del model.graph.output[:]
    model.graph.output.extend(kept)
    return model


def padded(lengths, width, seed=0):
    """The ids under the mask are as random as the rest."""
    ids = np.random.default_rng(seed).integers(1, 50, (len(lengths), width))
    return {"ids": ids, "attention_mask": np.int64(np.arange(width) < np.array(lengths)[:, None])}


def lengths_run(server, name):
    """The lengths that the engine was given, from the model's first profile window."""
    nodes = eventually(lambda: server.json(f"/v2/models/{name}/profile")["nodes"])
    return {shape[1] for node in nodes if node["op_type"] == "Cast" for shape in node["input_shapes"]}


def test_a_row_runs_at_its_real_length(server, name):
    model, request = pooled_model("states"), padded([5], 200)
    server.upload(name, model)
    assert server.batching(name)["trimming"]
    models.assert_close(server.infer(name, request), models.reference(model, request))
    assert lengths_run(server, name) == {5}


def test_an_output_with_the_length_axis_keeps_the_engines_values(server, name):
    server.upload(name, pooled_model())
    assert "'states'" in server.batching(name)["trimming_reason"]
    request = padded([5, 2], 40)
    expected = models.reference(pooled_model(), request)
    models.assert_close(server.infer(name, request), expected)
    assert lengths_run(server, name) == {40}
    models.assert_close(server.infer(name, request, **ONLY_POOLED), {"pooled": expected["pooled"]})


@pytest.mark.parametrize("max_batch_size", [None, 3])
def test_rows_regrouped_across_callers_return_in_their_order(two_devices, name, max_batch_size):
    model, random = pooled_model("states"), np.random.default_rng(0)
    two_devices.upload(name, model)
    two_devices.batching(name, max_queue_delay_ms=20, max_batch_size=max_batch_size)
    for turn in range(6):
        requests = [
            padded(random.integers(1, width + 1, rows), width, 10 * turn + rows)
            for rows, width in [(1, 900), (2, 7), (5, 2000), (9, 64), (33, 700), (1, 1)]
        ]
        requests[3]["attention_mask"][turn, 0] = 0
        requests[3]["attention_mask"][turn, -1] = 1
        replies = together(lambda request: two_devices.call(name, request), requests)
        for reply, expected in zip(replies, models.reference(model, requests), strict=True):
            models.assert_close(arrays(reply), expected, 1e-4)


def test_a_bad_row_fails_only_its_own_request(server, name):
    model = pooled_model("states")
    server.upload(name, model)
    server.batching(name, max_queue_delay_ms=100)
    requests = [padded([900, 3, 30, 4], 1000, seed) for seed in range(5)]
    requests[2]["ids"][3, 1] = 50
    replies = together(lambda request: server.call(name, request), requests)
    assert "1000]" in error(replies.pop(2), 400)
    for reply, expected in zip(replies, models.reference(model, requests[:2] + requests[3:]), strict=True):
        models.assert_close(arrays(reply), expected, 1e-4)


def test_the_reasons_name_what_stands_in_the_way(server, name):
    server.upload(name, pooled_model("pooled"))
    report = server.batching(name)
    assert not report["trimming"] and "length axis" in report["trimming_reason"]
    report = server.batching(name, mode="off")
    assert not (report["padding"] or report["trimming"]) and "mode is off" in report["padding_reason"]

    unmasked = pooled_model("states")
    unmasked.graph.node[3].CopyFrom(helper.make_node("Identity", ["states"], ["kept"]))
    server.upload(f"{name}2", unmasked)
    report, request = server.batching(f"{name}2"), padded([5, 2], 40)
    assert report["merging"] and not report["trimming"] and "ReduceSum" in report["padding_reason"]
    models.assert_close(server.infer(f"{name}2", request), models.reference(unmasked, request))


@needs_vulkan
def test_an_accelerator_is_given_few_lengths():
    model, request = pooled_model("states"), padded([37], 200)
    with Server("--devices", "webgpu:0", env=SOFTWARE) as server:
        server.upload("pooled", model)
        models.assert_close(server.infer("pooled", request), models.reference(model, request))
        assert lengths_run(server, "pooled") == {48}


@pytest.mark.slow
def test_a_real_reranker_gives_the_same_scores_trimmed(server, name):
    pytest.importorskip("torch", reason="needs the `exports` extra")
    server.upload(name, assets.reranker())
    assert server.batching(name)["trimming"]
    random = np.random.default_rng(0)
    requests = [passages(16, random), passages(7, random), passages(1, random, padded_to=256)]
    replies = together(lambda request: server.call(name, request), requests)
    for reply, expected in zip(replies, models.reference(assets.reranker(), requests), strict=True):
        models.assert_close(arrays(reply), expected, 1e-4)
