"""Each kind of candidate, made as a sandbox makes it and checked against onnxruntime on the user's file."""

import itertools
from pathlib import Path

import msgspec
import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import numpy_helper

from opserve.runtime.core.candidates import Recipe, RecipeStep, Subject
from opserve.runtime.core.copies import INDEX_FLAGS
from opserve.runtime.core.device import Device
from opserve.runtime.core.model import Model
from opserve.runtime.core.tensors import Tensor
from opserve.runtime.graphs import calls
from opserve.runtime.graphs.fitting.index_checks import check_indices
from opserve.runtime.graphs.tuning import attempts
from opserve.runtime.graphs.tuning.bench import Bench
from opserve.runtime.graphs.tuning.timing import Timing

WIDTH = 32
ATTENTION = """
    q = MatMul(x, w0)  k = Transpose<perm = [0, 2, 1]>(x)  s = MatMul(q, k)  p = Softmax(s)  a = MatMul(p, x)
    o = MatMul(a, w1)  r = Add(o, x)  n = LayerNormalization(r, gain, bias)
    h = MatMul(n, w2)  g = Relu(h)  d = MatMul(g, w3)  e = Add(d, n)
"""
FIRST = (
    f"(float[N,L,32] x) => (float[N,32] y) <int64 at = {{0}}> {{ {ATTENTION} y = Gather<axis = 1>(e, at) }}"
)
LAYERS = """(float[N,32] x) => (float[N,32] y) {
    a = Gemm<transB = 1>(x, w0, bias)  b = Relu(a)  c = MatMul(b, w1)  d = MatMul(b, w2)  y = Add(c, d) }"""
CUDA = Device("cuda:0", "CUDAExecutionProvider")


@pytest.fixture(autouse=True)
def speedup(monkeypatch):
    """The work is done once, and the speed-up is made up, since tiny models gain nothing."""
    value = [2.0]

    def pretend(before, after, _):
        before(), after()
        return Timing(*value * 3, value[0], 1.0)

    monkeypatch.setattr(attempts, "time_in_turns", pretend)
    return value


class Tuned:
    def __init__(self, folder, text, **options):
        model = onnx.parser.parse_model('<ir_version: 8, opset_import: ["": 17]> g ' + text)
        random = np.random.default_rng(0)
        shapes = {f"w{n}": (WIDTH, WIDTH) for n in range(4)} | {"gain": (WIDTH,), "bias": (WIDTH,)}
        for name, shape in (shapes | {"token": (1, 1, WIDTH)}).items():
            if name in text:
                values = (random.normal(size=shape) / 6).astype("f")
                model.graph.initializer.append(numpy_helper.from_array(values, name))
        self.path, self.folders = folder / "model.onnx", (folder / str(n) for n in itertools.count())
        onnx.save(model, self.path, **options)
        facts = calls.inspect(self.path, Device(), True, ())
        rows = facts.trial.verdict or facts.rows
        served = Model(key=1, name="m", version=1, inputs=facts.inputs, outputs=facts.outputs, rows=rows)
        self.subject = Subject(served, facts.build, Device(), facts.trial.warm_up)

    def folder(self):
        (folder := next(self.folders)).mkdir()
        return folder

    def offers(self, tolerance=0.0, **changes):
        offers = calls.list_candidates(msgspec.structs.replace(self.subject, **changes), tolerance)
        return [each.name for each in offers if "openvino" not in each.name]

    def attempt(self, kind, batches=(), tolerance=0.0, base=None):
        samples = [[Tensor.of("x", x)] for x in batches]
        return calls.try_candidate(self.subject, kind, base, samples, [2], tolerance, self.folder())


def run(path, x):
    return ort.InferenceSession(path).run(None, {"x": x})[0]


def normal(*shape, seed=1):
    return np.random.default_rng(seed).normal(size=shape).astype("f")


def error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def ops_of(build):
    """The ops that the engine runs, after its own rewrites."""
    return [task["op_type"] for task in calls.build_plan(build, Device(), [], [], None)["tasks"]]


def shape_of(path, tensor, x):
    model = onnx.load(path)
    model.graph.output.append(onnx.ValueInfoProto(name=tensor))
    return ort.InferenceSession(model.SerializeToString()).run([tensor], {"x": x})[0].shape


def test_what_is_offered_depends_on_the_model_the_device_and_the_tolerance(tmp_path):
    tuned = Tuned(tmp_path, FIRST)
    assert tuned.offers() == ["read-positions", "unfused-norm"]
    assert tuned.offers(0.02) == ["read-positions", "unfused-norm", "int8-rows", "int8-static"]
    assert tuned.offers(device=CUDA) == ["read-positions"]
    assert tuned.offers(0.02, device=CUDA)[:4] == ["read-positions", "int8-static", "tf32", "fp16"]


