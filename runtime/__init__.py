"""Runs ONNX models on a pool of devices. Knows nothing of HTTP, gRPC or Prometheus."""

import os

# onnxruntime reads this once, at import. Child processes inherit it.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# numpy only moves data here; its BLAS threads would count against the CPU quota for nothing.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
