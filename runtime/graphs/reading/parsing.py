"""Parses a model file that nobody has checked yet, and names the cause if it is damaged or incomplete."""

from collections.abc import Iterator
from pathlib import Path

from onnx import ModelProto

from opserve.runtime.core.bundle import inside
from opserve.runtime.core.errors import InvalidError
from opserve.runtime.graphs.basics.files import is_external, read_model
from opserve.runtime.graphs.basics.walk import all_nodes, all_tensors, tensor_bytes
from opserve.runtime.graphs.reading import formats


def parse(model: Path) -> ModelProto:
    """The model without its external data, or an error that says what the file is instead."""
    try:
        proto = read_model(model)
    except InvalidError:
        raise formats.not_a_model(model) from None
    if not (proto.ir_version and proto.HasField("graph") and proto.opset_import):
        raise formats.not_a_model(model)
    for text in _needed_texts(proto):
        if isinstance(text, bytes):
            raise InvalidError(f"the model is damaged: its name or property {text[:64]!r} is not UTF-8")
    return proto


def _needed_texts(proto: ModelProto) -> Iterator[str | bytes]:
    """The ops' names, and what clients see in metadata. Protobuf returns bytes for what is not UTF-8."""
    for node in all_nodes(proto):
        yield from (node.op_type, node.domain)
    for value in (*proto.graph.input, *proto.graph.output):
        yield value.name
        yield from (size.dim_param for size in value.type.tensor_type.shape.dim)
    for entry in proto.metadata_props:
        yield from (entry.key, entry.value)


def external_sizes(proto: ModelProto) -> dict[str, int]:
    """The bytes that each external data file must have."""
    sizes: dict[str, int] = {}
    for tensor in filter(is_external, all_tensors(proto)):
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location, offset = entries.get("location", ""), entries.get("offset", "0")
        try:
            if not isinstance(location, str) or int(offset) < 0:
                raise ValueError
            sizes[location] = max(sizes.get(location, 0), int(offset) + tensor_bytes(tensor))
        except (ValueError, KeyError, OverflowError):
            raise InvalidError(
                f"the external tensor '{tensor.name}' has no valid location, offset or datatype"
            ) from None
    return sizes


def check_external_data(proto: ModelProto, folder: Path) -> int:
    """Refuses data files that are missing or cut off. Returns how many bytes the model reads from them."""
    sizes = external_sizes(proto)
    for location, needed in sizes.items():
        path = inside(folder, location, "the external data file")
        if not path.is_file():
            raise InvalidError(
                f"the model keeps its weights in the external data file '{location}', which is missing; "
                "upload with 'opserve push MODEL.onnx', which sends both, or put both in a folder, zip or tar"
            )
        if (size := path.stat().st_size) < needed:
            raise InvalidError(f"the external data file '{location}' is cut off: {size} of {needed} bytes")
    return sum(sizes.values())
