"""The store's operations on S3. The endpoint and credentials come from the usual AWS_* variables."""

import contextlib
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path

from obstore import exceptions
from obstore.store import S3Store

from runtime.store.objects import Listed

_PART_BYTES = 16 << 20


@contextlib.contextmanager
def _as_os_error() -> Iterator[None]:
    try:
        yield
    except exceptions.BaseError as error:
        raise OSError(str(error).partition("\n")[0]) from None


class S3Objects:
    def __init__(self, url: str) -> None:
        # Few retries: the caller polls anyway, and an upload's client is waiting.
        self._bucket = S3Store.from_url(
            url,
            client_options={"connect_timeout": timedelta(seconds=2), "timeout": timedelta(seconds=30)},
            retry_config={"max_retries": 2, "retry_timeout": timedelta(seconds=10)},
        )

    def list(self, folder: str) -> Iterator[Listed]:
        with _as_os_error():
            for each in self._bucket.list(folder).collect():
                modified = each["last_modified"].timestamp()
                yield Listed(each["path"].rpartition("/")[2], f"{each['e_tag']}-{modified}", modified)

    def read(self, key: str) -> bytes | None:
        with _as_os_error(), contextlib.suppress(FileNotFoundError):
            return bytes(self._bucket.get(key).bytes())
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
