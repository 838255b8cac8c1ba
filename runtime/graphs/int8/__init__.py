"""The stages of static INT8 quantization; `runtime.graphs.quantize` puts them together."""
