"""Calibration: finding out, on a few samples, what training has to know about a recipe.

It reports no fault. That is left to anyrank's checks, which change nothing. So a run has the same result with and
without them.

The order in which it meets the random ops numbers them, and so is part of the stored format.
"""

from contextlib import ExitStack, nullcontext, suppress
from itertools import product
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin

from ..batching.nested import tensors_in
from ..errors import RunError, UsageError
from ..out_of_memory import ignoring_out_of_memory, is_out_of_memory
from ..recipe import Counters, RecipeFunction, all_phases
from ..state.scopes import recipe_scopes
from ..state.snapshot import Snapshot
from .coverage import BranchCoverage
from .dry_run import FIRST_HALF, WHOLE, DryRunner, RecipeCall, recipe_calls
from .mixing import note_mixing
from .precision import cast_model, has_half_weights
from .randomness.plain import RandomOp
from .terms import loss_with_totals, per_sample_terms

if TYPE_CHECKING:
    from .randomness.per_sample import PerSampleRNGMode

# A recipe that makes random choices is run with several seeds, to reach the code behind each choice.
MAX_SEEDS_TRIED = 24
MAX_SEEDS_KEPT = 8


class Trial(NamedTuple):
    """One path through the recipe's code: a function, how far the run is, and a seed."""

    call: RecipeCall
    counters: Counters
    seed: int = 0


class Calibration(NamedTuple):
    runner: DryRunner  # Its `recipe` and its `rng_mode` are the ones to train with.
    trials: list[Trial]  # The paths that the code was seen to take.
    error: Exception | None = None  # What has ended the calibration early.


def place_model(runner: DryRunner) -> None:
    """Move the model to the runner's device and dtype, and give its lazy layers their weights."""
    model = runner.model
    cast_model(model, runner.device, runner.dtype)
    initialize_lazy_modules(runner.renewed())
    if has_half_weights(model) and not _runs_without_error(runner.renewed()):
        # The recipe gives float32 inputs to its frozen half-precision layers.
        cast_model(model, runner.device, runner.dtype, keep_frozen_half=False)


def uncalibrated(runner: DryRunner) -> Calibration:
    pairs = product(runner.counters_to_try, recipe_calls(runner.recipe))
    return Calibration(runner.renewed(), [Trial(call, counters) for counters, call in pairs])


def all_trials(calibration: Calibration) -> list[Trial]:
    """If an error has ended the calibration early, this adds the functions that it has not reached."""
    return calibration.trials + uncalibrated(calibration.runner).trials if calibration.error else calibration.trials


def calibrate(runner: DryRunner, *, per_sample_noise: bool = True) -> Calibration:
    """Find out whether `augment` mixes samples, whether a loss returns a `Mean`, and each random op's batch axis."""
    runner = runner.renewed(recipe=note_mixing(runner.renewed()))
    if not per_sample_noise:
        return uncalibrated(runner)
    while True:
        calibration = _learn_random_ops(runner)
        if not calibration.error or not is_out_of_memory(calibration.error):
            return calibration
        calibration.error.__traceback__ = None  # It holds the activations.
        if not runner.save_memory():
            return calibration


def _learn_random_ops(runner: DryRunner) -> Calibration:
    from .randomness.per_sample import PerSampleRNGMode

    rng_mode = PerSampleRNGMode()
    runner = runner.renewed(rng_mode=rng_mode)
    trials: list[Trial] = []
    with runner.isolated():
        for call, counters, _ in uncalibrated(runner).trials:
            runner.context.counters = counters
            try:
                seeds = _learn_batch_axes(runner, rng_mode, call)
                for seed in seeds:
                    runner.seed = seed
                    with ignoring_out_of_memory() if runner.observed.is_short_of_memory else nullcontext():
                        _learn_repeats(runner, rng_mode, call)  # This takes five samples, and as a rule finds nothing.
            except RunError:
                raise
            except Exception as error:  # Training will either fail in the same way and say more, or be fine.
                return Calibration(runner, [*trials, Trial(call, counters, runner.seed)], error)
            trials += [Trial(call, counters, seed) for seed in seeds]
    runner.observed.may_take_gradients = rng_mode.has_seen_backward
    return Calibration(runner, trials)


def calibrate_one_call(runner: DryRunner, call: RecipeCall) -> None:
    """For a function that training never calls, such as `predict`. Its noise should also follow the sample."""
    from .randomness.per_sample import PerSampleRNGMode

    rng_mode = runner.rng_mode
    if not isinstance(rng_mode, PerSampleRNGMode):
        return
    ops_of_two: list[RandomOp] = []
    ops_of_three: list[RandomOp] = []
    with runner.isolated():
        with rng_mode.recording(ops_of_two):
            runner.forward(call, (0, 1))
        with rng_mode.recording(ops_of_three):
            runner.forward(call, (0, 1, 0))
    rng_mode.learn(ops_of_two, ops_of_three)


