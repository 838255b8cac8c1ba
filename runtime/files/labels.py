"""Reads and writes the names of a model's classes, which are kept in files beside the model."""

from collections.abc import Sequence
from pathlib import Path

import msgspec

from opserve.runtime.core.bundle import LABELS, OUTPUT_LABELS
from opserve.runtime.core.errors import InvalidError
from opserve.runtime.core.tensors import TensorSpec


def read_labels(path: Path) -> tuple[str, ...]:
    try:
        return tuple(path.read_text("utf-8-sig").removesuffix("\n").split("\n"))
    except UnicodeDecodeError as error:
        raise InvalidError(f"the label file '{path.name}' is not UTF-8 text: {error}") from None


def labelled(outputs: Sequence[TensorSpec], root: Path) -> tuple[TensorSpec, ...]:
    """Returns the outputs with the labels that the bundle in `root` has for them."""
    by_output: dict[str, tuple[str, ...]] = {}
    if (root / OUTPUT_LABELS).is_file():
        try:
            by_output = msgspec.json.decode(
                (root / OUTPUT_LABELS).read_bytes(), type=dict[str, tuple[str, ...]]
            )
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise InvalidError(f"the archive's {OUTPUT_LABELS} is not valid: {error}") from None
    if (root / LABELS).is_file():
        labels = read_labels(root / LABELS)
        own = [spec for spec in outputs if not spec.hidden]
        by_output |= {spec.name: labels for spec in own if len(own) == 1 or _fits(spec, len(labels))}
    return tuple(
        msgspec.structs.replace(each, labels=by_output.get(each.name, each.labels)) for each in outputs
    )


def write_labels(outputs: Sequence[TensorSpec], root: Path) -> None:
    """Saves the outputs' labels for a variant, whose shapes may no longer show where they belong."""
    if by_output := {spec.name: spec.labels for spec in outputs if spec.labels}:
        (root / OUTPUT_LABELS).write_bytes(msgspec.json.encode(by_output))


def _fits(spec: TensorSpec, classes: int) -> bool:
    # Some classifiers end in [N, classes, 1, 1].
    sizes = [size for size in spec.shape or () if size != 1 or classes == 1]
    return spec.indices is not None or sizes[-1:] == [classes]
