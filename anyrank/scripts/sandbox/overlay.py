"""A new root folder that looks like the real one, but sends every change to the scratch folder.

An overlay mount shows a "lower" folder, and keeps all changes to it in an "upper" one. In a user namespace, the kernel
refuses a lower folder that has mounts below it, as `/` has. Such a folder is rebuilt in the scratch folder, and each
of its subfolders gets an overlay of its own.
"""

import itertools
import os
import shutil
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from . import linux
from .outputs import LARGEST_FILE_COPIED_AHEAD
from .plan import Plan

READ_ONLY_FOLDERS = (Path("/dev"), Path("/sys"))  # A device can still be written to, but not be deleted.
PROCESSES = Path("/proc")
SHARED_MEMORY = Path("/dev/shm")


def enter_overlay(plan: Plan) -> None:
    """Call this in new namespaces."""
    linux.make_mounts_private()
    root = _NewRoot(plan)
    root.show(Path("/"))
    if SHARED_MEMORY.is_dir() and not SHARED_MEMORY.is_symlink():
        root.show(SHARED_MEMORY)
    linux.mount("proc", root.inside(PROCESSES))
    linux.bind(plan.scratch, root.inside(plan.scratch))  # The command reads the code's results there.
    os.chroot(root.folder)
    os.chdir(plan.working_folder)


class _NewRoot:
    def __init__(self, plan: Plan) -> None:
        self.outputs = plan.outputs
        self.layers = plan.scratch / "layers"
        self.folder = self.layers / "root"
        self._layer_numbers = itertools.count()

        mounts = [Path(mount.mountpoint) for mount in psutil.disk_partitions(all=True)]
        self._above_mounts = {parent for mount in mounts for parent in mount.parents}
        self._known_paths = {path for end in (*mounts, *self.outputs) for path in (end, *end.parents)}

        try:
            self._try_an_overlay()
        except OSError:  # NFS cannot hold an upper folder, and neither can the file system of a container. Memory can.
            linux.mount("tmpfs", self.layers)
            self._try_an_overlay()
        self.folder.mkdir()

    def _try_an_overlay(self) -> None:
        empty = self.layers / "empty"
        empty.mkdir(parents=True)
        self._mount_overlay(empty, empty)
        (empty / "file").touch()

    def inside(self, path: Path) -> Path:
        return self.folder / path.relative_to("/")

    def show(self, folder: Path) -> None:
        """Make a real folder appear in the new root."""
        if folder in READ_ONLY_FOLDERS:
            linux.bind_read_only(folder, self.inside(folder))
        elif folder == SHARED_MEMORY:
            self._mount_overlay(folder, self.inside(folder))
        elif folder in self._above_mounts:
            self._rebuild(folder)
        else:
            try:
                self._mount_overlay(folder, self.inside(folder))
            except OSError:  # Some file systems, such as FAT, cannot be a lower folder.
                linux.bind_read_only(folder, self.inside(folder))

    def _rebuild(self, folder: Path) -> None:
        entries = {path for path in self._known_paths if path.parent == folder and path != folder}
        with suppress(OSError):  # One may be allowed to pass through a folder, but not to list it.
            entries.update(folder.iterdir())

        for entry in entries:
            target = self.inside(entry)
            try:
                is_link, is_folder, is_file = entry.is_symlink(), entry.is_dir(), entry.is_file()
            except OSError:  # The user could not reach it either.
                continue
            if is_link:
                target.symlink_to(entry.readlink())
            elif is_folder:
                target.mkdir()
                if entry != PROCESSES:
                    self.show(entry)
            elif is_file and self._needs_copy(entry):
                shutil.copy2(entry, target)
            elif is_file:
                target.touch()
                linux.bind_read_only(entry, target)

    def _needs_copy(self, file: Path) -> bool:
        is_likely_output = file.parent in self.outputs and file.stat().st_size <= LARGEST_FILE_COPIED_AHEAD
        return (is_likely_output or file in self.outputs) and os.access(file, os.R_OK | os.W_OK)

    def _mount_overlay(self, lower: Path, target: Path) -> None:
        layer = self.layers / str(next(self._layer_numbers))
        folders = {"lowerdir": lower, "upperdir": layer / "upper", "workdir": layer / "work"}
        folders["upperdir"].mkdir(parents=True)
        folders["workdir"].mkdir()
        self._copy_up_outputs(lower, folders["upperdir"])

        options = ["userxattr", "volatile"]  # With `volatile`, nothing waits for the disk.
        with ExitStack() as stack:
            for name, folder in folders.items():  # A folder's own name could have a comma or a colon.
                descriptor = os.open(folder, os.O_PATH)
                stack.callback(os.close, descriptor)
                options.append(f"{name}=/proc/self/fd/{descriptor}")
            linux.mount("overlay", target, ",".join(options))

    def _copy_up_outputs(self, lower: Path, upper: Path) -> None:
        """Before a write, the kernel copies the file and the folders above it to the upper folder, with their owners.

        That fails if one of them belongs to another user or group, as /scratch/users does, since the namespace knows
        only the user's own. So the likely places are copied here.
        """
        for output in self.outputs:
            if output.is_relative_to(lower):
                copy = upper / output.relative_to(lower)
                with suppress(OSError):
                    if output.is_dir():
                        copy.mkdir(parents=True, exist_ok=True)
                    elif output.is_file() and self._needs_copy(output):
                        copy.parent.mkdir(parents=True, exist_ok=True)
                        shutil.copy2(output, copy)