def _learn_batch_axes(runner: DryRunner, rng_mode: "PerSampleRNGMode", call: RecipeCall) -> list[int]:
    """Compare the random ops of two samples and of three. Returns a seed for each path that the code has taken."""
    seeds: list[int] = []
    covered: set[object] = set()
    for seed in range(MAX_SEEDS_TRIED):
        runner.seed = seed
        ops_of_two: list[RandomOp] = []
        coverage = BranchCoverage()
        with rng_mode.recording(ops_of_two):
            runner.run(call, (0, 1), tracer=coverage)

        if not seeds or coverage.instructions - covered:
            seeds.append(seed)
            covered |= coverage.instructions
            ops_of_three: list[RandomOp] = []
            with rng_mode.recording(ops_of_three):
                runner.run(call, (0, 1, 0))  # These are the same samples, so a collate pads them to the same length.
            rng_mode.learn(ops_of_two, ops_of_three)

        may_choose_at_random = coverage.host_rng_lines or not all(map(rng_mode.is_keyed, ops_of_two))
        if not may_choose_at_random:
            break
    return seeds[:MAX_SEEDS_KEPT]


def _learn_repeats(runner: DryRunner, rng_mode: "PerSampleRNGMode", call: RecipeCall) -> None:
    """A batch axis may hold the batch several times over, for two views or for time steps.

    The noise then follows the samples only if that is known. So if two halves do not add up to their batch, this tries
    each guess at the repeats, and keeps the one that mends it.
    """

    def halves_add_up() -> bool:
        return not runner.changed_by_splitting(call, runner.run(call, runner.whole, backward=True))

    if not rng_mode.plans:
        runner.run(call, runner.whole)  # One of these samples may make the loss return a `Mean`.
        return
    if not halves_add_up() and not rng_mode.unkeyed_ops:
        ops: list[RandomOp] = []
        with rng_mode.recording(ops):
            runner.run(call, runner.first_half)
        for _ in rng_mode.try_repeats(ops, len(runner.first_half)):
            if halves_add_up():
                break
    with suppress(Exception):  # A single sample may take a branch with random ops of its own.
        runner.run(call, (0,))


def _runs_without_error(runner: DryRunner) -> bool:
    """Whether the recipe's first loss or rule can run on two samples."""
    try:
        with runner.isolated():
            runner.run(recipe_calls(runner.recipe)[0], FIRST_HALF)
    except RuntimeError as error:
        return is_out_of_memory(error)
    return True


def initialize_lazy_modules(runner: DryRunner) -> None:
    """Run lazy layers, such as nn.LazyLinear, once, so that they have weights to sync and to optimize."""
    recipe = runner.recipe
    model = recipe.model

    def has_lazy_tensors() -> bool:
        return any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers())))

    if not has_lazy_tensors():
        return
    lazy_modules = [module for module in model.modules() if isinstance(module, LazyModuleMixin)]
    snapshot = Snapshot(recipe_scopes(recipe), without=[*lazy_modules, *model.parameters(), *model.buffers()])
    for call in recipe_calls(recipe):
        if not has_lazy_tensors():
            break
        micro_batch = runner.fetch(call, FIRST_HALF)
        data = micro_batch.data
        offered = {"keys": micro_batch.keys, **runner.context.counters}
        with torch.set_grad_enabled(bool(call.phase and call.phase.updates)):
            if recipe.augment:
                data = RecipeFunction(recipe.augment)(data, **offered)
            RecipeFunction(call.function)(model.eval(), data, **offered)
    snapshot.restore()
    if has_lazy_tensors():
        raise UsageError("A lazy layer never runs, and so has no shape. Remove it, or give it its sizes.")


def find_parts_without_gradient(runner: DryRunner) -> None:
    """Tell the recipe's `Modes` of each part in eval mode that the loss runs only under no_grad, or detaches."""
    modes = runner.recipe._modes
    parts = modes.set_apart()
    if not parts or any(phase.rule for phase in all_phases(runner.recipe)):
        return
    model = runner.model
    have_run: set[nn.Module] = set()
    have_gradient: set[nn.Parameter] = set()
    with suppress(Exception), ExitStack() as cleanup:  # The dry run meets any error again, and explains it.
        cleanup.enter_context(runner.isolated())
        cleanup.callback(model.zero_grad)
        for module in {module for part in parts for module in part.modules()}:
            cleanup.enter_context(module.register_forward_pre_hook(lambda module, _inputs: have_run.add(module)))

        calls = [call for call in recipe_calls(runner.recipe) if call.training]
        for call, counters in product(calls, runner.counters_to_try):
            runner.context.counters = counters
            while not _has_backpropagated(runner, call):
                if not runner.save_memory():
                    return
            have_gradient.update(parameter for parameter in model.parameters() if parameter.grad is not None)

        for part in parts:
            if not have_run.isdisjoint(part.modules()) and have_gradient.isdisjoint(part.parameters()):
                modes.without_gradient.add(part)
        modes.set_trained([parameter for parameter in model.parameters() if parameter.requires_grad])


def _has_backpropagated(runner: DryRunner, call: RecipeCall) -> bool:
    """Return False if memory has run out."""
    with ignoring_out_of_memory():
        result, _ = runner.forward(call, WHOLE)
        if call.role == "loss":
            result = loss_with_totals(per_sample_terms(result, torch.zeros(len(WHOLE), device=runner.device)))
        torch.autograd.backward([tensor.sum() for tensor in tensors_in(result) if tensor.requires_grad])
        return True
    return False
