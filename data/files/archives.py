"""Zip and tar archives, unpacked once into the cache. Only regular files are written, and only inside it."""

import lzma
import re
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import IO

from ..errors import DataError, reason_for
from ..formats.limits import require_within
from ..parts import digest
from .cache import cache_root, ensure_entry, stamp

SUFFIX = re.compile(r"\.(zip|tar|tgz|tar\.gz|tar\.bz2|tar\.xz)$", re.IGNORECASE)
UNPACK_ERRORS = (
    OSError,
    ValueError,
    EOFError,
    KeyError,
    RuntimeError,
    tarfile.TarError,
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
)


def unpack_once(archive: Path) -> Path:
    """Return the folder in the cache that holds the unpacked `archive`."""
    entry = cache_root() / "unpacked" / digest(stamp(archive))
    ensure_entry(entry, partial(_fill, archive))
    return entry / archive.name  # With this name, a file's path still shows where it came from.


def _fill(archive: Path, entry: Path) -> None:
    try:
        _unpack(archive, entry / archive.name)
    except UNPACK_ERRORS as error:
        raise DataError(f"Cannot unpack {archive}: {reason_for(error)}.") from error


def _unpack(archive: Path, folder: Path) -> None:
    folder.mkdir()
    total_bytes = 0
    for num_files, (name, size, source) in enumerate(_members(archive), start=1):
        total_bytes += size
        require_within(num_files, "files")
        require_within(total_bytes, "bytes unpacked")
        path = PureWindowsPath(name)  # A Windows path accepts both kinds of slash.
        if path.anchor or ".." in path.parts:
            raise ValueError(f"{name!r} would land outside its folder")
        target = folder.joinpath(*path.parts)
        target.parent.mkdir(parents=True, exist_ok=True)
        with source, target.open("wb") as stream:
            shutil.copyfileobj(source, stream)


def _members(archive: Path) -> Iterator[tuple[str, int, IO[bytes]]]:
    """Yield the name, the size and an open stream of each file in an archive."""
    # Tar is tested first, because a tar whose last member is a .npz file also looks like a zip.
    if tarfile.is_tarfile(archive):
        return _tar_members(archive)
    if zipfile.is_zipfile(archive):
        return _zip_members(archive)
    raise ValueError("it is not a whole zip or tar archive")


def _zip_members(archive: Path) -> Iterator[tuple[str, int, IO[bytes]]]:
    try:
        opened = zipfile.ZipFile(archive, metadata_encoding="utf-8")  # macOS writes UTF-8 without declaring it.
    except UnicodeDecodeError:
        opened = zipfile.ZipFile(archive)
    with opened:
        require_within(sum(member.file_size for member in opened.infolist()), "bytes unpacked")
        for member in opened.infolist():
            if not member.filename.endswith(("/", "\\")):
                yield member.filename, member.file_size, opened.open(member)


def _tar_members(archive: Path) -> Iterator[tuple[str, int, IO[bytes]]]:
    """A link becomes a copy of what it points to in the archive."""
    with tarfile.open(archive) as opened:
        for member in opened:
            try:
                source = opened.extractfile(member)
            except KeyError:
                raise ValueError(f"{member.name!r} links to {member.linkname!r}, outside the archive") from None
            if source:
                yield member.name, source.raw.size, source  # type: ignore[attr-defined]
        # A whole tar ends in a block of zeros. tarfile itself raises no error if the file ends inside a header.
        opened.fileobj.seek(opened.offset)
        if opened.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise ValueError("it is cut short")
