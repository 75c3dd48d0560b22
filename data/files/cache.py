"""Files are decoded once, into the user's cache. Every rank and worker maps the same pages from there."""

import hashlib
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs
from filelock import FileLock
from tqdm import tqdm

from ..errors import DataError, listing
from ..parts import digest

VERSION = 3  # raise it whenever a decoder's output changes


class Arrays:
    """Arrays of one dtype that differ at most in length, stored end to end."""

    def __init__(self, values: np.ndarray, ends: np.ndarray, contents: str, folder: Path | None = None) -> None:
        self.values, self.ends, self.contents, self.folder = values, ends, contents, folder

    @classmethod
    def of(cls, arrays: Sequence[np.ndarray]) -> "Arrays":
        values, ends = np.concatenate(arrays), np.cumsum([len(array) for array in arrays])
        return cls(values, ends, digest(values, ends))

    @classmethod
    def open(cls, folder: Path) -> "Arrays":
        with np.load(folder / "index.npz") as index:
            ends, row, contents = index["ends"], index["row"], str(index["contents"])
        values = np.memmap(folder / "values", row.dtype, "r", shape=(ends[-1], *row.shape[1:])) if len(ends) else row
        return cls(np.asarray(values), ends, contents, folder)

    def __reduce__(self) -> tuple[Any, ...]:  # a spawned worker maps the file again instead of copying it
        if self.folder:
            return Arrays.open, (self.folder,)
        return Arrays, (self.values, self.ends, self.contents)

    def __len__(self) -> int:
        return len(self.ends)

    def __getitem__(self, index: int) -> np.ndarray:
        return self.values[self.ends[index - 1] if index else 0 : self.ends[index]]

    def stacked(self) -> np.ndarray:
        """Arrays of equal length as one, with the index as its first axis."""
        return self.values.reshape(len(self), -1, *self.values.shape[1:])


@contextmanager
def cache_entry(*names: str) -> Iterator[Path]:
    """A path in the cache, held against all other processes: the first fills it while the rest wait."""
    root = Path(os.environ.get("ANYRANK_CACHE") or platformdirs.user_cache_dir("anyrank")).expanduser()
    entry = root.absolute().joinpath(*names)
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(entry.with_suffix(".lock")):
            yield entry
    except OSError as error:
        raise DataError(
            f"Cannot use the cache in {root}: {error.strerror or error}. "
            "Free some space, or set ANYRANK_CACHE to a writable folder."
        ) from error


@contextmanager
def filling(folder: Path) -> Iterator[Path]:
    """A folder that takes the place of `folder` once it is whole."""
    shutil.rmtree(partial := folder.with_suffix(".partial"), ignore_errors=True)
    try:
        partial.mkdir()
        yield partial
        shutil.rmtree(folder, ignore_errors=True)
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def decode_once(files: Sequence[Any], decode: Callable[..., np.ndarray], **settings: Any) -> Arrays:
    """`decode(file, **settings)` for every file, from the cache unless a file or a setting has changed.

    In place of a path may stand something that has a `file` or several `files`, and names itself.
    """
    arrays, faults = decode_readable(files, decode, **settings)
    if faults:
        lines = [f"{files[index]}: {cause}" for index, cause in faults.items()]
        raise DataError(f"Cannot read {len(faults)} file(s). Mend or remove them:{listing(lines)}")
    return arrays


def decode_readable(
    files: Sequence[Any], decode: Callable[..., np.ndarray], **settings: Any
) -> tuple[Arrays, dict[int, str]]:
    """The same for the files that can be read, and why each of the others cannot, by its index."""

    def attempt(file: Any) -> np.ndarray | str:
        try:
            if any(not path.stat().st_size for path in _paths(file)):
                return "it is empty"
            return decode(file, **settings)
        except Exception as error:  # decoders raise all sorts on a damaged file
            return str(getattr(error, "strerror", None) or error) or type(error).__name__

    key = digest(VERSION, decode.__qualname__, settings, [stamp(file) for file in files])
    with cache_entry("decoded", key) as folder:
        if folder.exists():
            with np.load(folder / "index.npz") as index:
                retried = {number: attempt(files[number]) for number in index["failed"].tolist()}
            faults = {number: result for number, result in retried.items() if isinstance(result, str)}
            if len(faults) == len(retried):  # or else a missing decoder has been installed since
                return Arrays.open(folder), faults
        with filling(folder) as partial:
            faults = _store(_in_threads(attempt, files), partial)
        return Arrays.open(folder), faults


def stamp(source: Any) -> tuple[object, ...]:
    try:
        statuses = [(each.st_size, each.st_mtime_ns, each.st_ctime_ns) for each in map(Path.stat, _paths(source))]
    except OSError:
        statuses = []
    return str(Path(str(source)).absolute()), *statuses


def _paths(source: Any) -> Sequence[Path]:
    return getattr(source, "files", None) or [getattr(source, "file", source)]


def _in_threads(work: Callable[[Any], np.ndarray | str], files: Sequence[Any]) -> Iterator[np.ndarray | str]:
    """A few at a time, so that results cannot pile up."""
    bar = tqdm(None, "Decoding", len(files), leave=False, delay=2, disable=None, unit="file")
    with bar, ThreadPoolExecutor(threads := min(16, os.cpu_count() or 1)) as pool:
        for start in range(0, len(files), 16 * threads):
            for result in pool.map(work, files[start : start + 16 * threads]):
                bar.update()
                yield result


def _store(results: Iterator[np.ndarray | str], folder: Path) -> dict[int, str]:
    lengths, hashed, faults, row = [], hashlib.blake2b(), {}, np.zeros(0)
    with (folder / "values").open("wb") as values:
        for number, result in enumerate(results):
            if isinstance(result, str):
                faults[number] = result
                continue
            lengths.append(len(result))
            hashed.update(raw := result.tobytes())
            values.write(raw)
            row = result[:0].copy()
        values.flush()
        os.fsync(values.fileno())
    ends, failed = np.cumsum(lengths, dtype=np.int64), np.array(list(faults), np.int64)
    np.savez(folder / "index.npz", ends=ends, row=row, contents=digest(hashed.digest(), ends), failed=failed)
    return faults
