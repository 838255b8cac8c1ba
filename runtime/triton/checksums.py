"""Triton's checksum agent: a config lists files of the model's folder, each with its MD5."""

import hashlib
from pathlib import Path

from opserve.runtime.core.bundle import inside
from opserve.runtime.core.errors import InvalidError
from opserve.runtime.triton.schema import Config


def expected(config: Config, folder: Path) -> dict[Path, str]:
    """Returns the MD5 of each file that the config lists."""
    checksums = {}
    for agent in config.model_repository_agents.agents:
        for key, value in sorted(agent.parameters.items()):
            algorithm, _, name = key.partition(":")
            if algorithm.lower() != "md5" or not name:
                raise InvalidError(f"the config's checksum '{key[:200]}' must have the form MD5:FILE")
            checksums[inside(folder, name, "the config's checksum file")] = value.strip().lower()
    return checksums


def verify(checksums: dict[Path, str], folder: Path) -> None:
    for path, wanted in checksums.items():
        name = path.relative_to(folder)
        if not path.is_file():
            raise InvalidError(f"the config has a checksum for '{name}', which is missing")
        try:
            with path.open("rb") as file:
                found = hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
        except PermissionError as error:
            raise InvalidError(f"'{name}' cannot be read for its checksum: {error.strerror}") from None
        if found != wanted:
            raise InvalidError(
                f"'{name}' has the MD5 checksum {found}, but the config expects {wanted[:64]}; "
                "copy the file again, or correct the config"
            )
