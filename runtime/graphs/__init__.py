"""Features around a model: layouts, pipelines, state, weights and quantization."""
