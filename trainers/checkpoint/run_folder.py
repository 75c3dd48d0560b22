"""A run's folder. Only the main rank writes to it, and a crash never leaves a file half written."""

import glob
import json
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, Self

import yaml
from filelock import FileLock, Timeout

from ..errors import RunError, UsageError
from ..options import FORMAT_VERSION, Options
from .config_file import read_options

CONFIG = "config.yaml"
METRICS = "metrics.jsonl"
SUMMARY = "summary.json"
REPORT = "report.html"
LAST_WEIGHTS = "model.safetensors"
BEST_WEIGHTS = "best.safetensors"
EMA_WEIGHTS = "ema.safetensors"
CHECKPOINTS = "checkpoints"
RECIPE_SOURCE = "recipe-source"
RUN_FILES = (CONFIG, METRICS, SUMMARY, REPORT, LAST_WEIGHTS, BEST_WEIGHTS, EMA_WEIGHTS, CHECKPOINTS, RECIPE_SOURCE)

DEFAULT_PARENT = Path("runs")
MIN_BACKGROUND_BYTES = 2**22  # A smaller file reaches the disk in a moment.

Contents = bytes | str | Iterable[bytes | memoryview] | Callable[[BinaryIO], None]  # The last writes them itself.


class RunFolder:
    """Locks the folder against other jobs, until its context ends or the process does."""

    def __init__(self, options: Options) -> None:
        self._background = ThreadPoolExecutor(max_workers=1)
        self._pending: list[Future[None]] = []
        self._may_flush_later = False
        try:
            self.path = options.out or _make_default_folder(options.name)
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = FileLock(self.path / ".lock", thread_local=False)
            self._lock.acquire(timeout=3)  # A job that was just killed needs a moment to let go.
            for leftover in (*self.path.glob(".*.partial"), *self.path.glob(f"{CHECKPOINTS}/.*.partial")):
                leftover.unlink()
        except Timeout:
            raise UsageError(f"Another job is writing to {self.path}. Stop it, or choose another --out.") from None
        except OSError as error:
            path = options.out or DEFAULT_PARENT
            raise UsageError(f"Cannot write to {path}: {error.strerror}. Choose another --out.") from None

        existing = [name for name in RUN_FILES if (self.path / name).exists()]
        if existing and not (options.resume and _holds_a_run(self.path)):
            self._lock.release()
            names = ", ".join(existing)
            if _holds_a_run(self.path):
                raise UsageError(
                    f"{self.path} already holds a run ({names}). Add --resume to carry on with it, or choose another "
                    "--out."
                )
            raise UsageError(
                f"{self.path} holds no run, but files that one would replace ({names}). Choose another --out."
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self._background.shutdown()
        self._lock.release()

    def write(self, name: str, contents: Contents) -> None:
        file = self.path / name
        with _explain_write_error(file):
            is_flushed = _write_atomically(file, contents, may_flush_later=self._may_flush_later)
        if not is_flushed:
            self._pending.append(self._background.submit(_flush, file))

    @contextmanager
    def flushing_in_background(self) -> Iterator[None]:
        """Inside this context, `write` returns as soon as the operating system has a large file's contents.

        The file is then whole even if this process is killed. Only a power cut can still damage it, so what it replaces
        must be removed with `remove_after_writes`.
        """
        self._may_flush_later = True
        try:
            yield
        finally:
            self._may_flush_later = False

    def remove_after_writes(self, files: Iterable[Path]) -> None:
        earlier_writes = list(self._pending)

        def remove() -> None:
            for write in earlier_writes:
                write.result()  # If that has failed, the files stay.
            for file in files:
                file.unlink()

        if earlier_writes:
            self._pending.append(self._background.submit(remove))
        else:
            remove()

    def wait_for_disk(self) -> None:
        """Raises the error of any write that has failed in the background."""
        while self._pending:
            self._pending.pop(0).result()

    def write_config(self, options: Options) -> None:
        config = {"format_version": FORMAT_VERSION} | options.stored()
        self.write(CONFIG, yaml.safe_dump(config, sort_keys=False))

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        self.write(SUMMARY, json.dumps(json_safe(summary), indent=2) + "\n")

    def status(self) -> str | None:
        """Return the status that the latest job has left in the summary."""
        try:
            return json.loads((self.path / SUMMARY).read_bytes())["status"]
        except (OSError, ValueError, KeyError, TypeError, RecursionError):
            return None

    def append_metrics(self, row: Mapping[str, Any]) -> None:
        file = self.path / METRICS
        with _explain_write_error(file), file.open("a", encoding="utf-8") as stream:
            stream.write(json.dumps(json_safe(row)) + "\n")

    def sync_metrics(self) -> None:
        _fsync(self.path / METRICS)

    def truncate_metrics(self, rows: int, step: int) -> None:
        """Drop the rows after the first `rows`, and those after `step`. A resumed run is about to write them again."""
        kept = [row for row in read_metrics(self.path)[:rows] if row["step"] <= step]
        self.write(METRICS, "".join(json.dumps(row) + "\n" for row in kept))


def _holds_a_run(folder: Path) -> bool:
    """A config.yaml alone may be the user's own, even if it began as a copy of a run's."""
    config = folder / CONFIG
    has_more = any((folder / name).exists() for name in (METRICS, SUMMARY, CHECKPOINTS, LAST_WEIGHTS))
    return has_more and config.is_file() and b"format_version" in config.read_bytes()


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    rows = []
    with suppress(FileNotFoundError):
        for line in (folder / METRICS).read_bytes().splitlines():
            with suppress(ValueError, RecursionError):  # A crash may have cut the last line short.
                rows.append(json.loads(line))
    return rows


def run_folder_of(weights: Path) -> Path | None:
    """Return the folder that is meant, or the one that holds this file as a run's own weights."""
    if weights.is_dir():
        return weights
    return weights.parent if weights.name in (BEST_WEIGHTS, LAST_WEIGHTS, EMA_WEIGHTS) else None


def stored_options(folder: Path) -> dict[str, Any]:
    """Return the options that a resumed run starts from. `max_steps` paused an earlier job, and is left out."""
    if not (folder / CONFIG).is_file():
        return {}
    options = read_options(folder / CONFIG)
    options.pop("max_steps", None)
    return options


def write_file(file: Path, contents: bytes | str) -> None:
    """Write a file atomically, outside of a training job."""
    try:
        _write_atomically(file, contents)
    except OSError as error:
        raise UsageError(f"Cannot write {file}: {error.strerror}.") from None


def json_safe(value: Any) -> Any:
    """Replace NaN and infinity, which JSON does not have, with None."""
    if isinstance(value, Mapping):
        return {key: json_safe(item) for key, item in value.items()}
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


def newest_default_folder(name: str) -> Path:
    """Return the latest of runs/NAME, runs/NAME-2 and so on."""
    return _default_folder(name, _newest_number(name))


def _make_default_folder(name: str) -> Path:
    number = _newest_number(name)
    while True:
        folder = _default_folder(name, number)
        folder.parent.mkdir(exist_ok=True)
        try:
            folder.mkdir()
            return folder
        except FileExistsError:
            number += 1


def _default_folder(name: str, number: int) -> Path:
    return DEFAULT_PARENT / (name if number == 1 else f"{name}-{number}")


def _newest_number(name: str) -> int:
    suffixes = [path.name.removeprefix(f"{name}-") for path in DEFAULT_PARENT.glob(f"{glob.escape(name)}-*")]
    return max([1, *(int(suffix) for suffix in suffixes if suffix.isdecimal())])


def _write_atomically(file: Path, contents: Contents, *, may_flush_later: bool = False) -> bool:
    """Write under another name, flush to the disk, and only then rename. Returns False if the flush was left out."""
    if isinstance(contents, str):
        contents = contents.encode(errors="backslashreplace")
    partial = file.with_name(f".{file.name}.partial")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as stream:
            if callable(contents):
                contents(stream)
            else:
                stream.writelines([contents] if isinstance(contents, bytes) else contents)
            size = stream.seek(0, os.SEEK_END)
            stream.flush()
            flushes_now = size < MIN_BACKGROUND_BYTES or not may_flush_later
            if flushes_now:
                os.fsync(stream.fileno())
        partial.replace(file)
    finally:
        with suppress(OSError):
            partial.unlink()
    if flushes_now:
        _fsync(file.parent)
    return flushes_now


def _flush(file: Path) -> None:
    with _explain_write_error(file), file.open("rb+") as stream:
        os.fsync(stream.fileno())
    _fsync(file.parent)


def _fsync(path: Path) -> None:
    with suppress(OSError):  # Not every system can sync a folder.
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def _explain_write_error(file: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(
            f"Cannot write {file}: {error.strerror}. Earlier checkpoints are whole. "
            "Free some space or mend the folder, then run again with --resume."
        ) from None
