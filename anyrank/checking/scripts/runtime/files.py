"""Sending the script's file operations through the overlay, so that the user's files stay as they are.

Python's own functions are replaced, and so are those of some libraries that open files from C++ or Rust.
"""

import builtins
import bz2
import errno
import inspect
import io
import os
import shutil
import sys
import tarfile
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from anyrank.trainers.findings import user_location

from .overlay import Overlay
from .patching import when_imported, wrap
from .recorder import recorder

WRITING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
CACHE_VARIABLES = ("XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "TORCH_HOME")

# For each library: its functions, the position of their path, and whether they write.
NATIVE_FUNCTIONS = {
    "safetensors": [("safe_open", 0, False), ("serialize_file", 1, True)],
    "cv2": [("imread", 0, False), ("imwrite", 0, True), ("VideoWriter", 0, True)],
    "SimpleITK": [("ReadImage", 0, False), ("WriteImage", 1, True)],
    "sqlite3": [("connect", 0, True)],
    "pyarrow.parquet": [("write_table", 1, True)],
}


class FileRedirection:
    overlay: Overlay

    def install(self) -> None:
        self.overlay = Overlay(recorder.settings.scratch, _cache_folders())
        self._folders_by_descriptor: dict[int, str] = {}
        self._wrap(builtins, "open", self._open)
        io.open = tarfile.bltn_open = bz2._builtin_open = builtins.open  # type: ignore[attr-defined]
        self._wrap(os, "open", self._os_open)
        for name in ("stat", "lstat", "access", "readlink", "statvfs", "chdir", "listxattr", "getxattr"):
            self._wrap(os, name, self._read)
        for name in ("chmod", "chown", "utime", "truncate", "setxattr"):
            self._wrap(os, name, self._change)
        for name in ("remove", "unlink"):
            self._wrap(os, name, self._remove)
        for name in ("rename", "replace"):
            self._wrap(os, name, self._move)
        self._wrap(os, "listdir", self._listdir)
        self._wrap(os, "scandir", self._scandir)
        self._wrap(os, "mkdir", self._mkdir)
        self._wrap(os, "rmdir", self._rmdir)
        self._wrap(os, "symlink", self._symlink)
        self._wrap(os, "link", self._link)
        self._wrap(shutil, "rmtree", self._rmtree)
        _refresh_unlink_in_tempfile()

        self._wrap(torch._C, "PyTorchFileWriter", partial(self._native, 0, True))
        self._wrap(torch.UntypedStorage, "from_file", partial(self._native, 0, False))
        for library in NATIVE_FUNCTIONS:
            when_imported(library, self._wrap_native_functions)
        when_imported("h5py", lambda h5py: self._wrap(h5py.File, "__init__", self._open_hdf5))
        sys.addaudithook(self._refuse_other_writes)

    def _wrap(self, owner: Any, name: str, replacement: Callable[..., Any]) -> None:
        def redirect(real: Any, /, *args: Any, **kwargs: Any) -> Any:
            if self.overlay.is_bypassed:
                return real(*args, **kwargs)
            try:
                with self.overlay.bypassed():
                    return replacement(real, *args, **kwargs)
            except OSError as error:
                if isinstance(error.filename, str):
                    error.filename = error.filename.removeprefix(self.overlay.copies)
                raise

        if hasattr(owner, name):
            real = getattr(owner, name)
            wrap(owner, name, redirect)
            for supported in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
                if inspect.isbuiltin(real) and real in supported:
                    supported.add(getattr(owner, name))

    def _absolute(self, path: Any, dir_fd: int | None = None, *, follows_links: bool = False) -> str:
        name = os.fsdecode(self._folders_by_descriptor[path] if isinstance(path, int) else path)
        if dir_fd is not None:
            name = os.path.join(self._folders_by_descriptor[dir_fd], name)
        return self.overlay.resolve(name, follows_links=follows_links)

    def _for_reading(self, path: Any, dir_fd: int | None = None, *, follows_links: bool = True) -> Any:
        """A file of the user's keeps the name that the script gave, which shows in `file.name` and in errors."""
        if isinstance(path, int) or not os.fspath(path):
            return path
        absolute = self._absolute(path, dir_fd, follows_links=follows_links)
        real_path = self.overlay.for_reading(absolute)
        is_as_given = real_path == absolute and dir_fd is None and os.path.exists(path) == os.path.exists(absolute)
        return path if is_as_given else real_path

    def _for_writing(self, path: Any, dir_fd: int | None = None, *, keeps_content: bool = False) -> Any:
        if isinstance(path, int):
            return path
        absolute = self._absolute(path, dir_fd, follows_links=True)
        if recorder.record.skipped_commands and not self.overlay.is_shared(absolute):
            os.makedirs(os.path.dirname(self.overlay.copies + absolute), exist_ok=True)  # `mkdir` may be among them.
        return self.overlay.for_writing(absolute, keeps_content=keeps_content)

    def _note_output(self, path: Any) -> None:
        if not isinstance(path, int) and not self.overlay.is_shared(self._absolute(path, follows_links=True)):
            recorder.record.written_files.setdefault(self._absolute(path), user_location())

    def _open(self, real: Any, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("opener"):  # It chooses the file itself, as those of `tempfile` do.
            kwargs["opener"] = self._outside_bypass(kwargs["opener"])
        elif set(mode) & set("wax+"):
            if "a" not in mode:  # Several ranks can append to one log without harm.
                self._note_output(file)
            file = self._for_writing(file, keeps_content="w" not in mode)
        else:
            file = self._for_reading(file)
        return real(file, mode, *args, **kwargs)

    def _outside_bypass(self, opener: Callable[..., int]) -> Callable[..., int]:
        def open_file(*args: Any) -> int:
            with self.overlay.bypassed(False):
                return opener(*args)

        return open_file

    def _os_open(self, real: Any, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> int:
        if flags & WRITING_FLAGS:
            return real(self._for_writing(path, dir_fd, keeps_content=not flags & os.O_TRUNC), flags, mode)
        descriptor = real(self._for_reading(path, dir_fd), flags, mode)
        self._folders_by_descriptor[descriptor] = self._absolute(path, dir_fd)
        return descriptor

    def _read(self, real: Any, path: Any, *args: Any, dir_fd: int | None = None, **kwargs: Any) -> Any:
        follows_links = real.__name__ not in ("lstat", "readlink") and kwargs.get("follow_symlinks", True)
        return real(self._for_reading(path, dir_fd, follows_links=follows_links), *args, **kwargs)

    def _change(self, real: Any, path: Any, *args: Any, dir_fd: int | None = None, **kwargs: Any) -> Any:
        return real(self._for_writing(path, dir_fd, keeps_content=True), *args, **kwargs)

    def _listdir(self, real: Any, path: Any = ".") -> list[Any]:
        names = [entry.name for entry in self.overlay.entries(self._absolute(path or ".", follows_links=True))]
        return list(map(os.fsencode, names)) if isinstance(path, bytes) else names

    def _scandir(self, real: Any, path: Any = ".") -> Any:
        prefix = "" if isinstance(path, int) else os.fsdecode(path or ".")
        return _Listing(self.overlay.entries(self._absolute(path or ".", follows_links=True)), prefix)

    def _mkdir(self, real: Any, path: Any, mode: int = 0o777, *, dir_fd: int | None = None) -> None:
        real(self._for_writing(path, dir_fd), mode)

    def _rmdir(self, real: Any, path: Any, *, dir_fd: int | None = None) -> None:
        absolute = self._absolute(path, dir_fd)
        if self.overlay.entries(absolute):
            raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY), absolute)
        self.overlay.remove(absolute)

    def _remove(self, real: Any, path: Any, *, dir_fd: int | None = None) -> None:
        real_path = self.overlay.for_reading(self._absolute(path, dir_fd))
        if os.path.isdir(real_path) and not os.path.islink(real_path):
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
        self.overlay.remove(self._absolute(path, dir_fd))

    def _rmtree(self, real: Any, path: Any, ignore_errors: bool = False, *args: Any, **kwargs: Any) -> None:
        try:
            self.overlay.remove(self._absolute(path, kwargs.get("dir_fd")))
        except OSError:
            if not ignore_errors:
                raise

    def _move(self, real: Any, src: Any, dst: Any, *, src_dir_fd: Any = None, dst_dir_fd: Any = None) -> None:
        source = self._absolute(src, src_dir_fd)
        target = self._absolute(dst, dst_dir_fd)
        self.overlay.move(source, target)
        if source in recorder.record.written_files:
            recorder.record.written_files[target] = recorder.record.written_files.pop(source)

    def _symlink(self, real: Any, src: Any, dst: Any, *args: Any, dir_fd: int | None = None, **kwargs: Any) -> None:
        link = self._absolute(dst, dir_fd)
        target = self._absolute(os.path.join(os.path.dirname(link), os.fsdecode(src)))
        if not (self.overlay.is_shared(link) and self.overlay.is_shared(target)):
            src = self.overlay.for_reading(target) if os.path.lexists(target) else self.overlay.copies + target
        real(src, self.overlay.for_writing(link, keeps_content=False))

    def _link(self, real: Any, src: Any, dst: Any, **kwargs: Any) -> None:
        real(self._for_writing(src, keeps_content=True), self._for_writing(dst))

    def _wrap_native_functions(self, library: ModuleType) -> None:
        for name, position, writes in NATIVE_FUNCTIONS[library.__name__]:
            real = getattr(library, name, None)
            # A part of the library, such as safetensors.torch, may have imported the function already.
            parts = [module for key, module in sys.modules.copy().items() if key.startswith(library.__name__)]
            for module in parts:
                if real is not None and getattr(module, "__dict__", {}).get(name) is real:
                    self._wrap(module, name, partial(self._native, position, writes))

    def _native(self, position: int, writes: bool, real: Any, /, *args: Any, **kwargs: Any) -> Any:
        def redirect(path: Any) -> Any:
            if not isinstance(path, str | Path) or str(path).startswith((":memory:", "file:")):
                return path
            if not writes:
                return str(self._for_reading(path))
            self._note_output(path)
            return self._for_writing(path, keeps_content=True)

        if len(args) > position:
            args = (*args[:position], redirect(args[position]), *args[position + 1 :])
        for name in kwargs.keys() & {"filename", "fileName", "database", "where"}:
            kwargs[name] = redirect(kwargs[name])
        return real(*args, **kwargs)

    def _open_hdf5(self, real: Any, file: Any, name: Any, mode: str = "r", *args: Any, **kwargs: Any) -> None:
        self._native(1, mode != "r", real, file, name, mode, *args, **kwargs)

    def _refuse_other_writes(self, event: str, args: tuple[Any, ...]) -> None:
        """Python reports here what the replaced functions have not seen, such as the use of `io.FileIO`."""
        if event == "open" and args[2] & WRITING_FLAGS:
            paths = args[:1]
        elif event in ("os.remove", "os.rmdir", "os.mkdir", "os.truncate", "os.rename"):
            paths = args[:2]
        else:
            return
        for path in paths:
            is_seen = self.overlay.is_bypassed or isinstance(path, int) or path is None
            if not is_seen and not self.overlay.is_shared(os.path.abspath(os.fsdecode(path))):
                raise PermissionError(errno.EACCES, "anyrank check cannot redirect this write, and refuses it", path)


class _Entry:
    """A directory entry whose `path` is the one that the script expects, even if the file is a copy."""

    def __init__(self, entry: os.DirEntry[str], folder: str) -> None:
        self._entry = entry
        self.path = os.path.join(folder, entry.name)

    def __fspath__(self) -> str:
        return self.path

    def __getattr__(self, name: str) -> Any:
        return getattr(self._entry, name)


class _Listing:
    """Stands in for the iterator of `os.scandir`."""

    def __init__(self, entries: list[os.DirEntry[str]], folder: str) -> None:
        self._entries = (_Entry(entry, folder) for entry in entries)

    def __iter__(self) -> Iterator[_Entry]:
        return self

    def __next__(self) -> _Entry:
        return next(self._entries)

    def __enter__(self) -> "_Listing":
        return self

    def close(self, *exception: Any) -> None:
        self._entries.close()

    __exit__ = close


def _refresh_unlink_in_tempfile() -> None:
    """`tempfile` keeps the real `os.unlink` as a default argument."""
    for method in vars(tempfile._TemporaryFileCloser).values():  # type: ignore[attr-defined]
        if inspect.isfunction(method) and method.__defaults__:
            method.__defaults__ = tuple(os.unlink if callable(each) else each for each in method.__defaults__)


def _cache_folders() -> list[Path]:
    """Downloads of pretrained weights are kept, unless the script's own files are in such a folder."""
    folders = [Path.home() / ".cache", *(Path(os.environ[name]) for name in CACHE_VARIABLES if os.environ.get(name))]
    own_paths = (Path.cwd(), recorder.settings.script)
    folders = [folder.expanduser().resolve() for folder in folders]
    return [folder for folder in folders if not any(path.is_relative_to(folder) for path in own_paths)]


file_redirection = FileRedirection()
