import collections
import math

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import numpy_helper

from opserve.runtime.core.build import Build
from opserve.runtime.core.device import Device
from opserve.runtime.core.errors import InvalidError
from opserve.runtime.core.tensors import Tensor
from opserve.runtime.graphs.basics import files
from opserve.runtime.graphs.int8 import rewrite
from opserve.runtime.graphs.plans.plan import build_plan
from opserve.runtime.graphs.proof import prove
from opserve.runtime.graphs.tuning.timing import Timing
from opserve.runtime.graphs.variants import quantize as module
from opserve.runtime.graphs.variants.quantize import quantize

CONVOLUTIONS = """g (T[N,8,6,6] x) => (T[N,8] y) {
    c1 = Conv<pads = [1, 1, 1, 1]>(x, kernel, bias)  r1 = Relu(c1)
    c2 = Conv<pads = [1, 1, 1, 1]>(r1, kernel, bias)  s = Add(c2, r1)  r2 = Relu(s)
    p = GlobalAveragePool(r2)  f = Flatten(p)  y = Gemm(f, matrix, bias)
}"""
LAYERS = "g (T[N,8] x) => (T[N,8] y) { a = MatMul(x, matrix)  b = Relu(a)  y = MatMul(b, matrix) }"
ROW_BIAS = """g (T[N,8] x) => (T[N,8] y) <float[1,8] row = {1,0,1,0,1,0,1,0}, float[1] one = {1}> {
    a = MatMul(x, matrix)  b = Add(a, row)  y = Gemm<transB = 1>(b, matrix, one) }"""
CONTROL_FLOW = """g (T[N,8] x) => (T[N,8] y) <int64 turns = {2}, bool go = {1}, float zero = {0}> {
    first = MatMul(x, matrix)
    total = ReduceSum<keepdims = 0>(x)
    positive = Greater(total, zero)
    chosen = If(positive) <
        then_branch = yes () => (T[N,8] t) { h = MatMul(x, matrix)  t = Add(h, first) },
        else_branch = no () => (T[N,8] f) { h = MatMul(first, matrix)  f = Neg(h) }>
    y = Loop(turns, go, chosen) <body = body (int64 i, bool c, T[N,8] s) => (bool c2, T[N,8] s2) {
        c2 = Identity(c)  s2 = MatMul(s, matrix) }>
}"""
INTEGER_PRODUCTS = {"QLinearConv", "QGemm", "MatMulIntegerToFloat", "QLinearMatMul"}


@pytest.fixture(autouse=True)
def timings(request, monkeypatch):
    """The seconds that the quick tests pretend to measure: original, then quantized."""
    seconds = [2.0, 1.0]
    if not request.node.get_closest_marker("slow"):
        monkeypatch.setattr(
            module, "time_in_turns", lambda *_: Timing(*[seconds[0] / seconds[1]] * 3, *seconds)
        )
    return seconds


def saved(folder, text, dtype="f4", opset=17, constants=False, **options):
    element = {"f4": "float", "f2": "float16"}[dtype]
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["": {opset}]>' + text.replace("T[", f"{element}[")
    )
    random = np.random.default_rng(0)
    for name, shape in {"kernel": (8, 8, 3, 3), "matrix": (8, 8), "bias": (8,)}.items():
        tensor = numpy_helper.from_array((random.normal(size=shape) / 4).astype(dtype), name)
        if constants:
            model.graph.node.insert(0, onnx.helper.make_node("Constant", [], [name], value=tensor))
        else:
            model.graph.initializer.append(tensor)
    onnx.save(model, folder / "model.onnx", **options)
    (folder / "new").mkdir()
    return folder / "model.onnx"


def arrays(shape, dtype="f4", count=40):
    return np.random.default_rng(1).uniform(-1, 1, (count, 4, *shape)).astype(dtype)


def quantized(path, batches, tolerance=0.1):
    target = path.parent / "new/model.onnx"
    return quantize(path, [[Tensor.of("x", x)] for x in batches], tolerance, Device(), target), target


def op_counts(path):
    return collections.Counter(
        task["op_type"] for task in build_plan(Build(str(path)), Device(), [], [], None)["tasks"]
    )


@pytest.mark.parametrize(
    ("text", "shape", "nodes", "options"),
    [
        (CONVOLUTIONS, (8, 6, 6), 3, {}),
        (CONVOLUTIONS, (8, 6, 6), 3, {"opset": 9, "constants": True}),
        (CONVOLUTIONS, (8, 6, 6), 3, {"dtype": "f2"}),
        (LAYERS, (8,), 2, {"opset": 21, "save_as_external_data": True, "size_threshold": 0}),
        (ROW_BIAS, (8,), 2, {}),
        (CONTROL_FLOW, (8,), 4, {}),
        (CONTROL_FLOW, (8,), 4, {"opset": 18, "constants": True}),
    ],
    ids=["convolutions", "old", "half", "external", "row-bias", "subgraphs", "subgraph-constants"],
)
def test_integer_kernels_behind_the_same_interface(tmp_path, text, shape, nodes, options):
    path, batches = saved(tmp_path, text, **options), arrays(shape, options.get("dtype", "f4"))
    report, target = quantized(path, batches)
    assert (report.accepted, report.quantized_nodes, report.float_nodes) == (True, nodes, 0)
    assert (report.calibration_samples, report.held_out_samples) == (30, 10)
    assert sum(count for op, count in op_counts(target).items() if op in INTEGER_PRODUCTS) == nodes
    onnx.checker.check_model(target)
    old, new = (onnx.load(each) for each in (path, target))
    assert (old.graph.input, old.graph.output) == (new.graph.input, new.graph.output)
    assert prove(new).independent == prove(old).independent

    sessions = [ort.InferenceSession(each) for each in (path, target)]
    before, after = (np.array([s.run(None, {"x": x})[0] for x in batches[3::4]], float) for s in sessions)
    assert report.error < 0.05
    assert 0 < report.error == pytest.approx(np.linalg.norm(after - before) / np.linalg.norm(before), 1e-3)


