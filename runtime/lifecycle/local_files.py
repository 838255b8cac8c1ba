"""Models on the user's own disk. The commands and the Python API trust these files, and use no sandbox."""

import os
from pathlib import Path

from opserve.runtime.core.bundle import CONFIG, LABELS, MANIFEST, places_of
from opserve.runtime.core.errors import InvalidError
from opserve.runtime.files import hub
from opserve.runtime.files.archives import is_archive
from opserve.runtime.graphs import calls


def files_to_pack(source: Path) -> dict[str, Path]:
    """The files to upload as one archive, by their names in it. Empty if `source` can go as it is."""
    if not source.is_dir():
        return _model_files(source)
    model = hub.usual_model(source)
    if model is None or any((source / name).exists() for name in (CONFIG, LABELS, MANIFEST)):
        return _folder_files(source)
    # A Hugging Face folder often holds the same weights in several other formats.
    return {"model.onnx": model} | _model_files(model) | hub.assets_in(source)


def extract_model(export: Path, scratch: Path, target: Path) -> None:
    """Writes an export's model to `target`, and any external data beside it as TARGET.data."""
    calls.extract_model(export, scratch, target)


def _folder_files(folder: Path) -> dict[str, Path]:
    """Hidden files, such as .git, are left out. Links are followed: a hub's cache is made of them."""
    files: dict[str, Path] = {}
    for parent, folders, filenames in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if name[0] != "."]
        paths = (Path(parent, name) for name in filenames if name[0] != ".")
        files |= {str(path.relative_to(folder)): path for path in paths if path.is_file()}
    if not any(name.lower().endswith((".onnx", ".ort", ".pbtxt", MANIFEST)) for name in files):
        raise InvalidError(f"the folder '{folder}' holds no .onnx or .ort file")
    return files


def _model_files(model: Path) -> dict[str, Path]:
    if model.exists() and not model.is_file():
        raise InvalidError(f"'{model}' is neither a file nor a folder")
    files = {}
    for location in () if is_archive(model) else calls.external_locations(model):
        if not (found := next(filter(Path.is_file, places_of(model, location)), None)):
            raise InvalidError(f"'{model}' keeps weights in '{location}', which is not beside it")
        files[location] = found
    return {"model.onnx": model, **files} if files else {}
