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

from .findings import Finding
from .tracing import TensorTrace

USE_KEYS = "Take a parameter `keys`, and draw with anyrank.rand(keys, shape) or anyrank.randn(keys, shape)."
RETURN_PER_SAMPLE = "Return one value for each sample, as reduction='none' does."
USE_MEAN = "To divide by a count, such as that of tokens or of masked pixels, return anyrank.Mean(total, count)."
MIX_IN_AUGMENT = "Mixup and CutMix get the global batch in `augment`, as in augment=lambda batch: mixup(*batch)."
PUT_INTO_MODEL = "Make it a part of the model, with requires_grad_(False) if it should not learn."
RANDOM_FUNCTIONS = ("rand", "normal", "bernoulli", "uniform")
FUSED_DROPOUT = "A fused GPU kernel for attention or an RNN draws its own dropout here."


def unkeyed_randomness(location: SourceLocation | None, *, has_own_generator: bool = False) -> Finding:
    problem = "This random draw cannot be keyed by sample, so the run depends on the number of processes."
    is_shuffle = location is not None and ("perm" in location.source or "shuffle" in location.source)
    fix = f"{MIX_IN_AUGMENT} For other noise: {USE_KEYS}" if is_shuffle else USE_KEYS
    finding = Finding("randomness", location, problem, fix)
    return finding if has_own_generator else finding.offering_shards()


def fused_dropout(location: SourceLocation | None) -> Finding:
    problem = f"{FUSED_DROPOUT} Its masks do not follow the samples, so the run depends on the number of processes."
    fix = (
        "The slower kernels' masks do: run attention inside torch.nn.attention.sdpa_kernel(SDPBackend.MATH), and an "
        "RNN inside torch.backends.cudnn.flags(enabled=False). Or set that dropout to 0."
    )
    return Finding("fused-dropout", location, problem, fix).offering_shards()


def unknown_random_op(op: RandomOp) -> Finding:
    problem = "This random draw did not come up in the dry run, so the run may depend on the ranks."
    return Finding("randomness", op.location, problem, USE_KEYS).offering_shards()


def crash(runner: DryRunner, error: Exception) -> Finding:
    problem = f"The dry run on a few samples failed with {type(error).__name__}: {error}."
    fix = _module_left_behind(runner) or "The run may depend on the number of processes."
    return Finding("crash", error_location(error), problem, fix)


def unrepeatable_result(runner: DryRunner, call: RecipeCall, trace: TensorTrace) -> Finding:
    second_trace = TensorTrace(runner.dtype)
    runner.run(call, runner.whole, tracer=second_trace)
    problem = (
        "The same batch gives another result here each time, through a generator of its own or a global that "
        "changes. Each process has its own."
    )
    fix = f"Keep a counter in the model, with register_buffer. For noise: {USE_KEYS}"
    return Finding("randomness or state", trace.first_difference(second_trace), problem, fix)


def unrepeatable_data(call: RecipeCall, generators: Sequence[str]) -> Finding:
    """`generators` are the paths of the dataset's own generators that loading a sample has drawn from."""
    dataset = call.dataset
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    cause = f", through {' and '.join(generators)}" if generators else ""
    problem = f"The same sample loads differently each time{cause}, so the run depends on processes, workers and stops."
    fix = (
        "Draw from the global generators of torch, NumPy or `random`, which are seeded for each sample. Or seed your "
        "own in `__getitem__`, with random.getrandbits(32)."
    )
    location = definition_location(type(dataset).__getitem__) if is_user_class(type(dataset)) else None
    return Finding("randomness", location, problem, fix)


def weighted_mean(location: SourceLocation) -> Finding:
    problem = (
        "With class weights or ignored labels, this mean divides by a total over the process's own samples, so it "
        "changes with the number of processes."
    )
    fix = (
        "Compute the losses with reduction='none', and return anyrank.Mean(losses.sum(), count). The count is "
        "(labels != ignore_index).sum(), or weight[labels].sum() with class weights."
    )
    return Finding("coupling", location, problem, fix).offering_shards()


def faulty_collate(runner: DryRunner, call: RecipeCall) -> Finding:
    collate = runner.collate(call)
    problem = "The collate draws random numbers or mixes samples, so batches change with the number of processes."
    if any(not other.training and runner.collate(other) is collate for other in recipe_calls(runner.recipe)):
        problem += " It runs on held-out data, so it changes the scores too."
    fix = f"Do that in the dataset or `augment`. {MIX_IN_AUGMENT}"
    return Finding("coupling", definition_location(collate), problem, fix).offering_shards()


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
    problem = f"A process that gets a single sample fails here with {type(error).__name__}: {error}."
    fix = _batch_norm_outside_model(runner) or "Give squeeze() its axis, and assume nothing about the size of a batch."
    return Finding("batch size", error_location(error), problem, fix).offering_shards()


def carried_state(model: nn.Module, attribute: Variable) -> Finding:
    assert attribute.module is not None
    module_names = {module: name for name, module in model.named_modules()}
    path = f"{module_names[attribute.module]}.{attribute.name}".removeprefix(".")
    name = f"{path} ({type(attribute.module).__name__})"
    if attribute.is_in_state_dict:
        problem = (
            f"The forward pass changes {name} by each process's own samples, so the processes' models drift apart."
        )
        fix = "Learn it with an anyrank.LocalRule. For running statistics use BatchNorm, and turn off a layer's own."
    else:
        problem = (
            f"{name} carries state from one batch into the next. Each process has its own, so the run may depend on "
            "the number of processes."
        )
        fix = "Start it afresh inside `forward`, time loop included. A counter belongs in register_buffer."
    finding = Finding("state", state_location(model, path.split(".")), problem, fix)
    return finding.offering_shards() if attribute.is_in_state_dict else finding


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
        problem = "Padding, or another sample, reaches a sample's result here"
        fix = f"Mask the padding out, or pad every batch to one fixed length. {USE_MEAN}"
    elif call.role == "statistics":
        problem = "The statistics are not plain sums over the samples"
        fix = "Return sums, and divide or normalize them in the rule's `change`."
    else:
        problem = "A sample's result depends on the rest of its batch here"
        fix = _batch_norm_outside_model(runner) or (
            f"{RETURN_PER_SAMPLE} {USE_MEAN} Compare samples only in the `combine` of an anyrank.CoupledLoss. "
            f"{MIX_IN_AUGMENT}"
        )
    problem += f", so the {name} changes with the number of processes."
    return Finding("coupling", location, problem, fix).offering_shards()


def _trace(runner: DryRunner, call: RecipeCall, samples: tuple[int, ...]) -> TensorTrace:
    trace = TensorTrace(runner.dtype)
    runner.run(call, samples, tracer=trace)
    return trace
