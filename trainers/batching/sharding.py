"""Finding the line at which a recipe splits its data by rank, once the ranks are known to have different data."""

import inspect
import linecache
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from ..findings import LIBRARY_PATHS, SourceLocation, definition_location
from ..introspection import is_user_class
from ..recipe import Recipe, all_phases, learning_functions
from .stream import Stream

NAMES_A_RANK = re.compile(r"rank\b|world_size|num_replicas|process_index|num_processes", re.IGNORECASE)
SPLITS_BY_RANK = re.compile(r"split_dataset_by_node\(|\.shard\(|get_world_size\(|WORLD_SIZE")


def streams_of(recipe: Recipe) -> list[Stream]:
    return [dataset for dataset in (recipe.train, recipe.val, recipe.test) if isinstance(dataset, Stream)]


def sharding_location(recipe: Recipe) -> SourceLocation | None:
    """Search the classes of the user's streams and sampler, and then the file that has the loss."""
    sources: list[Any] = [stream.source for stream in streams_of(recipe)]
    if recipe._batching.sampler:
        sources.append(recipe._batching.sampler.sampler)
    for source in sources:
        location = _first_match(NAMES_A_RANK, _lines_of_class(type(source)))
        if location:
            return location

    loss = definition_location(learning_functions(all_phases(recipe)[0])[0])
    if loss is None or loss.file.startswith(LIBRARY_PATHS):
        return None
    line_count = len(linecache.getlines(loss.file))
    return _first_match(SPLITS_BY_RANK, (SourceLocation(loss.file, line) for line in range(1, line_count + 1)))


def _lines_of_class(cls: type) -> Iterator[SourceLocation]:
    """Yield the lines of `__iter__` and then of `__init__`, if they are the user's."""
    for name in ("__iter__", "__init__"):
        method = getattr(cls, name, None)
        start = definition_location(method) if method and is_user_class(cls) else None
        if method and start and not start.file.startswith(LIBRARY_PATHS):
            with suppress(OSError):  # The source may be gone.
                lines, first_line = inspect.getsourcelines(method)
                yield from (SourceLocation(start.file, first_line + offset) for offset in range(len(lines)))


def _first_match(pattern: re.Pattern[str], locations: Iterable[SourceLocation]) -> SourceLocation | None:
    for location in locations:
        code, _, _ = location.source.partition("#")
        if pattern.search(code.replace("anyrank", "")):
            return location
    return None
