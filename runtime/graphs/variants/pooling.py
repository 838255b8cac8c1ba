"""Compiles pooling into a text encoder's graph, as further outputs.

Every pooling is added, with and without normalizing, so a change of settings only changes which output a
call asks for. Together they add about 3% to MiniLM's shortest runs, and under 1% to a batch.
"""

import numpy as np
from onnx import ModelProto, TensorProto, ValueInfoProto, helper

from opserve.runtime.core.tasks import POOLED, TEXT_INPUTS, Pooling, pooled_output
from opserve.runtime.core.tensors import FLOATS, shapes_agree
from opserve.runtime.graphs.basics.builder import Builder, opset_of
from opserve.runtime.graphs.basics.shapes import datatype_name, declared
from opserve.runtime.graphs.basics.walk import tensor_names

# CumSum arrived with this opset.
_OLDEST_OPSET = 11


def add_pooling(model: ModelProto) -> bool:
    """Returns whether the model is a text encoder, and so has been changed."""
    graph = model.graph
    weights = {tensor.name for tensor in graph.initializer}
    inputs = {value.name: value for value in graph.input if value.name not in weights}
    if not ("input_ids" in inputs and inputs.keys() <= set(TEXT_INPUTS)) or opset_of(model) < _OLDEST_OPSET:
        return False
    if any(name.startswith(POOLED) for name in tensor_names(graph)):
        return False
    builder = Builder(model, "pooling")
    floats = [value for value in graph.output if datatype_name(declared(value).data_type) in FLOATS]
    vectors: dict[Pooling | None, str]
    if source := next((value for value in floats if value.name == "sentence_embedding"), None):
        vectors = {None: _as_fp32(builder, source.name)}
    elif source := _token_vectors(floats, inputs.get("attention_mask")):
        vectors = _pooled(builder, _as_fp32(builder, source.name))
    else:
        return False
    width = (declared(source).shape or (-1,))[-1]
    for pooling, vector in vectors.items():
        names = [pooled_output(pooling, normalize) for normalize in (False, True)]
        norm = builder.add_with_lists("ReduceL2", vector, 18, axes=[1])
        builder.add("Identity", vector, outputs=names[:1])
        builder.add("Div", vector, builder.add("Max", norm, _number(builder, 1e-12)), outputs=names[1:])
        shape = [None, width if width > 0 else None]
        graph.output.extend(helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name in names)
    builder.append_to(graph)
    return True


def _token_vectors(outputs: list[ValueInfoProto], mask: ValueInfoProto | None) -> ValueInfoProto | None:
    """Finds the output that has a vector for each position of the mask."""
    if mask is None or not shapes_agree(declared(mask).shape, (-1, -1)):
        return None
    found = [value for value in outputs if shapes_agree(declared(value).shape, (-1, -1, -1))]
    named = [value for value in found if value.name in ("last_hidden_state", "token_embeddings")]
    # PyTorch makes names up unless it is given some, but it still declares which lengths are equal.
    length = mask.type.tensor_type.shape.dim[1:2]
    unnamed = [
        value
        for value in found
        if length and value.type.tensor_type.shape.dim[1:2] == length and "logits" not in value.name
    ]
    return named[0] if named else unnamed[0] if len(unnamed) == 1 else None


def _pooled(builder: Builder, states: str) -> dict[Pooling | None, str]:
    """Each formula is one that the proof of padding can follow."""
    mask = _as_fp32(builder, "attention_mask")

    def weighted_sum(weights: str) -> str:
        product = builder.add("MatMul", builder.add_with_lists("Unsqueeze", weights, 13, axes=[1]), states)
        return builder.add_with_lists("Squeeze", product, 13, axes=[1])

    # Positions are counted as integers, because a build in BF16 could not count past 256.
    ones = builder.add("Cast", "attention_mask", to=TensorProto.INT64)
    so_far = builder.add("CumSum", ones, builder.constant(np.array(1, np.int64)))
    total = builder.add_with_lists("ReduceSum", ones, 13, axes=[1])
    is_complete = _as_fp32(builder, builder.add("Equal", so_far, total))
    count = builder.add("Max", _as_fp32(builder, total), _number(builder, 1))
    # This adds nothing to a real position, and sinks a masked one below all of those.
    bias = builder.add("Mul", builder.add("Sub", mask, _number(builder, 1)), _number(builder, 1e30))
    biased = builder.add("Add", states, builder.add_with_lists("Unsqueeze", bias, 13, axes=[2]))
    largest = builder.add_with_lists("ReduceMax", biased, 18, axes=[1])
    return {
        "mean": builder.add("Div", weighted_sum(mask), count),
        "cls": builder.add("Gather", states, builder.constant(np.array(0, np.int64)), axis=1),
        "last": weighted_sum(builder.add("Mul", mask, is_complete)),
        "max": builder.add_with_lists("Squeeze", largest, 13, axes=[1]),
    }


def _as_fp32(builder: Builder, tensor: str) -> str:
    return builder.add("Cast", tensor, to=TensorProto.FLOAT)


def _number(builder: Builder, value: float) -> str:
    return builder.constant(np.array(value, np.float32))
