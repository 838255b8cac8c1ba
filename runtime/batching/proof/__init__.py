"""A static proof that a model's rows cannot influence each other."""

import onnx

from runtime.batching.rows import RowPlan

_UNARY = {"Identity", "Relu", "Sigmoid", "Tanh", "Neg", "Abs", "Cast", "Log", "Exp", "Constant"}
_WITH_WEIGHTS = {"Conv", "Gemm", "MaxPool", "GlobalAveragePool"}


def prove(model: onnx.ModelProto) -> RowPlan:
    """Decide from the graph alone whether requests may share a run."""
    graph = model.graph
    weights = {tensor.name for tensor in graph.initializer}
    inputs = [value for value in graph.input if value.name not in weights]
    shapes = [value.type.tensor_type.shape.dim for value in inputs]
    if not shapes or not all(shape and shape[0].dim_value <= 0 for shape in shapes):
        return RowPlan(False, "an input has no dynamic first axis")
    input_axes: dict[str, int | None] = {value.name: 0 for value in inputs}
    output_axes: dict[str, int | None] = {value.name: 0 for value in graph.output}
    for node in graph.node:
        weighted = node.op_type in _WITH_WEIGHTS and set(node.input[1:]) <= weights
        if node.op_type not in _UNARY and not weighted:
            return RowPlan(False, f"node '{node.name}' ({node.op_type}) is unknown", input_axes, output_axes)
    return RowPlan(True, "every node keeps rows apart", input_axes, output_axes)