@pytest.mark.parametrize(
    ("constants", "pick"),
    [
        ("int64 at = {0}", "y = Gather<axis = 1>(e, at)"),
        ("int64 at = {-1}", "y = Gather<axis = -2>(e, at)"),
        ("int64[1] a0 = {0}, int64[1] a1 = {1}", "t = Slice(e, a0, a1, a1)  y = Squeeze(t, a1)"),
    ],
)
def test_the_last_layer_is_computed_for_the_position_that_is_read(tmp_path, constants, pick):
    tuned = Tuned(tmp_path, f"(float[N,L,32] x) => (float[N,32] y) <{constants}> {{ {ATTENTION} {pick} }}")
    path = tuned.attempt("read-positions").made.build.path
    for x in normal(3, 7, WIDTH), normal(1, 1, WIDTH):
        np.testing.assert_allclose(run(path, x), run(tuned.path, x), atol=1e-5)
    assert [shape_of(path, name, normal(3, 7, WIDTH))[1] for name in "aohd"] == [7, 1, 1, 1]


@pytest.mark.parametrize(
    "ending",
    [
        "y = Gather<axis = 1>(e, two)",
        "m = Softmax<axis = 1>(e)  y = Gather<axis = 1>(m, at)",
        "m = ReduceMean<axes = [1]>(e)  c = Sub(e, m)  y = Gather<axis = 1>(c, at)",
        "m = LayerNormalization<axis = 1>(e, gain)  y = Gather<axis = 1>(m, at)",
        "f = Gather<axis = 1>(e, at)  l = Gather<axis = 1>(e, last)  y = Add(f, l)",
    ],
)
def test_positions_that_are_needed_stay(tmp_path, ending):
    constants = "<int64 at = {0}, int64 two = {2}, int64 last = {-1}>"
    tuned = Tuned(tmp_path, f"(float[N,L,32] x) => (float[N,32] y) {constants} {{ {ATTENTION} {ending} }}")
    assert "read-positions" not in tuned.offers()


@pytest.mark.parametrize(
    "text",
    [
        """(float[1,160] y) <int64[2] flat = {5, 32}, int64[2] row = {1, -1}> {
        t = Concat<axis = 1>(token, x)  f = Reshape(t, flat)  m = MatMul(f, w0)  y = Reshape(m, row) }""",
        "(float[1,5,32] y) { c = Neg(token)  y = Concat<axis = 1>(c, x) }",
        "(float[1,2,32] y) <int64[1,2,2] at = {0, 3, 0, 1}> { y = GatherND(x, at) }",
        """(float[1,1,32] y) <int64[1] zero = {0}> {
        w = Unsqueeze(w0, zero)  t = Transpose<perm = [1, 0, 2]>(x)
        all, last = RNN<hidden_size = 32>(t, w, w, , , token)  y = Transpose<perm = [1, 0, 2]>(last) }""",
    ],
    ids=["reshapes", "computed-token", "lookup", "first-state"],
)
def test_a_fixed_batch_of_one_becomes_variable(tmp_path, text):
    tuned, x = Tuned(tmp_path, "(float[1,4,32] x) => " + text), normal(5, 4, WIDTH)
    build = tuned.attempt("any-batch").made.build
    alone = np.concatenate([run(tuned.path, row[None]) for row in x])
    assert build.any_batch and tuned.offers() == ["any-batch"]
    np.testing.assert_allclose(run(build.path, x), alone, atol=1e-5)


def test_a_fixed_batch_stays_where_more_rows_would_mix(tmp_path):
    tuned = Tuned(tmp_path, "(float[1,32] x) => (float[1,32] y) { m = ReduceMax(x)  y = Div(x, m) }")
    attempt = tuned.attempt("any-batch")
    assert attempt.made is None and "not shown to be independent" in attempt.reason


@pytest.mark.parametrize("kind", ["int8-rows", "int8-static"])
def test_a_narrower_build_stacks_keeps_rows_apart_and_can_be_made_again(tmp_path, kind):
    tuned = Tuned(tmp_path, FIRST, save_as_external_data=True, size_threshold=1024)
    base = tuned.attempt("unfused-norm", base=tuned.attempt("read-positions"))
    attempt = tuned.attempt(kind, normal(8, 8, 5, WIDTH), 0.2, base)
    assert (attempt.name, attempt.speedup) == (f"read-positions + unfused-norm + {kind}", 8)
    assert (attempt.comparison.answers, attempt.made.is_exact) == (32, False)
    assert "SkipLayerNormalization" in ops_of(tuned.subject.original)
    assert "SkipLayerNormalization" not in ops_of(attempt.made.build)

    path, fresh = attempt.made.build.path, normal(64, 5, WIDTH, seed=2)
    assert error(run(path, fresh), run(tuned.path, fresh)) == pytest.approx(attempt.comparison.error, 0.5)
    beside_others = np.concatenate([fresh[:1], 1000 * fresh[1:]])
    np.testing.assert_allclose(run(path, beside_others)[0], run(path, fresh)[0], atol=1e-6)

    stored = msgspec.json.decode(msgspec.json.encode(attempt.made.recipe), type=Recipe)
    again = calls.make_build(tuned.subject, stored, tuned.folder())
    np.testing.assert_array_equal(run(again.build.path, fresh), run(path, fresh))


