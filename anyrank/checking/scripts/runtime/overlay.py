"""A copy-on-write view of the file system, in which the script reads the user's files and changes only copies.

A write to /home/me/best.pt goes to SCRATCH/files/home/me/best.pt, and later reads find it there. Deleting a file of the
user's leaves a marker that hides it. All of this is on disk, so the script's processes share one view.
"""

import errno
import os
import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

MOST_LINKS = 40
MARKER = ".anyrank-deleted"
SYSTEM_FOLDERS = ("/dev/", "/proc/", "/sys/")


class Overlay:
    """Its methods take and return absolute paths. Call them inside `bypassed()`."""

    def __init__(self, scratch: Path, shared_folders: list[Path]) -> None:
        self.copies = str(scratch / "files")
        self.markers = str(scratch / "deleted")
        self._shared = tuple(f"{folder}/" for folder in (scratch, *shared_folders))
        self._state = threading.local()

    @property
    def is_bypassed(self) -> bool:
        return getattr(self._state, "is_bypassed", False)

    @contextmanager
    def bypassed(self, is_bypassed: bool = True) -> Iterator[None]:
        """Inside this context, the functions of `os` see the real file system."""
        previous = self.is_bypassed
        self._state.is_bypassed = is_bypassed
        try:
            yield
        finally:
            self._state.is_bypassed = previous

    def resolve(self, path: str, *, follows_links: bool) -> str:
        """Return the one absolute name of a file, so that no link can lead a write out of the overlay.

        Links among its folders are always followed. `follows_links` says whether to follow the file itself too.
        """
        folder, name = os.path.split(path.rstrip("/") or path)
        if follows_links or name in ("", ".", ".."):
            return self._real_path(path)
        return os.path.join(self._real_path(folder or "."), name)

    def _real_path(self, path: str) -> str:
        """A link may be the user's or the script's, and may lead to another of either kind."""
        path = self._without_prefix(os.path.realpath(path))
        for _ in range(MOST_LINKS):
            resolved = self._without_prefix(os.path.realpath(self.copies + path))
            if resolved == path:
                break
            path = self._without_prefix(os.path.realpath(resolved))
        return path

    def _without_prefix(self, path: str) -> str:
        return (path.removeprefix(self.copies) or "/") if f"{path}/".startswith(f"{self.copies}/") else path

    def is_shared(self, path: str) -> bool:
        """Whether writes to `path` really go there."""
        is_system_file = path.startswith(SYSTEM_FOLDERS) and not path.startswith("/dev/shm")  # People keep data there.
        return is_system_file or f"{path}/".startswith(self._shared)

    def for_reading(self, path: str) -> str:
        if self.is_shared(path):
            return path
        copy = self.copies + path
        is_folder_on_both_sides = os.path.isdir(copy) and os.path.isdir(path)
        if self._is_deleted(path) or (os.path.lexists(copy) and not is_folder_on_both_sides):
            return copy
        return path

    def for_writing(self, path: str, *, keeps_content: bool) -> str:
        """Return where a write goes. The folder is there if the script's folder exists, and so is the old content."""
        if self.is_shared(path):
            return path
        copy = self.copies + path
        if os.path.isdir(self.for_reading(os.path.dirname(path))):
            os.makedirs(os.path.dirname(copy), exist_ok=True)
        if os.path.exists(path) and not os.path.lexists(copy) and not self._is_deleted(path):
            if os.path.isdir(path):
                os.makedirs(copy, exist_ok=True)
            elif keeps_content:
                shutil.copyfile(path, copy)
            else:
                Path(copy).touch()
        return copy

    def folders_to_list(self, path: str) -> list[str]:
        """Return the real folders whose entries make up a folder. An entry of the first hides one of the second."""
        folders = [self.copies + path]
        if not self._is_deleted(path):
            folders.append(path)
        existing = [folder for folder in folders if os.path.isdir(folder)]
        return [path] if self.is_shared(path) else existing or [self.for_reading(path)]

    def entries(self, path: str) -> list[os.DirEntry[str]]:
        entries: dict[str, os.DirEntry[str]] = {}
        has_markers = os.path.isdir(self.markers + path)
        for folder in reversed(self.folders_to_list(path)):
            with os.scandir(folder) as listing:
                for entry in listing:
                    is_hidden = has_markers and folder == path and self._is_deleted(os.path.join(path, entry.name))
                    if not is_hidden:
                        entries[entry.name] = entry
        return list(entries.values())

    def remove(self, path: str) -> None:
        """Remove a file, or a folder with all that it holds."""
        if not os.path.lexists(self.for_reading(path)):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
        target = path if self.is_shared(path) else self.copies + path
        if os.path.isdir(target) and not os.path.islink(target):
            shutil.rmtree(target)
        else:
            with suppress(FileNotFoundError):
                os.unlink(target)
        if os.path.lexists(path):
            marker = Path(self.markers + path + MARKER)
            marker.parent.mkdir(parents=True, exist_ok=True)
            marker.touch()

    def move(self, source: str, target: str) -> None:
        self._copy_all(source)
        moved = self.for_writing(source, keeps_content=True)
        destination = self.for_writing(target, keeps_content=False)
        os.replace(moved, destination)
        if os.path.lexists(self.for_reading(source)) and source != target:
            self.remove(source)

    def _copy_all(self, path: str) -> None:
        copy = self.for_writing(path, keeps_content=True)
        if os.path.isdir(copy) and not os.path.islink(copy) and not self.is_shared(path):
            for entry in self.entries(path):
                self._copy_all(os.path.join(path, entry.name))

    def _is_deleted(self, path: str) -> bool:
        if not os.path.isdir(self.markers):
            return False
        return any(os.path.exists(f"{self.markers}{each}{MARKER}") for each in (path, *Path(path).parents))
