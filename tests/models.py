"""Small ONNX models, built from the textual syntax, and onnxruntime called directly as the reference."""

import os

import numpy as np
import onnx
from onnx import helper, numpy_helper

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime


def parse(graph, opset=18, **weights):
    """`graph` is as in `(float[N] x) => (float[N] y) { y = Neg(x) }`; `weights` become initializers."""
    header = f'<ir_version: 9, opset_import: ["" : {opset}, "ai.onnx.ml" : 3]>'
    model = onnx.parser.parse_model(f"{header} graph {graph}")
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(w), name) for name, w in weights.items()
    )
    return model


def reference(model, inputs):
    """`model` is a ModelProto or a path."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    session = onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])
    names = [each.name for each in session.get_outputs()]

    def run(feeds):
        return dict(zip(names, session.run(None, feeds), strict=True))

    return [run(each) for each in inputs] if isinstance(inputs, list) else run(inputs)


def assert_close(actual, expected, tolerance=1e-5):
    assert actual.keys() == expected.keys()
    for name, wanted in expected.items():
        assert actual[name].shape == wanted.shape, name
        if wanted.dtype.kind == "f":
            np.testing.assert_allclose(actual[name], wanted, rtol=tolerance, atol=tolerance, err_msg=name)
        else:
            np.testing.assert_array_equal(actual[name], wanted, name)


def floats(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def identity(element="float", shape="[N, M]"):
    return parse(f"({element}{shape} x) => ({element}{shape} y) {{ y = Identity(x) }}")


def plus(amount):
    return parse("(float[N, M] x) => (float[N, M] y) { y = Add(x, amount) }", amount=np.float32(amount))


def mlp(rows="N", width=4):
    return parse(
        f"(float[{rows}, {width}] x) => (float[{rows}, 3] y) "
        "{ h = MatMul(x, w) r = Tanh(h) y = MatMul(r, v) }",
        w=floats(width, 8, seed=1),
        v=floats(8, 3, seed=2),
    )


def conv_relu(rows="N"):
    shape = f"[{rows}, 64, 32, 32]"
    return parse(
        f"(float16{shape} x) => (float16{shape} y) {{ c = Conv<pads=[1,1,1,1]>(x, w) y = Relu(c) }}",
        w=(floats(64, 64, 3, 3) / 24).astype(np.float16),
    )


def gather():
    """Fails for an index of 10 or more."""
    table = np.arange(20, dtype=np.float32).reshape(10, 2)
    return parse("(int64[N] x) => (float[N, 2] y) { y = Gather(table, x) }", table=table)


def divide():
    """The smallest integer divided by -1 kills the process that runs it."""
    return parse("(int32[N] a, int32[N] b) => (int32[N] y) { y = Div(a, b) }")


def spin():
    """Takes time in proportion to `turns`: roughly 10,000 to the second. Answers with `turns`."""
    return parse(
        """(int64 turns) => (int64 y) {
            go = Constant<value = bool {1}>()
            y, last = Loop(turns, go, zero, w) <
                body = step (int64 i, bool on, int64 count, float[128, 128] m)
                => (bool still, int64 next, float[128, 128] n) {
                    still = Identity(on)
                    next = Add(count, one)
                    product = MatMul(m, w)
                    n = Tanh(product)
                }
            >
        }""",
        zero=np.int64(0),
        one=np.int64(1),
        w=floats(128, 128),
    )


def heavy(layers=24):
    """Mergeable, and slow enough that requests queue behind a large one."""
    nodes = [helper.make_node("MatMul", ["x", "spread"], ["h0"])]
    for layer in range(layers):
        nodes += [
            helper.make_node("MatMul", [f"h{layer}", "w"], [f"m{layer}"]),
            helper.make_node("Tanh", [f"m{layer}"], [f"h{layer + 1}"]),
        ]
    nodes.append(helper.make_node("MatMul", [f"h{layers}", "narrow"], ["y"]))
    weights = {
        "spread": floats(4, 512),
        "w": floats(512, 512, seed=1) / 23,
        "narrow": floats(512, 4, seed=2) / 23,
    }
    model = parse("(float[N, 4] x) => (float[N, 4] y) { y = Identity(x) }", **weights)
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    return model


def accumulator():
    """`y` is the sum of `x` and the state, which is also the next state."""
    return parse(
        "(float[1, 2] x, float[1, 2] before) => (float[1, 2] y, float[1, 2] after) "
        "{ after = Add(x, before) y = Identity(after) }"
    )


def sentence(length, seed, mask=None):
    """Inputs for a BERT-style encoder."""
    ids = np.random.default_rng(seed).integers(1000, 20000, (1, length))
    mask = np.ones_like(ids) if mask is None else np.int64([mask])
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
