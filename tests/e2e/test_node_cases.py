"""The onnx package's own operator cases, through HTTP. The slow test runs them all."""

import random
import warnings

import numpy as np
import onnx
import pytest
import tritonclient.http as triton
from onnx.backend.test.case.node import collect_testcases
from tritonclient.utils import np_to_triton_dtype

from tests import models
from tests.harness import together

RANDOM_OPS = {"Bernoulli", "RandomUniformLike", "RandomUniform", "Dropout"}


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings(action="ignore"):
        return collect_testcases(None)


def as_array(value):
    value = onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value
    if not isinstance(value, np.ndarray | np.generic) or np_to_triton_dtype(value.dtype) is None:
        return None
    return np.asarray(value, object if value.dtype.kind in "OU" else None)


def directly(case):
    """The inputs and onnxruntime's outputs, if it runs the case and the protocol can carry them."""
    inputs = {
        spec.name: as_array(value)
        for spec, value in zip(case.model.graph.input, case.data_sets[0][0], strict=False)
    }
    if any(value is None for value in inputs.values()) or not all(
        each.type.HasField("tensor_type") for each in case.model.graph.input
    ):
        return None
    try:
        outputs = models.reference(case.model, inputs)
        outputs = {
            name: np.stack(value) if isinstance(value, list) else value for name, value in outputs.items()
        }
    except Exception:
        return None
    # onnxruntime hands 8-bit floats back as bytes; the protocol has no such type.
    declared = {each.type.tensor_type.elem_type for each in case.model.graph.output}
    return (inputs, outputs) if max(declared) <= onnx.TensorProto.BFLOAT16 else None


def check(server, case):
    if (direct := directly(case)) is None:
        return False
    inputs, expected = direct
    server.upload(case.name, case.model)
    with triton.InferenceServerClient(server.address) as client:
        sent = [
            triton.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype)).set_data_from_numpy(
                array
            )
            for name, array in inputs.items()
        ]
        result = client.infer(case.name, sent)
    from_json = server.infer(case.name, inputs)
    server.delete(f"/v2/models/{case.name}")
    is_random = any(node.op_type in RANDOM_OPS for node in case.model.graph.node)
    for name, wanted in expected.items():
        in_binary = result.as_numpy(name)
        if wanted.dtype == object:
            in_binary = np.array([each.decode() for each in in_binary.flat], object).reshape(in_binary.shape)
        for got in (in_binary, from_json[name]):
            assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype), case.name
            if not is_random:
                models.assert_close(
                    {case.name: got}, {case.name: wanted}, 1e-3 if wanted.dtype == np.float16 else 1e-5
                )
    return True


@pytest.mark.parametrize(
    "count", [60, pytest.param(None, marks=[pytest.mark.slow, pytest.mark.timeout(1200)], id="all")]
)
def test_what_onnxruntime_passes_directly_passes_here(server, cases, count):
    chosen, failures = random.Random(0).sample(cases, count or len(cases)), []

    def check_some(some):
        passed = 0
        for case in some:
            try:
                passed += check(server, case)
            except Exception as error:
                failures.append(f"{case.name}: {str(error)[:300]}")
        return passed

    passed = sum(together(check_some, [chosen[::2], chosen[1::2]]))
    print(f"{passed} of {len(chosen)} cases can be served, and agree")
    assert not failures, "\n".join(failures)
    assert passed > len(chosen) / 2
