"""The store's format; see docs/store.md. Every release must open what earlier releases wrote."""

import asyncio
import contextlib
import hashlib
import re
import secrets
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from opserve.runtime.core import errors
from opserve.runtime.core.bundle import VersionSettings
from opserve.runtime.store.memory import MemoryObjects
from opserve.runtime.store.objects import STAGING, FolderObjects, Objects

T = TypeVar("T")

FORMAT = 1
MAX_VERSION = (1 << 63) - 1
RECORD = "version"
_CHOICES = "tuning"
SETTING_FIELDS = VersionSettings.__struct_fields__
# A model's traffic belongs to no one version, so its files are kept under the number 0.
TRAFFIC_FIELDS = ("weights", "shadow")

# An unreferenced blob younger than this may belong to an upload in progress on another replica.
_ORPHAN_SECONDS = 24 * 3600

# By model, version and kind (RECORD or a setting): a tag that changes with the content.
Listing = dict[str, dict[int, dict[str, str]]]


class Record(msgspec.Struct, omit_defaults=True):
    """Creating a record commits a version. Deleting leaves an empty file, so the number stays taken."""

    blob: str | None = None
    digest: str = ""
    settings: VersionSettings = VersionSettings()


class Setting(msgspec.Struct):
    """One setting that was changed after the commit, and the digest of the model that it was set on."""

    digest: str
    settings: VersionSettings


class _Format(msgspec.Struct):
    format: int


def alias(name: str) -> str:
    """The name under which the settings of a model from a PATH are kept; no upload can have it."""
    return "~" + hashlib.sha256(name.encode(errors="replace")).hexdigest()[:32]


