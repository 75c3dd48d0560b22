"""Running a recipe's `predict` over a dataset. The result is in the data's order, on any number of processes."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from .custom.datasets import as_dataset, own_collate
from .custom.predictions import checked_rows, concatenate
from .job import evaluation_job
from .launch.launchers import processes_to_start
from .launch.process_state import preserve_process_state
from .launch.subprocesses import run_in_subprocesses
from .preparation import BuildRecipe
from .trainers import Options, Recipe, UsageError
from .trainers.batching.splits import collate_of
from .trainers.batching.stream import Stream, indexable
from .trainers.checkpoint.resume import require_same_samples
from .trainers.checkpoint.weights import Weights
from .trainers.evaluation import Evaluator
from .trainers.invariance.calibration import Trial, calibrate_one_call
from .trainers.invariance.dry_run import DryRunner, RecipeCall
from .trainers.recipe import RecipeFunction
from .trainers.state.state_dicts import copy_weights, load_saved_state


def require_predict(recipe: Recipe) -> RecipeFunction:
    if recipe.predict is None:
        raise UsageError(
            "The recipe has no `predict`. Add a line like this to its anyrank.Recipe(...). "
            "The run need not be trained again.\n    predict=lambda model, batch: model(batch[0]),"
        )
    return RecipeFunction(recipe.predict)


@torch.no_grad()
def gather_predictions(evaluator: Evaluator, dataset: Any) -> Any:
    """Return the predictions for all samples, on the CPU of every rank. All ranks must call this together."""
    predict = require_predict(evaluator.recipe).function
    if isinstance(dataset, Stream):
        dataset.follows = None  # Its parts would give the samples in another order.
    _calibrate(evaluator, dataset)
    evaluator.model.eval()
    return evaluator.recovery.evaluating("the prediction", lambda: _predict_all(evaluator, predict, dataset))


def _predict_all(evaluator: Evaluator, predict: Callable[..., Any], dataset: Any) -> Any:
    local_chunks = []
    for batch in evaluator.loaders.get(dataset).batches():
        for micro_batch, result in evaluator.run(predict, batch):
            if not micro_batch.is_padding:
                local_chunks.append((int(micro_batch.indices[0]), checked_rows(result, len(micro_batch.indices))))
        evaluator.after_batch()

    # Outside of training a micro-batch holds consecutive samples, so its first index says where it belongs.
    chunks = dict(chain.from_iterable(evaluator.distributed.all_gather_object(local_chunks)))
    if not chunks:
        raise UsageError("There are no samples to predict.")
    return concatenate([chunks[index] for index in sorted(chunks)])


def _calibrate(evaluator: Evaluator, dataset: Any) -> None:
    recipe = evaluator.recipe
    assert recipe.predict
    distributed = evaluator.distributed
    runner = DryRunner(
        recipe, distributed.device, distributed.dtype, evaluator.context.rng_mode, distributed.autocast_dtype
    )
    call = RecipeCall("predict", recipe.predict, indexable(dataset), training=False)
    with distributed.alone():
        calibrate_one_call(runner, call)
    evaluator.splitter.examine([Trial(call, evaluator.context.counters)], recipe)  # It may have another collate by now.


def dataset_to_predict(evaluator: Evaluator, data: Any) -> Any:
    """Turn whatever a recipe's `train` may be into a dataset. A DataLoader's own `collate_fn` is used with it."""
    recipe = evaluator.recipe
    collate = collate_of(recipe, recipe.test, training=False)
    if isinstance(data, DataLoader):
        collate = own_collate(data) or collate
    if isinstance(data, Tensor | np.ndarray) and _has_tuples(recipe.train):
        data = (data,)  # Otherwise `batch[0]` would be the first sample, instead of the inputs.
    dataset = as_dataset("dataset", data, evaluator.distributed.dtype)
    require_same_samples(dataset, evaluator.distributed)

    evaluator.recipe = replace(recipe, collate=collate, _batching=replace(recipe._batching, held_out_collates={}))
    evaluator.loaders.recipe = evaluator.recipe
    return dataset


def predict_dataset(build: BuildRecipe, options: Options, weights: Weights, data: Any) -> Any:
    """Predict inside a user's program, or in new processes if `options.processes` asks for several."""
    world_size = processes_to_start(options.processes)
    if world_size > 1:
        _, predictions = run_in_subprocesses(_predict_on_rank, (build, weights, data), options, world_size)
        return predictions

    with preserve_process_state(), ExitStack() as cleanup:

        def build_and_preserve(options: Options) -> Recipe:
            recipe = build(options)
            cleanup.enter_context(_preserve_model(recipe.model))
            return recipe

        return _predict(build_and_preserve, options, weights, data)


def _predict_on_rank(load: Callable[[], Any], options: Options, _report_failure: object) -> tuple[int, Any]:
    build, weights, data = load()
    return 0, _predict(build, options, weights, data)


def _predict(build: BuildRecipe, options: Options, weights: Weights, data: Any) -> Any:
    with evaluation_job(build, options, weights, same_data=False, in_process=True) as (evaluator, _):
        return gather_predictions(evaluator, dataset_to_predict(evaluator, data))


def _has_tuples(dataset: Any) -> bool:
    return isinstance(indexable(dataset)[0], tuple | list)


@contextmanager
def _preserve_model(model: nn.Module) -> Iterator[None]:
    """The caller may hold this model. It gets its weights, their devices and dtypes, and its mode back.

    A copy of the model would not do, since `predict` may refer to the original.
    """
    is_lazy = nn.parameter.is_lazy
    state_dict = copy_weights({name: value for name, value in model.state_dict().items() if not is_lazy(value)})
    parameters = [(each, each.data, each.grad) for each in model.parameters() if not is_lazy(each)]
    modules = [(module, module.training, dict(module._buffers)) for module in model.modules()]
    for parameter, _, _ in parameters:
        parameter.grad = None
    try:
        yield
    finally:
        for parameter, data, grad in parameters:
            parameter.data = data
            parameter.grad = grad
        for module, training, buffers in modules:
            module.training = training
            module._buffers.update(buffers)
        load_saved_state(model, state_dict)
