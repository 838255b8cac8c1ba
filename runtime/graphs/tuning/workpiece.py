"""A build in the making: the original, with the steps of a recipe applied to it in memory."""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

from msgspec.structs import replace
from onnx import ModelProto

from opserve.runtime.core.candidates import Subject
from opserve.runtime.core.copies import file_for
from opserve.runtime.graphs.basics.files import is_ort_format, load_external_data, read_model, write_loaded
from opserve.runtime.graphs.basics.walk import all_nodes, weight_bytes
from opserve.runtime.graphs.fitting.overflow import prevent_overflow


class Workpiece:
    """Starts from the original's file as it was fitted to the device, so it keeps those rewrites."""

    def __init__(self, subject: Subject) -> None:
        self.subject, self.device, self.build = subject, subject.device, subject.original
        self.source = file_for(Path(subject.original.path), subject.device)
        self._model: ModelProto | None = None
        self._is_edited = False

    @property
    def model(self) -> ModelProto:
        """The model, for reading. An .ort file cannot be read, and shows as an empty model."""
        if self._model is None:
            self._model = ModelProto() if is_ort_format(self.source) else read_model(self.source)
        return self._model

    @property
    def op_types(self) -> set[str]:
        return {node.op_type for node in all_nodes(self.model)}

    def edit(self) -> ModelProto:
        """The model, for changing in place, with all its weights in memory."""
        load_external_data(self.model, self.source)
        self._is_edited = True
        return self.model

    def rewrite(self, change: Callable[[ModelProto], ModelProto]) -> ModelProto:
        """Replaces the model by what `change` makes of it."""
        self._model = change(self.edit())
        return self._model

    def change_build(self, **fields: Any) -> None:
        self.build = replace(self.build, **fields)

    def disable_optimizer(self, name: str) -> None:
        """Turns off one of onnxruntime's graph optimizers."""
        key, options = "optimization.disable_specified_optimizers", self.build.options
        self.change_build(options=options | {key: ";".join(filter(None, (options.get(key), name)))})

    def copy(self) -> "Workpiece":
        other = copy.copy(self)
        other._model = copy.deepcopy(self._model)
        return other

    def finish(self, folder: Path) -> None:
        """Writes the model into `folder` if it was changed, so that `build` can be opened."""
        if self._is_edited:
            target = folder / "model.onnx"
            prevent_overflow(self.model, target, self.device)
            self.change_build(path=str(target), size_bytes=weight_bytes(self.model))
            write_loaded(self.model, target)
            self.source, self._model, self._is_edited = target, None, False
