"""Hand-built graphs: what must merge is checked by a run, and what must not names its node."""

import subprocess
import sys

import numpy as np
import onnx
import pytest

from opserve.runtime.batching.merging import count_rows
from opserve.runtime.core.rows import RowPlan
from opserve.runtime.graphs.proof import prove
from tests.mixers import MIXERS
from tests.runtime.graphs.proof.oracle import assert_holds, assert_merges, parse, runner

X = "(float[N, 4] x) => (float[?, ?] y)"
INTS = {"zero": [0], "one": [1], "two": [2], "rest": [-1]}

ROW_STARTS = """n = Shape<end = 1>(x) count = Squeeze(n) start = Squeeze(zero) delta = Squeeze(one)
    rows = Range(start, count, delta) firsts = Mul(rows, stride) column = Unsqueeze(firsts, one)
    index = Add(column, within) flat = Reshape(x, rest) y = Gather(flat, index)"""
ASSIGN = """negative = Less(x, limit) found = NonZero(negative) places = Transpose(found)
    count = Shape<end = 1>(places) UPDATES y = ScatterND(x, places, updates)"""
COUNT_WORDS = """words = com.microsoft.Tokenizer<mark = 0, mincharnum = 1,
        pad_value = "#", separators = [" "]>(x)
    y = TfIdfVectorizer<mode = "TF", min_gram_length = 1, max_gram_length = 2, max_skip_count = 1,
        ngram_counts = [0, 1], ngram_indexes = [0, 1], pool_strings = ["WORD", "c", "a"]>(words)"""
TEXTS = "(string[N] x) => (float[N, 2] y)"


def case(signature, body, inputs=None, outputs=None, fixed=None, **weights):
    used = {name: value for name, value in INTS.items() if name in body}
    return parse(signature, body, **used, **weights), inputs or {"x": 0}, outputs or {"y": 0}, fixed


