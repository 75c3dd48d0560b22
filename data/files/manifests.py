"""The record by which a damaged entry of the cache is told from a whole one, without reading all of it."""

import json
import zlib
from pathlib import Path

MANIFEST = ".complete"
BLOCK_BYTES = 2**20
SAMPLED_BLOCKS = 64


def write_manifest(folder: Path) -> None:
    """Record the size and the time of each file in `folder`, and a checksum for each of its blocks."""
    records = {}
    for file in folder.rglob("*"):
        if file.is_file():
            stat = file.stat()
            checksums = [_checksum(file, start) for start in range(0, stat.st_size, BLOCK_BYTES)]
            records[file.relative_to(folder).as_posix()] = (stat.st_size, stat.st_mtime_ns, checksums)
    (folder / MANIFEST).write_text(json.dumps(records))


def matches_manifest(folder: Path) -> bool:
    """Return whether the files in `folder` are as they were recorded.

    A file that has been written to since is read whole. Of the others, some evenly spaced blocks are read, because a
    crash or a failing disk leaves the times alone.
    """
    suspect_blocks = []
    other_blocks = []
    try:
        records = json.loads((folder / MANIFEST).read_bytes())
        for name, (size, time, checksums) in records.items():
            file = folder / name
            stat = file.stat()
            if stat.st_size != size:
                return False
            blocks = [(file, index * BLOCK_BYTES, checksum) for index, checksum in enumerate(checksums)]
            if stat.st_mtime_ns == time:
                other_blocks += blocks
            else:
                suspect_blocks += blocks
        suspect_blocks += other_blocks[:: 1 + len(other_blocks) // SAMPLED_BLOCKS]
        return all(_checksum(file, start) == checksum for file, start, checksum in suspect_blocks)
    except (OSError, ValueError, TypeError, AttributeError, RecursionError):  # The manifest may be damaged too.
        return False


def _checksum(file: Path, start: int) -> int:
    with file.open("rb") as stream:
        stream.seek(start)
        return zlib.crc32(stream.read(BLOCK_BYTES))
