"""How a Python caller's values become a model's inputs."""

from decimal import Decimal

import ml_dtypes
import numpy as np
import pytest

from opserve import InvalidError
from opserve.inputs import to_tensor
from opserve.runtime.core.tensors import DTYPES, TensorSpec


def converted(datatype, value, shape=None):
    return to_tensor(TensorSpec("x", datatype, shape), value).array()


@pytest.mark.parametrize(
    ("datatype", "value", "expected"),
    [
        ("FP32", [[1.5, 2], (3, float("inf"))], [[1.5, 2], [3, np.inf]]),
        ("FP32", [np.float64([0.1]), np.int8([2])], [[np.float32(0.1)], [2]]),
        ("FP32", np.arange(6, dtype=">f4").reshape(2, 3).T, [[0, 3], [1, 4], [2, 5]]),
        ("FP32", np.arange(4000, dtype=np.float32)[::-2], list(range(3999, 0, -2))),
        ("FP32", np.array([1.5], ml_dtypes.bfloat16), [1.5]),
        ("FP64", [2**70, Decimal("0.5")], [2.0**70, 0.5]),
        ("FP16", range(3), [0, 1, 2]),
        ("BF16", [1.5, -2], [1.5, -2]),
        ("INT64", [2**53 + 1, 1.0], [2**53 + 1, 1]),
        ("INT64", np.float32([-(2**63), 4]), [-(2**63), 4]),
        ("INT64", np.array([True, False]), [1, 0]),
        ("INT32", [[], []], [[], []]),
        ("UINT64", [2**64 - 1, 1], [2**64 - 1, 1]),
        ("UINT8", np.int64([0, 255]), [0, 255]),
        ("BOOL", [True, 0, 1.0], [True, False, True]),
        ("BYTES", [["007", "é\0"], ["", "é".encode()]], [["007", "é\0"], ["", "é"]]),
        ("BYTES", np.array(["a", "bc"]), ["a", "bc"]),
        ("BYTES", np.array([b"a", b"bc"]), ["a", "bc"]),
        ("BYTES", np.array(["a"], np.dtypes.StringDType()), ["a"]),
    ],
)
def test_values_that_fit_are_converted(datatype, value, expected):
    array = converted(datatype, value)
    assert (array.dtype, array.tolist()) == (DTYPES[datatype], expected)


@pytest.mark.parametrize(
    ("datatype", "value", "message"),
    [
        ("INT64", [1, 1.5], "cannot hold 1.5"),
        ("INT64", np.float32([1.5]), "cannot hold 1.5"),
        ("INT64", np.float64([2**63]), "cannot hold 9.2"),
        ("INT64", [2**63], "cannot hold 9223372036854775808"),
        ("INT64", [float("nan")], "cannot hold nan"),
        ("INT8", np.float16([np.inf]), "cannot hold inf"),
        ("UINT8", [300], "from 0 to 255"),
        ("UINT64", np.int8([-1]), "cannot hold -1"),
        ("BOOL", [2], "true or false"),
        ("FP16", [1, 70000], "cannot hold 70000"),
        ("FP32", np.float64([1e300]), "cannot hold 1e"),
        ("BF16", [1e300], "cannot hold 1e"),
        ("FP64", [10**400], "cannot hold 1000"),
        ("FP32", [1, "2"], "cannot hold '2'"),
        ("FP32", [1, None], "cannot hold None"),
        ("FP32", {"a": 1}, "cannot hold {"),
        ("FP32", np.complex64([1j]), "cannot hold 1j"),
        ("INT64", np.array([5], "datetime64[ns]"), "holds dates"),
        ("FP32", np.ma.masked_invalid([1, np.nan]), "masked"),
        ("FP32", [[1, 2], [3]], "ragged"),
        ("BYTES", [["a", "b"], ["c"]], "ragged"),
        ("BYTES", ["a", 1], "takes text, but holds 1"),
        ("BYTES", ["\ud800"], "UTF-8"),
    ],
)
def test_values_that_do_not_fit_are_refused(datatype, value, message):
    with pytest.raises(InvalidError, match=f"input 'x' .*{message}"):
        converted(datatype, value)


@pytest.mark.parametrize(("declared", "shape"), [((), ()), (None, ()), ((-1,), (1,)), ((-1, 1), (1, 1))])
def test_a_lone_value_fills_an_input_of_one_element(declared, shape):
    assert converted("INT32", 7, declared).shape == converted("BYTES", "seven", declared).shape == shape
