"""Deciding how a recipe's streams are read: whole or in parts, and whether ahead of the steps."""

import warnings

from .trainers import Options, Recipe, RecipeWarning, UsageError
from .trainers.batching.splits import streams_of
from .trainers.batching.stream import Stream
from .trainers.batching.stream_division import divide, has_shards
from .trainers.callbacks.dataset_changes import is_steered, may_share_globals


def prepare_streams(recipe: Recipe, options: Options) -> None:
    """Call this before any sample is read, since a stream's parts may be copies of it."""
    for stream in streams_of(recipe):
        stream.may_read_ahead = not is_steered(stream.source, recipe) and not may_share_globals(stream.source, recipe)

    train = recipe.train
    obstacle = _divide(train, recipe, options.stream_parts) if isinstance(train, Stream) else "it is no IterableDataset"
    if obstacle and (options.stream_parts or 1) > 1:
        raise UsageError(f"--stream-parts cannot divide the training data, since {obstacle}.")
    if not isinstance(train, Stream):
        return
    if not obstacle and not has_shards(train.source):
        _divide_held_out_streams(train, recipe)

    if options.workers and "workers" in options.given_now and (obstacle or not train.may_read_ahead):
        reason = obstacle or "a callback may change its globals"
        text = f"--workers does not apply to this IterableDataset, since {reason}. Each process reads it itself."
        warnings.warn(text, RecipeWarning, stacklevel=1)


def _divide(stream: Stream, recipe: Recipe, parts: int | None) -> str | None:
    if parts == 1:
        return "--stream-parts is 1"
    if is_steered(stream.source, recipe):
        return "a callback, the loss or the model may change it, and its parts would not notice"
    return divide(stream, parts)


def _divide_held_out_streams(train: Stream, recipe: Recipe) -> None:
    """A stream may hold out every fifth sample that its worker sees. The splits then have to be divided alike."""
    for stream in (recipe.val, recipe.test):
        if isinstance(stream, Stream) and not has_shards(stream.source):
            _divide(stream, recipe, train.num_parts if stream.loader_workers == train.loader_workers else None)
            stream.follows = train
