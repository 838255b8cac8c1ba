"""Unpacks uploaded archives within limits, and packs exports."""

import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from lzma import LZMAError
from pathlib import Path
from typing import IO

from runtime.errors import InvalidError, TooLargeError
from runtime.models.bundle import inside

MAX_MEMBERS = 10_000
# Real weights barely compress; test models full of one value do, and pass by being small.
_MAX_RATIO = 200
_ANY_RATIO_BYTES = 1 << 30


def is_archive(path: Path) -> bool:
    with path.open("rb") as file:
        head = file.read(262)
    compressed = head.startswith((b"\x1f\x8b", b"BZh", b"\xfd7zXZ"))
    if head.startswith(b"PK"):
        return zipfile.is_zipfile(path)
    return head[257:] == b"ustar" or (compressed and _holds_tar(path))


def _holds_tar(path: Path) -> bool:
    try:
        return tarfile.is_tarfile(path)
    except EOFError:
        return True  # Cut off; extraction says so.


def extract(archive: Path, folder: Path, max_bytes: int) -> None:
    """Regular files only, each within `folder`; what macOS and Windows scatter in archives is skipped."""
    limit = min(max_bytes, max(_ANY_RATIO_BYTES, _MAX_RATIO * archive.stat().st_size))
    try:
        for count, (name, unpacked_bytes, content) in enumerate(_members(archive)):
            if count >= MAX_MEMBERS:
                raise TooLargeError(f"the archive has more than {MAX_MEMBERS} members")
            if unpacked_bytes > limit:
                raise TooLargeError(f"the archive unpacks to more than {limit} bytes")
            if content is None:
                continue
            target = inside(folder, name, "the archive member")
            if (
                "__MACOSX" in target.parts
                or target.name.startswith("._")
                or target.name in (".DS_Store", "Thumbs.db")
            ):
                continue
            target.parent.mkdir(parents=True, exist_ok=True)
            with content, target.open("wb") as file:
                shutil.copyfileobj(content, file, 1 << 20)
    except (NotADirectoryError, IsADirectoryError, FileExistsError):
        raise InvalidError("the archive uses one name for both a file and a folder") from None
    except (
        zipfile.BadZipFile,
        tarfile.TarError,
        zlib.error,
        LZMAError,
        EOFError,
        RuntimeError,
        ValueError,
    ) as error:
        raise InvalidError(f"the archive is cut off, damaged or encrypted: {error}") from None
    except OSError as error:
        if error.errno not in (None, 22):  # Decompressors and wild offsets; anything else is the disk's.
            raise
        raise InvalidError("the archive is cut off or damaged") from None


def _members(archive: Path) -> Iterator[tuple[str, int, IO[bytes] | None]]:
    """Each member's name, the least that the archive is now known to unpack to, and its content."""
    with archive.open("rb") as file:
        is_zip = file.read(2) == b"PK" and zipfile.is_zipfile(archive)
    if is_zip:
        with zipfile.ZipFile(archive) as zipped:
            total = sum(each.file_size for each in zipped.infolist())
            for each in zipped.infolist():
                yield each.filename, total, None if each.is_dir() else zipped.open(each)
        return
    with tarfile.open(archive) as tarred:
        total = 0
        for member in tarred:
            total += member.size
            if not (member.isfile() or member.isdir()):
                raise InvalidError(
                    f"the archive member '{member.name}' is a link or a device; only files are taken"
                )
            yield member.name, total, tarred.extractfile(member)


def pack(files: dict[str, Path], target: Path) -> None:
    with zipfile.ZipFile(target, "w", strict_timestamps=False) as zipped:
        for name, path in files.items():
            zipped.write(path, name)


def files_in(folder: Path) -> dict[str, Path]:
    """By their paths within it, in order."""
    return {str(path.relative_to(folder)): path for path in sorted(folder.rglob("*")) if path.is_file()}
