"""Checks a plan against onnxruntime, by running requests alone and together."""

import contextlib

import numpy as np
import onnx
import onnx.parser
import onnxruntime
from onnxruntime.capi import onnxruntime_pybind11_state as engine

ENGINE_ERRORS = (
    engine.Fail,
    engine.InvalidArgument,
    engine.InvalidGraph,
    engine.NotImplemented,
    engine.RuntimeException,
)


def parse(signature, body, opset=18, **weights):
    """A model from ONNX's text form. Arrays become initializers, and tuples random floats of that shape."""
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["" : {opset}, "com.microsoft" : 1, "ai.onnx.ml" : 3]>'
        f"model {signature} {{ {body} }}"
    )
    rng = np.random.default_rng(0)
    for name, value in weights.items():
        array = rng.normal(size=value).astype(np.float32) if isinstance(value, tuple) else np.asarray(value)
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def runner(model):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]

    def run(feed):
        results = session.run(None, feed)
        tables = (np.array([list(row.values()) for row in r]) if isinstance(r, list) else r for r in results)
        return dict(zip(names, tables, strict=True))

    return run


def requests_for(model, plan, counts=(1, 3, 2), other=5, seed=0):
    """Random requests of these row counts, equal in the inputs that have no batch axis."""
    rng = np.random.default_rng(seed)
    requests = [{} for _ in counts]
    for value in model.graph.input:
        if value.name not in plan.input_axes:
            continue
        axis, kind = plan.input_axes[value.name], value.type.tensor_type
        dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)
        shape = [dim.dim_value if dim.dim_value > 0 else other for dim in kind.shape.dim]
        for request, count in zip(requests, counts, strict=True):
            if axis is not None:
                shape[axis] = count
            array = rng.normal(size=shape) if dtype.kind == "f" else rng.integers(1, 3, shape)
            request[value.name] = np.asarray(
                rng.choice(["a b", "b", "c a"], shape) if dtype == "O" else array, dtype
            )
            if axis is None:
                request[value.name] = requests[0][value.name]
    return requests


def _same(actual, expected):
    assert actual.shape == expected.shape
    if expected.dtype.kind == "f":
        tolerance = 1e-2 if expected.dtype == np.float16 else 1e-3
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)
    else:
        np.testing.assert_array_equal(actual, expected)


def _rows(plan, request):
    return next(request[name].shape[axis] for name, axis in plan.input_axes.items() if axis is not None)


def _merged(plan, requests):
    return {
        name: requests[0][name] if axis is None else np.concatenate([r[name] for r in requests], axis)
        for name, axis in plan.input_axes.items()
    }


def _take(tensors, axes, indices):
    return {n: t if axes.get(n) is None else np.take(t, indices, axes[n]) for n, t in tensors.items()}


def assert_merges(run, plan, requests):
    """Each request gets from a shared run what it gets alone."""
    alone = [run(request) for request in requests]
    merged = _merged(plan, requests)
    try:
        together, start = run(merged), 0
    except ENGINE_ERRORS as error:
        raise AssertionError("requests that run alone fail together") from error
    for name, axis in plan.output_axes.items():
        assert axis is None or together[name].shape[axis] == _rows(plan, merged)
    for request, expected in zip(requests, alone, strict=True):
        stop = start + _rows(plan, request)
        for name, actual in _take(together, plan.output_axes, range(start, stop)).items():
            _same(actual, expected[name])
        start = stop
    for hostile in _hostile(plan, requests[0]):
        _assert_unharmed(run, plan, requests, alone, hostile)


def _hostile(plan, request):
    """One row of the request with all of its values, and then only some, made extreme."""
    row, rng = _take(request, plan.input_axes, [0]), np.random.default_rng(0)
    for kind in range(5):
        for share in (1, 0.4):
            hostile = dict(row)
            for name, array in row.items():
                if plan.input_axes[name] is None or array.dtype.kind not in "fiu":
                    continue
                if array.dtype.kind == "f":
                    extremes = (np.nan, np.inf, -np.inf, np.finfo(array.dtype).max, np.finfo(array.dtype).min)
                else:
                    # Valid integers let the floats beside them through.
                    extremes = (array, array, array, np.iinfo(array.dtype).max, 0)
                chosen = rng.random(array.shape) < share
                hostile[name] = np.where(chosen, extremes[kind], array).astype(array.dtype)
            yield hostile


def _assert_unharmed(run, plan, requests, alone, hostile):
    """A hostile row changes no neighbour's answer, and learns nothing of its neighbours."""
    first, last = requests[0], requests[-1]
    rows, more = _rows(plan, first), _rows(plan, last)
    try:
        answers = run(_merged(plan, [hostile, first, hostile, last, hostile]))
        swapped = run(_merged(plan, [hostile, last, hostile, first, hostile]))
    except ENGINE_ERRORS:
        return
    for expected, start, count in ((alone[0], 1, rows), (alone[-1], rows + 2, more)):
        for name, actual in _take(answers, plan.output_axes, range(start, start + count)).items():
            _same(actual, expected[name])
    for name, own in _take(answers, plan.output_axes, [0, -1]).items():
        _same(_take(swapped, plan.output_axes, [0, -1])[name], own)


def assert_rows_alike(run, plan, request):
    """Under a fixed batch, a row's answer depends on neither its place nor its neighbours."""
    answers, rows = run(request), plan.fixed_rows
    for order in (np.roll(np.arange(rows), 1), np.full(rows, rows - 1)):
        expected = _take(answers, plan.output_axes, order)
        for name, actual in run(_take(request, plan.input_axes, order)).items():
            _same(actual, expected[name])
    others = [_take(request, plan.input_axes, [row]) for row in range(1, rows)]
    for hostile in _hostile(plan, request):
        with contextlib.suppress(*ENGINE_ERRORS):
            for name, actual in run(_merged(plan, [hostile, *others])).items():
                if (axis := plan.output_axes[name]) is not None:
                    _same(np.delete(actual, 0, axis), np.delete(answers[name], 0, axis))


def assert_holds(model, plan, run=None, **options):
    run = run or runner(model)
    if plan.fixed_rows:
        assert_rows_alike(run, plan, *requests_for(model, plan, [plan.fixed_rows], **options))
    else:
        assert_merges(run, plan, requests_for(model, plan, **options))


def assert_pads(run, padding, request, extra=3):
    """Added positions change nothing that is kept, whether they hold zeros or the row's own values."""
    for mode in ("constant",) if padding.trim_refusal else ("constant", "wrap"):
        _assert_pads(run, padding, request, extra, mode)


def _assert_pads(run, padding, request, extra, mode):
    length = request[padding.mask].shape[1]
    padded = dict(request)
    for name, axis in padding.input_axes.items():
        widths = [(0, extra * (index == axis)) for index in range(request[name].ndim)]
        padded[name] = np.pad(request[name], widths, "constant" if name == padding.mask else mode)
    expected = run(request)
    for name, actual in _take(run(padded), padding.output_axes, range(length)).items():
        _same(actual, expected[name])


def text_request(model, rows=3, length=6):
    """Token ids with a mask that hides the end of the first row."""
    rng = np.random.default_rng(0)
    request = {}
    for value in model.graph.input:
        dtype = onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
        array = (
            rng.integers(0, 2, (rows, length)) if "type" in value.name else rng.integers(3, 9, (rows, length))
        )
        if "mask" in value.name:
            array = np.ones((rows, length))
            array[0, length // 2 :] = 0
        request[value.name] = array.astype(dtype)
    return request
