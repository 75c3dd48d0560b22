"""Finding the torchmetrics objects of a recipe. `trainers/metrics/metric_objects.py` makes them exact."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import nn

from anyrank.trainers import Recipe, UsageError
from anyrank.trainers.invariance.metric_objects import is_metric_object
from anyrank.trainers.state.scopes import ModuleScope, scopes_under

WRITE_A_FUNCTION = (
    "Write a function `metrics(model, batch)` that calls `metric.update(predictions, targets)` and returns "
    '{"name": metric}.'
)


def as_metrics_function(recipe: Recipe) -> Callable[..., Any]:
    """A metric object, or a dict or list of them, is updated with `(model(batch[0]), batch[1])`."""
    given = recipe.metrics
    objects: dict[str, Any]
    if isinstance(given, nn.ModuleDict) and is_metric_object(given):
        objects = {"": given}  # A MetricCollection names its scores itself.
    elif is_metric_object(given):
        objects = {type(given).__name__: given}
    elif isinstance(given, list | tuple):
        objects = {type(metric).__name__: metric for metric in given}
        if len(objects) < len(given):
            raise UsageError("Two metrics of one class need names. Give `metrics` a dict.")
    elif isinstance(given, Mapping | nn.ModuleDict):
        objects = dict(given.items())
    else:
        return given
    if not all(map(is_metric_object, objects.values())):
        raise UsageError("`metrics` must be a function of (model, batch), or hold nothing but torchmetrics objects.")
    return partial(_update_metrics, objects)


def _update_metrics(objects: Mapping[str, Any], model: nn.Module, batch: Any) -> Mapping[str, Any]:
    if not isinstance(batch, list | tuple) or len(batch) != 2:
        raise UsageError(f"torchmetrics objects as `metrics` need batches of (inputs, targets). {WRITE_A_FUNCTION}")
    inputs, targets = batch
    outputs = model(inputs)
    for metric in objects.values():
        metric.update(getattr(outputs, "logits", outputs), targets)
    return objects


def metric_objects_of(function: Callable[..., Any], recipe: Recipe) -> list[Any]:
    """Return those that `metrics` can reach, in its closure, in its globals or in the model."""
    scopes = scopes_under({"metrics": function, "model": recipe.model}, recipe)
    return [scope.module for scope in scopes if isinstance(scope, ModuleScope) and is_metric_object(scope.module)]
