"""Adapting a user's recipe to the loop: the unwrapped model, and functions that start each batch afresh."""

import functools
import inspect
import sys
from collections.abc import Callable
from contextlib import nullcontext
from copy import copy
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from anyrank.trainers import CoupledLoss, Options, Phase, Recipe, Update, UsageError
from anyrank.trainers.batching.nested import map_tensors
from anyrank.trainers.callbacks.calling import HOOKS, STATE_METHODS, require_valid_callback
from anyrank.trainers.distributed.context import weight_dtype
from anyrank.trainers.invariance.metric_objects import RecordingMetrics
from anyrank.trainers.locations import definition_location
from anyrank.trainers.modes import Modes
from anyrank.trainers.recipe import (
    COUNTERS,
    FINAL_LOSS,
    RecipeFunction,
    all_phases,
    learning_functions,
    required_arguments,
    signature_of,
)
from anyrank.zoo.own_hebbian import with_winners

from .datasets import with_plain_datasets
from .float64 import Float64Mode
from .metric_objects import as_metrics_function, metric_objects_of
from .unused_options import unused_options

Function = Callable[..., Any]

# For each of a recipe's functions: what it is given in order, and what it may also ask for by name.
ARGUMENTS = {
    "loss": (["model", "batch"], ["keys", *COUNTERS]),
    "metrics": (["model", "batch"], ["keys", *COUNTERS]),
    "embed": (["model", "batch"], ["keys", *COUNTERS]),
    "statistics": (["model", "batch"], ["keys", *COUNTERS]),
    "augment": (["batch"], ["keys", *COUNTERS]),
    "predict": (["model", "batch"], ["keys"]),
    "combine": (["model", "embeddings"], [*COUNTERS]),
    "change": (["model", "sums", "batch_size"], [*COUNTERS]),
    "summarize": (["model", "means"], []),
    "pictures": (["model", "batch"], ["cases"]),
}


def adapt_recipe(recipe: Recipe, options: Options) -> Recipe:
    unused = unused_options(recipe, options)
    adapter = RecipeAdapter(unwrap_model(recipe.model), in_float64=options.precision == "fp64")
    recipe = with_winners(with_plain_datasets(recipe, options))
    adapted = replace(
        recipe,
        model=adapter.model,
        loss=recipe.loss and adapter.adapt_loss(recipe.loss),
        phases=[adapter.adapt_phase(phase) for phase in recipe.phases],
        updates=[adapter.adapt_update(update) for update in recipe.updates],
        schedule=_as_schedule_function(recipe.schedule),
        metrics=None if recipe.metrics is None else adapter.adapt_metrics(recipe, weight_dtype(options.precision)),
        predict=recipe.predict and adapter.wrap_with_keys(recipe.predict, "predict"),
        callbacks=[adapter.adapt_callback(callback) for callback in recipe.callbacks],
        augment=recipe.augment and adapter.wrap_with_keys(recipe.augment, "augment"),
        probe=recipe.probe and replace(recipe.probe, embed=adapter.wrap_with_keys(recipe.probe.embed, "embed")),
        summarize=recipe.summarize and adapter.wrap(recipe.summarize, "summarize"),
        pictures=recipe.pictures and adapter.wrap(recipe.pictures, "pictures"),
        _unused_options=unused,
        _modes=Modes(adapter.model),  # The user may have called `eval` after making the recipe.
    )
    return replace(adapted, monitor=FINAL_LOSS) if _monitors_a_scheduled_loss(adapted) else adapted


def _monitors_a_scheduled_loss(recipe: Recipe) -> bool:
    """While a weight such as a KL term's rises, the loss does too, and the first epoch would look best."""
    functions = [function for phase in all_phases(recipe) if phase.loss for function in learning_functions(phase)]
    takes_counters = any({"step", "epoch"} & set(required_arguments(function)) for function in functions)
    return takes_counters and recipe.monitor == "loss" and recipe.val is not None


