"""Reads onnxruntime's compiled format, the .ort file."""

from pathlib import Path
from typing import Any

from onnxruntime.tools.ort_format_model.ort_flatbuffers_py.fbs.InferenceSession import InferenceSession


def recorded_indices(path: Path) -> dict[tuple[str, str], int]:
    """The node numbers in an .ort file, by op type and first output."""
    indices = {}
    pending: list[Any] = [InferenceSession.GetRootAs(path.read_bytes(), 0).Model().Graph()]
    while pending:
        graph = pending.pop()
        for node in map(graph.Nodes, range(graph.NodesLength())):
            if node.OutputsLength():
                indices[node.OpType().decode(), node.Outputs(0).decode()] = node.Index()
            attributes = map(node.Attributes, range(node.AttributesLength()))
            pending += [attribute.G() for attribute in attributes if attribute.G()]
    return indices
