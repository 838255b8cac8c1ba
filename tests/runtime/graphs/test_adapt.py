import numpy as np
import onnx
import onnxruntime as ort
import pytest

from opserve.runtime.core.errors import InvalidError
from opserve.runtime.core.variants import parse_adaptation
from opserve.runtime.graphs.variants.adapt import adapt

IMAGE = "g (float[N,3,H,W] x) => (float[N,3,H,W] y) { y = Neg(x) }"
MEAN, DEVIATION = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
NORMALISE = {"datatype": "UINT8", "scale": 1 / 255, "mean": MEAN, "std": DEVIATION}
PIXELS = np.random.default_rng(0).integers(0, 256, (2, 5, 7, 3), np.uint8)
NORMALISED = (PIXELS / 255 - MEAN) / DEVIATION
OPSETS = [7, 9, 10, 12, 13, 21]


@pytest.fixture
def adapted(tmp_path):
    def build(text, opset=17, **body):
        header = f'<ir_version: 10, opset_import: ["": {opset}, "ai.onnx.ml": 1]>'
        onnx.save(onnx.parser.parse_model(header + text), tmp_path / "old.onnx")
        adapt(tmp_path / "old.onnx", parse_adaptation(body), tmp_path / "new.onnx")
        onnx.checker.check_model(tmp_path / "new.onnx", full_check=opset >= 9)
        return ort.InferenceSession(tmp_path / "new.onnx")

    return build


def in_one_block(images, filler):
    return np.pad(images, [(0, 0)] * 3 + [(0, 1)], constant_values=filler)[:, None]


@pytest.mark.parametrize("opset", OPSETS)
@pytest.mark.parametrize(
    ("layout", "sent", "shape"),
    [
        ("NHWC", PIXELS, ["N", "H", "W", 3]),
        ("NCHW", PIXELS.transpose(0, 3, 1, 2), ["N", 3, "H", "W"]),
        ("NCHWc4", in_one_block(PIXELS, 77), ["N", 1, "H", "W", 4]),
    ],
    ids=["NHWC", "NCHW", "NCHWc4"],
)
def test_images_as_clients_hold_them(adapted, opset, layout, sent, shape):
    session = adapted(IMAGE, opset, inputs={"x": {"layout": layout, "model_layout": "NCHW", **NORMALISE}})
    assert [(each.name, each.type, each.shape) for each in session.get_inputs()] == [
        ("x", "tensor(uint8)", shape)
    ]
    np.testing.assert_allclose(
        session.run(None, {"x": sent})[0], -NORMALISED.transpose(0, 3, 1, 2), atol=1e-5
    )


@pytest.mark.parametrize("opset", OPSETS)
def test_a_blocked_half_precision_model_gets_zero_padding(adapted, opset):
    text = "g (float16[N,1,H,W,4] x) => (float16[N,1,H,W,4] y) { y = Identity(x) }"
    session = adapted(
        text, opset, inputs=[{"name": "x", "layout": "NHWC", "model_layout": "NCHWc4", **NORMALISE}]
    )
    np.testing.assert_allclose(session.run(None, {"x": PIXELS})[0], in_one_block(NORMALISED, 0), atol=2e-3)


def test_several_blocks_with_variable_sizes_around_them(adapted):
    text = "g (float[N,6,H,W] x) => (float[N,6,H,W] y) { y = Identity(x) }"
    sent = np.random.default_rng(0).random((3, 2, 5, 7, 4), np.float32)
    (y,) = adapted(text, inputs={"x": {"layout": "NCHWc4", "model_layout": "NCHW"}}).run(None, {"x": sent})
    np.testing.assert_array_equal(y, np.stack([sent[:, c // 4, :, :, c % 4] for c in range(6)], 1))


def test_subgraphs_read_the_adapted_input(adapted):
    text = """g (float[N] x, bool flag) => (float[N] y) {
        y = If(flag) <then_branch = a () => (float[N] t) { t = Neg(x) },
                      else_branch = b () => (float[N] f) { f = Abs(x) }> }"""
    session = adapted(text, inputs={"x": {"datatype": "INT16", "scale": 0.5}})
    assert session.run(None, {"x": np.array([4], np.int16), "flag": np.array(True)})[0].tolist() == [-2]


@pytest.mark.parametrize("opset", OPSETS)
@pytest.mark.parametrize(("element", "dtype", "tail"), [("float", "f4", ()), ("float16", "f2", (1, 1))])
def test_top_k_leaves_other_readers_the_full_scores(adapted, opset, element, dtype, tail):
    kind = f"{element}[{','.join(map(str, ('N', 6, *tail)))}]"
    text = f"g ({kind} x) => ({kind} y, {kind} z) {{ y = Identity(x)  z = Identity(y) }}"
    x = np.random.default_rng(0).permutation(18).reshape(3, 6, *tail).astype(dtype)
    y, z, indices = adapted(text, opset, outputs={"y": {"top_k": 2}}).run(["y", "z", "y_indices"], {"x": x})
    np.testing.assert_array_equal(indices, np.argsort(-x, 1)[:, :2], strict=True)
    np.testing.assert_array_equal(y, -np.sort(-x, 1)[:, :2], strict=True)
    np.testing.assert_array_equal(z, x)


def test_top_k_of_class_probabilities(adapted):
    text = """g (float[N,3] x) => (seq(map(int64, float)) p) {
        p = ai.onnx.ml.ZipMap<classlabels_int64s = [7, 8, 9]>(x) }"""
    results = adapted(text, outputs={"p": {"top_k": 1}}).run(None, {"x": np.array([[0, 1, 0]], "f")})
    assert [each.tolist() for each in results] == [[[1]], [[1]]]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({}, "is empty"),
        ({"inputs": {"image": {}}}, "no input 'image'; it has 'x'"),
        ({"inputs": {"x": {"layout": "NHWC"}}}, "give 'model_layout'"),
        ({"inputs": {"x": {"mean": MEAN}}}, "give 'model_layout'"),
        ({"inputs": {"x": {"model_layout": "NC"}}}, "has 2 dimensions"),
        ({"inputs": {"x": {"model_layout": "NCHW", "layout": "NCHWh2"}}}, "size of H open"),
        ({"inputs": {"x": {"model_layout": "NCHW", "mean": [1, 2]}}}, "2 values, but C is 3"),
        ({"inputs": {"x": {"mean": [1, 2], "std": MEAN}}}, "have 1, 2, 3 values"),
        ({"inputs": {"x": {"deviation": [1, 0, 1]}}}, "must not be 0"),
        ({"inputs": {"x": {"scale": float("nan")}}}, "finite"),
        ({"inputs": {"x": {"datatype": "BYTES"}}}, "cannot be adapted"),
        ({"inputs": {"x": {"means": 1}}}, "unknown field `means`"),
        ({"inputs": [{"scale": 2}]}, "with a 'name'"),
        ({"outputs": {"y": {"top_k": 0}}}, ">= 1"),
        ({"outputs": {"y": {"top_k": 9}}}, "has 8 scores"),
    ],
)
def test_wrong_adaptations_say_why(adapted, body, message):
    with pytest.raises(InvalidError, match=message):
        adapted(IMAGE.replace("W", "8"), **body)