INDEPENDENT = {
    "scalar parameter": case(
        "(float[N, 2] x, float k) => (float[N, 2] y)", "y = Mul(x, k)", {"x": 0, "k": None}
    ),
    "vector parameter": case(
        "(float[N, 2] x, float[2] k) => (float[N, 2] y)", "y = Mul(x, k)", {"x": 0, "k": None}
    ),
    "bias row": case(
        "(float[N, 3] x, float[1, 3] b) => (float[N, 3] y)", "y = Add(x, b)", {"x": 0, "b": None}
    ),
    "weights as an input": case(
        "(float[N, K] x, float[K, M] w) => (float[N, M] y)", "y = MatMul(x, w)", {"x": 0, "w": None}
    ),
    "names that differ needlessly": case(
        "(float[A, 4] x, float[B, 4] z) => (float[C, 4] y)", "y = Add(x, z)", {"x": 0, "z": 0}
    ),
    "a name shared wrongly": case(
        "(float[N, 4] x, float[N, 4] z) => (float[?, ?] y)", "y = Gemm<transB = 1>(x, z)", {"x": 0, "z": None}
    ),
    "rows on the second output axis": case(X, "y = Transpose(x)", outputs={"y": 1}),
    "a constant output": case(
        "(float[N, 4] x) => (float[N, 4] y, float[3] c)",
        "y = Relu(x) c = Neg(w)",
        outputs={"y": 0, "c": None},
        w=(3,),
    ),
    "an input with a default": case(
        "(float[N, 4] x, float[4] w) => (float[N, 4] y)", "y = Mul(x, w)", w=(4,)
    ),
    "folded with time and unfolded": case(
        "(float[N, T, 4] x) => (float[?, ?, ?] y)",
        """t = Transpose<perm = [1, 0, 2]>(x) flat = Flatten<axis = 2>(t) h = MatMul(flat, w)
        lead = Shape<end = 2>(t) shape = Concat<axis = 0>(lead, rest) back = Reshape(h, shape)
        y = Transpose<perm = [1, 0, 2]>(back)""",
        w=(4, 3),
    ),
    "recurrent state": case(
        "(float[T, N, 4] x, float[1, N, 3] h) => (float[?, ?, ?, ?] y, float[?, ?, ?] last)",
        'y, last = GRU<hidden_size = 3>(x, w, r, "", "", h)',
        {"x": 1, "h": 1},
        {"y": 2, "last": 1},
        w=(1, 9, 4),
        r=(1, 9, 3),
    ),
    "zero state made from the batch size": case(
        "(float[N, T, 4] x) => (float[?, ?] y)",
        """n = Shape<end = 1>(x) shape = Concat<axis = 0>(one, n, two) h = ConstantOfShape(shape)
        t = Transpose<perm = [1, 0, 2]>(x) all, last = LSTM<hidden_size = 2>(t, w, r, "", "", h, h)
        y = Squeeze(last, zero)""",
        w=(1, 8, 4),
        r=(1, 8, 2),
    ),
    "einsum": case(
        "(float[N, T, 4] x) => (float[?, ?, ?] y)", 'y = Einsum<equation = "...qd,...kd->...qk">(x, x)'
    ),
    "each row's own best column": case(
        "(float[N, 4] x) => (float[?] y)",
        """n = Shape<end = 1>(x) count = Squeeze(n) start = Squeeze(zero) delta = Squeeze(one)
        rows = Range(start, count, delta) column = Unsqueeze(rows, one) best = ArgMax<axis = 1>(x)
        index = Concat<axis = 1>(column, best) y = GatherND(x, index)""",
    ),
    "strides within each row": case(X, ROW_STARTS, stride=np.int64(4), within=[[3, 0]]),
    "assignment under a condition": case(
        X, ASSIGN.replace("UPDATES", "updates = Expand(limit, count)"), limit=np.float32(0.5)
    ),
    "words that are only counted": case(TEXTS, COUNT_WORDS.replace("WORD", "b")),
    "branch on a parameter": case(
        "(float[N, 4] x, bool flag) => (float[N, 4] y)",
        """y = If(flag) <then_branch = a () => (float[N, 4] p) { p = Neg(x) },
                         else_branch = b () => (float[N, 4] q) { q = Relu(x) }>""",
        {"x": 0, "flag": None},
    ),
    "scan along time": case(
        "(float[N, T, 4] x) => (float[?, ?, ?] y)",
        """start = ReduceMax<keepdims = 0>(x, one)
        last, y = Scan(start, x) <num_scan_inputs = 1, scan_input_axes = [1], scan_output_axes = [1],
            body = round (float[N, 4] old, float[N, 4] item) => (float[N, 4] new, float[N, 4] out) {
                new = Add(old, item) out = Tanh(new) }>""",
    ),
    "sequence of columns": case(
        X,
        """parts = SplitToSequence<axis = 1>(x) at = Squeeze(two) third = SequenceAt(parts, at)
        pair = SequenceConstruct(third, x) y = ConcatFromSequence<axis = 1>(pair)""",
    ),
    "fixed batch": case(
        "(float[16, 2, 2] x) => (float[16, 4] y)",
        "flat = Reshape(x, shape) y = Add(flat, copies)",
        fixed=16,
        shape=[16, -1],
        copies=np.tile(np.arange(4, dtype="f"), (16, 1)),
    ),
    "fixed batch that indexes its rows": case(
        "(float[3, 2] x) => (float[3, 2] y)",
        "flat = Reshape(x, rest) y = Gather(flat, index)",
        fixed=3,
        index=[[1, 0], [3, 2], [5, 4]],
    ),
    "one row, whatever it does": case(
        "(float[1, 4] x) => (float[1, 4] y)",
        "q, scale, offset = DynamicQuantizeLinear(x) y = DequantizeLinear(q, scale, offset)",
        fixed=1,
    ),
}


@pytest.mark.parametrize("name", INDEPENDENT)
def test_independent_rows_are_found(name):
    model, inputs, outputs, fixed = INDEPENDENT[name]
    before = model.SerializeToString()
    plan = prove(model)
    assert plan == RowPlan(True, plan.reason, inputs, outputs, fixed, None, plan.padding_refusal)
    assert model.SerializeToString() == before
    assert_holds(model, plan)


