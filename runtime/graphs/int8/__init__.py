"""The stages of static INT8 quantization; `opserve.runtime.graphs.quantize` puts them together."""
