"""Writes the copies of a model that this server's devices open."""

import copy
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from onnx import ModelProto

from opserve.runtime.core.copies import SERVED_SUFFIX, copy_for
from opserve.runtime.core.device import Device
from opserve.runtime.engines.session import Session
from opserve.runtime.graphs.fitting import overflow
from opserve.runtime.graphs.fitting.index_checks import check_indices
from opserve.runtime.graphs.fitting.locales import use_portable_locale
from opserve.runtime.graphs.fitting.lookups import LOOKUPS


def write_fitted(model: ModelProto, path: Path, devices: Sequence[Device], is_changed: bool) -> Path:
    """Writes a copy of `model` for each kind of device, and returns the file to serve.

    If no device needs a rewrite and `is_changed` is false, nothing is written and `path` is returned.
    The copies lie beside `path` and share its external data. `model` is changed in place.
    """
    kinds = {copy_for(path, device): device for device in devices}
    copies = dict(zip(kinds, [model, *(copy.deepcopy(model) for _ in range(len(kinds) - 1))], strict=True))
    for target, device in kinds.items():
        # Index checks must see the graph before any inlining, as `index_bounds` saw it.
        is_changed |= device.is_accelerator and check_indices(copies[target], path)
        is_changed |= overflow.prevent_overflow(copies[target], path, device)
        is_changed |= use_portable_locale(copies[target])
    if not is_changed:
        return path
    for target, fitted in copies.items():
        target.write_bytes(fitted.SerializeToString())
    return next(iter(copies))


def decompile_if_needed(path: Path, devices: Sequence[Device]) -> Path | None:
    """The graph of an .ort file as an ONNX model, if it names an op that may need a rewrite."""
    op_types = [*LOOKUPS] if any(device.is_accelerator for device in devices) else []
    op_types += overflow.OPS if overflow.products_saturate() else ()
    if not (op_types and re.search("|".join(op_types).encode(), path.read_bytes())):
        return None
    folder = path.with_name(path.name + SERVED_SUFFIX)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    Session(path, Device(), optimized_path=folder / "model.onnx")
    return folder / "model.onnx"
