"""For each fault that the probe finds: the line that causes it, and what to tell the user."""

from collections.abc import Sequence

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.data import Subset

from anyrank.trainers.invariance.coverage import BranchCoverage, comparable_host_rng_state
from anyrank.trainers.invariance.dry_run import DryRunner, RecipeCall, recipe_calls
from anyrank.trainers.invariance.randomness.plain import DROPOUT_FUNCTIONS, RandomOp
from anyrank.trainers.locations import (
    SourceLocation,
    attribute_location,
    definition_location,
    error_location,
    is_user_class,
)
from anyrank.trainers.recipe import all_phases, learning_functions
from anyrank.trainers.state.scopes import ModuleScope, scopes_under
from anyrank.trainers.state.snapshot import Variable

from ..findings import Finding, describe_error
from ..rules import MIX_IN_AUGMENT, USE_KEYS
from .tracing import TensorTrace

PUT_INTO_MODEL = "Make it a part of the model, with requires_grad_(False) if it should not learn."
RANDOM_FUNCTIONS = ("rand", "normal", "bernoulli", "uniform")


def unkeyed_randomness(location: SourceLocation | None, *, has_own_generator: bool = False) -> Finding:
    is_shuffle = location is not None and ("perm" in location.source or "shuffle" in location.source)
    fix = f"{MIX_IN_AUGMENT} For other noise: {USE_KEYS}" if is_shuffle else None
    finding = Finding.of("unkeyed-draw", location, fix=fix)
    return finding if has_own_generator else finding.offering_shards()


def unknown_random_op(op: RandomOp) -> Finding:
    return Finding.of("late-draw", op.location).offering_shards()


def crash(runner: DryRunner, error: Exception) -> Finding:
    fix = _module_left_behind(runner) or "The run may depend on the number of processes."
    return Finding.of("crash", error_location(error), error=describe_error(error), fix=fix)


def unrepeatable_result(runner: DryRunner, call: RecipeCall, trace: TensorTrace) -> Finding:
    return Finding.of("unrepeatable-result", trace.first_difference(_trace(runner, call, runner.whole)))


def unrepeatable_data(call: RecipeCall, generators: Sequence[str]) -> Finding:
    """`generators` are the paths of the dataset's own generators that loading a sample has drawn from."""
    dataset = call.dataset
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    through = f", through {' and '.join(generators)}" if generators else ""
    location = definition_location(type(dataset).__getitem__) if is_user_class(type(dataset)) else None
    return Finding.of("unrepeatable-data", location, through=through)


def faulty_collate(runner: DryRunner, call: RecipeCall) -> Finding:
    collate = runner.collate(call)
    also = ""
    if any(not other.training and runner.collate(other) is collate for other in recipe_calls(runner.recipe)):
        also = " It runs on held-out data, so it changes the scores too."
    return Finding.of("coupled-collate", definition_location(collate), also=also).offering_shards()


def _module_left_behind(runner: DryRunner) -> str | None:
    """If a loss reaches a module outside the model that has another dtype or device, say what to do."""
    for path, module in _modules_outside_model(runner).items():
        for parameter in module.parameters(recurse=False):
            if parameter.dtype != runner.dtype or parameter.device.type != runner.device.type:
                return f"{path} lies outside the model, so it is neither moved nor cast. {PUT_INTO_MODEL}"
    return None


def _batch_norm_outside_model(runner: DryRunner) -> str | None:
    for path, module in _modules_outside_model(runner).items():
        if isinstance(module, _BatchNorm) and module.training:
            return f"The BatchNorm layer {path} lies outside the model, so it is not synchronized. {PUT_INTO_MODEL}"
    return None


def _modules_outside_model(runner: DryRunner) -> dict[str, nn.Module]:
    """Return those that the losses reach through a closure or a global, such as a teacher, by their path."""
    losses = [function for phase in all_phases(runner.recipe) for function in learning_functions(phase)]
    inside = set(runner.model.modules())
    scopes = scopes_under({"loss": losses}, runner.recipe)
    return {each.path: each.module for each in scopes if isinstance(each, ModuleScope) and each.module not in inside}


def single_sample_error(runner: DryRunner, error: Exception) -> Finding:
    fix = _batch_norm_outside_model(runner)
    return Finding.of("single-sample", error_location(error), error=describe_error(error), fix=fix).offering_shards()


def carried_state(model: nn.Module, attribute: Variable) -> Finding:
    assert attribute.module is not None
    module_names = {module: name for name, module in model.named_modules()}
    path = f"{module_names[attribute.module]}.{attribute.name}".removeprefix(".")
    name = f"{path} ({type(attribute.module).__name__})"
    location = state_location(model, path.split("."))
    if attribute.is_in_state_dict:
        return Finding.of("changed-by-forward", location, name=name).offering_shards()
    return Finding.of("carried-state", location, name=name)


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


def coupling(runner: DryRunner, call: RecipeCall, name: str) -> Finding:
    """Explain why the sum called `name` changes when a batch is split."""
    first = runner.inputs(call, runner.first_half)
    second = runner.inputs(call, runner.second_half)
    is_padded = any(first[key].shape[1:] != second[key].shape[1:] for key in first.keys() & second.keys())

    # The cause may be the collate function.
    if runner.collate(call) and not is_padded:
        whole = runner.inputs(call, runner.whole)
        joined = {
            key: torch.cat([first[key], second[key]]) for key in whole if whole[key].shape[:1] == (len(runner.whole),)
        }
        if runner.differences(joined, whole):
            return faulty_collate(runner, call)

    # It may be NumPy or `random`, if a larger batch draws more numbers from them.
    coverage = BranchCoverage()
    runner.run(call, runner.first_half, tracer=coverage)
    state_after_half = comparable_host_rng_state()
    first_trace, second_trace, whole_trace = (
        _trace(runner, call, rows) for rows in (runner.first_half, runner.second_half, runner.whole)
    )
    if coverage.host_rng_lines and state_after_half != comparable_host_rng_state():
        return unkeyed_randomness(coverage.host_rng_lines[0])

    # Otherwise it is the first tensor whose halves do not fit the whole.
    first_share = len(runner.first_half) / len(runner.whole)
    location, function = whole_trace.first_coupling(first_trace, second_trace, first_share, is_padded=is_padded)
    if DROPOUT_FUNCTIONS.search(function) or function.startswith(RANDOM_FUNCTIONS):
        return unkeyed_randomness(location)
    if is_padded:
        finding = Finding.of("unmasked-padding", location, name=name)
    elif call.role == "statistics":
        finding = Finding.of("coupled-statistics", location, name=name)
    else:
        finding = Finding.of("coupling", location, name=name, fix=_batch_norm_outside_model(runner))
    return finding.offering_shards()


def _trace(runner: DryRunner, call: RecipeCall, samples: tuple[int, ...]) -> TensorTrace:
    trace = TensorTrace(runner.dtype)
    runner.run(call, samples, tracer=trace)
    return trace
