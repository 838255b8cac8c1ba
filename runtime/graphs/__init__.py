"""Reads, inspects and rewrites ONNX files. Runs in sandboxes only."""
