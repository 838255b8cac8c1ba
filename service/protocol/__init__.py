"""The Open Inference Protocol and Triton's extensions, apart from any one transport."""
