"""A model version's private folder, and the manifest that an exported archive carries."""

from pathlib import Path, PurePosixPath
from typing import Any

import msgspec

from opserve.runtime.core.errors import InvalidError
from opserve.runtime.core.model import Pipeline, State
from opserve.runtime.core.tasks import inheritable_task
from opserve.runtime.core.tensors import StoredTensor

MANIFEST = "opserve.json"
MANIFEST_FORMAT = 1
CONFIG = "config.pbtxt"
LABELS = "labels.txt"
# This file holds a variant's labels, by output.
OUTPUT_LABELS = "opserve-labels.json"


class VersionSettings(msgspec.Struct, frozen=True, omit_defaults=True):
    """What users have set on a version. It overrides the version's config.

    Each field is stored, polled, inherited and exported without further code. A field that is a dict holds
    only the keys that were set, and changes are merged into it. Any other field is None until it is set.
    """

    # This holds only the batching fields that were set.
    batching: dict[str, Any] = {}
    state: State | None = None
    example: list[StoredTensor] | None = None
    # The error that a faster build may have. None leaves it to the server's default.
    tolerance: float | None = None
    # This holds only the fields of `TaskSettings` that were set.
    task: dict[str, Any] = {}

    def inheritable(self) -> "VersionSettings":
        """Returns the settings for a new version. `mode: on` is left out, as it vouches for one graph."""
        batching = {
            field: value for field, value in self.batching.items() if (field, value) != ("mode", "on")
        }
        return msgspec.structs.replace(self, batching=batching, task=inheritable_task(self.task))

    def over(self, other: "VersionSettings") -> "VersionSettings":
        """Returns these settings, with `other` filling in whatever they leave unset."""
        merged = {
            field: getattr(other, field) | value if isinstance(value, dict) else value
            for field, value in msgspec.structs.asdict(self).items()
            if value is not None
        }
        return msgspec.structs.replace(other, **merged)


class Member(msgspec.Struct, frozen=True):
    """A model that an exported pipeline calls, as an archive within the archive."""

    name: str
    version: int
    file: str


class Manifest(msgspec.Struct, frozen=True):
    format: int = MANIFEST_FORMAT
    settings: VersionSettings = VersionSettings()
    pipeline: Pipeline | None = None
    members: tuple[Member, ...] = ()


class Bundle(msgspec.Struct, frozen=True):
    """A version's files. `root` holds any config, labels and manifest. A pipeline has no `model`."""

    root: Path
    model: Path | None
    # The hash of the unpacked files, which is the same however they were packed.
    digest: str
    manifest: Manifest = Manifest()


def places_of(model: Path, location: str) -> list[Path]:
    """Returns where an external data file may be: beside the model, or beside the target of its link.

    A hub's cache links every file into place, whereas a user often links only the model.
    """
    return [
        inside(each, location, "the external data file") for each in (model.parent, model.resolve().parent)
    ]


def inside(folder: Path, relative: str, what: str) -> Path:
    """Returns the path for a name from a user's file. Raises if the path would leave `folder`."""
    path = PurePosixPath(relative.replace("\\", "/"))
    if path.is_absolute() or ".." in path.parts or not path.parts or "\0" in relative:
        raise InvalidError(f"{what} '{relative[:200]}' must be a relative path within the model's folder")
    if (
        len(path.parts) > 32
        or len(relative.encode(errors="replace")) > 1024
        or any(len(part.encode(errors="replace")) > 255 for part in path.parts)
    ):
        raise InvalidError(f"{what} '{relative[:200]}' is too long a path")
    return folder / path
