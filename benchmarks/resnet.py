"""ResNet-18 as an ONNX graph, from weights under torchvision's names, so that no exporter is needed."""

from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

BATCH_NORM_EPSILON = 1e-5


def resnet18_graph(weights: dict[str, np.ndarray]) -> onnx.ModelProto:
    nodes: list[onnx.NodeProto] = []
    constants = {name: weights[name] for name in ("fc.weight", "fc.bias")}

    def add(op_type: str, name: str, *inputs: str, **attributes: Any) -> str:
        nodes.append(helper.make_node(op_type, inputs, [name], name=name, **attributes))
        return name

    def convolve(source: str, conv: str, norm: str, stride: int) -> str:
        # The batch norm is folded into the convolution, as exporters do.
        scale = weights[f"{norm}.weight"] / np.sqrt(weights[f"{norm}.running_var"] + BATCH_NORM_EPSILON)
        constants[f"{conv}.weight"] = kernel = weights[f"{conv}.weight"] * scale[:, None, None, None]
        constants[f"{conv}.bias"] = weights[f"{norm}.bias"] - weights[f"{norm}.running_mean"] * scale
        size = kernel.shape[-1]
        window = {"kernel_shape": [size] * 2, "strides": [stride] * 2, "pads": [size // 2] * 4}
        return add("Conv", conv, source, f"{conv}.weight", f"{conv}.bias", **window)

    x = add("Relu", "act1", convolve("input", "conv1", "bn1", stride=2))
    x = add("MaxPool", "maxpool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for block in (f"layer{layer}.{index}" for layer in range(1, 5) for index in range(2)):
        shrinks = f"{block}.downsample.0.weight" in weights
        y = convolve(x, f"{block}.conv1", f"{block}.bn1", stride=2 if shrinks else 1)
        y = convolve(add("Relu", f"{block}.act1", y), f"{block}.conv2", f"{block}.bn2", stride=1)
        if shrinks:
            x = convolve(x, f"{block}.downsample.0", f"{block}.downsample.1", stride=2)
        x = add("Relu", f"{block}.act2", add("Add", f"{block}.add", y, x))
    x = add("Flatten", "flatten", add("GlobalAveragePool", "pool", x))
    add("Gemm", "logits", x, "fc.weight", "fc.bias", transB=1)

    graph = helper.make_graph(
        nodes,
        "resnet18",
        [helper.make_tensor_value_info("input", TensorProto.FLOAT, ["N", 3, 224, 224])],
        [helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["N", 1000])],
        [numpy_helper.from_array(value, name) for name, value in constants.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
