"""The environment variables that each of our processes needs before it imports numpy or onnxruntime."""

from collections.abc import MutableMapping


def set_library_defaults(environment: MutableMapping[str, str]) -> None:
    environment["ORT_DISABLE_TELEMETRY"] = "1"
    # numpy only moves data here; its BLAS threads would count against the CPU quota for nothing.
    environment.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Importing onnxruntime-extensions selects protobuf's pure-Python parser for child processes. That parser
    # is far slower, and treats damaged text and enums differently.
    environment.pop("PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION", None)
