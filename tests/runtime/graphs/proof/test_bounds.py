"""The bounds behind the proof of padding hold in real runs, and are tight enough for a mask of -10000."""

import itertools

import numpy as np
import onnx
import pytest

from benchmarks import assets
from opserve.runtime.graphs.proof import interpreter, prove, spans
from tests.runtime.graphs.proof.oracle import assert_pads, parse, runner, text_request

VALUES = np.float32([-np.inf, -3e38, -200, -1, -1e-30, 0, 1e-30, 0.5, 1, 2, 200, 3e38, np.inf, np.nan])
BINARY = {"Add", "Sub", "Mul", "Div", "Pow", "Max", "Min", "Sum", "Equal", "Less", "LessOrEqual"}
BINARY |= {"Greater", "GreaterOrEqual"}


def is_inside(values, span):
    values = np.asarray(values, float)
    # Kernels round roots and logarithms their own way.
    low, high = sorted([span.low, span.low * (1 + 1e-6)])[0], sorted([span.high, span.high * (1 + 1e-6)])[1]
    return (((values >= low) & (values <= high)) | (np.isnan(values) & span.nan)).all()


def intervals(step):
    for start, stop in itertools.combinations(range(0, len(VALUES) + 1, step), 2):
        if (numbers := VALUES[start : min(stop, len(VALUES) - 1)]).size:
            yield slice(start, stop), spans.Span(float(numbers[0]), float(numbers[-1]), stop == len(VALUES))


@pytest.mark.parametrize("op", sorted(spans.FUNCTIONS.keys() - {"And", "Or", "Xor", "Not", "Where"}))
def test_interval_arithmetic_holds_the_engines_results(op):
    feed = {"a": VALUES[:, None], "b": VALUES[None]} if op in BINARY else {"a": VALUES}
    inputs = ", ".join(f"float[] {name}" for name in feed)
    results = runner(parse(f"({inputs}) => (y)", f"y = {op}({', '.join(feed)})"))(feed)["y"]
    dtype = np.dtype(bool if op in spans.TESTS else np.float32)
    for operands in itertools.product(list(intervals(len(feed))), repeat=len(feed)):
        places, arguments = zip(*operands, strict=True)
        assert is_inside(results[places], spans.fit(spans.FUNCTIONS[op](*arguments), dtype)), arguments


NORMS = {
    "whole": "OUT = LayerNormalization(IN, gain, bias)",
    "spelt out": """OUTm = ReduceMean(IN, last) OUTd = Sub(IN, OUTm) OUTs = Pow(OUTd, square)
        OUTv = ReduceMean(OUTs, last) OUTe = Add(OUTv, epsilon) OUTr = Sqrt(OUTe) OUTn = Div(OUTd, OUTr)
        OUTg = Mul(OUTn, gain) OUT = Add(OUTg, bias)""",
    "root mean square": """OUTs = Mul(IN, IN) OUTv = ReduceMean(OUTs, last) OUTe = Add(OUTv, epsilon)
        OUTr = Sqrt(OUTe) OUTi = Reciprocal(OUTr) OUTn = Mul(IN, OUTi) OUT = Mul(gain, OUTn)""",
}
ATTENTIONS = {
    "spelt out": """q@ = Reshape(fq@, heads) k@ = Reshape(fk@, heads) v@ = Reshape(fv@, heads)
        tq@ = Transpose<perm = [0, 2, 1, 3]>(q@) tk@ = Transpose<perm = [0, 2, 3, 1]>(k@)
        tv@ = Transpose<perm = [0, 2, 1, 3]>(v@) s@ = MatMul(tq@, tk@) scaled@ = Div(s@, root)
        masked@ = Add(scaled@, term) p@ = Softmax(masked@) c@ = MatMul(p@, tv@)
        tc@ = Transpose<perm = [0, 2, 1, 3]>(c@) a@ = Reshape(tc@, joined)""",
    "packed": "a@ = com.microsoft.Attention<num_heads = 4>(n@, qkv, qkv_bias, mask32)",
    "separate": "a@ = com.microsoft.MultiHeadAttention<num_heads = 4>(fq@, fk@, fv@, qkv_bias, mask32)",
    "standard": """size@ = Shape<start = 1>(mask) rank@ = Concat<axis = 0>(size@, one)
        wide@ = Expand(term, rank@)
        a@ = Attention<q_num_heads = 4, kv_num_heads = 4>(fq@, fk@, fv@, wide@)""",
}


