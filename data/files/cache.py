"""Files are decoded once, into the user's cache. Every rank and worker then memory-maps the same data from there."""

import hashlib
import os
import shutil
import zipfile
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs
from filelock import FileLock
from tqdm import tqdm

from ..errors import DataError, listing, reason_for
from ..formats import memory
from ..parts import digest
from .manifests import matches_manifest, write_manifest

VERSION = 4  # Increase this whenever a decoder's output changes.
PRIVATE_FOLDER = 0o700
PRIVATE_FILE = 0o600


class Arrays:
    """A list of arrays that differ at most in their first axis, stored as one concatenated array of `values`.

    Array i ends at `ends[i]`. `contents` is a hash of all of them. `folder` is their cache entry, if they have one.
    """

    def __init__(self, values: np.ndarray, ends: np.ndarray, contents: str, folder: Path | None = None) -> None:
        self.values = values
        self.ends = ends
        self.contents = contents
        self.folder = folder

    @classmethod
    def of(cls, arrays: Sequence[np.ndarray]) -> "Arrays":
        """Concatenate `arrays` in memory."""
        values = np.concatenate(arrays)
        ends = np.cumsum([len(array) for array in arrays])
        return cls(values, ends, digest(values, ends))

    @classmethod
    def open(cls, folder: Path) -> "Arrays":
        """Memory-map the cache entry that `_store` wrote to `folder`."""
        with np.load(folder / "index.npz") as index:
            ends = index["ends"]
            template = index["row"]
            contents = str(index["contents"])
        if len(ends) == 0:  # An empty file cannot be mapped.
            return cls(template, ends, contents, folder)
        values = np.memmap(folder / "values", template.dtype, "r", shape=(ends[-1], *template.shape[1:]))
        return cls(np.asarray(values), ends, contents, folder)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the folder if there is one, so that a spawned worker maps the file instead of copying it."""
        if self.folder:
            return Arrays.open, (self.folder,)
        return Arrays, (self.values, self.ends, self.contents)

    def __len__(self) -> int:
        return len(self.ends)

    def __getitem__(self, index: int) -> np.ndarray:
        start = self.ends[index - 1] if index else 0
        return self.values[start : self.ends[index]]

    def checksums(self) -> np.ndarray:
        """Return a checksum of each array. Arrays that differ can still have the same one."""
        if self.folder:
            with np.load(self.folder / "index.npz") as index:
                return index["checksums"]
        return np.array([zlib.crc32(self[row].tobytes()) for row in range(len(self))], np.uint32)

    def stacked(self) -> np.ndarray:
        """Return arrays of equal length as one array, with the index as its first axis."""
        return self.values.reshape(len(self), -1, *self.values.shape[1:])


def cache_root() -> Path:
    return Path(os.environ.get("ANYRANK_CACHE") or platformdirs.user_cache_dir("anyrank")).expanduser().absolute()


def ensure_entry(
    folder: Path, fill: Callable[[Path], object], is_current: Callable[[Path], bool] = lambda folder: True
) -> None:
    """Unless the entry in `folder` is whole and current, call `fill` on an empty folder, which then takes its place.

    Such an entry is only read, so the cache may be read-only. Otherwise the first process to get the file lock fills
    the entry, and the others find it whole when their turn comes. Only its owner can read what is written.
    """

    def is_usable() -> bool:
        return matches_manifest(folder) and is_current(folder)

    if is_usable():
        return
    try:
        cache_root().mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
        folder.parent.mkdir(PRIVATE_FOLDER, exist_ok=True)
        folder.parent.chmod(PRIVATE_FOLDER)
        with FileLock(folder.with_suffix(".lock"), mode=PRIVATE_FILE):
            if not is_usable():
                with atomic_folder(folder) as partial:
                    fill(partial)
                    write_manifest(partial)
                    for path in partial.rglob("*"):
                        path.chmod(PRIVATE_FOLDER if path.is_dir() else PRIVATE_FILE)
    except OSError as error:
        raise DataError(
            f"Cannot use the cache in {cache_root()}: {reason_for(error)}. It has no whole entry for this data. "
            "Free some space, or set ANYRANK_CACHE to a writable folder of your own."
        ) from error


@contextmanager
def atomic_folder(folder: Path) -> Iterator[Path]:
    """Yield a temporary folder to fill. It replaces `folder` only if the block ends without an error."""
    partial = folder.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    try:
        partial.mkdir(PRIVATE_FOLDER)
        yield partial
        shutil.rmtree(folder, ignore_errors=True)
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def decode_once(files: Sequence[Any], decode: Callable[..., np.ndarray], **kwargs: Any) -> Arrays:
    """Return `decode(file, **kwargs)` for every file, from the cache unless a file or an argument has changed.

    Each of `files` is a path, or an object with a `file` or `files` attribute whose `str` identifies it.
    """
    arrays, failures = decode_readable(files, decode, **kwargs)
    if failures:
        lines = [f"{files[index]}: {cause}" for index, cause in failures.items()]
        raise DataError(f"Cannot read {len(failures)} file(s). Mend or remove them:{listing(lines)}")
    return arrays


def decode_readable(
    files: Sequence[Any], decode: Callable[..., np.ndarray], **kwargs: Any
) -> tuple[Arrays, dict[int, str]]:
    """Like `decode_once`, but leave out unreadable files. Also return why each of those failed, by its index."""

    def try_decode(file: Any) -> np.ndarray | str:
        """Return the file's contents, or the reason why it cannot be read."""
        try:
            if any(path.stat().st_size == 0 for path in _paths(file)):
                return "it is empty"
            with memory.decoding():
                # In some versions of Python, two threads that parse NumPy's headers at once can make one fail.
                with suppress(SystemError):
                    return decode(file, **kwargs)
                return decode(file, **kwargs)
        except Exception as error:  # Decoders raise all kinds of errors on a damaged file.
            return reason_for(error) or type(error).__name__

    failures: dict[int, str] = {}

    def is_current(folder: Path) -> bool:
        """The files that failed are tried again, since a missing decoder may have been installed by now."""
        try:
            with (folder / "index.npz").open("rb") as stream, np.load(stream) as stored:
                failed_before = dict(stored)["failed"].tolist()  # Reading every array checks the zip's own checksums.
        except (ValueError, EOFError, KeyError, zipfile.BadZipFile):
            return False
        for index in failed_before:
            result = try_decode(files[index])
            if not isinstance(result, str):
                return False
            failures[index] = result
        return True

    def fill(folder: Path) -> None:
        failures.clear()
        failures.update(_store(_map_in_threads(try_decode, files), folder))

    key = digest(VERSION, decode.__qualname__, kwargs, [stamp(file) for file in files])
    folder = cache_root() / "decoded" / key
    ensure_entry(folder, fill, is_current)
    return Arrays.open(folder), failures


