"""What a user can do about a refusal, by the op of the node that it names."""

_DYNAMIC_SIZES = "if the export fixed a size, export again with that axis dynamic (in PyTorch, dynamo=True)"
_MASKED_POOLING = "pool only the positions that the mask leaves on"
_LAST_TOKEN = "to pick the last token, use the position mask.sum(1) - 1"
_FINITE = "select with where(mask, x, 0) instead of multiplying by the mask"

FOR_ROWS = {
    **dict.fromkeys(
        ("DynamicQuantizeLinear", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM"),
        "serve the FP32 model, or give it fixed scales with `opserve quantize`",
    ),
    "Reshape": _DYNAMIC_SIZES,
    "Squeeze": "name the axis to squeeze",
    "Gather": "pick within each row, as torch.gather does",
    "Resize": "resize a tensor of four axes, with the batch first",
    **dict.fromkeys(("Dropout", "BatchNormalization"), "export the model in evaluation mode"),
}
FOR_PADDING = {
    "Reshape": _DYNAMIC_SIZES,
    "ReduceMean": _MASKED_POOLING,
    "ReduceMax": _MASKED_POOLING,
    "ReduceSum": _FINITE,
    "MatMul": _FINITE,
    "Gather": _LAST_TOKEN,
    "Slice": _LAST_TOKEN,
    "Softmax": "give masked scores the lowest value of their type, and feed the model token ids, not floats",
}
