"""What a sandbox allows, and how it keeps the user's files."""

import os
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

CACHE_VARIABLES = ("XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "TORCH_HOME", "ANYRANK_CACHE")


class Protection(Enum):
    OVERLAY = "overlay mounts in a user namespace"  # Every write works, and goes to the scratch folder.
    LANDLOCK = "Landlock"  # The code works in a copy of its folder, and a write to any other place fails.
    NONE = "nothing"


@dataclass(frozen=True)
class Permissions:
    """These are --allow-writes and --allow-uploads."""

    writes: bool = False
    uploads: bool = False


@dataclass(frozen=True)
class Plan:
    scratch: Path
    protection: Protection
    allows_uploads: bool
    working_folder: Path
    outputs: frozenset[Path]  # The files and folders that the code is likely to write to.
    environment: dict[str, str]

    def inside(self, path: Path) -> Path:
        """Return the path under which the code can change the user's `path`."""
        if self.protection is Protection.LANDLOCK:
            return self.copies / path.relative_to("/")
        return path

    def inside_argument(self, argument: str) -> str:
        """The same for an argument such as /data/out or --out=/data/out. Any other stays as it is."""
        flag, equals, value = argument.partition("=") if argument.startswith("-") else ("", "", argument)
        if self.protection is Protection.LANDLOCK and value.startswith("/") and Path(value).parent.parent.is_dir():
            return f"{flag}{equals}{self.copies}{value}"
        return argument

    def outside(self, path: Path) -> Path:
        """This is the reverse of `inside`."""
        if path.is_relative_to(self.copies):
            return "/" / path.relative_to(self.copies)
        return path

    @property
    def copies(self) -> Path:
        return self.scratch / "copies"

    @property
    def temporary_folder(self) -> Path:
        return self.scratch / "tmp"


def cache_folders() -> list[Path]:
    """Libraries keep their downloads in these."""
    named = [Path(os.environ[name]).expanduser().absolute() for name in CACHE_VARIABLES if os.environ.get(name)]
    return [Path.home() / ".cache", *named]