def unwrap_model(model: nn.Module) -> nn.Module:
    """Remove DataParallel, DDP and torch.compile at any depth. The loop does their work itself."""
    while isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel) or hasattr(model, "_orig_mod"):
        model = next(model.children())
    for name, child in model.named_children():
        unwrapped = unwrap_model(child)
        if unwrapped is not child:
            setattr(model, name, unwrapped)
    return model


class RecipeAdapter:
    def __init__(self, model: nn.Module, *, in_float64: bool) -> None:
        self.model = model
        self.in_float64 = in_float64
        self.neurons = _prepare_snntorch_neurons(model, in_float64)

    def adapt_phase(self, phase: Phase) -> Phase:
        phase = replace(phase, schedule=_as_schedule_function(phase.schedule))
        if phase.updates:
            return replace(phase, updates=[self.adapt_update(update) for update in phase.updates])
        if not phase.rule:
            return replace(phase, loss=self.adapt_loss(phase.loss))
        statistics = self.wrap_with_keys(phase.rule.statistics, "statistics")
        change = self.wrap(phase.rule.change, "change")
        return replace(phase, rule=replace(phase.rule, statistics=statistics, change=change))

    def adapt_update(self, update: Update) -> Update:
        return replace(update, loss=self.adapt_loss(update.loss), schedule=_as_schedule_function(update.schedule))

    def adapt_metrics(self, recipe: Recipe, dtype: torch.dtype) -> Function:
        function = self.wrap_with_keys(as_metrics_function(recipe), "metrics")
        objects = metric_objects_of(function, recipe)
        return RecordingMetrics(function, objects, dtype) if objects else function

    def adapt_callback(self, callback: Any) -> SimpleNamespace:
        require_valid_callback(callback)
        methods = {name: getattr(callback, name) for name in STATE_METHODS if hasattr(callback, name)}
        for name in HOOKS:
            if hasattr(callback, name):
                hook = getattr(callback, name)
                methods[name] = functools.update_wrapper(self._in_run_precision(hook), hook, updated=())
        return SimpleNamespace(**methods)

    def adapt_loss(self, loss: Any) -> Any:
        if isinstance(loss, CoupledLoss):
            return CoupledLoss(
                embed=self.wrap_with_keys(loss.embed, "embed"), combine=self.wrap(loss.combine, "combine")
            )
        if getattr(loss, "__module__", "").startswith("torch.nn."):
            raise UsageError(
                "`loss` gets the model and a batch, not outputs and targets. Write it as "
                "`lambda model, batch: criterion(model(batch[0]), batch[1])`."
            )
        return self.wrap_with_keys(loss, "loss")

    def wrap_with_keys(self, function: Function, role: str) -> Function:
        """Like `wrap`, for a function that may take `keys`, and that may be a method of the model or a module."""
        if getattr(function, "__self__", None) is self.model:
            function = function.__func__  # type: ignore[attr-defined]  # The loop passes the model as `self`.
        if isinstance(function, nn.Module):
            self._require_parameters_in_model(function)
        _require_known_parameters(function, role)
        recipe_function = RecipeFunction(function)
        call = self._in_run_precision(recipe_function)

        def with_keys(*args: Any, keys: Tensor, **counters: int) -> Any:
            if isinstance(function, nn.Module):
                function.to(keys.device)
            return call(*args, keys=keys, **counters)

        # This keeps the user's function within reach of `inspect.unwrap`, and tells the loop what it asks for.
        positional, _ = ARGUMENTS[role]
        names = dict.fromkeys(["keys", *recipe_function.wanted_after(len(positional))])
        parameters = [inspect.Parameter("args", inspect.Parameter.VAR_POSITIONAL)]
        parameters += [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in names]
        vars(with_keys).update(__signature__=inspect.Signature(parameters), __wrapped__=function)
        return with_keys

    def wrap(self, function: Function, role: str) -> Function:
        _require_known_parameters(function, role)
        return functools.update_wrapper(self._in_run_precision(function), function, updated=())

    def _in_run_precision(self, function: Function) -> Function:
        """Make `function` run in the run's precision, and leave spiking neurons at rest."""

        def wrapped(*args: Any, **kwargs: Any) -> Any:
            try:
                with Float64Mode() if self.in_float64 else nullcontext():
                    return function(*args, **kwargs)
            finally:
                for neuron in self.neurons:  # Otherwise the next batch would start from this one's membranes.
                    neuron.reset_mem()

        return wrapped

    def _require_parameters_in_model(self, module: nn.Module) -> None:
        trainable = {parameter for parameter in module.parameters() if parameter.requires_grad}
        if trainable - set(self.model.parameters()):
            raise UsageError(
                f"{type(module).__name__} has parameters that are not the model's, and would never learn. "
                "Make it a part of the model."
            )


