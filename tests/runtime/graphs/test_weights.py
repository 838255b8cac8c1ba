import io
import zipfile

import ml_dtypes
import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import numpy_helper
from safetensors.numpy import save_file

from opserve.runtime.core.errors import InvalidError
from opserve.runtime.graphs.variants.weights import replace_weights

MODEL = """<ir_version: 10, opset_import: ["": 17]>
g (float[N,2] x, bool flag) => (float[N,2] y) <float[2] bias = {1, 1}> {
    k = Constant<value = float[2] {2, 2}>()
    gain = Constant<value_float = 1.0>()
    wide = Cast<to = 1>(half)
    a = MatMul(x, w)  b = Add(a, bias)  c = Mul(b, k)  d = Mul(c, gain)  e = Add(d, wide)
    y = If(flag) <
        then_branch = yes () => (float[N,2] t) <float[2] inner = {3, 3}> { t = Sub(e, inner) },
        else_branch = no () => (float[N,2] f) { f = Identity(e) }>
}"""
ORIGINAL = {
    "w": np.eye(2, dtype="f"),
    "half": np.zeros(2, ml_dtypes.bfloat16),
    "bias": np.ones(2, "f"),
    "k": np.full(2, 2, "f"),
    "gain": np.array(1, "f"),
    "inner": np.full(2, 3, "f"),
}


@pytest.fixture(params=["inline", "external"])
def model(request, tmp_path):
    proto = onnx.parser.parse_model(MODEL)
    proto.graph.initializer.extend(numpy_helper.from_array(ORIGINAL[name], name) for name in ("w", "half"))
    for folder in ("old", "new"):
        (tmp_path / folder).mkdir()
    path = tmp_path / "old/model.onnx"
    onnx.save(proto, path, save_as_external_data=request.param == "external", size_threshold=0)
    return path


def replaced(model, write):
    weights, target = model.parent.parent / "upload", model.parent.parent / "new/model.onnx"
    write(weights)
    replace_weights(model, weights, target)
    return target


def npz(**arrays):
    buffer = io.BytesIO()
    np.savez_compressed(buffer, **arrays)
    return lambda path: path.write_bytes(buffer.getvalue())


@pytest.mark.parametrize("form", ["npz", "safetensors"])
@pytest.mark.parametrize("names", [["w"], ["k", "gain", "inner"], ["half", "bias"]])
def test_weights_are_reached_wherever_they_are_kept(model, form, names):
    random = np.random.default_rng(0)
    new = {name: np.array(random.normal(size=ORIGINAL[name].shape), ORIGINAL[name].dtype) for name in names}
    target = replaced(model, npz(**new) if form == "npz" else lambda path: save_file(new, path))
    for old in model.parent.iterdir():
        old.unlink()
    x, p = random.random((3, 2), "f"), ORIGINAL | new
    (y,) = ort.InferenceSession(target).run(None, {"x": x, "flag": np.array(True)})
    expected = (x @ p["w"] + p["bias"]) * p["k"] * p["gain"] + p["half"].astype("f") - p["inner"]
    np.testing.assert_allclose(y, expected, rtol=1e-5)


def test_byte_and_element_order_do_not_matter(model):
    w = np.asfortranarray(np.array([[1, 2], [3, 4]], ">f4"))
    stored = {each.name: each for each in onnx.load(replaced(model, npz(w=w))).graph.initializer}
    assert numpy_helper.to_array(stored["w"]).tolist() == [[1, 2], [3, 4]]


def claims_a_terabyte(path):
    with zipfile.ZipFile(path, "w") as archive, archive.open("w.npy", "w") as member:
        np.lib.format.write_array_header_1_0(
            member, {"descr": "<f4", "fortran_order": False, "shape": (1 << 38,)}
        )


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (npz(bais=np.ones(2, "f")), "no weight named 'bais'; the closest names are 'bias'"),
        (npz(w=np.ones(4, "f")), r"FP32 of shape \[4\], but the model's is FP32 of shape \[2, 2\]"),
        (npz(w=np.eye(2)), "is FP64"),
        (npz(w=np.eye(2).astype(object)), "pickled objects"),
        (npz(), "holds no tensors"),
        (claims_a_terabyte, "but the model's is"),
        (lambda path: save_file({"w": np.eye(2, dtype="i4")}, path), "is INT32"),
        (lambda path: path.write_bytes(b""), "not a readable"),
        (lambda path: path.write_bytes(b"PK\x03\x04 and no more"), "not a readable"),
    ],
)
def test_wrong_weights_say_why(model, write, message):
    with pytest.raises(InvalidError, match=message) as caught:
        replaced(model, write)
    assert str(model.parent.parent) not in str(caught.value)


def test_external_data_outside_the_models_folder_is_not_copied(model):
    proto = onnx.load(model)
    (model.parent.parent / "other").write_bytes(bytes(64))
    tensor = proto.graph.initializer[-1]
    onnx.external_data_helper.set_external_data(tensor, "../other")
    tensor.ClearField("raw_data")
    model.write_bytes(proto.SerializeToString())
    with pytest.raises(InvalidError, match="not a file in the model's folder"):
        replaced(model, npz(w=ORIGINAL["w"]))
