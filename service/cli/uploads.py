"""Streams a model to a server. Several files travel as a tar archive that is made on the way."""

import os
import re
import tarfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from opserve.runtime.core import names
from opserve.runtime.files.hub import fetched
from opserve.runtime.lifecycle.local_files import files_to_pack
from opserve.service.cli import terminal
from opserve.service.cli.client import Address, Client, model_path

SUFFIXES = re.compile(r"\.(onnx|ort|zip|tgz|tar(\.(gz|bz2|xz))?)$", re.IGNORECASE)

_CHUNK_BYTES = 1 << 20


def push(address: Address, source: Path, name: str | None, promote: bool) -> None:
    source = fetched(source)
    with closing(Client(address)) as client:
        served = upload(client, source, name or name_of(source), promote)
    name, version, is_held = served["name"], served["version"], not served.get("promoted", True)
    terminal.say(f"Serving '{name}' version {version}{', by its number only' if is_held else ''}", "bold")
    terminal.say(f"POST {str(client.url).rstrip('/')}{model_path(name, version if is_held else None)}/infer")
    if is_held:
        terminal.say(f"To promote it: opserve traffic {name} --weights {version}")
    for change in served.get("changes", ()):
        terminal.say(f"Unlike version {served['compared_with']}: {change['message']}", "yellow")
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


def upload(client: Client, source: Path, name: str, promote: bool = True) -> Any:
    """Uploads a file or folder as the next version of `name`, and returns that version's metadata."""
    members = files_to_pack(source)
    parts: list[bytes | Path] = _tar_parts(members) if members else [source]
    size = sum(len(part) if isinstance(part, bytes) else part.stat().st_size for part in parts)
    with terminal.transfers() as progress:
        task = progress.add_task(terminal.printable(f"Uploading {source.name}"), total=size)

        def body() -> Iterator[bytes]:
            for chunk in _chunks(parts):
                yield chunk
                progress.advance(task, len(chunk))
            progress.reset(task, total=None, completed=size, description="Checking and loading")

        path = model_path(name) + ("" if promote else "?promote=false")
        return client.json("PUT", path, content=body(), headers={"content-length": str(size)})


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
