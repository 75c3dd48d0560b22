"""The files to predict for, each under a name that tells it from the others."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from anyrank.data.files.archives import SUFFIX as ARCHIVE
from anyrank.data.files.sources import locate
from anyrank.trainers import UsageError


def find_inputs(given: Sequence[str], under: Callable[[Path], Iterable[Path]]) -> dict[Path, Path]:
    """Each file with its name: its path in its folder, and as many folders above as it takes to be unique."""
    depths: dict[Path, int] = {}
    for path in (Path(each).expanduser().absolute() for each in given):
        if not path.exists():
            raise UsageError(f"There is no file or folder {path}.")
        if path.is_file() and not ARCHIVE.search(path.name):
            depths.setdefault(path, 1)
            continue
        root = locate(path, {})
        if not (files := list(under(root))):
            raise UsageError(f"Found nothing in {path} that this model reads.")
        depths |= {file: len(file.relative_to(root).parts) for file in files}
    while True:
        names = {
            file: Path(*[part for part in file.parts[1:] if part != ".."][-depth:]) for file, depth in depths.items()
        }
        counts = Counter(names.values())
        if not (twins := [file for file, name in names.items() if counts[name] > 1 and depths[file] < len(file.parts)]):
            return names
        depths |= {file: depths[file] + 1 for file in twins}
