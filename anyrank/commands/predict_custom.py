"""`anyrank predict` for a user's own recipe: on one of its splits, on other data, or on files of arrays."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from anyrank.custom.factory import RecipeFactory
from anyrank.custom.loading import find_recipe
from anyrank.custom.predictions import named_columns
from anyrank.inference.arrays import ARRAY_SUFFIXES, TABLE, TENSORS, read_array, write_columns
from anyrank.inference.request import PredictRequest
from anyrank.job import evaluation_job
from anyrank.predicting import dataset_to_predict, gather_predictions
from anyrank.recipes import build_recipe
from anyrank.trainers import Options, Recipe, RunError, UsageError
from anyrank.trainers.checkpoint.weights import read_weights
from anyrank.trainers.locations import error_location
from anyrank.trainers.recipe import sample_name

from .loading import choose_split

GETS_INPUT_AS_DATA = (
    "Its function gets the INPUT as `data`, so that needs the form of the training data. If it has no labels, let the "
    "function make up some, or use anyrank.load(RUN).predict(dataset)."
)
GETS_ROWS = "Each row of the array must have the shape and the type of one training input."


def write_custom_predictions(options: Options, request: PredictRequest, split: str | None) -> str | None:
    """Every rank predicts its share of the samples. The main rank writes the files, and returns what to say."""
    if request.overlays or request.postprocess:
        raise UsageError("--overlays and --postprocess are for the masks of the zoo's models.")
    if request.inputs and "data" in request.given_flags:
        raise UsageError("Give either an INPUT or --data, not both.")
    request.require_new([request.out / TABLE, request.out / TENSORS])
    weights = read_weights(options.init or "")
    arrays: dict[str, Tensor] = {}

    def build(options: Options) -> Recipe:
        """What an INPUT means depends on the function's parameters, so it is decided once the file has run."""
        factory = RecipeFactory(find_recipe(options))
        if len(request.inputs) == 1 and factory.has_parameter("data"):
            options = options.model_copy(update={"data": request.inputs[0], "val_fraction": 0.0, "fold": None})
            with _failing_as_bad_input(request, GETS_INPUT_AS_DATA):
                return build_recipe(options, factory)
        if request.inputs:
            arrays.update(_read_arrays(request, split))
        return build_recipe(options, factory)

    with evaluation_job(build, options, weights, same_data=False) as (evaluator, _):
        dataset: Any
        if arrays:
            dataset = dataset_to_predict(evaluator, torch.cat(list(arrays.values())))
            subject = ", ".join(arrays)
        else:
            split = choose_split(evaluator.recipe, split)
            dataset = getattr(evaluator.recipe, split)
            subject = f"the {split} split"
        with _failing_as_bad_input(request, GETS_ROWS) if arrays else nullcontext():
            columns = named_columns(gather_predictions(evaluator, dataset))
    if not evaluator.distributed.is_main:
        return None

    count = len(next(iter(columns.values())))
    if arrays:
        names = [f"{file}[{row}]" for file, array in arrays.items() for row in range(len(array))]
    else:
        names = [sample_name(dataset, index) for index in range(count)]
    files = write_columns(request.out, columns, names)
    return f"Wrote {' and '.join(map(str, files))}, for the {count} samples of {subject}."


@contextmanager
def _failing_as_bad_input(request: PredictRequest, explanation: str) -> Iterator[None]:
    """The recipe has worked on the run's own data. So if it fails now, the INPUT is the likely cause."""
    try:
        yield
    except (LookupError, ValueError, TypeError, OSError, RuntimeError) as error:
        if isinstance(error, RunError | torch.OutOfMemoryError):
            raise
        location = error_location(error)
        raise UsageError(
            f"The recipe cannot use {', '.join(request.inputs)}: {type(error).__name__}: {error}"
            f"{f', at {location}' if location else ''}.\n{explanation}"
        ) from None


def _read_arrays(request: PredictRequest, split: str | None) -> dict[str, Tensor]:
    arrays = {}
    for name in request.inputs:
        if Path(name).suffix not in ARRAY_SUFFIXES:
            raise UsageError(
                f"{name} is not a file of arrays ({', '.join(ARRAY_SUFFIXES)}). To predict other data, give the "
                "recipe's function a parameter `data`, and name a single INPUT."
            )
        arrays[name] = read_array(Path(name).expanduser())
    if split:
        raise UsageError("--part chooses a split of the recipe's data, and files of arrays have none.")
    if len({array.shape[1:] for array in arrays.values()}) > 1:
        raise UsageError("The rows of the INPUT files differ in shape. Predict one file at a time.")
    return arrays
