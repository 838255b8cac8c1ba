"""The stages of static INT8 quantization; `opserve.runtime.graphs.variants.quantize` puts them together."""
