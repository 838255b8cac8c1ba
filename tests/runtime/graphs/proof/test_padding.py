"""Padding is proposed only where the mask guards every mix of positions."""

import numpy as np
import pytest

from opserve.runtime.batching.merging import is_paddable
from opserve.runtime.core.rows import PadPlan
from opserve.runtime.core.tensors import Tensor
from opserve.runtime.graphs.proof import prove
from tests.runtime.graphs.proof.oracle import assert_pads, parse, runner, text_request

EMBED = """
    h = Gather(table, ids) keep = Cast<to = 1>(attention_mask) column = Unsqueeze(keep, two)
    size = Shape<start = 1>(ids) length = Squeeze(size) start = Squeeze(zero) delta = Squeeze(one)
    keys = Transpose<perm = [0, 2, 1]>(h) scores = MatMul(h, keys) row = Unsqueeze(keep, one)
"""
ATTEND = "weights = Softmax(masked) y = MatMul(weights, h)"
LAST = "count = ReduceSum(attention_mask, one) at = Sub(count, one) index = Unsqueeze(at, two)"
PICK = "places4 = Expand(index, wide) y = GatherElements<axis = 1>(h, places4)"
WINDOW = f"""at = Range(start, length, delta) down = Unsqueeze(at, one) offset = Sub(down, at)
    far = Abs(offset) near = LessOrEqual(far, one) on = Cast<to = 9>(row) both = And(near, on)
    masked = Where(both, scores, low) {ATTEND}"""
WEIGHTS = {
    "wide": [1, 1, 4],
    # Only the last row has logarithms.
    "table": np.float32([*np.random.default_rng(0).normal(size=(10, 4)), [1, 2, 3, 4]]),
    "places": (32, 4),
    "kernel": (4, 4, 3),
    "qkv": (4, 12),
    "qkv_bias": (12,),
    "zero": [0],
    "one": [1],
    "two": [2],
    "four": [4],
    "last": [-1],
    "unit": np.float32(1),
    "nought": np.float32(0),
    "large": np.float32(1e5),
    "low": np.float32(-1e4),
}

# The body, and whether its output keeps the length axis.
SAFE = {
    "biased softmax": (
        f"off = Sub(unit, row) bias = Mul(off, low) masked = Add(scores, bias) {ATTEND}",
        True,
    ),
    "selected softmax": (f"on = Cast<to = 9>(row) masked = Where(on, scores, low) {ATTEND}", True),
    "masked mean": (
        "kept = Mul(h, column) sum = ReduceSum(kept, one) count = ReduceSum(column, one) y = Div(sum, count)",
        False,
    ),
    "masked maximum": ("on = Cast<to = 9>(column) kept = Where(on, h, low) y = ReduceMax(kept, one)", False),
    "first position": ("y = Gather<axis = 1>(h, zero)", False),
    "positions from the start": (
        "at = Range(start, length, delta) p = Gather(places, at) y = Add(h, p)",
        True,
    ),
    "sliced position table": ("p = Slice(places, zero, size) y = Add(h, p)", True),
    "causal and masked softmax": (
        f"""at = Range(start, length, delta) down = Unsqueeze(at, one) seen = LessOrEqual(at, down)
        on = Cast<to = 9>(row) both = And(seen, on) masked = Where(both, scores, low) {ATTEND}""",
        True,
    ),
    "last real position": (f"{LAST} {PICK}", False),
    "last real position by its rank": (
        f"""at = Range(start, length, delta) ranks = Mul(at, attention_mask) best = ArgMax<axis = 1>(ranks)
        index = Unsqueeze(best, two) {PICK}""",
        False,
    ),
    "pooled sliding window": (f"{WINDOW.replace('y =', 'mixed =')} y = MatMul(row, mixed)", False),
    "mask on queries and keys, pooled": (
        """pairs = Mul(row, column) on = Cast<to = 9>(pairs) masked = Where(on, scores, low)
        weights = Softmax(masked) mixed = MatMul(weights, h) y = Gather<axis = 1>(mixed, zero)""",
        False,
    ),
    "mask over its own total": (
        "count = ReduceSum(row, two) weights = Div(row, count) y = MatMul(weights, h)",
        False,
    ),
    "logarithms selected by the mask": (
        "l = Log(h) on = Cast<to = 9>(column) kept = Where(on, l, nought) y = ReduceSum(kept, one)",
        False,
    ),
    "fused attention": (
        "m = Cast<to = 6>(attention_mask) y = com.microsoft.Attention<num_heads = 2>(h, qkv, qkv_bias, m)",
        True,
    ),
}
UNSAFE = {
    "unmasked softmax": f"masked = Identity(scores) {ATTEND}",
    "mask the wrong way round": f"bias = Mul(row, low) masked = Add(scores, bias) {ATTEND}",
    "mask on the queries": f"off = Sub(unit, column) b = Mul(off, low) masked = Add(scores, b) {ATTEND}",
    "scores zeroed by the mask": f"masked = Mul(scores, row) {ATTEND}",
    "unmasked mean": "y = ReduceMean(h, one)",
    "mean of masked values": "kept = Mul(h, column) y = ReduceMean(kept, one)",
    "masked values shifted before the sum": "k = Mul(h, column) s = Add(k, unit) y = ReduceSum(s, one)",
    "last position": "y = Gather<axis = 1>(h, last)",
    "divided by the length": "n = Cast<to = 1>(length) y = Div(h, n)",
    "convolution": "c = Conv<pads = [1, 1]>(keys, kernel) y = Transpose<perm = [0, 2, 1]>(c)",
    "sum from the end": "y = CumSum<reverse = 1>(h, delta)",
    "two length axes": "y = Identity(scores)",
    "logarithms times the mask": "l = Log(h) kept = Mul(l, column) y = ReduceSum(kept, one)",
    "scores below the mask's": f"""s = Sub(scores, large) on = Cast<to = 9>(row)
        masked = Where(on, s, low) {ATTEND}""",
    "values below the mask's": """s = Sub(h, large) on = Cast<to = 9>(column)
        k = Where(on, s, low) y = ReduceMax(k, one)""",
    "a query that sees no key": f"""at = Range(start, length, delta) down = Unsqueeze(at, one)
        seen = Less(at, down) on = Cast<to = 9>(row) both = And(seen, on)
        masked = Where(both, scores, low) {ATTEND}""",
    "fused attention with large scores": """m = Cast<to = 6>(attention_mask) g = Mul(h, large)
        y = com.microsoft.Attention<num_heads = 2>(g, qkv, qkv_bias, m)""",
    "the position before the last real one": f"{LAST.replace('count, one', 'count, four')} {PICK}",
    "a window that leaves out the query": WINDOW.replace("LessOrEqual(far, one)", "Equal(offset, one)"),
    "fused attention without the mask": "y = com.microsoft.Attention<num_heads = 2>(h, qkv, qkv_bias)",
}


