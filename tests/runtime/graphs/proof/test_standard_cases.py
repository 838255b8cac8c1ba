"""The single-op examples that ship with onnx, each tried with every axis as the batch axis."""

import warnings

import numpy as np
import onnx
import pytest

from opserve.runtime.graphs.proof import prove
from opserve.runtime.graphs.proof.facts import TensorFact, plain
from opserve.runtime.graphs.proof.interpreter import Interpreter
from opserve.runtime.graphs.proof.step import Goal
from tests.runtime.graphs.proof.oracle import ENGINE_ERRORS, assert_merges, runner

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        collected = collect_testcases()
    usable = []
    for case in collected:
        inputs, outputs = case.data_sets[0]
        if all(
            isinstance(a, np.ndarray | np.generic) and a.dtype.kind in "biufO" for a in (*inputs, *outputs)
        ):
            feed = {
                value.name: np.asarray(a) for value, a in zip(case.model.graph.input, inputs, strict=True)
            }
            usable.append((case.name, case.model, feed))
    return usable


def _variant(model, feed, dynamic, axis=None):
    """The model with only the `dynamic` inputs left as inputs, and no declared output shapes."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    graph = copy.graph
    copy.ir_version = max(4, min(copy.ir_version, 10))
    del graph.value_info[:]
    for value in list(graph.input):
        if value.name not in dynamic:
            graph.input.remove(value)
            graph.initializer.append(onnx.numpy_helper.from_array(feed[value.name], value.name))
        elif axis is not None:
            shape = ["batch" if at == axis else size for at, size in enumerate(feed[value.name].shape)]
            value.type.CopyFrom(onnx.helper.make_tensor_type_proto(value.type.tensor_type.elem_type, shape))
    for value in graph.output:
        value.type.tensor_type.ClearField("shape")
    return copy


def test_computed_sizes_are_those_of_a_run(cases):
    wrong, compared = [], 0
    for name, model, feed in cases:
        dynamic = {key: array for key, array in list(feed.items())[:1] if array.dtype.kind == "f"}
        variant = _variant(model, feed, dynamic)
        try:
            results = runner(variant)(dynamic)
        except ENGINE_ERRORS:
            continue
        inputs = {key: TensorFact(plain(*array.shape)) for key, array in dynamic.items()}
        for key, tensor in Interpreter(variant).walk(Goal(None), inputs).items():
            if tensor.axes is not None:
                compared += 1
                actual = results[key]
                sizes = [a.size if isinstance(a.size, int) else n for a, n in zip(tensor.axes, actual.shape)]  # noqa: B905
                if len(tensor.axes) != actual.ndim or tuple(sizes) != actual.shape:
                    wrong.append((name, key, sizes, actual.shape))
                elif tensor.numbers is not None and not np.allclose(
                    tensor.numbers, actual, 1e-3, equal_nan=True
                ):
                    wrong.append((name, key, "values"))
    assert not wrong
    assert compared > 1000


def _layouts(feed):
    """Each axis of the first input, alone and together with the inputs that share its size."""
    for name, first in list(feed.items())[:1]:
        for axis, size in enumerate(first.shape):
            alike = [key for key, array in feed.items() if array.shape[axis : axis + 1] == (size,)]
            for names in {(name,), tuple(alike)} if size else ():
                yield names, axis


def test_what_is_proved_independent_is(cases):
    wrong, proved = [], 0
    rng = np.random.default_rng(0)
    for name, model, feed in cases:
        for names, axis in () if "expanded" in name else _layouts(feed):
            variant = _variant(model, feed, names, axis)
            plan = prove(variant)
            if not plan.independent or plan.fixed_rows:
                continue
            whole = {key: feed[key] for key in names}
            other = {k: rng.permuted(a.ravel()).reshape(a.shape) for k, a in whole.items()}
            other = {
                k: a if plan.input_axes[k] is None else other[k].take([0], axis) for k, a in whole.items()
            }
            try:
                run = runner(variant)
                run(whole), run(other)
            except ENGINE_ERRORS:
                continue
            proved += 1
            try:
                assert_merges(run, plan, [other, whole, other])
            except AssertionError:
                wrong.append((name, names, axis))
    assert not wrong
    assert proved > 1000