# The op to blame, whether `mode: on` could split the replies, and the model.
REFUSED = {
    "squeeze without axes": ("Squeeze", True, case(X, "y = Squeeze(x)")),
    "hard-wired reshape": ("Reshape", False, case(X, "y = Reshape(x, shape)", shape=[1, -1])),
    "rows flattened into the output": ("Reshape", False, case(X, "y = Reshape(x, rest)")),
    "reshape by a width it may not have": (
        "Reshape",
        True,
        case("(float[N, K] x) => (float[?, 4] y)", "y = Reshape(x, shape)", shape=[-1, 4]),
    ),
    "a constant for each row": ("Add", False, case(X, "y = Add(x, w)", w=(3, 4))),
    "a constant for each row of a fixed batch": (
        "Add",
        True,
        case("(float[3, 4] x) => (float[3, 4] y)", "y = Add(x, w)", w=(3, 4)),
    ),
    "fixed batch that swaps its rows": (
        "Gather",
        True,
        case("(float[2, 4] x) => (float[2, 4] y)", "y = Gather(x, index)", index=[1, 0]),
    ),
    "one row with a varying count of results": (
        "NonZero",
        False,
        case("(float[1, 4] x) => (int64[1, K] y)", "flat = Squeeze(x, zero) y = NonZero(flat)"),
    ),
    "the shape as an output": ("Shape", False, case("(float[N, 4] x) => (int64[2] y)", "y = Shape(x)")),
    "noise": ("RandomNormalLike", True, case(X, "noise = RandomNormalLike(x) y = Add(x, noise)")),
    "noise shared by all rows": (
        "RandomUniform",
        True,
        case(X, "noise = RandomUniform<shape = [4]>() y = Add(x, noise)"),
    ),
    "training dropout": ("Dropout", True, case(X, 'y = Dropout(x, "", training)', training=True)),
    "training batch norm": (
        "BatchNormalization",
        True,
        case(X, "y, m, v = BatchNormalization<training_mode = 1>(x, w, w, w, w)", w=(4,)),
    ),
    "strides into the row before": (
        "Gather",
        True,
        case(X, ROW_STARTS, stride=np.int64(4), within=[[0, -1]]),
    ),
    "assignment of the number of places": (
        "NonZero",
        True,
        case(
            X,
            ASSIGN.replace("UPDATES", "n = Cast<to = 1>(count) updates = Expand(n, count)"),
            limit=np.float32(0),
        ),
    ),
    "counts of the filler between words": ("Tokenizer", True, case(TEXTS, COUNT_WORDS.replace("WORD", "#"))),
    "top rows": ("TopK", False, case(X, "y, i = TopK<axis = 0>(x, one)")),
    "an unknown op": ("Mystery", True, case(X, "y = com.microsoft.Mystery(x)")),
    "a fused dynamic quantization": (
        "DynamicQuantizeMatMul",
        True,
        case(X, "y = com.microsoft.DynamicQuantizeMatMul(x, w, s)", w=np.ones((4, 2), "i1"), s=(1,)),
    ),
    "tokens padded to the longest row": (
        "StringSplit",
        False,
        case("(string[N] x) => (string[N, ?] y)", "y, counts = StringSplit(x)"),
    ),
    "pooling indices": (
        "MaxPool",
        True,
        case("(float[N, 1, 4] x) => (int64[N, 1, 3] y)", "p, y = MaxPool<kernel_shape = [2]>(x)"),
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refusal_names_the_node(name):
    op, splittable, (model, *_) = REFUSED[name]
    plan = prove(model)
    assert not plan.independent
    assert f"({op})" in plan.reason or name.startswith("one row")
    assert (plan.input_axes, plan.output_axes) == (({"x": 0}, {"y": 0}) if splittable else ({}, {}))


@pytest.mark.parametrize("name", MIXERS)
def test_mixers_mix_and_are_refused(name):
    model = MIXERS[name]()
    plan = prove(model)
    assert not plan.independent
    assert plan.reason.startswith("node '")
    assert bool(plan.output_axes) == (name not in ("sum_of_rows", "filtered_rows"))
    rng = np.random.default_rng(0)
    requests = [
        {"x": rng.normal(size=(3, 4)).astype("f")},
        {"x": np.tile(np.float32([42, -900, 500, 1]), (3, 1))},
    ]
    with pytest.raises(AssertionError):
        assert_merges(runner(model), RowPlan(True, "", {"x": 0}, {"y": 0}), requests)


@pytest.mark.parametrize(
    "signature",
    ["(float[3] x) => (float[3] y)", "(float x) => (float y)", "(float[] x) => (float[] y)"],
)
def test_inputs_without_a_batch_axis_are_refused(signature):
    plan = prove(parse(signature, "y = Relu(x)"))
    assert plan == RowPlan(False, plan.reason)
    assert "input" in plan.reason


@pytest.mark.parametrize(
    "body",
    [
        "y = Relu(missing)",
        "a = Relu(y) y = Relu(a)",
        "y = Transpose<perm = [7]>(x)",
        "y = Conv(x)",
        "z = Relu(x)",
    ],
)
def test_a_broken_graph_is_refused_without_an_error(body):
    assert not prove(parse(X, body)).independent


def test_lengths_that_an_exporter_confuses_must_be_equal():
    model = parse(
        "(float[N, L] x, float[N, K] z) => (float[?, ?] y)",
        "length = Shape<start = 1>(z) shape = Concat<axis = 0>(rest, length) y = Reshape(x, shape)",
        rest=[-1],
    )
    plan = prove(model)
    assert plan.independent and plan.same_length == ("x", "z")
    assert_holds(model, plan)
    assert [count_rows(plan, {"x": (2, 6), "z": (2, length)}) for length in (6, 3)] == [2, None]


def test_texts_without_a_word_are_counted_alike_alone_and_merged():
    model = INDEPENDENT["words that are only counted"][0]
    texts = ([""], ["c b a", " "], ["b"], [" "])
    assert_merges(runner(model), prove(model), [{"x": np.array(each, object)} for each in texts])


def test_a_refusal_says_what_to_do():
    assert "opserve quantize" in prove(MIXERS["dynamically_quantized"]()).reason


def test_a_function_that_calls_itself_is_refused():
    model = MIXERS["hidden_in_function"]()
    call = model.functions[0].node[0]
    call.domain, call.op_type = "local", "Tidy"
    assert not prove(model).independent


def test_a_function_sees_its_callers_attributes():
    model = MIXERS["hidden_in_function"]()
    model.graph.node[-1].attribute[0].i = 1
    plan = prove(model)
    assert plan.independent
    assert_holds(model, plan)


def test_sizes_that_grow_without_end_are_given_up():
    squares = " ".join(f"n{index + 1} = Mul(n{index}, n{index})" for index in range(60))
    assert not prove(parse(X, f"n0 = Shape<end = 1>(x) {squares} y = Tile(x, n60)")).independent


def test_many_inputs_do_not_multiply_the_search():
    extras = "".join(f", float[4] k{index}" for index in range(60))
    plan = prove(parse(f"(float[N, 4] x{extras}) => (float[N, 4] y)", "y = Softmax<axis = 0>(x)"))
    assert "(Softmax)" in plan.reason


def test_nodes_may_be_listed_in_any_order():
    assert prove(parse(X, "y = Neg(a) a = Relu(x)")).independent


def test_weights_need_not_be_loaded(tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(parse(X, "y = MatMul(x, w)", w=(4, 2)), path, save_as_external_data=True, size_threshold=0)
    assert prove(onnx.load(path, load_external_data=False)).independent


def test_the_proof_does_not_load_the_engine():
    code = "import sys, opserve.runtime.graphs.proof; sys.exit('onnxruntime' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