def stamp(source: Any) -> tuple[object, ...]:
    """Return the path, size and times of a source's files, which change whenever one of the files does."""
    try:
        stats = [path.stat() for path in _paths(source)]
    except OSError:
        stats = []
    name = str(Path(str(source)).absolute())
    root = f"{cache_root()}{os.sep}"
    if name.startswith((f"{root}unpacked{os.sep}", f"{root}downloads{os.sep}")):
        # Making the cache read-only changes the ctime of its own files, and must not outdate what was decoded.
        return name, *[(stat.st_size, stat.st_mtime_ns) for stat in stats]
    return name, *[(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]


def _paths(source: Any) -> Sequence[Path]:
    if hasattr(source, "files"):
        return source.files
    if hasattr(source, "file"):
        return [source.file]
    return [source]


def _map_in_threads(function: Callable[[Any], np.ndarray | str], files: Sequence[Any]) -> Iterator[np.ndarray | str]:
    """Yield `function(file)` for each file in order. Only a few are begun ahead, so results cannot pile up."""
    num_threads = min(16, os.cpu_count() or 1)
    pending: deque[Future[np.ndarray | str]] = deque()
    with ThreadPoolExecutor(num_threads) as pool:
        for file in tqdm(files, desc="Decoding", leave=False, delay=2, disable=None, unit="file"):
            pending.append(pool.submit(function, file))
            if len(pending) > 4 * num_threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _store(results: Iterator[np.ndarray | str], folder: Path) -> dict[int, str]:
    """Write the arrays among `results` to `folder`. Return the other results, which are failures, by their index."""
    lengths = []
    checksums = []
    failures = {}
    hasher = hashlib.blake2b()
    template = np.zeros(0)  # An array without rows, which records the dtype and the shape of a row.
    with (folder / "values").open("wb") as stream:
        for index, result in enumerate(results):
            if isinstance(result, str):
                failures[index] = result
                continue
            raw = result.tobytes()
            stream.write(raw)
            hasher.update(raw)
            lengths.append(len(result))
            checksums.append(zlib.crc32(raw))
            template = result[:0].copy()
        stream.flush()
        os.fsync(stream.fileno())
    ends = np.cumsum(lengths, dtype=np.int64)
    np.savez(
        folder / "index.npz",
        ends=ends,
        row=template,
        contents=digest(hasher.digest(), ends),
        checksums=np.array(checksums, np.uint32),
        failed=np.array(list(failures), np.int64),
    )
    return failures
