"""Finding the files to predict for, each under a name that tells it from the others."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from anyrank.data.files import archives
from anyrank.data.files.sources import locate
from anyrank.data.folders import files_under
from anyrank.data.formats.images import is_image, measure_image, misfit, stem_of
from anyrank.trainers import UsageError

from .request import PredictRequest

Source = TypeVar("Source")


def find_inputs(given: Sequence[str], list_files: Callable[[Path], Iterable[Path]]) -> dict[Path, Path]:
    """Return each file with its name. `list_files` returns the wanted files in a folder.

    A name is the file's path within the given folder, with as many folders above as it takes to be unique.
    """
    depths: dict[Path, int] = {}  # How many components of each file's path its name has.
    for text in given:
        path = Path(text).expanduser().absolute()
        if not path.exists():
            raise UsageError(f"There is no file or folder {path}.")
        if path.is_file() and not archives.SUFFIX.search(path.name):
            depths.setdefault(path, 1)
            continue
        root = locate(path, {})
        files = list(list_files(root))
        if not files:
            raise UsageError(f"Found nothing in {path} that this model reads.")
        for file in files:
            depths[file] = len(file.relative_to(root).parts)

    while True:
        names = {file: _last_components(file, depth) for file, depth in depths.items()}
        counts = Counter(names.values())
        ambiguous = [file for file, name in names.items() if counts[name] > 1 and depths[file] < len(file.parts)]
        if not ambiguous:
            return names
        for file in ambiguous:
            depths[file] += 1


def _last_components(file: Path, count: int) -> Path:
    components = [part for part in file.parts[1:] if part != ".."]
    return Path(*components[-count:])


def output_stems(names: Mapping[Source, Path], out: Path) -> dict[Source, Path]:
    """Return each input's output path, without a suffix. Only a.png and a.jpg side by side keep theirs."""
    stems = {file: name.with_name(stem_of(name)) for file, name in names.items()}
    counts = Counter(stems.values())
    return {file: out / (stem if counts[stem] == 1 else names[file]) for file, stem in stems.items()}


def find_images(
    given: Sequence[str],
    request: PredictRequest,
    channels: int,
    is_wanted: Callable[[Path, Path], bool] = lambda file, root: True,
) -> dict[Path, Path]:
    """Like `find_inputs`, for images that can be read and turned into so many `channels`."""

    def list_images(root: Path) -> Iterable[Path]:
        return files_under(root, lambda file: is_image(file) and is_wanted(file, root))

    names = find_inputs(given, list_images)
    for file, (file_channels, *_) in request.bad_files.survey(list(names), measure_image).items():
        problem = misfit(int(file_channels), channels)
        if problem:
            request.bad_files.add(file, problem)
    return request.without_bad_files(names)
