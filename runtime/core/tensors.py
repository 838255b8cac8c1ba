"""Tensors as they travel (bytes in the protocol's binary form) and as models declare them."""

import math
import operator
import struct
from typing import Any

import ml_dtypes
import msgspec
import numpy as np
import numpy.typing as npt

from opserve.runtime.core.errors import InvalidError

Array = npt.NDArray[Any]
Shape = tuple[int, ...]
Buffer = bytes | bytearray | memoryview

MAX_RANK = 32

DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(np.bool_),
    "UINT8": np.dtype(np.uint8),
    "UINT16": np.dtype(np.uint16),
    "UINT32": np.dtype(np.uint32),
    "UINT64": np.dtype(np.uint64),
    "INT8": np.dtype(np.int8),
    "INT16": np.dtype(np.int16),
    "INT32": np.dtype(np.int32),
    "INT64": np.dtype(np.int64),
    "FP16": np.dtype(np.float16),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "FP32": np.dtype(np.float32),
    "FP64": np.dtype(np.float64),
    "BYTES": np.dtype(object),
}
DATATYPES = {dtype: name for name, dtype in DTYPES.items()}
FLOATS = frozenset({"FP16", "BF16", "FP32", "FP64"})

_LENGTH = struct.Struct("<I")
# For an array smaller than this, copying the bytes costs less than making a view.
_COPIED_BYTES = 4096


class Tensor(msgspec.Struct, array_like=True, gc=False):
    """A tensor in binary form. `data` is row-major; for BYTES, each string follows its 4-byte length."""

    name: str
    datatype: str
    shape: Shape
    data: Any

    @classmethod
    def of(cls, name: str, array: Array) -> "Tensor":
        """Wraps `array`. The data may be a view of it, or a copy."""
        if array.dtype.kind in "OU":
            return cls(name, "BYTES", array.shape, pack_strings([text.encode() for text in array.flat]))
        data = array.tobytes() if array.nbytes < _COPIED_BYTES else array.ravel().view(np.uint8).data
        return cls(name, DATATYPES[array.dtype], array.shape, data)

    def array(self) -> Array:
        """A view of the data. Strings become `str` objects, the only form that onnxruntime reads right."""
        if self.datatype != "BYTES":
            return np.ndarray(self.shape, DTYPES[self.datatype], self.data)
        try:
            texts = [element.decode() for element in self.strings()]
        except UnicodeDecodeError as error:
            raise InvalidError(
                f"tensor '{self.name}' holds bytes that are not UTF-8; ONNX strings are UTF-8 text"
            ) from error
        return np.array(texts, dtype=object).reshape(self.shape)

    def strings(self) -> list[bytes]:
        data, count = bytes(self.data), math.prod(self.shape)
        elements: list[bytes] = []
        end, size, read_length = 0, len(data), _LENGTH.unpack_from
        while end + 4 <= size and len(elements) < count:
            start = end + 4
            end = start + read_length(data, end)[0]
            elements.append(data[start:end])
        if end != size or len(elements) != count:
            raise InvalidError(
                f"tensor '{self.name}' of shape {list(self.shape)} needs {count} strings, each after its "
                f"4-byte length; its {size} bytes do not divide that way"
            )
        return elements


class StoredTensor(Tensor):
    """A tensor that owns its bytes, so it can outlive a request and be written as JSON."""

    data: bytes

    @classmethod
    def copy(cls, tensor: Tensor) -> "StoredTensor":
        return cls(tensor.name, tensor.datatype, tensor.shape, bytes(tensor.data))


# A tensor's name, datatype and shape, for the keys of caches.
form_of = operator.attrgetter("name", "datatype", "shape")


def pack_strings(elements: list[bytes]) -> bytes:
    write_length = _LENGTH.pack
    return b"".join([write_length(len(element)) + element for element in elements])


def checked_count(name: str, datatype: str, shape: Shape) -> int:
    """Checks a client's datatype and shape, and returns the number of elements."""
    if datatype not in DTYPES:
        raise InvalidError(
            f"input '{name}' has the unknown datatype '{datatype}'; expected one of {', '.join(DTYPES)}"
        )
    if len(shape) > MAX_RANK:
        raise InvalidError(f"input '{name}' has {len(shape)} dimensions; the limit is {MAX_RANK}")
    if any(size < 0 for size in shape):
        raise InvalidError(f"input '{name}' has shape {list(shape)}; give its real sizes, none negative")
    # An empty tensor needs no data, so nothing else would bound its other sizes.
    if math.prod(size or 1 for size in shape) > (1 << 26 if 0 in shape else 1 << 40):
        raise InvalidError(f"input '{name}' has shape {list(shape)}, which is too large for any request")
    return math.prod(shape)


def from_binary(name: str, datatype: str, shape: Shape, data: Any) -> Tensor:
    """A client's tensor in binary form, checked against what it declares."""
    count = checked_count(name, datatype, shape)
    tensor = Tensor(name, datatype, shape, data)
    if datatype == "BYTES":
        return tensor  # The worker checks the strings as it reads them, which saves a pass here.
    expected = count * DTYPES[datatype].itemsize
    if len(data) != expected:
        raise InvalidError(
            f"input '{name}' has {len(data)} bytes, but {datatype} of shape {list(shape)} needs {expected}"
        )
    if datatype == "BOOL" and count and np.frombuffer(data, np.uint8).max() > 1:
        raise InvalidError(f"input '{name}' is BOOL, but holds a byte that is neither 0 nor 1")
    return tensor


class TensorSpec(msgspec.Struct, frozen=True, omit_defaults=True):
    """An input or output as clients see it. -1 is a variable size; a `shape` of None is unknown rank."""

    name: str
    datatype: str
    shape: Shape | None
    optional: bool = False
    # Set where a config reshapes the tensor: the shape that the model sees, batch axis included.
    model_shape: Shape | None = None
    layout: str | None = None
    labels: tuple[str, ...] = ()
    # Set on a top-k output that `adapt` added: the name of the output that holds the class indices.
    indices: str | None = None
    # Set where `adapt` narrows an input: the datatypes that its values are converted to, in order.
    narrowed_to: tuple[str, ...] = ()
    # A hidden tensor is left out of the metadata, and out of replies unless it is asked for by name.
    hidden: bool = False

    def accepts(self, shape: Shape) -> bool:
        if self.shape is None:
            return True
        return len(shape) == len(self.shape) and all(
            wanted in (-1, size) for wanted, size in zip(self.shape, shape, strict=True)
        )


def has_batch_axis(spec: TensorSpec) -> bool:
    """Whether the first size is variable, which is all that the protocol asks of a batch axis."""
    return spec.shape is not None and spec.shape[:1] == (-1,)


def is_fixed(shape: Shape | None) -> bool:
    return shape is not None and -1 not in shape


def shapes_agree(one: Shape | None, other: Shape | None) -> bool:
    """Whether some tensor could fit both declarations."""
    if one is None or other is None:
        return True
    return len(one) == len(other) and all(a == b or -1 in (a, b) for a, b in zip(one, other, strict=True))


def carry_sizes(shape: Shape, source: Shape, target: Shape) -> Shape:
    """Fills the variable sizes of `target`, in order, with the sizes that `shape` gives those of `source`."""
    sizes = (size for size, declared in zip(shape, source, strict=True) if declared == -1)
    return tuple(next(sizes) if declared == -1 else declared for declared in target)