def encoder(norm, attention, spread):
    """Two layers of BERT, with its first mask value. The weights of attention have this deviation."""
    body = """x0 = Gather(table, ids) mask32 = Cast<to = 6>(mask) on = Cast<to = 1>(mask)
        keys = Unsqueeze(on, middle) off = Sub(unit, keys) term = Mul(off, low)"""
    for layer in range(2):
        body += f"""
            {NORMS[norm].replace("IN", "x@").replace("OUT", "n@")}
            f@ = MatMul(n@, qkv) b@ = Add(f@, qkv_bias) fq@, fk@, fv@ = Split<axis = 2, num_outputs = 3>(b@)
            {ATTENTIONS[attention]}
            o@ = MatMul(a@, out) g@ = Gelu(o@) x{layer + 1} = Add(g@, n@)""".replace("@", str(layer))
    rng = np.random.default_rng(0)
    return parse(
        "(int64[N, L] ids, int64[N, L] mask) => (float[N, L, 64] x2)",
        body,
        23,
        table=(10, 64),
        gain=(64,),
        bias=(64,),
        out=(64, 64),
        qkv=rng.normal(0, spread, (64, 192)).astype("f"),
        qkv_bias=(192,),
        last=[-1],
        one=[1],
        middle=[1, 2],
        heads=[0, 0, 4, 16],
        joined=[0, 0, 64],
        **{
            name: np.float32(v)
            for name, v in {"unit": 1, "low": -1e4, "square": 2, "epsilon": 1e-12, "root": 4}.items()
        },
    )


def assert_bounds_hold(model, monkeypatch):
    found, with_bounds = {}, interpreter.with_bounds

    def noting(visit, outputs):
        outputs = with_bounds(visit, outputs)
        found.update(zip(visit.node.output, outputs, strict=False))
        return outputs

    monkeypatch.setattr(interpreter, "with_bounds", noting)
    plan = prove(model)
    assert plan.padding, plan.padding_refusal
    assert_pads(runner(model), plan.padding, text_request(model))
    del model.graph.output[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in found)
    for name, values in runner(model)(text_request(model)).items():
        bounds = found[name].bounds
        assert is_inside(values, bounds.span), name
        if bounds.norm:
            assert np.linalg.norm(values, axis=bounds.norm.axis).max() <= bounds.norm.limit * 1.001, name
        if bounds.ball:
            assert (np.abs(values - bounds.ball.offset) <= bounds.ball.reach * 1.001).all(), name


@pytest.mark.parametrize(
    ("norm", "attention"), [*((n, "spelt out") for n in NORMS), *(("whole", a) for a in ATTENTIONS)]
)
def test_a_finite_mask_is_trusted_as_far_as_the_weights_bound_the_scores(norm, attention, monkeypatch):
    assert "may prefer a masked position" in prove(encoder(norm, attention, 30)).padding_refusal
    assert_bounds_hold(encoder(norm, attention, 0.5), monkeypatch)


def test_weights_beside_the_file_are_bounded_too(tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(encoder("whole", "spelt out", 0.5), path, save_as_external_data=True)
    model = onnx.load(path, load_external_data=False)
    assert prove(model, path).padding
    assert not prove(model).padding


@pytest.mark.slow
def test_minilm_pads_with_the_mask_value_of_older_exports(monkeypatch):
    model = onnx.load(assets.minilm())
    constants = (node.attribute[0].t for node in model.graph.node if node.op_type == "Constant")
    (lowest,) = (each for each in constants if onnx.numpy_helper.to_array(each).min() < -1e30)
    lowest.CopyFrom(onnx.numpy_helper.from_array(np.float32(-1e4)))
    assert_bounds_hold(model, monkeypatch)