def test_a_scale_for_each_row_copes_with_uneven_channels_and_rows(tmp_path):
    offsets = np.where(np.arange(WIDTH) == 3, 300, 0).astype("f")
    text = "(float[N,32] x) => (float[N,32] y) { y = MatMul(x, w0) }"
    tuned = Tuned(tmp_path, text)
    path = tuned.attempt("int8-rows", [normal(400, WIDTH) + offsets], 0.02).made.build.path
    for x in normal(50, WIDTH, seed=2), 1000 * normal(50, WIDTH, seed=3):
        # The offset's share of the answer is left out, since it would hide the error.
        expected = run(tuned.path, x)
        assert error(run(path, x + offsets) - run(tuned.path, offsets[None]), expected) < 0.03
    assert np.isfinite(run(path, np.zeros((1, WIDTH), "f"))).all()


@pytest.mark.parametrize("kind", ["int8-rows", "int8-static"])
def test_the_layer_that_causes_the_error_stays_wide(tmp_path, kind):
    text = """(float[N,32] x) => (float[N,32] y) <float little = {0.05}> {
        a = MatMul(x, w0)  b = MatMul(x, w1)  c = MatMul(x, w2)
        s = Add(a, c)  t = Mul(s, little)  y = Add(t, b) }"""
    tuned, fresh = Tuned(tmp_path, text), normal(200, WIDTH, seed=2)
    path = tuned.attempt(kind, [normal(200, WIDTH)], 0.004).made.build.path
    assert 0 < error(run(path, fresh), run(tuned.path, fresh)) < 0.004
    assert [each.name for each in onnx.load(path).graph.initializer if each.name[0] == "w"] == ["w1"]


def test_a_wide_layer_between_two_narrow_ones_stays_wide(tmp_path):
    text = """(float[N,1,6,32] x) => (float[N,1,6,32] y) <float[1,1,1,1] k = {0.7}> {
        [first] a = Conv(x, k)  [second] b = Conv(a, k)  [third] y = Conv(b, k) }"""
    tuned = Tuned(tmp_path, text)
    (step,) = tuned.attempt("int8-static", [normal(8, 1, 6, WIDTH)], 0.5).made.recipe
    recipe = RecipeStep("unfused-norm"), RecipeStep(step.kind, step.choices | {"wide": ["second"]})
    assert ops_of(calls.make_build(tuned.subject, recipe, tuned.folder()).build).count("QLinearConv") == 2


def test_a_candidate_that_is_not_accepted_says_why(tmp_path, speedup):
    tuned, batches = Tuned(tmp_path, LAYERS), [normal(40, WIDTH)]
    refused = {
        "above the tolerance": tuned.attempt("int8-rows", batches, 1e-4),
        "2 distinct real samples": tuned.attempt("int8-rows", [], 0.1),
        "rejected the inputs": tuned.attempt("int8-rows", [normal(4, 5)], 0.1),
    }
    speedup[0] = 1.01
    refused["no clear gain"] = tuned.attempt("int8-rows", batches, 0.1)
    for words, attempt in refused.items():
        assert attempt.made is None and words in attempt.reason


def test_repeated_rows_are_never_both_calibrated_on_and_held_out(tmp_path):
    x = normal(6, WIDTH)
    bench = Bench(
        Tuned(tmp_path, LAYERS).subject, [[Tensor.of("x", each)] for each in (x, x[1:], x)], 0, tmp_path
    )
    held_out, calibration = ({row[0].data for row in rows} for rows in (bench.held_out, bench.calibration))
    assert (len(held_out), len(calibration), held_out & calibration) == (3, 3, set())


def test_the_fp16_rewrite_keeps_the_types_and_the_index_checks(tmp_path):
    text = """(int64[N] x) => (float[N,32] y) <int64 one = {1}> {
        next = Add(x, one)  e = Gather(w0, next)  y = MatMul(e, w1) }"""
    tuned, x = Tuned(tmp_path, text), np.arange(9)
    expected, model = run(tuned.path, x), onnx.load(tuned.path)
    assert check_indices(model, tuned.path)
    onnx.save(model, tuned.path)
    path = Path(calls.make_build(tuned.subject, (RecipeStep("fp16"),), tuned.folder()).build.path)
    halved = onnx.load(path)
    onnx.checker.check_model(halved)
    assert {each.data_type for each in halved.graph.initializer if each.name[0] == "w"} == {10}
    assert model.metadata_props[0] in halved.metadata_props
    assert run(path, x).dtype == np.float32 and 0 < error(run(path, x), expected) < 0.002
    flags = [ort.InferenceSession(path).run([INDEX_FLAGS], {"x": each})[0].any() for each in (x, x + 30)]
    assert flags == [False, True]
