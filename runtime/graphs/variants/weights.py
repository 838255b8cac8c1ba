"""A copy of a model with some of its weights replaced."""

import difflib
import io
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
import safetensors
from onnx import TensorProto

from opserve.runtime.core.errors import InvalidError
from opserve.runtime.core.tensors import DATATYPES, DTYPES, Array, Shape
from opserve.runtime.graphs.basics.files import ModelWriter, read_model
from opserve.runtime.graphs.basics.shapes import datatype_name
from opserve.runtime.graphs.basics.walk import all_weights

_NPY_HEADER_BYTES = 1 << 14
_SAFETENSORS_PREFIXES = {"F": "FP", "I": "INT", "U": "UINT"}
_UNREADABLE = (
    *(safetensors.SafetensorError, zipfile.BadZipFile, zlib.error),
    *(ValueError, EOFError, RuntimeError, TokenError),
)

# A name has several tensors where sibling subgraphs repeat it.
_Slots = dict[str, list[TensorProto]]
_Replacements = Iterator[tuple[list[TensorProto], Array]]


def replace_weights(model: Path, weights: Path, target: Path) -> None:
    """`weights` is a safetensors or npz file. Its tensors are checked, and then read, one at a time."""
    proto = read_model(model)
    slots: _Slots = {}
    for name, tensor in all_weights(proto):
        slots.setdefault(name, []).append(tensor)
    with weights.open("rb") as file:
        read = _from_npz if file.read(4) in (b"PK\x03\x04", b"PK\x05\x06") else _from_safetensors
    writer, replaced = ModelWriter(model, target), False
    try:
        for tensors, array in read(weights, slots):
            for tensor in tensors:
                writer.set_data(tensor, np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
            replaced = True
    except _UNREADABLE as error:
        reason = str(error).replace(str(weights), "the file")[:200]
        raise InvalidError(f"the weights are not a readable safetensors or npz file: {reason}") from None
    if not replaced:
        raise InvalidError("the weights file holds no tensors")
    writer.save(proto)


def _named(slots: _Slots, name: str) -> list[TensorProto]:
    if name not in slots:
        closest = difflib.get_close_matches(name[:200], slots, cutoff=0)
        hint = f"the closest names are {', '.join(map(repr, closest))}" if closest else "it has none"
        raise InvalidError(f"the model has no weight named '{name[:200]}'; {hint}")
    return slots[name]


def _matching(slots: _Slots, name: str, datatype: str, shape: Shape) -> list[TensorProto]:
    tensors = _named(slots, name)
    found = [
        each for each in tensors if (datatype_name(each.data_type), tuple(each.dims)) == (datatype, shape)
    ]
    if not found or datatype not in DTYPES:
        raise InvalidError(
            f"weight '{name}' is {datatype} of shape {list(shape)}, but the model's is "
            f"{datatype_name(tensors[0].data_type)} of shape {list(tensors[0].dims)}"
        )
    return found


def _from_safetensors(path: Path, slots: _Slots) -> _Replacements:
    opened: Any = safetensors.safe_open
    with opened(path, framework="numpy") as file:
        for name in file.keys():  # noqa: SIM118  (not a dict)
            header = file.get_slice(name)
            code = header.get_dtype()
            datatype = _SAFETENSORS_PREFIXES.get(code[0], code[0]) + code[1:]
            yield _matching(slots, name, datatype, tuple(header.get_shape())), file.get_tensor(name)


def _from_npz(path: Path, slots: _Slots) -> _Replacements:
    with zipfile.ZipFile(path) as archive:
        # Each name is read once, so that an archive cannot multiply the work by repeating a member.
        for filename, member in {member.filename: member for member in archive.infolist()}.items():
            name = filename.removesuffix(".npy")
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise InvalidError(f"weight '{name[:200]}' is compressed in a way that numpy does not write")
            # Only the header is decompressed until its shape is known to match the model's weight.
            with archive.open(member) as file:
                shape, dtype = _npy_header(io.BytesIO(file.read(_NPY_HEADER_BYTES)))
            tensors = _matching(slots, name, _npy_datatype(dtype), shape)
            with archive.open(member) as file:
                array = np.lib.format.read_array(file, allow_pickle=False)
            yield tensors, array.astype(dtype.newbyteorder("<"), copy=False)


def _npy_header(file: io.BytesIO) -> tuple[Shape, np.dtype[Any]]:
    first_version = np.lib.format.read_magic(file) == (1, 0)
    read = np.lib.format.read_array_header_1_0 if first_version else np.lib.format.read_array_header_2_0
    shape, _, dtype = read(file)
    return shape, dtype


def _npy_datatype(dtype: np.dtype[Any]) -> str:
    if dtype == np.dtype("V2"):
        return "BF16"  # numpy has no such type, and saves it as two plain bytes.
    return "pickled objects" if dtype.hasobject else DATATYPES.get(dtype.newbyteorder("="), str(dtype))
