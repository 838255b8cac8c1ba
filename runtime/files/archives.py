"""Unpacks uploaded archives within limits, and packs exports."""

import errno
import io
import os
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from lzma import LZMAError
from pathlib import Path
from typing import IO, Any

from opserve.runtime.core.bundle import inside
from opserve.runtime.core.errors import InvalidError, TooLargeError

MAX_MEMBERS = 10_000
# Real weights barely compress; test models full of one value do, and pass by being small.
_MAX_RATIO = 200
_ANY_RATIO_BYTES = 1 << 30
# A zip's directory, or one of tar's extended headers: the libraries read these whole.
_MAX_INDEX_BYTES = 16 << 20
_LITTER = (".DS_Store", "Thumbs.db", "desktop.ini")
_DAMAGE = (
    zipfile.BadZipFile,
    tarfile.TarError,
    zlib.error,
    LZMAError,
    EOFError,
    RuntimeError,
    ValueError,
    OverflowError,
)


class _ZipSource(io.BufferedReader):
    def read(self, size: int | None = -1) -> bytes:
        if size is not None and size > _MAX_INDEX_BYTES:
            raise _too_many_members()
        return super().read(size)


class _TarMember(tarfile.TarInfo):
    def _proc_member(self, archive: tarfile.TarFile) -> Any:
        """tarfile's hook for subclasses, called between a header and what it announces."""
        if self.size < 0 or (not self.isreg() and self.size > _MAX_INDEX_BYTES):
            raise tarfile.ReadError("a header has an impossible size")
        return super()._proc_member(archive)  # type: ignore[misc]


def is_archive(path: Path) -> bool:
    with path.open("rb") as file:
        head = file.read(262)
    compressed = head.startswith((b"\x1f\x8b", b"BZh", b"\xfd7zXZ"))
    return _is_zip(path) or head[257:] == b"ustar" or (compressed and _holds_tar(path))


def _is_zip(path: Path) -> bool:
    with path.open("rb") as file:
        try:
            return file.read(2) == b"PK" and zipfile.is_zipfile(file)
        except zipfile.BadZipFile:
            return False


def _open_tar(path: Path) -> tarfile.TarFile:
    return tarfile.open(path, tarinfo=_TarMember, encoding="utf-8", errors="replace")


def _holds_tar(path: Path) -> bool:
    try:
        _open_tar(path).close()
    except tarfile.TarError:
        return False
    except (*_DAMAGE, OSError):
        pass  # Extraction says what is wrong.
    return True


def extract(archive: Path, folder: Path, max_bytes: int) -> None:
    """Extracts only regular files, and only within `folder`. The litter of macOS and Windows is skipped."""
    limit = min(max_bytes, max(_ANY_RATIO_BYTES, _MAX_RATIO * archive.stat().st_size))
    try:
        for name, unpacked_bytes, content in (_zip_members if _is_zip(archive) else _tar_members)(archive):
            if unpacked_bytes > limit:
                raise TooLargeError(f"the archive unpacks to more than {limit} bytes")
            if content is None:
                continue
            target = inside(folder, name, "the archive member")
            if "__MACOSX" in target.parts or target.name.startswith("._") or target.name in _LITTER:
                continue
            target.parent.mkdir(parents=True, exist_ok=True)
            with content, target.open("wb") as file:
                shutil.copyfileobj(content, file, 1 << 20)
    except (NotADirectoryError, IsADirectoryError, FileExistsError):
        raise InvalidError("the archive uses one name for both a file and a folder") from None
    except _DAMAGE as error:
        raise InvalidError(f"the archive is cut off, damaged or encrypted: {error}") from None
    except OSError as error:
        if error.errno not in (None, errno.EINVAL):  # Other errors are the disk's, not the archive's.
            raise
        raise InvalidError("the archive is cut off or damaged") from None


# A member's name, the least that the archive is now known to unpack to, and its content.
_Members = Iterator[tuple[str, int, IO[bytes] | None]]


def _zip_members(archive: Path) -> _Members:
    with _ZipSource(io.FileIO(archive)) as source, zipfile.ZipFile(source) as zipped:
        members = zipped.infolist()
        if len(members) > MAX_MEMBERS:
            raise _too_many_members()
        total = sum(each.file_size for each in members)
        for each in members:
            # zipfile inflates the other kinds without a bound on memory.
            if each.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise InvalidError(f"the zip member '{each.filename[:200]}' must be stored or deflated")
            yield each.filename, total, None if each.filename.endswith(("/", "\\")) else zipped.open(each)


def _tar_members(archive: Path) -> _Members:
    with _open_tar(archive) as tarred:
        total = 0
        for count, member in enumerate(tarred):
            total += member.size
            if count >= MAX_MEMBERS:
                raise _too_many_members()
            if not (member.isfile() or member.isdir()):
                raise InvalidError(
                    f"the archive member '{member.name[:200]}' is a link or a device; only files are taken"
                )
            yield member.name, total, tarred.extractfile(member)
        # tarfile takes a missing or damaged header for the end, and stops before a compressor's checksum.
        stream: Any = tarred.fileobj
        if stream.tell() < tarred.offset + tarfile.BLOCKSIZE or stream.read(_MAX_INDEX_BYTES).strip(b"\0"):
            raise tarfile.ReadError("it does not end as a tar does")


def _too_many_members() -> TooLargeError:
    return TooLargeError(f"the archive has more than {MAX_MEMBERS} members")


def pack(files: dict[str, Path], target: Path) -> None:
    with zipfile.ZipFile(target, "w", strict_timestamps=False) as zipped:
        for name, path in files.items():
            zipped.write(path, name)


def files_in(folder: Path) -> dict[str, Path]:
    """Returns the folder's files by relative path, sorted. Unlike `rglob`, it raises if a read fails."""
    walk = os.walk(folder, onerror=_raise)
    paths = sorted(Path(parent, name) for parent, _, names in walk for name in names)
    return {str(path.relative_to(folder)): path for path in paths}


def _raise(error: OSError) -> None:
    raise error
