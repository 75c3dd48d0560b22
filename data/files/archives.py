"""Zip and tar archives, unpacked once into the cache. Only plain files are made, and only inside that folder."""

import lzma
import re
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import IO

from ..errors import DataError
from ..formats.limits import require_within
from ..parts import digest
from .cache import cache_entry, filling, stamp

SUFFIX = re.compile(r"\.(zip|tar|tgz|tar\.gz|tar\.bz2|tar\.xz)$", re.IGNORECASE)
DAMAGE = ValueError, EOFError, KeyError, RuntimeError, tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError


def unpack_once(archive: Path) -> Path:
    with cache_entry("unpacked", digest(stamp(archive))) as folder:
        if not folder.exists():
            with filling(folder) as partial:
                try:
                    _unpack(archive, partial / archive.name)
                except (*DAMAGE, OSError) as error:
                    raise DataError(f"Cannot unpack {archive}: {getattr(error, 'strerror', None) or error}.") from error
        return folder / archive.name  # so that a file's path still tells where it came from


def _unpack(archive: Path, folder: Path) -> None:
    folder.mkdir()
    total = 0
    for number, (name, size, source) in enumerate(_members(archive)):
        require_within(number + 1, "files")
        require_within(total := total + size, "bytes unpacked")
        path = PureWindowsPath(name)  # which takes either slash
        if path.anchor or ".." in path.parts:
            raise ValueError(f"{name!r} would land outside its folder")
        (target := folder.joinpath(*path.parts)).parent.mkdir(parents=True, exist_ok=True)
        with source, target.open("wb") as stream:
            shutil.copyfileobj(source, stream)


def _members(archive: Path) -> Iterator[tuple[str, int, IO[bytes]]]:
    if tarfile.is_tarfile(archive):  # first, since a tar that ends in a .npz file passes for a zip
        return _tarred(archive)
    if zipfile.is_zipfile(archive):
        return _zipped(archive)
    raise ValueError("it is not a whole zip or tar archive")


def _zipped(archive: Path) -> Iterator[tuple[str, int, IO[bytes]]]:
    try:
        opened = zipfile.ZipFile(archive, metadata_encoding="utf-8")  # which macOS writes without saying so
    except UnicodeDecodeError:
        opened = zipfile.ZipFile(archive)
    with opened:
        require_within(sum(member.file_size for member in opened.infolist()), "bytes unpacked")
        for member in opened.infolist():
            if not member.filename.endswith(("/", "\\")):
                yield member.filename, member.file_size, opened.open(member)


def _tarred(archive: Path) -> Iterator[tuple[str, int, IO[bytes]]]:
    """A link becomes a copy of what it points to in the archive."""
    with tarfile.open(archive) as opened:
        for member in opened:
            try:
                source = opened.extractfile(member)
            except KeyError:
                raise ValueError(f"{member.name!r} links to {member.linkname!r}, outside the archive") from None
            if source:
                yield member.name, source.raw.size, source  # type: ignore[attr-defined]
        opened.fileobj.seek(opened.offset)
        if opened.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise ValueError("it is cut short")  # which tarfile passes over in silence, if within a header
