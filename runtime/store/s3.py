"""The store's operations on S3. The endpoint and credentials come from the usual AWS_* variables."""

import contextlib
import os
import time
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

from obstore import exceptions
from obstore.store import S3Store

from opserve.runtime.core.errors import InvalidError
from opserve.runtime.store.objects import Listed

# Parts in flight share the link, so together they must cross it within a request's time limit.
_UPLOAD_PART_BYTES, _PARTS_IN_FLIGHT, _MAX_PARTS = 5 << 20, 4, 10_000
_DOWNLOAD_PART_BYTES = 16 << 20
_SMALL_BYTES = 1 << 20
_CONFLICT_PAUSES_SECONDS = (0, 0.1, 0.3, 1, 2)
# obstore reads these from AWS_<NAME> only when it is given no client options at all.
_CLIENT_OPTIONS = (
    "allow_http",
    "allow_invalid_certificates",
    "connect_timeout",
    "proxy_ca_certificate",
    "proxy_excludes",
    "proxy_url",
    "read_timeout",
    "timeout",
)


@contextlib.contextmanager
def _as_os_error() -> Iterator[None]:
    try:
        yield
    except exceptions.BaseError as error:
        raise OSError(str(error).partition("\n")[0]) from None


def _options_from_environment() -> dict[str, str]:
    options = {}
    for name in _CLIENT_OPTIONS:
        if value := os.environ.get(f"AWS_{name.upper()}", "").strip():
            is_bare_number = name.endswith("timeout") and value.replace(".", "", 1).isdecimal()
            options[name] = f"{float(value) * 1000:.0f}ms" if is_bare_number else value
    return options


def _open(url: str, silence_seconds: int | None, retry_seconds: int) -> S3Store:
    """A client whose requests fail after `silence_seconds` without a reply byte, upload time included."""
    given = _options_from_environment()
    options: Any = {"connect_timeout": "2s", "timeout": "180s"}
    if silence_seconds and "timeout" not in given:
        options["read_timeout"] = f"{silence_seconds}s"
    try:
        return S3Store.from_url(
            url,
            client_options=options | given,
            retry_config={"max_retries": 4, "retry_timeout": timedelta(seconds=retry_seconds)},
        )
    except exceptions.BaseError as error:
        cause = str(error).partition("\n")[0]
        raise InvalidError(f"the store '{url}' or an AWS_* variable is not valid: {cause}") from None


class S3Objects:
    def __init__(self, url: str) -> None:
        # A listing is nearly always under way, so it gets a short limit: a hung one would delay shutdown.
        self._impatient = _open(url, silence_seconds=5, retry_seconds=2)
        self._ordinary = _open(url, silence_seconds=30, retry_seconds=45)
        # A slow upload cannot be told from a stalled one, so only the overall time limit applies to it.
        self._patient = _open(url, silence_seconds=None, retry_seconds=240)

    def list(self, folder: str) -> Iterator[Listed]:
        with _as_os_error():
            for each in self._impatient.list(folder).collect():
                modified = each["last_modified"].timestamp()
                yield Listed(each["path"].rpartition("/")[2], f"{each['e_tag']}-{modified}", modified)

    def read(self, key: str) -> bytes | None:
        with _as_os_error(), contextlib.suppress(FileNotFoundError):
            return bytes(self._impatient.get(key).bytes())
        return None

    def download(self, key: str, target: Path) -> None:
        with _as_os_error(), target.open("wb") as file:
            size = self._ordinary.head(key)["size"]
            for start in range(0, size, _DOWNLOAD_PART_BYTES):
                end = min(size, start + _DOWNLOAD_PART_BYTES)
                file.write(self._ordinary.get_range(key, start=start, end=end))

    def write(self, key: str, content: bytes | Path) -> None:
        size = content.stat().st_size if isinstance(content, Path) else len(content)
        part_bytes = max(_UPLOAD_PART_BYTES, size // _MAX_PARTS + 1)
        with _as_os_error():
            self._sender(size).put(key, content, chunk_size=part_bytes, max_concurrency=_PARTS_IN_FLIGHT)

    def create(self, key: str, content: bytes) -> bool:
        """Checks after a conflict, since obstore reports a taken key (412) and a race (409) alike."""
        for pause_seconds in _CONFLICT_PAUSES_SECONDS:
            time.sleep(pause_seconds)
            with _as_os_error():
                with contextlib.suppress(exceptions.AlreadyExistsError, exceptions.PreconditionError):
                    self._sender(len(content)).put(key, content, mode="create", use_multipart=False)
                    return True
                with contextlib.suppress(FileNotFoundError):
                    self._impatient.head(key)
                    return False
        raise OSError(f"S3 keeps reporting a conflict for '{key}', which does not exist")

    def delete(self, key: str) -> None:
        with _as_os_error(), contextlib.suppress(FileNotFoundError):
            self._ordinary.delete(key)

    def _sender(self, size_bytes: int) -> S3Store:
        return self._ordinary if size_bytes < _SMALL_BYTES else self._patient
