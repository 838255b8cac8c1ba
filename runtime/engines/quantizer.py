"""onnxruntime's tools for static INT8 and for FP16. They have no error type of their own."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto
from onnxruntime.quantization import CalibrationMethod, QuantType, quant_pre_process
from onnxruntime.quantization.calibrate import TensorsData
from onnxruntime.quantization.qdq_quantizer import QDQQuantizer
from onnxruntime.quantization.quant_utils import add_infer_metadata

from opserve.runtime.core.device import Device


def fold(model: Path, target: Path, with_external_data: bool) -> None:
    """Writes a copy with batch normalisation and constant nodes folded into weights, and no functions."""
    quant_pre_process(
        model,
        target,
        skip_symbolic_shape=True,
        skip_onnx_shape=True,
        save_as_external_data=with_external_data,
        all_tensors_to_one_file=True,
    )


def to_float16(model: ModelProto, kept_nodes: list[str]) -> ModelProto:
    """The model in FP16, but for its inputs, its outputs and the nodes named. Its nodes are out of order."""
    from onnxruntime.transformers.float16 import convert_float_to_float16

    halved: ModelProto = convert_float_to_float16(model, keep_io_types=True, node_block_list=kept_nodes)
    return halved


def quantize_nodes(
    model: ModelProto,
    nodes: Sequence[NodeProto],
    bounds: Mapping[str, tuple[float, float]],
    device: Device,
    *,
    per_channel: bool,
    seven_bit_weights: bool,
) -> GraphProto:
    """The model's main graph with `nodes` in INT8. Its nodes come back in no particular order.

    `bounds` has the lowest and highest value of each tensor that these nodes read or write, and the
    graph must declare those tensors' types.
    """
    add_infer_metadata(model)
    ranges = {name: tuple(np.array(each, np.float32) for each in pair) for name, pair in bounds.items()}
    quantized: ModelProto = QDQQuantizer(
        model,
        per_channel=per_channel,
        reduce_range=seven_bit_weights,
        weight_qType=QuantType.QInt8,
        # The CPU's fast kernels take unsigned data; accelerators want it signed and centred on zero.
        activation_qType=QuantType.QInt8 if device.is_accelerator else QuantType.QUInt8,
        tensors_range=TensorsData(CalibrationMethod.MinMax, ranges),
        nodes_to_quantize=[node.name for node in nodes],
        nodes_to_exclude=[],
        op_types_to_quantize=[node.op_type for node in nodes],
        extra_options={
            "OpTypesToExcludeOutputQuantization": ["Gemm", "MatMul"],
            "ActivationSymmetric": device.is_accelerator,
            "QuantizeBias": not device.is_accelerator,
        },
    ).quantize_model()
    return quantized.graph
