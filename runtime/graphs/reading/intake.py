"""Turns an upload, or files in a served folder, into a private bundle. Runs in a sandbox."""

import hashlib
import os
import shutil
import sys
from pathlib import Path

import msgspec

from opserve.runtime.core.bundle import (
    CONFIG,
    MANIFEST,
    MANIFEST_FORMAT,
    Bundle,
    Manifest,
    VersionSettings,
    inside,
    places_of,
)
from opserve.runtime.core.errors import InvalidError
from opserve.runtime.core.model import Batching
from opserve.runtime.core.tensors import from_binary
from opserve.runtime.files import archives, hub
from opserve.runtime.graphs.basics.files import (
    ModelWriter,
    is_ort_format,
    read_model,
    remove_model,
)
from opserve.runtime.graphs.reading import formats
from opserve.runtime.graphs.reading.parsing import external_sizes, parse

_SUFFIXES = (".onnx", ".ort")


class _ManifestFormat(msgspec.Struct):
    format: int = MANIFEST_FORMAT


def unpack(upload: Path, folder: Path, max_bytes: int) -> Bundle:
    """Fills `folder` from a model file or an archive. `upload` is left in place for the store."""
    folder.mkdir()
    if not archives.is_archive(upload):
        single = folder / _usual_name(upload)
        single.hardlink_to(upload)
        return Bundle(folder, single, _digest(folder, single))
    archives.extract(upload, folder, max_bytes)
    while len(entries := list(folder.iterdir())) == 1 and entries[0].is_dir():
        folder = entries[0]
    manifest = _read_manifest(folder / MANIFEST)
    model = None if manifest.pipeline else _find_model(folder)
    return Bundle(folder, model, _digest(folder, model, manifest), manifest)


def collect(model: Path | None, extras: dict[str, Path], folder: Path) -> tuple[Bundle, list[Path]]:
    """Copies a model, its external data and the files in `extras` into `folder`.

    Also returns every path at which external data was looked for, so that the caller can watch them.
    """
    folder.mkdir()
    copy, sources = None, dict(extras)
    sought: list[Path] = []
    if model and not os.path.lexists(model) and (others := sorted(model.parent.glob("*.[oO][nN][nN][xX]"))):
        listed = ", ".join(repr(each.name) for each in others[:8])
        raise InvalidError(
            f"'{model.name}' is missing, and its folder has {listed}; "
            "give the one to serve that name, or name it in the config's default_model_filename"
        )
    try:
        if model:
            copy = folder / "model" / _usual_name(model)
            _copy(model, copy)
            is_split = copy.suffix == ".onnx" and formats.may_have_external_data(copy)
            for location in external_sizes(parse(copy)) if is_split else ():
                places = places_of(model, location)
                sought += places
                if source := next((place for place in places if place.is_file()), None):
                    sources[f"model/{location}"] = source
        for name, source in sources.items():
            _copy(source, inside(folder, name, "the file"))
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise InvalidError(f"'{Path(error.filename).name}' cannot be read: {error.strerror}") from None
    return Bundle(folder, copy, _digest(folder, copy)), sought


def extract_model(export: Path, folder: Path, target: Path) -> None:
    """Writes the model of an export to `target`, with its external data in one file beside it.

    The export is unpacked into `folder`, which must not exist yet.
    """
    model = unpack(export, folder, sys.maxsize).model
    if model is None:
        raise InvalidError("the export holds a pipeline, which has no model file")
    remove_model(target)
    ModelWriter(model, target).save(read_model(model))


def _usual_name(model: Path) -> str:
    """A name with the right suffix, because the engine chooses the format by the suffix."""
    return "model.ort" if is_ort_format(model) else "model.onnx"


def _copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, target)


def _read_manifest(path: Path) -> Manifest:
    if not path.is_file():
        return Manifest()
    try:
        content = path.read_bytes()
        if (found := msgspec.json.decode(content, type=_ManifestFormat).format) > MANIFEST_FORMAT:
            raise InvalidError(f"it has format {found}, which needs a newer opserve")
        manifest = msgspec.json.decode(content, type=Manifest)
        _check_settings(manifest.settings)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError, InvalidError) as error:
        raise InvalidError(f"the archive's {MANIFEST} is not valid: {error}") from None
    return manifest


def _check_settings(settings: VersionSettings) -> None:
    """Checks a manifest's settings as the HTTP routes check the settings that they are sent."""
    msgspec.convert(settings.batching, Batching)
    links = settings.state.links if settings.state else ()
    for each in (*(settings.example or ()), *(link.initial for link in links)):
        from_binary(each.name, each.datatype, each.shape, each.data).array()


def _find_model(folder: Path) -> Path | None:
    files = archives.files_in(folder)
    models = {name: path for name, path in files.items() if path.suffix.lower() in _SUFFIXES}
    if versions := [int(top) for name in models if (top := name.partition("/")[0]).isdecimal()]:
        models = {
            name: path for name, path in models.items() if name.startswith(f"{max(versions)}/")
        } or models
    if len(models) > 1:
        usual = {name: path for name, path in models.items() if path.name == "model.onnx"}
        if len(usual) > 1 and (preferred := hub.usual_model(folder)):
            return preferred
        if len(usual) != 1:
            raise InvalidError(f"the archive holds several models ({', '.join(list(models)[:8])}); keep one")
        models = usual
    if models:
        return next(iter(models.values()))
    if any(path.name == "data.pkl" for path in files.values()):
        raise InvalidError(f"the file is {formats.PYTORCH}")
    if CONFIG in files:
        return None  # The config may describe an ensemble, which needs no model file.
    raise InvalidError(
        f"the archive holds no .onnx or .ort file, only: {', '.join(list(files)[:8]) or 'nothing'}"
    )


def _digest(folder: Path, model: Path | None, manifest: Manifest | None = None) -> str:
    parts = [msgspec.json.encode(manifest.pipeline if manifest else None)]
    for name, path in archives.files_in(folder).items():
        if name != MANIFEST and not name.startswith(f"{hub.COPIED_ASSETS}/"):
            with path.open("rb") as file:
                role = "" if path == model else path.name
                parts.append(role.encode() + hashlib.file_digest(file, "sha256").digest())
    return hashlib.sha256(b"".join(sorted(parts))).hexdigest()
