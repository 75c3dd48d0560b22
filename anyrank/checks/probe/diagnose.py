"""For each fault that the probe finds: the line that causes it, and what to tell the user."""

from collections.abc import Sequence

from torch import nn
from torch.utils.data import Subset

from anyrank.trainers.invariance.dry_run import DryRunner, RecipeCall
from anyrank.trainers.locations import (
    SourceLocation,
    attribute_location,
    definition_location,
    error_location,
    is_user_class,
)
from anyrank.trainers.recipe import all_phases, learning_functions
from anyrank.trainers.state.scopes import ModuleScope, scopes_under

from ..findings import Finding, describe_error

PUT_INTO_MODEL = "Make it a part of the model, with requires_grad_(False) if it should not learn."


def crash(runner: DryRunner, error: Exception, *, has_shards: bool) -> Finding | None:
    """Code that fails on a few samples may work on a real batch. Without --shards, that is how it is then run."""
    fix = _module_left_behind(runner) or ("The run may depend on the number of processes." if has_shards else None)
    return Finding.of("crash", error_location(error), error=describe_error(error), fix=fix) if fix else None


def unrepeatable_data(call: RecipeCall, generators: Sequence[str]) -> Finding:
    """`generators` are the paths of the dataset's own generators that loading a sample has drawn from."""
    dataset = call.dataset
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    through = f", through {' and '.join(generators)}" if generators else ""
    location = definition_location(type(dataset).__getitem__) if is_user_class(type(dataset)) else None
    return Finding.of("unrepeatable-data", location, through=through)


def _module_left_behind(runner: DryRunner) -> str | None:
    """If a loss reaches a module outside the model that has another dtype or device, say what to do."""
    for path, module in _modules_outside_model(runner).items():
        for parameter in module.parameters(recurse=False):
            if parameter.dtype != runner.dtype or parameter.device.type != runner.device.type:
                return f"{path} lies outside the model, so it is neither moved nor cast. {PUT_INTO_MODEL}"
    return None


def _modules_outside_model(runner: DryRunner) -> dict[str, nn.Module]:
    """Return those that the losses reach through a closure or a global, such as a teacher, by their path."""
    losses = [function for phase in all_phases(runner.recipe) for function in learning_functions(phase)]
    inside = set(runner.model.modules())
    scopes = scopes_under({"loss": losses}, runner.recipe)
    return {each.path: each.module for each in scopes if isinstance(each, ModuleScope) and each.module not in inside}


def state_location(model: nn.Module, path: list[str]) -> SourceLocation | None:
    """Return where the user's code changes the attribute at `path`, or else where it builds the module that has it."""
    owners = [model.get_submodule(".".join(path[:depth])) for depth in range(len(path))]
    for owner in reversed(owners):
        location = attribute_location(owner, path[-1], in_constructor=False)
        if location:
            return location
    for owner, name in zip(reversed(owners), reversed(path), strict=True):
        location = attribute_location(owner, name, in_constructor=True)
        if location:
            return location
    return None
