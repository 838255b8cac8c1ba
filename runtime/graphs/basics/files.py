"""Reads and writes model files while their external data stays on disk, so that size is no limit."""

from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import onnx
from google.protobuf.message import DecodeError
from onnx import ModelProto, TensorProto

from opserve.runtime.core.errors import InvalidError
from opserve.runtime.graphs.basics.walk import all_tensors, tensor_bytes, weight_bytes

# The engine can memory-map an external weight only if it starts on a page boundary.
_PAGE_BYTES = 4096
_CHUNK_BYTES = 1 << 24
# Larger weights go to external data, because a protobuf message cannot exceed 2 GiB.
_INLINE_BYTES = 1 << 30


def is_ort_format(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(8)[4:] == b"ORTM"


def read_model(path: Path) -> ModelProto:
    """The model without its external data."""
    if is_ort_format(path):
        raise InvalidError("an .ort file is already compiled and cannot be changed; upload the .onnx model")
    try:
        return onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError:
        raise InvalidError("the model is not an ONNX file") from None


def is_external(tensor: TensorProto) -> bool:
    return tensor.data_location == TensorProto.EXTERNAL


def external_bytes(tensor: TensorProto, model: Path) -> Iterator[bytes]:
    """The data of one of the model's external tensors, in chunks."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    path = (model.parent / location).resolve()
    folders = model.parent.resolve(), model.resolve().parent
    if not any(map(path.is_relative_to, folders)) or not path.is_file():
        raise InvalidError(f"the external data of '{tensor.name}' is not a file in the model's folder")
    left = tensor_bytes(tensor)
    with path.open("rb") as file:
        file.seek(int(entries.get("offset", 0)))
        while left:
            chunk = file.read(min(left, _CHUNK_BYTES))
            if not chunk:
                raise InvalidError(f"'{location}' ends before the data of '{tensor.name}' does")
            left -= len(chunk)
            yield chunk


class ModelWriter:
    """Writes a changed copy of the model at `source`. External data goes to one file beside `target`."""

    def __init__(self, source: Path, target: Path) -> None:
        self._source, self._target = source, target
        self._data = _data_path(target)
        # The tensors whose data is written, by id. Holding a tensor keeps Python from reusing its id.
        self._written: dict[int, TensorProto] = {}

    def set_data(self, tensor: TensorProto, data: bytes | memoryview) -> None:
        """Gives a tensor other values, as little-endian bytes."""
        if is_external(tensor):
            self._append(tensor, iter([data]))
            return
        for field in ("float_data", "int32_data", "int64_data", "double_data", "uint64_data"):
            tensor.ClearField(field)
        tensor.raw_data = bytes(data)

    def save(self, model: ModelProto) -> None:
        for tensor in all_tensors(model):
            if is_external(tensor) and id(tensor) not in self._written:
                self._append(tensor, external_bytes(tensor, self._source))
        self._target.write_bytes(model.SerializeToString())

    def _append(self, tensor: TensorProto, chunks: Iterator[bytes | memoryview]) -> None:
        with self._data.open("ab") as file:
            offset = _align(file) if tensor_bytes(tensor) >= _PAGE_BYTES else _align(file, 64)
            file.writelines(chunks)
            entries = {"location": self._data.name, "offset": offset, "length": file.tell() - offset}
        del tensor.external_data[:]
        for key, value in entries.items():
            tensor.external_data.add(key=key, value=str(value))
        self._written[id(tensor)] = tensor


def _align(file: BinaryIO, multiple: int = _PAGE_BYTES) -> int:
    file.write(bytes(-file.tell() % multiple))
    return file.tell()


def _data_path(target: Path) -> Path:
    return target.with_name(f"{target.name}.data")


def remove_model(target: Path) -> None:
    """Removes a model that `ModelWriter` wrote, and its data file, if they exist."""
    target.unlink(missing_ok=True)
    _data_path(target).unlink(missing_ok=True)


def load_external_data(model: ModelProto, path: Path) -> None:
    for tensor in filter(is_external, all_tensors(model)):
        tensor.raw_data = b"".join(external_bytes(tensor, path))
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")


def needs_external_data(model: ModelProto) -> bool:
    return weight_bytes(model) > _INLINE_BYTES


def write_loaded(model: ModelProto, target: Path) -> None:
    """Writes a model whose weights are all in memory. A large model is changed to use external data."""
    remove_model(target)
    writer = ModelWriter(target, target)
    if needs_external_data(model):
        for tensor in all_tensors(model):
            if tensor.HasField("raw_data") and tensor_bytes(tensor) >= _PAGE_BYTES:
                tensor.data_location = TensorProto.EXTERNAL
                writer.set_data(tensor, tensor.raw_data)
                tensor.ClearField("raw_data")
    writer.save(model)
