"""`adapt` against its documented formula, computed in exact fractions."""

from fractions import Fraction

import numpy as np
import onnx
import pytest

from opserve.runtime.core.errors import InvalidError
from opserve.runtime.core.variants import parse_adaptation
from opserve.runtime.graphs.variants.adapt import adapt, top_k_outputs
from tests.models import parse, reference

ELEMENTS = {"f2": "float16", "f4": "float", "f8": "double"}
NANOSECONDS = 1_700_000_000_123_456_789


def adapted(folder, element, opset, **body):
    graph = f"({element}[N, C] x) => ({element}[N, C] y) {{ y = Identity(x) }}"
    onnx.save(parse(graph, opset), folder / "old.onnx")
    adapt(folder / "old.onnx", parse_adaptation(body), folder / "new.onnx")
    return onnx.load(folder / "new.onnx")


def datatype_of(array):
    return array.dtype.name.upper().replace("FLOAT", "FP")


@pytest.mark.parametrize("opset", [7, 18])
@pytest.mark.parametrize("model_dtype", ELEMENTS)
@pytest.mark.parametrize(
    ("sent", "scale", "mean", "deviation"),
    [
        (np.bool_([True, False]), 3, 0.5, 0.5),
        (np.arange(256, dtype=np.uint8), 1 / 255, 0.485, 0.229),
        (np.int8([-128, 127]), -1, -127.001, 0.01),
        (np.uint16([65535, 65534]), 0.1, 6553.47, 0.01),
        (np.int16([-32768, -32767]), 1, -32767.3, 0.1),
        (np.int32([2**31 - 1, 2**31 - 4]), 1, 2**31 - 2.5, 2),
        (np.uint32([2**32 - 1, 2**32 - 7]), 1e-3, 4294967.29, 1e-3),
        (np.int64([NANOSECONDS + 1, NANOSECONDS - 30]), 1, NANOSECONDS, 10),
        (np.int64([-NANOSECONDS + 1, -NANOSECONDS - 30]), 1e-9, -1.7e9, 0.5),
        (np.int64([-(2**63), 2**63 - 1]), 1, 2**62, 2**60),
        (np.uint64([2**64 - 1, 2**64 - 9]), 1, 2**64 - 4, 2),
        (np.float16([2048, 2050]), 1, 2049.1, 0.3),
        (np.float32([48.858372, 48.85838]), 1, 48.85837, 1e-6),
        (np.float32([1e-30, 3e-30]), 1e20, 0, 1e-10),
        (np.float32([3e38, -3e38]), 1, -3e38, 1e38),
        (np.float32([1e-42, 0]), 1, 0, 1e-42),
        (np.float64([1e12 + 0.25, 1e12 - 0.5]), 1, 1e12, 0.1),
        (np.float64([1e300, -1e300]), 1e-300, 0.25, 1),
        (np.float32([5, -5]), 0, 3, 2),
    ],
)
def test_normalizing_rounds_only_to_the_models_datatype(
    tmp_path, opset, model_dtype, sent, scale, mean, deviation
):
    steps = {"datatype": datatype_of(sent), "scale": scale, "mean": mean, "deviation": deviation}
    model = adapted(tmp_path, ELEMENTS[model_dtype], opset, inputs={"x": steps})
    exact = [(Fraction(x) * Fraction(scale) - Fraction(mean)) / Fraction(deviation) for x in sent.tolist()]
    got = reference(model, {"x": sent[None]})["y"][0]
    limits = np.finfo(model_dtype)
    np.testing.assert_allclose(
        got.astype(float), list(map(float, exact)), 3 * limits.eps, limits.smallest_subnormal
    )


def test_each_channel_has_its_own_numbers(tmp_path):
    steps = {"model_layout": "NC", "datatype": "INT64", "scale": [1, 0, 2], "mean": [NANOSECONDS, 4, 0]}
    model = adapted(tmp_path, "float", 18, inputs={"x": steps})
    assert reference(model, {"x": np.int64([[NANOSECONDS + 3, 9, 5]])})["y"].tolist() == [[3, -4, 10]]


def test_images_need_no_fp64_which_some_accelerators_lack(tmp_path):
    model = adapted(tmp_path, "float", 18, inputs={"x": {"datatype": "UINT8", "scale": 1 / 255, "mean": 0.4}})
    assert [node.attribute[0].i for node in model.graph.node if node.op_type == "Cast"] == [
        onnx.TensorProto.FLOAT
    ]


@pytest.mark.parametrize("opset", [9, 10, 18])
@pytest.mark.parametrize(
    ("element", "scores"),
    [
        ("double", np.float64([1, 1 + 1e-12, 1 - 1e-12])),
        ("uint8", np.uint8([254, 255, 0])),
        ("int32", np.int32([2**31 - 2, 2**31 - 1, 2**31 - 3])),
        ("uint32", np.uint32([2**32 - 2, 2**32 - 1, 0])),
        ("int64", np.int64([2**63 - 2, 2**63 - 1, -5])),
        ("uint64", np.uint64([2**64 - 2, 2**64 - 1, 5])),
    ],
)
def test_top_k_keeps_scores_exact(tmp_path, opset, element, scores):
    if "64" in element and opset < 11:
        with pytest.raises(InvalidError, match="needs opset 11"):
            adapted(tmp_path, element, opset, outputs={"y": {"top_k": 2}})
        return
    model = adapted(tmp_path, element, opset, outputs={"y": {"top_k": 2}})
    got = reference(model, {"x": scores[None]})
    assert (got["y"].tolist(), got["y_indices"].tolist()) == ([scores[[1, 0]].tolist()], [[1, 0]])
    assert top_k_outputs(model.graph) == {"y": "y_indices"}


@pytest.mark.parametrize(
    ("steps", "message"),
    [({"mean": 10**400}, "beyond 64 bits"), ({"scale": 1e300, "std": 1e-300}, "overflow")],
)
def test_numbers_that_cannot_be_held_are_refused(tmp_path, steps, message):
    with pytest.raises(InvalidError, match=message):
        adapted(tmp_path, "float", 18, inputs={"x": steps})
