"""The example model: a 30-256-256-2 perceptron with seeded random weights."""

import itertools
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

_WIDTHS = (30, 256, 256, 2)


def write_demo(path: Path) -> None:
    random = np.random.default_rng(0)
    nodes, weights, tensor = [], [], "features"
    for layer, (before, after) in enumerate(itertools.pairwise(_WIDTHS), 1):
        for name, shape in ((f"w{layer}", (before, after)), (f"b{layer}", (after,))):
            weights.append(
                numpy_helper.from_array(random.normal(0, before**-0.5, shape).astype(np.float32), name)
            )
        nodes.append(
            helper.make_node("Gemm", [tensor, f"w{layer}", f"b{layer}"], [f"dense{layer}"], f"dense{layer}")
        )
        op_type, tensor = (
            ("Relu", f"relu{layer}") if layer < len(_WIDTHS) - 1 else ("Softmax", "probabilities")
        )
        nodes.append(helper.make_node(op_type, [f"dense{layer}"], [tensor], tensor))
    inputs = [helper.make_tensor_value_info("features", TensorProto.FLOAT, ["rows", _WIDTHS[0]])]
    outputs = [helper.make_tensor_value_info(tensor, TensorProto.FLOAT, ["rows", _WIDTHS[-1]])]
    graph = helper.make_graph(nodes, "demo", inputs, outputs, weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9), path)
