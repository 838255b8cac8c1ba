"""Rewrites the outputs that the protocol or the engine cannot carry, and finds scalar inputs and outputs."""

from onnx import ModelProto, TensorProto, helper

from opserve.runtime.graphs.basics import walk
from opserve.runtime.graphs.basics.builder import opset_of


def unzip_maps(model: ModelProto) -> dict[str, list[str]]:
    """Makes each ZipMap output the tensor that it was made from. Returns the class names by output."""
    outputs = {output.name: output for output in model.graph.output}
    read = {name for node in model.graph.node for name in walk.reads(node)}
    classes = {
        name: walk.unzip_map(node, outputs[name])
        for node in model.graph.node
        if node.op_type == "ZipMap"
        and node.output
        and (name := node.output[0]) in outputs
        and name not in read
    }
    if classes:
        opset_of(model)  # Identity needs the standard ops, which this adds if they are missing.
    _forget_types(model, set(classes))
    return classes


def widen_bfloat16(model: ModelProto) -> list[str]:
    """Casts BF16 outputs to FP32, which loses nothing, and returns their names.

    The engine's Python API cannot return BF16 tensors and strings from one run.
    """
    graph, widened = model.graph, []
    taken = walk.tensor_names(graph)
    for output in graph.output:
        if output.type.tensor_type.elem_type == TensorProto.BFLOAT16:
            narrow = f"{output.name}/bf16"
            while narrow in taken:
                narrow += "_"
            walk.rename(graph, output.name, narrow)
            for tensor in graph.initializer:
                tensor.name = narrow if tensor.name == output.name else tensor.name
            graph.node.append(helper.make_node("Cast", [narrow], [output.name], to=TensorProto.FLOAT))
            output.type.tensor_type.elem_type = TensorProto.FLOAT
            widened.append(output.name)
    _forget_types(model, set(widened))
    return widened


def _forget_types(model: ModelProto, names: set[str]) -> None:
    for stale in [each for each in model.graph.value_info if each.name in names]:
        model.graph.value_info.remove(stale)


def scalars(model: ModelProto) -> set[str]:
    """The inputs and outputs that are scalars. The engine cannot tell these from tensors of unknown rank."""
    found = set()
    for value in (*model.graph.input, *model.graph.output):
        kind = value.type.optional_type.elem_type if value.type.HasField("optional_type") else value.type
        if kind.tensor_type.HasField("shape") and not kind.tensor_type.shape.dim:
            found.add(value.name)
    return found
