"""INT8 products are exact on every processor. ONNX's own evaluator, in NumPy, is the reference."""

import platform
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx.reference import ReferenceEvaluator

from opserve.runtime.core.device import Device
from opserve.runtime.core.tensors import Tensor
from opserve.runtime.engines.session import Session
from opserve.runtime.graphs.fitting import overflow
from opserve.runtime.graphs.int8 import rewrite
from opserve.runtime.graphs.reading.inspection import inspect
from opserve.runtime.graphs.variants.quantize import quantize
from tests import models
from tests.harness import ROOT

RANDOM = np.random.default_rng(0)
# Large values of one sign in each channel, so that neighbouring products overflow 16 bits together.
W = (RANDOM.integers(90, 128, (32, 8)) * np.resize([1, -1], 8)).astype(np.int8)
WEIGHTS = {
    "w": W,
    "small": W // 2,
    "turned": W.T.copy(),
    "kernel": W.T.reshape(8, 32, 1, 1),
    "trained": W.astype(np.float32) / 127,
    "step": np.float32(1 / 127),
    "steps": np.full(8, 1 / 127, np.float32),
    "fine": np.float32(1 / 255),
    "coarse": np.float32(0.25),
    "u0": np.uint8(0),
    "u128": np.uint8(128),
    "s0": np.int8(0),
    "s3": np.int8(3),
    "zeros": np.zeros(8, np.int8),
}
FEEDS = {
    "u": RANDOM.integers(200, 256, (4, 32), np.uint8),
    "s": RANDOM.integers(100, 128, (4, 32), np.int8),
    "x": RANDOM.uniform(0.8, 1, (4, 32)).astype(np.float32),
    "image": RANDOM.integers(200, 256, (1, 32, 4, 4), np.uint8),
    "given": W,
    "go": np.array(True),
}
INPUTS = "uint8[N, 32] u, int8[N, 32] s, float[N, 32] x, uint8[1, 32, 4, 4] image, int8[32, 8] given, bool go"
DATA = "q = QuantizeLinear(x, fine, u0) d = DequantizeLinear(q, fine, u0)"
ROUNDED = "r = QuantizeLinear(p, coarse, u128) o = DequantizeLinear(r, coarse, u128)"
CASES = {
    "MatMulInteger": "o = MatMulInteger(u, w)",
    "shared weights": "a = MatMulInteger(u, w, u0, s3) b = MatMulInteger(u, w, u128, s3) o = Add(a, b)",
    "weights from a request": "t = Identity(given) o = MatMulInteger(u, t)",
    "QLinearMatMul": "o = QLinearMatMul(u, fine, u0, w, step, s0, coarse, u128)",
    "QLinearConv": "o = QLinearConv(image, fine, u0, kernel, steps, zeros, coarse, u128)",
    "ConvInteger": "o = ConvInteger(image, kernel)",
    "signed data": "o = QLinearMatMul(s, step, s0, w, step, s0, coarse, s0)",
    "dynamic": "q, a, z = DynamicQuantizeLinear(x) i = MatMulInteger(q, w, z, s0) c = Cast<to = 1>(i) "
    "m = Mul(a, step) o = Mul(c, m)",
    "QDQ MatMul": f"{DATA} v = DequantizeLinear<axis = 1>(w, steps) o = MatMul(d, v)",
    "QDQ Gemm": f"{DATA} v = DequantizeLinear<axis = 0>(turned, steps, zeros) o = Gemm<transB = 1>(d, v)",
    "QDQ Conv": "d = DequantizeLinear(image, fine, u0) v = DequantizeLinear<axis = 0>(kernel, steps, zeros) "
    f"p = Conv(d, v) {ROUNDED}",
    "QDQ of signed data": "q = QuantizeLinear(x, step, s0) d = DequantizeLinear(q, step, s0) "
    "v = DequantizeLinear(w, step, s0) o = MatMul(d, v)",
    "QDQ transposed": f"{DATA} t = DequantizeLinear(turned, step, s0) v = Transpose(t) o = MatMul(d, v)",
    "QDQ of float weights": f"{DATA} k = QuantizeLinear(trained, step, s0) v = DequantizeLinear(k, step, s0) "
    "o = MatMul(d, v)",
    "subgraph": f"""o = If(go) <
        then_branch = a () => (float[N, 8] t) {{ {DATA} v = DequantizeLinear(w, step, s0) t = MatMul(d, v) }},
        else_branch = b () => (float[N, 8] e) {{ e = MatMul(x, trained) }}>""",
    "function": "o = local.product(u, w)",
}


def build(nodes, opset=21):
    model = models.parse(f"({INPUTS}) => (float[] y) {{ {nodes} y = Cast<to = 1>(o) }}", opset, **WEIGHTS)
    model.ir_version = 10
    model.graph.output[0].type.tensor_type.ClearField("shape")
    model.opset_import.add(domain="com.microsoft", version=1)
    if "local." in nodes:
        model.opset_import.add(domain="local", version=1)
        function = "product(a, b) => (c) { c = MatMulInteger(a, b) }"
        header = f'<domain: "local", opset_import: ["" : {opset}]>'
        model.functions.append(onnx.parser.parse_function(f"{header} {function}"))
    return model