class Store:
    def __init__(self, location: str | None) -> None:
        """Without a location, the store is kept in memory."""
        self._objects: Objects
        if location is None:
            self._objects = MemoryObjects()
        elif location.startswith("s3://"):
            try:
                from opserve.runtime.store.s3 import S3Objects
            except ImportError:
                raise errors.InvalidError(
                    "an S3 store needs opserve's 's3' extra: pip install obstore"
                ) from None
            self._objects = S3Objects(location)
        elif "://" in location:
            raise errors.InvalidError(f"the store must be a folder or s3://BUCKET/PREFIX, not '{location}'")
        else:
            self._objects = FolderObjects(Path(location).expanduser().absolute())
        self._is_marked = False

    async def check_format(self) -> None:
        """Raises if the store has an unknown format. A store that is down is checked when next used."""
        with contextlib.suppress(StoreDownError, TimeoutError):
            await asyncio.wait_for(self._attempt(self._is_known_format), 2)

    async def listing(self) -> Listing:
        return await self._attempt(self._list)

    async def record(self, name: str, version: int) -> Record | None:
        return await self._attempt(lambda: self._read(_key(name, version, RECORD), Record))

    async def download(self, record: Record, target: Path) -> None:
        await self._attempt(lambda: self._objects.download(f"blobs/{record.blob}", target))

    async def commit(
        self, name: str, version: int | None, file: Path, digest: str, settings: VersionSettings
    ) -> int | None:
        """Stores a version under the given number or the next. Returns None if the given one is taken."""
        return await self._attempt(
            lambda: self._commit(name, version, file, Record(secrets.token_hex(16), digest, settings))
        )

    async def delete(self, name: str, version: int) -> bool:
        """Returns whether there was such a version."""
        return await self._attempt(lambda: self._delete(name, version))

    async def setting(self, name: str, version: int, field: str) -> Setting | None:
        return await self._attempt(lambda: self._read(_key(name, version, field), Setting))

    async def save_setting(self, name: str, version: int, field: str, value: Any, digest: str) -> None:
        def save() -> None:
            self._mark()
            self._objects.write(
                _key(name, version, field),
                msgspec.json.encode(Setting(digest, VersionSettings(**{field: value}))),
            )

        await self._attempt(save)

    async def traffic(self, name: str) -> dict[str, bytes]:
        """Returns the JSON of each traffic field that was ever set. An empty one stands for null."""

        def read() -> dict[str, bytes]:
            contents = {field: self._objects.read(_key(name, 0, field)) for field in TRAFFIC_FIELDS}
            return {field: content for field, content in contents.items() if content is not None}

        return await self._attempt(read)

    async def save_traffic(self, name: str, field: str, content: bytes) -> None:
        def save() -> None:
            self._mark()
            self._objects.write(_key(name, 0, field), content)

        await self._attempt(save)

    async def tuned(self) -> set[tuple[str, str]]:
        """The names and version numbers that have a choice of build, for whichever hardware."""
        names = await self._attempt(lambda: [each.name for each in self._objects.list(_CHOICES)])
        return {name.rpartition(".")[0].rpartition("@")[::2] for name in names}

    async def choice(self, name: str, version: int, circumstances: str, kind: type[T]) -> T | None:
        return await self._attempt(lambda: self._read(_key(name, version, circumstances, _CHOICES), kind))

    async def save_choice(self, name: str, version: int, circumstances: str, choice: msgspec.Struct) -> None:
        def save() -> None:
            self._mark()
            self._objects.write(_key(name, version, circumstances, _CHOICES), msgspec.json.encode(choice))

        await self._attempt(save)

    async def sweep(self) -> None:
        """Removes the files that interrupted uploads left behind."""
        await self._attempt(self._sweep)

    async def _attempt(self, operation: Callable[[], T]) -> T:
        try:
            return await asyncio.to_thread(operation)
        except OSError as error:
            if errors.is_disk_full(error):
                raise errors.as_failure(error) from None
            raise StoreDownError(error) from None

    def _read(self, key: str, kind: type[T]) -> T | None:
        content = self._objects.read(key)
        try:
            return None if content is None else msgspec.json.decode(content or b"{}", type=kind)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise errors.OpserveError(f"the store's '{key}' is damaged: {error}") from None

    def _is_known_format(self) -> bool:
        if not self._is_marked and (found := self._read("format.json", _Format)):
            if found.format != FORMAT:
                raise errors.InvalidError(
                    f"the store has format {found.format}; this opserve reads format {FORMAT}"
                )
            self._is_marked = True
        return self._is_marked

    def _mark(self) -> None:
        if not self._is_known_format():
            self._objects.create("format.json", msgspec.json.encode(_Format(FORMAT)))

    def _list(self) -> Listing:
        self._is_known_format()
        listing: Listing = {}
        for each in self._objects.list("index"):
            name, _, rest = each.name.rpartition("@")
            version, _, kind = rest.partition(".")
            if (
                version.isdecimal()
                and kind in (RECORD, *SETTING_FIELDS, *TRAFFIC_FIELDS)
                and not name.startswith(".")
            ):
                listing.setdefault(name, {}).setdefault(int(version), {})[kind] = each.tag
        return listing

    def _commit(self, name: str, version: int | None, file: Path, record: Record) -> int | None:
        self._mark()
        number = version or max(self._list().get(name, {}), default=0) + 1
        self._objects.write(f"blobs/{record.blob}", file)
        content = msgspec.json.encode(record)
        try:
            while number <= MAX_VERSION:
                key = _key(name, number, RECORD)
                # A retried request may find the record that its own first attempt wrote.
                if self._objects.create(key, content) or self._objects.read(key) == content:
                    return number
                if version:
                    break
                number += 1
        except OSError as error:
            # Unless the disk is full, the record may have been written despite the error, and needs its blob.
            if errors.is_disk_full(error) and self._objects.read(key) != content:
                self._objects.delete(f"blobs/{record.blob}")
            raise
        self._objects.delete(f"blobs/{record.blob}")
        return None

    def _delete(self, name: str, version: int) -> bool:
        record = self._read(_key(name, version, RECORD), Record)
        if not (record and record.blob):
            return False
        # The marker is empty, so that deleting works on a full disk.
        self._objects.write(_key(name, version, RECORD), b"")
        for key in (f"blobs/{record.blob}", *(_key(name, version, field) for field in SETTING_FIELDS)):
            self._objects.delete(key)
        for each in list(self._objects.list(_CHOICES)):
            if each.name.rpartition(".")[0] == f"{name}@{version}":
                self._objects.delete(f"{_CHOICES}/{each.name}")
        return True

    def _sweep(self) -> None:
        old = {
            f"{folder}/{each.name}"
            for folder in ("blobs", STAGING)
            for each in self._objects.list(folder)
            # The folder may hold a user's files too, so only the store's own kind of name is removed.
            if each.modified < time.time() - _ORPHAN_SECONDS and re.fullmatch("[0-9a-f]{32}", each.name)
        }
        if not (old and self._is_known_format()):
            return
        for name, versions in self._list().items():
            for version in versions:
                if record := self._read(_key(name, version, RECORD), Record):
                    old.discard(f"blobs/{record.blob}")
        for key in old:
            self._objects.delete(key)


class StoreDownError(errors.UnavailableError):
    """The store is out of reach. `cause` may hold paths and addresses, so only log it."""

    def __init__(self, cause: OSError) -> None:
        super().__init__(
            f"the store cannot be used ({cause.strerror or 'no answer'}); the server's log has more"
        )
        self.cause = cause


def _key(name: str, version: int, kind: str, folder: str = "index") -> str:
    return f"{folder}/{name}@{version}.{kind}"
