"""Turns a JSON list of records into one JSON list for each input, without keeping an object for a value."""

import functools
import re
import threading
from collections.abc import Sequence
from typing import Any

import msgspec

from opserve.runtime.core.errors import InvalidError, TooLargeError
from opserve.runtime.core.tensors import Buffer, TensorSpec

MAX_INSTANCES = 1 << 20

_UNKNOWN_FIELD = re.compile(r"Object contains unknown field `(.*)` - at", re.DOTALL)
_LISTED_COLUMNS = 32


def too_many_instances() -> TooLargeError:
    return TooLargeError(f"a request may have at most {MAX_INSTANCES} instances")


class _Table:
    def __init__(self, specs: Sequence[TensorSpec]) -> None:
        self.specs, self.count = specs, 0
        self.columns = [bytearray() for _ in specs]

    def add(self, record: msgspec.Struct) -> None:
        for spec, field, column in zip(self.specs, record.__struct_fields__, self.columns, strict=True):
            value = getattr(record, field)
            if value is None:
                if column or not spec.optional:
                    raise InvalidError(f"instance {self.count} lacks the column '{spec.name}'")
                continue
            if self.count and not column:
                raise InvalidError(f"instance 0 lacks the column '{spec.name}', which later instances have")
            column += b"," if column else b"["
            column += value
            setattr(record, field, None)
        self.count += 1
        if self.count > MAX_INSTANCES:
            raise too_many_instances()


_reading = threading.local()


class _Record(msgspec.Struct, gc=False, forbid_unknown_fields=True):
    """A subclass has one field for each of a model's inputs."""

    def __post_init__(self) -> None:
        """Runs after each record is parsed. That also lets other threads take the interpreter lock."""
        _reading.table.add(self)


def columns_of(records: Buffer, specs: Sequence[TensorSpec]) -> list[tuple[TensorSpec, bytes]]:
    """Each input that the records give, with its values. `records` is well-formed JSON."""
    decoder = _decoder(tuple(spec.name for spec in specs))
    table = _reading.table = _Table(specs)
    try:
        decoder.decode(records)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InvalidError(f"instance {table.count} {_fault(str(error), specs)}") from None
    finally:
        del _reading.table
    columns = zip(specs, table.columns, strict=True)
    return [(spec, b"".join((column, b"]"))) for spec, column in columns if column]


@functools.lru_cache(maxsize=256)
def _decoder(names: tuple[str, ...]) -> "msgspec.json.Decoder[Any]":
    fields = {f"input_{index}": name for index, name in enumerate(names)}
    try:
        record: Any = msgspec.defstruct(
            "Record", [(field, msgspec.Raw, None) for field in fields], bases=(_Record,), rename=fields
        )
    except ValueError:
        raise InvalidError(
            "an input's name has a quote, a backslash or a control character; send tensors, not records"
        ) from None
    return msgspec.json.Decoder(list[record])


def _fault(message: str, specs: Sequence[TensorSpec]) -> str:
    if not (unknown := _UNKNOWN_FIELD.match(message)):
        return f"is not a record like the first: {message}"
    columns = ", ".join(f"'{spec.name}'" for spec in specs[:_LISTED_COLUMNS])
    cure = ". Its columns have no names, so send each instance as a list" if _is_one_matrix(specs) else ""
    return f"has the unknown column '{unknown[1][:256]}'; the model takes {columns}{cure}"


def _is_one_matrix(specs: Sequence[TensorSpec]) -> bool:
    return len(specs) == 1 and len(shape := specs[0].shape or ()) == 2 and shape[1] > 1