def _prepare_snntorch_neurons(model: nn.Module, in_float64: bool) -> list[Any]:
    """Return those of the model's snnTorch neurons that have state, after resetting them."""
    snntorch = sys.modules.get("snntorch")
    if snntorch is None:
        return []
    neurons: list[Any] = [module for module in model.modules() if isinstance(module, snntorch.SpikingNeuron)]
    for neuron in neurons:
        if neuron.init_hidden and neuron not in snntorch.SpikingNeuron.instances:
            snntorch.SpikingNeuron.instances.append(neuron)  # `snntorch.utils.reset` does not know of deep copies.
        if in_float64 and _cast_spikes not in neuron._forward_hooks.values():
            neuron.register_forward_hook(_cast_spikes)  # The hook stays, so that the trained model can be called.

    stateful = [neuron for neuron in neurons if hasattr(neuron, "reset_mem")]
    for neuron in stateful:
        neuron.reset_mem()
    return stateful


def _cast_spikes(neuron: Any, _inputs: Any, output: Any) -> Any:
    """snnTorch's spikes are always float32, whatever the dtype of the network."""

    def cast(tensor: Tensor) -> Tensor:
        return tensor.to(torch.promote_types(tensor.dtype, neuron.threshold.dtype))

    return map_tensors(cast, output)


vars(_cast_spikes).update(allows_spiking_kernels=True)  # `run_over_time` may use its kernels in spite of this hook.


def _require_known_parameters(function: Function, role: str) -> None:
    parameters = signature_of(function)
    positional, optional = ARGUMENTS[role]
    named = list(parameters)[len(positional) :] + [name for name in parameters if _is_keyword_only(parameters[name])]
    keywords = {name: None for name in optional if name in named}
    try:
        if parameters:  # A built-in function has no signature.
            inspect.Signature(list(parameters.values())).bind(*positional, **keywords)
    except TypeError as error:
        also = f", and whichever of ({', '.join(optional)}) it names" if optional else ""
        location = definition_location(function)
        where = f"{location}: " if location else ""
        fix = "Give any other parameter a default, or bind it with functools.partial."
        if role == "augment":
            fix += " For a function of inputs and targets, write augment=lambda batch: mixup(*batch)."
        raise UsageError(
            f"{where}`{role}` takes ({', '.join(parameters)}), which anyrank cannot fill: {error}. It is given "
            f"({', '.join(positional)}){also}. {fix}"
        ) from None


def _is_keyword_only(parameter: inspect.Parameter) -> bool:
    return parameter.kind is parameter.KEYWORD_ONLY


def _as_schedule_function(schedule: Any) -> Any:
    if isinstance(schedule, ReduceLROnPlateau):
        return functools.partial(_given_scheduler, schedule)
    if isinstance(schedule, LRScheduler):
        raise UsageError(
            "A scheduler does not say how often it should move. Give `schedule` a function that makes it: "
            "`lambda optimizer, epochs: ...` moves it each epoch, `lambda optimizer, steps: ...` each step."
        )
    return schedule


def _given_scheduler(scheduler: ReduceLROnPlateau, optimizer: torch.optim.Optimizer) -> ReduceLROnPlateau:
    if scheduler.optimizer is not optimizer:
        raise UsageError("The ReduceLROnPlateau belongs to another optimizer. Pass that one as `optimizer=`.")
    return copy(scheduler)  # The recipe's own stays as it was built, so that the recipe can be trained again.
