"""Adapting a user's recipe to the loop: the unwrapped model, and functions that start each batch afresh."""

import functools
import inspect
import sys
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler
from torch.utils._pytree import tree_map_only

from anyrank.trainers import CoupledLoss, Options, Phase, Recipe, UsageError
from anyrank.trainers.recipe import RecipeFunction, signature_of

from .datasets import with_plain_datasets
from .float64 import Float64Mode

Function = Callable[..., Any]

# For each of a recipe's functions: what it is given in order, and what it may also ask for by name.
ARGUMENTS = {
    "loss": (["model", "batch"], ["keys"]),
    "metrics": (["model", "batch"], ["keys"]),
    "embed": (["model", "batch"], ["keys"]),
    "statistics": (["model", "batch"], ["keys"]),
    "augment": (["batch"], ["keys"]),
    "combine": (["model", "embeddings"], []),
    "change": (["model", "sums", "batch_size"], []),
    "summarize": (["model", "means"], []),
    "pictures": (["model", "batch"], ["cases"]),
}


def adapt_recipe(recipe: Recipe, options: Options) -> Recipe:
    if not isinstance(recipe.model, nn.Module):
        raise UsageError(f"`model` must be an instance of nn.Module, not {recipe.model!r}.")
    adapter = RecipeAdapter(unwrap_model(recipe.model), in_float64=options.precision == "fp64")
    _require_schedule_function(recipe.schedule)
    return replace(
        with_plain_datasets(recipe, options),
        model=adapter.model,
        loss=recipe.loss and adapter.adapt_loss(recipe.loss),
        phases=[adapter.adapt_phase(phase) for phase in recipe.phases],
        metrics=recipe.metrics and adapter.wrap_with_keys(recipe.metrics, "metrics"),
        augment=recipe.augment and adapter.wrap_with_keys(recipe.augment, "augment"),
        probe=recipe.probe and replace(recipe.probe, embed=adapter.wrap_with_keys(recipe.probe.embed, "embed")),
        summarize=recipe.summarize and adapter.wrap(recipe.summarize, "summarize"),
        pictures=recipe.pictures and adapter.wrap(recipe.pictures, "pictures"),
    )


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
        _require_schedule_function(phase.schedule)
        if not phase.rule:
            return replace(phase, loss=self.adapt_loss(phase.loss))
        statistics = self.wrap_with_keys(phase.rule.statistics, "statistics")
        change = self.wrap(phase.rule.change, "change")
        return replace(phase, rule=replace(phase.rule, statistics=statistics, change=change))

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
        call = self._in_run_precision(RecipeFunction(function))

        def with_keys(*args: Any, keys: Tensor) -> Any:
            if isinstance(function, nn.Module):
                function.to(keys.device)
            return call(*args, keys=keys)

        # This keeps the user's function within reach of `inspect.unwrap`, and the signature as it is here.
        vars(with_keys).update(__signature__=inspect.signature(with_keys), __wrapped__=function)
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

    return tree_map_only(Tensor, cast, output)


def _require_known_parameters(function: Function, role: str) -> None:
    parameters = signature_of(function)
    positional, optional = ARGUMENTS[role]
    keywords = {name: None for name in optional if name in parameters}
    try:
        if parameters:  # A built-in function has no signature.
            inspect.Signature(list(parameters.values())).bind(*positional, **keywords)
    except TypeError as error:
        also = f", and `{optional[0]}` if it has a parameter of that name" if optional else ""
        raise UsageError(
            f"`{role}` takes ({', '.join(parameters)}), which anyrank cannot fill: {error}. It is given "
            f"({', '.join(positional)}){also}. Give any other parameter a default, or bind it with functools.partial."
        ) from None


def _require_schedule_function(schedule: object) -> None:
    if isinstance(schedule, LRScheduler):
        raise UsageError(
            "A scheduler does not say how often it should move. Give `schedule` a function that makes it: "
            "`lambda optimizer, epochs: ...` moves it each epoch, `lambda optimizer, steps: ...` each step."
        )
