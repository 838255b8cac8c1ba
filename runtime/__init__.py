"""Runs ONNX models on a pool of devices. Knows nothing of HTTP, gRPC or Prometheus."""
