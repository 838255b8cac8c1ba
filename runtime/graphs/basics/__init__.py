"""What every job on an ONNX model needs: reading and writing its file, walking it, and adding nodes."""
