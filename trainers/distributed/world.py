"""Changing which ranks `torch.distributed` shows to code that names no process group."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch.distributed as dist

_hidden_worlds: list[Any] = []  # The first of these holds all of the job's ranks.


@contextmanager
def as_the_world(group: Any) -> Iterator[None]:
    """Make `group` the default process group for a while."""
    _hidden_worlds.append(dist.group.WORLD)
    dist.group.WORLD = group
    try:
        yield
    finally:
        dist.group.WORLD = _hidden_worlds.pop()


def among_all_ranks() -> AbstractContextManager[None]:
    """A stream or a sampler sees the real ranks whenever it is read, so a split by rank shows in its first samples."""
    return as_the_world(_hidden_worlds[0]) if _hidden_worlds else nullcontext()
