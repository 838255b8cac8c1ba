"""The store's operations on S3. The endpoint and credentials come from the usual AWS_* variables."""

import contextlib
import os
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path

from obstore import exceptions
from obstore.store import S3Store

from runtime.store.objects import Listed

_PART_BYTES = 16 << 20
_SMALL_BYTES = 1 << 20


@contextlib.contextmanager
def _as_os_error() -> Iterator[None]:
    try:
        yield
    except exceptions.BaseError as error:
        raise OSError(str(error).partition("\n")[0]) from None


def _open(url: str, timeout_seconds: int) -> S3Store:
    return S3Store.from_url(
        url,
        client_options={
            # obstore reads this variable itself only when it is given no options.
            "allow_http": os.environ.get("AWS_ALLOW_HTTP", "").lower() in ("1", "true"),
            "connect_timeout": timedelta(seconds=2),
            "timeout": timedelta(seconds=timeout_seconds),
        },
        # Few retries: the caller polls anyway, and an upload's client is waiting.
        retry_config={"max_retries": 2, "retry_timeout": timedelta(seconds=timeout_seconds / 3)},
    )


class S3Objects:
    def __init__(self, url: str) -> None:
        # A listing is nearly always under way, and one that hangs would hold up a shutdown.
        self._bucket, self._impatient = _open(url, 30), _open(url, 5)

    def list(self, folder: str) -> Iterator[Listed]:
        with _as_os_error():
            for each in self._impatient.list(folder).collect():
                modified = each["last_modified"].timestamp()
                yield Listed(each["path"].rpartition("/")[2], f"{each['e_tag']}-{modified}", modified)

    def read(self, key: str) -> bytes | None:
        with _as_os_error(), contextlib.suppress(FileNotFoundError):
            # An example, also one that a record has inherited, can be large; asking for the size never is.
            size = self._impatient.head(key)["size"]
            return bytes((self._impatient if size < _SMALL_BYTES else self._bucket).get(key).bytes())
        return None

    def download(self, key: str, target: Path) -> None:
        with _as_os_error(), target.open("wb") as file:
            size = self._bucket.head(key)["size"]
            for start in range(0, size, _PART_BYTES):
                file.write(self._bucket.get_range(key, start=start, end=min(size, start + _PART_BYTES)))

    def write(self, key: str, content: bytes | Path) -> None:
        with _as_os_error():
            self._bucket.put(key, content, chunk_size=_PART_BYTES, max_concurrency=4)

    def create(self, key: str, content: bytes) -> bool:
        with _as_os_error():
            try:
                self._bucket.put(key, content, mode="create", use_multipart=False)
            except (exceptions.AlreadyExistsError, exceptions.PreconditionError):
                return False
        return True

    def delete(self, key: str) -> None:
        with _as_os_error(), contextlib.suppress(FileNotFoundError):
            self._bucket.delete(key)
