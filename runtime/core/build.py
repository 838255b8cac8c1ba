"""A build is one way to run a version. A version has one on each device, and may change it while serving."""

from typing import Literal

import msgspec


class Build(msgspec.Struct, frozen=True):
    """A file, an engine and its options. Two builds are the same if all their fields are equal.

    Every build of a version takes and gives the same tensors. Its file is never overwritten.
    """

    # The server's private copy of the model.
    path: str
    # The size of the weights, which counts against a worker's memory budget.
    size_bytes: int = 0
    # "tensorrt" is onnxruntime with its TensorRT provider, on a CUDA device.
    engine: Literal["onnxruntime", "tensorrt", "openvino"] = "onnxruntime"
    # For onnxruntime these are session configuration entries, and for OpenVINO properties of its CPU device.
    options: dict[str, str] = {}
    # Outputs that the file computes as FP32 and clients receive as BF16.
    bfloat16_outputs: tuple[str, ...] = ()
    # For each input that indexes tables: the number of rows in the smallest of them.
    index_bounds: dict[str, int] = {}
    # The longest sequence that the position table has room for. It is only used to explain a failure.
    max_length: int | None = None
    # Whether the file takes any number of rows, although the version's export has a fixed batch.
    any_batch: bool = False
    # Whether an NVIDIA card may compute in TF32 (TensorRT: FP16), whatever the device's own setting is.
    reduced_precision: bool = False