def test_an_output_that_also_feeds_an_activation_keeps_its_negative_values(tmp_path):
    text = "g (T[N,8,6,6] x) => (T[N,8,4,4] c, T[N,8,4,4] y) { c = Conv(x, kernel, bias)  y = Relu(c) }"
    report, _ = quantized(saved(tmp_path, text), arrays((8, 6, 6)), 0.03)
    assert report.accepted


def test_held_out_samples_do_not_set_the_scales(tmp_path):
    batches = arrays((8,))
    batches[3::4] *= 10
    report, target = quantized(saved(tmp_path, LAYERS), batches)
    assert not report.accepted and report.error > 0.5 and "above the tolerance" in report.reason
    assert not list(target.parent.iterdir())


def test_a_model_that_is_no_faster_is_not_kept(tmp_path, timings):
    timings[1] = 2.0
    report, target = quantized(saved(tmp_path, LAYERS), arrays((8,)))
    assert (report.accepted, report.speedup, target.exists()) == (False, 1, False)


def test_a_node_that_reads_outliers_is_left_in_float(tmp_path):
    text = """g (T[N,8] x) => (T[N,8] y)
        <float[8] gain = {999,1,1,1,1,1,1,1}, float[8,1] pick = {0,1,1,1,1,1,1,1}> {
        wide = Mul(x, gain)  a = MatMul(wide, pick)  b = MatMul(x, matrix)  y = Add(a, b) }"""
    report, _ = quantized(saved(tmp_path, text), arrays((8,)), 0.02)
    assert (report.accepted, report.quantized_nodes, report.float_nodes) == (True, 1, 1)


def test_a_branch_that_no_sample_takes_is_left_in_float(tmp_path):
    report, _ = quantized(saved(tmp_path, CONTROL_FLOW), np.abs(arrays((8,))))
    assert (report.accepted, report.quantized_nodes, report.float_nodes) == (True, 3, 1)


def test_weights_have_seven_bits_where_products_would_saturate(tmp_path, monkeypatch):
    monkeypatch.setattr(rewrite, "products_saturate", lambda: True)
    _, target = quantized(saved(tmp_path, LAYERS), arrays((8,)))
    weights = map(numpy_helper.to_array, onnx.load(target).graph.initializer)
    assert max(np.abs(each).max() for each in weights if each.dtype == np.int8) == 64


def test_rounding_does_not_shift_a_grouped_convolution_of_offset_data(tmp_path):
    text = "g (T[N,16,6,6] x) => (T[N,8,4,4] y) { y = Conv<group = 2>(x, kernel) }"
    path, batches = saved(tmp_path, text), arrays((16, 6, 6)) + 2
    _, target = quantized(path, batches)
    before, after = (ort.InferenceSession(p).run(None, {"x": np.vstack(batches)})[0] for p in (path, target))
    assert np.abs((after - before).mean((0, 2, 3))).max() < 0.005


def test_a_large_model_gets_external_data(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_INLINE_BYTES", 0)
    monkeypatch.setattr(files, "_PAGE_BYTES", 512)
    report, target = quantized(saved(tmp_path, CONVOLUTIONS), arrays((8, 6, 6)))
    assert report.accepted
    assert sorted(each.name for each in target.parent.iterdir()) == ["model.onnx", "model.onnx.data"]


def test_a_lone_request_is_taken_row_by_row(tmp_path):
    report, _ = quantized(saved(tmp_path, LAYERS), [arrays((8,)).reshape(-1, 8)])
    assert (report.calibration_samples, report.held_out_samples) == (120, 40)


@pytest.mark.parametrize(
    ("text", "batches", "tolerance", "message"),
    [
        (LAYERS, [], 0.1, "at least 2 samples"),
        (LAYERS, arrays((9,)), 0.1, "rejected the inputs"),
        (LAYERS, arrays((8,)) * np.inf, 0.1, "no finite values"),
        (LAYERS, arrays((8,)), math.nan, "the tolerance is nan"),
        ("g (T[N,8] x) => (T[N,8] y) { y = Relu(x) }", arrays((8,)), 0.1, "nothing to quantize"),
    ],
)
def test_what_cannot_be_quantized_says_why(tmp_path, text, batches, tolerance, message):
    with pytest.raises(InvalidError, match=message):
        quantized(saved(tmp_path, text), batches, tolerance)


@pytest.mark.slow
def test_resnet_runs_wholly_on_integer_kernels(tmp_path, monkeypatch):
    from benchmarks import assets

    monkeypatch.setattr(module, "MIN_SPEEDUP", 0)
    images = np.random.default_rng(0).normal(size=(12, 1, 3, 28, 28)).astype("f").repeat(8, 3).repeat(8, 4)
    target = tmp_path / "model.onnx"
    report = quantize(assets.resnet18(), [[Tensor.of("input", x)] for x in images], 0.1, Device(), target)
    counts = op_counts(target)
    assert report.accepted and (counts["QLinearConv"], counts["QLinearAdd"], counts["Relu"]) == (20, 8, 0)
    assert prove(onnx.load(target)).independent