def served(path):
    return Session(served_file(path), Device())


def served_file(path):
    return Path(inspect(path, Device(), False).build.path)


def saved(folder, model, **options):
    onnx.save(onnx.ModelProto.FromString(model.SerializeToString()), folder / "model.onnx", **options)
    return folder / "model.onnx"


def assert_exact(session, nodes):
    (expected,) = ReferenceEvaluator(build(nodes)).run(None, FEEDS)
    # Where the result is rounded to 8 bits, a tie may fall either way.
    step = 1 if "QLinear" in nodes else 0.25 if "coarse" in nodes else 0
    np.testing.assert_allclose(session.run(FEEDS)["y"], expected, rtol=1e-5, atol=step)


@pytest.fixture
def without_vnni(monkeypatch):
    """The rewrite is made on any processor; only on one without VNNI would its absence show."""
    monkeypatch.setattr(overflow, "products_saturate", lambda: True)


@pytest.mark.parametrize("opset", [13, 21])
@pytest.mark.parametrize("case", CASES)
def test_products_are_exact(without_vnni, tmp_path, case, opset):
    assert_exact(served(saved(tmp_path, build(CASES[case], opset))), CASES[case])


def test_external_weights_are_covered(without_vnni, tmp_path):
    path = saved(tmp_path, build(CASES["QDQ Conv"]), save_as_external_data=True, size_threshold=100)
    assert_exact(served(path), CASES["QDQ Conv"])


def test_a_compiled_model_is_covered(without_vnni, tmp_path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "model.ort"), 4
    onnxruntime.InferenceSession(build(CASES["dynamic"]).SerializeToString(), options)
    assert_exact(served(tmp_path / "model.ort"), CASES["dynamic"])


def test_the_products_stay_in_integers(without_vnni, tmp_path):
    path = served_file(saved(tmp_path, build(CASES["QDQ Conv"])))
    Session(path, Device(), optimized_path=tmp_path / "run.onnx")
    ops = [node.op_type for node in onnx.load(tmp_path / "run.onnx").graph.node]
    assert "QLinearConv" in ops and not {"Conv", "Add"} & set(ops)


def test_a_recurrent_layer_is_covered(without_vnni, tmp_path):
    def lstm(weights, zero):
        nodes = (
            'e = Unsqueeze(x, axes) o = com.microsoft.DynamicQuantizeLSTM<hidden_size = 2>(e, a, b, "", "", '
        )
        model = build(nodes + '"", "", "", scale, zero, scale, zero)')
        more = {"a": weights[None], "b": weights[None, :2], "zero": zero, "axes": np.int64([0])}
        more["scale"] = np.float32([1 / 4000])
        model.graph.initializer.extend(onnx.numpy_helper.from_array(v, name) for name, v in more.items())
        return model

    # ONNX's evaluator lacks this op, so the engine's unsigned kernel is the reference.
    expected = models.reference(lstm((W.astype(np.int16) + 128).astype(np.uint8), np.uint8([128])), FEEDS)
    models.assert_close(served(saved(tmp_path, lstm(W, np.int8([0])))).run(FEEDS), expected)


def test_what_quantize_made_on_a_processor_with_vnni_is_exact(without_vnni, tmp_path, monkeypatch):
    monkeypatch.setattr(rewrite, "products_saturate", lambda: False)
    monkeypatch.setattr("opserve.runtime.graphs.variants.quantize._verdict", lambda *_: (True, ""))
    monkeypatch.setattr("opserve.runtime.graphs.tuning.timing._SECONDS", 0)
    model = models.parse("(float[N, 32] x) => (float[N, 8] y) { y = MatMul(x, w) }", w=WEIGHTS["trained"])
    samples = [[Tensor.of("x", FEEDS["x"])]] * 4
    quantize(saved(tmp_path, model), samples, 10.0, Device(), tmp_path / "int8.onnx")
    actual = served(tmp_path / "int8.onnx").run({"x": FEEDS["x"]})["y"]
    np.testing.assert_allclose(actual, FEEDS["x"] @ WEIGHTS["trained"], rtol=0.01)


def test_seven_bit_weights_are_served_as_they_are(without_vnni, tmp_path):
    path = saved(tmp_path, build("o = MatMulInteger(u, small)"))
    assert served_file(path) == path


def test_a_model_is_rewritten_only_where_the_engine_overflows(tmp_path):
    model = build(CASES["MatMulInteger"])
    overflows = not np.array_equal(models.reference(model, FEEDS)["y"], FEEDS["u"].astype(int) @ W)
    path = saved(tmp_path, model)
    assert (served_file(path) != path) == overflows
    assert_exact(served(path), CASES["MatMulInteger"])


@pytest.mark.slow
def test_products_on_a_processor_without_vnni():
    if platform.machine() != "x86_64" or "vnni" not in Path("/proc/cpuinfo").read_text():
        pytest.skip("the other tests already ran on a processor without VNNI")
    if not shutil.which("valgrind"):
        pytest.skip("needs valgrind, whose processor has no VNNI")
    pytest_command = [sys.executable, "-m", "pytest", "-q", "-k", "only_where or MatMul-21", __file__]
    subprocess.run(["valgrind", "-q", "--tool=none", *pytest_command], check=True, cwd=ROOT)