def encoder(body, mask="attention_mask"):
    signature = f"(int64[N, L] ids, int64[N, L] {mask}) => (float[?, ?, ?] y)"
    return parse(signature, (EMBED + body).replace("attention_mask", mask), **WEIGHTS)


@pytest.mark.parametrize("name", SAFE)
def test_guarded_positions_may_be_padded(name):
    body, trimmed = SAFE[name]
    model = encoder(body)
    padding = prove(model).padding
    assert padding == PadPlan("attention_mask", {"ids": 1, "attention_mask": 1}, {"y": 1} if trimmed else {})
    assert_pads(runner(model), padding, text_request(model))


@pytest.mark.parametrize("name", UNSAFE)
def test_unguarded_positions_merge_but_are_not_padded(name):
    model = encoder(UNSAFE[name])
    plan = prove(model)
    assert plan.independent
    assert plan.padding is None
    assert "node '" in plan.padding_refusal or "output 'y'" in plan.padding_refusal
    run = runner(model)
    request = text_request(model)
    if "logarithms" in name:
        request["ids"][:] = 10
    keeps_length = run(request)["y"].shape[1] > 1
    forced = PadPlan("attention_mask", dict.fromkeys(request, 1), {"y": 1} if keeps_length else {})
    with pytest.raises(AssertionError):
        assert_pads(run, forced, request)


def test_a_sliding_window_with_a_length_output_is_padded_only_under_a_full_mask():
    model = encoder(WINDOW)
    padding, request = prove(model).padding, text_request(model)
    with pytest.raises(AssertionError):
        assert_pads(runner(model), padding, request)
    assert not is_paddable(padding, Tensor.of("attention_mask", request["attention_mask"]))
    request["attention_mask"][:] = 1
    assert is_paddable(padding, Tensor.of("attention_mask", request["attention_mask"]))
    assert_pads(runner(model), padding, request)


def test_a_search_of_the_ids_is_padded_with_zeros_but_not_trimmed():
    search = "hits = Equal(ids, ID) flags = Cast<to = 6>(hits) at = ArgMax<axis = 1>(flags)"
    assert prove(encoder(f"{search} index = Unsqueeze(at, two) {PICK}".replace("ID", "zero"))).padding is None
    model = encoder(f"{search} index = Unsqueeze(at, two) {PICK}".replace("ID", "four"))
    padding = prove(model).padding
    assert "ArgMax" in padding.trim_refusal
    assert_pads(runner(model), padding, text_request(model))


def test_nothing_is_padded_without_a_mask():
    assert prove(encoder(SAFE["biased softmax"][0], mask="weight")).padding is None


@pytest.mark.parametrize(
    ("body", "is_safe"),
    [
        ("kept = Mul(x, column) y = ReduceSum(kept, one)", False),
        ("y = MatMul(row, x)", False),
        ("on = Cast<to = 9>(column) kept = Where(on, x, low) y = ReduceMax(kept, one)", False),
        ("on = Cast<to = 9>(column) kept = Where(on, x, nought) y = ReduceSum(kept, one)", True),
    ],
)
def test_floats_from_a_caller_are_trimmed_only_where_the_mask_selects_them(body, is_safe):
    model = parse(
        "(float[N, L, 4] x, float[N, L] mask) => (float[?, ?, ?] y)",
        f"column = Unsqueeze(mask, two) row = Unsqueeze(mask, one) {body}",
        **WEIGHTS,
    )
    padding = prove(model).padding
    assert bool(padding and not padding.trim_refusal) == is_safe
    x = np.full((1, 3, 4), -1e5, np.float32)
    x[0, 2] = np.inf
    run, mask = runner(model), np.float32([[1, 1, 0]])
    assert (
        np.array_equal(run({"x": x, "mask": mask})["y"], run({"x": x[:, :2], "mask": mask[:, :2]})["y"])
        == is_safe
    )
