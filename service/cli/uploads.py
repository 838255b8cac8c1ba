"""Streams a model to a server. Several files travel as a tar archive that is made on the way."""

import os
import re
import tarfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from opserve.runtime.core import names
from opserve.runtime.core.errors import InvalidError
from opserve.runtime.files.archives import is_archive
from opserve.runtime.graphs.formats import may_have_external_data
from opserve.service.cli import terminal
from opserve.service.cli.client import Address, Client, model_path

SUFFIXES = re.compile(r"\.(onnx|ort|zip|tgz|tar(\.(gz|bz2|xz))?)$", re.IGNORECASE)

_CHUNK_BYTES = 1 << 20


def push(address: Address, source: Path, name: str | None) -> None:
    with closing(Client(address)) as client:
        served = upload(client, source, name or name_of(source))
    terminal.say(f"Serving '{served['name']}' version {served['version']}", "bold")
    terminal.say(f"POST {str(client.url).rstrip('/')}{model_path(served['name'])}/infer")
    terminal.table(
        ["", "Tensor", "Datatype", "Shape"],
        (
            [side, each["name"], each["datatype"], str(each["shape"])]
            for side in ("input", "output")
            for each in served[f"{side}s"]
        ),
    )


def name_of(source: Path) -> str:
    """The model name for a file: its stem, without the characters that names may not have."""
    return names.from_text(SUFFIXES.sub("", Path(os.path.abspath(source)).name))


def upload(client: Client, source: Path, name: str) -> Any:
    """Uploads a file or folder as the next version of `name`, and returns that version's metadata."""
    members = _folder_files(source) if source.is_dir() else _model_files(source)
    parts: list[bytes | Path] = _tar_parts(members) if members else [source]
    size = sum(len(part) if isinstance(part, bytes) else part.stat().st_size for part in parts)
    with terminal.transfers() as progress:
        task = progress.add_task(terminal.printable(f"Uploading {source.name}"), total=size)

        def body() -> Iterator[bytes]:
            for chunk in _chunks(parts):
                yield chunk
                progress.advance(task, len(chunk))
            progress.reset(task, total=None, completed=size, description="Checking and loading")

        return client.json("PUT", model_path(name), content=body(), headers={"content-length": str(size)})


def _folder_files(folder: Path) -> dict[str, Path]:
    """A folder's files, except hidden ones. Links are followed, because hubs' caches consist of links."""
    files: dict[str, Path] = {}
    for parent, folders, filenames in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if name[0] != "."]
        paths = (Path(parent, name) for name in filenames if name[0] != ".")
        files |= {str(path.relative_to(folder)): path for path in paths if path.is_file()}
    if not any(name.lower().endswith((".onnx", ".ort", ".pbtxt", "opserve.json")) for name in files):
        raise InvalidError(f"the folder '{folder}' holds no .onnx or .ort file")
    return files


def _model_files(model: Path) -> dict[str, Path]:
    """The model and its external data files, by archive name. Empty if the file can be sent as it is."""
    if model.exists() and not model.is_file():
        raise InvalidError(f"'{model}' is neither a file nor a folder")
    if is_archive(model) or not may_have_external_data(model):
        return {}
    from opserve.runtime.core import bundle
    from opserve.runtime.graphs.reading import intake

    try:
        proto = intake.parse(model)
    except InvalidError:
        return {}  # The server's error will say what kind of file this is.
    files = {}
    for location in intake.external_sizes(proto):
        if not (found := next(filter(Path.is_file, bundle.places_of(model, location)), None)):
            raise InvalidError(f"'{model}' keeps weights in '{location}', which is not beside it")
        files[location] = found
    return {"model.onnx": model, **files} if files else {}


def _tar_parts(members: dict[str, Path]) -> list[bytes | Path]:
    """A tar archive's parts in order. `tarfile` cannot be used: an upload needs an iterator and a length."""
    parts: list[bytes | Path] = []
    for name, path in members.items():
        header = tarfile.TarInfo(name)
        header.size = path.stat().st_size
        parts += [header.tobuf(), path, bytes(-header.size % tarfile.BLOCKSIZE)]
    return [*parts, bytes(2 * tarfile.BLOCKSIZE)]


def _chunks(parts: list[bytes | Path]) -> Iterator[bytes]:
    for part in parts:
        if isinstance(part, bytes):
            yield part
            continue
        with part.open("rb") as file:
            while chunk := file.read(_CHUNK_BYTES):
                yield chunk
