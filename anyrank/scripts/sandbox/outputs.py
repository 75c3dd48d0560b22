"""Guessing where the code will write. Each protection has places that it must prepare before it can take a write."""

import os
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from .plan import Protection, cache_folders

LARGEST_FILE_COPIED_AHEAD = 2**20
MOST_ENTRIES_COPIED_AHEAD = 2000
MOST_BYTES_COPIED_AHEAD = 2**26


def likely_outputs(known: Iterable[Path], protection: Protection) -> frozenset[Path]:
    """Add the usual places to those that are `known`. No path of the result leads through a link."""
    outputs = {path.resolve() for path in (*known, *folders_at([Path.cwd(), Path.home(), *cache_folders()]))}
    if protection is Protection.LANDLOCK:
        for folder in (Path.cwd(), *cache_folders()):
            outputs.update(_small_entries(folder.resolve()))
    elif protection is Protection.OVERLAY:
        outputs.update(filter(_is_shared_with_others, _small_entries(Path.cwd())))
    return frozenset(outputs)


def folders_at(names: Iterable[str | Path]) -> set[Path]:
    """Return the nearest folder that exists at or above each name. It may be any text, such as an argument."""
    folders = set()
    for name in names:
        path = Path(name).absolute()
        folders.add(next(folder for folder in (path, *path.parents) if os.path.isdir(folder)))  # noqa: PTH112
    return folders


def entries_of(folder: Path) -> list[Path]:
    return list(folder.iterdir()) if os.access(folder, os.R_OK | os.X_OK) else []


def _small_entries(top: Path) -> Iterator[Path]:
    """Yield small files and folders, from the top down, until they would take too long to copy."""
    entries_left = MOST_ENTRIES_COPIED_AHEAD
    bytes_left = MOST_BYTES_COPIED_AHEAD
    paths = deque(entries_of(top)[:entries_left])
    while paths:
        path = paths.popleft()
        with suppress(OSError):
            if path.is_symlink():
                continue
            if path.is_dir():
                with os.scandir(path) as entries:  # A folder of data may have a million, which are not all listed.
                    names = [entry.name for entry in islice(entries, entries_left + 1)]
                if len(names) <= entries_left:
                    entries_left -= len(names)
                    paths.extend(path / name for name in names)
                    yield path
            elif path.is_file() and path.stat().st_size <= min(LARGEST_FILE_COPIED_AHEAD, bytes_left):
                bytes_left -= path.stat().st_size
                yield path


def _is_shared_with_others(path: Path) -> bool:
    status = path.stat()
    is_foreign = (status.st_uid, status.st_gid) != (os.geteuid(), os.getegid())
    return is_foreign and os.geteuid() != 0 and os.access(path, os.W_OK)
