"""Getting a recipe ready to run on this rank: building it, placing it on the device, calibrating and checking it."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from .checks.findings import Finding, Findings
from .checks.probe import diagnose
from .checks.probe.shard_setup import require_shards_large_enough
from .checks.probe.split_probe import SplitProbe
from .launch.determinism import deterministic_kernels
from .streams import prepare_streams
from .trainers import Options, Recipe, RecipeWarning, RunError
from .trainers.batching.loaders import count_total_steps, options_as_used
from .trainers.batching.rng import seeded_for_building
from .trainers.checkpoint.fingerprints import DataDescription, describe_data
from .trainers.checkpoint.weights import Weights
from .trainers.distributed.context import DistributedContext
from .trainers.invariance.batchnorm import without_torchs_sync_batch_norm
from .trainers.invariance.calibration import (
    Calibration,
    calibrate,
    find_parts_without_gradient,
    place_model,
    uncalibrated,
)
from .trainers.invariance.dry_run import DryRunner, counters_to_try
from .trainers.invariance.mixing import require_usable_mixing
from .trainers.invariance.side_effects import find_side_effects
from .trainers.kept_weights import frozen_base_checksums
from .trainers.memory.savings import Savings
from .trainers.out_of_memory import is_out_of_memory
from .trainers.patches import without_reentrant_checkpoints, without_searches_for_lomo
from .trainers.steps.choose import make_splitter
from .trainers.steps.shards.context import ShardContext

BuildRecipe = Callable[[Any], Recipe]  # Takes the options.

NOT_COMPILED = "--compile has no effect, since the loss takes gradients, and a compiled graph has no second ones."
NOT_CALIBRATED = (
    "The calibration ran out of memory on three samples, so dropout may draw other masks than on a larger GPU. "
    "--no-calibrate gives the same result on any card, but not on any number of them."
)
NO_BLOCKS = (
    "--recompute found no blocks in the model, so it saves memory only if the loss calls the model several times. "
    "Group layers in modules or nn.Sequential, or use --accumulate."
)
NO_BLOCKS_TO_RUN_AGAIN = (
    "--recompute found no blocks that can run twice, since the forward pass writes to the .data of their weights. "
    "Use --offload-activations or --accumulate."
)


class PreparedRecipe(NamedTuple):
    recipe: Recipe
    options: Options  # As they really apply to the recipe.
    data: DataDescription
    savings: Savings  # Its `splitter` runs every batch.
    probe: SplitProbe
    remarks: list[str]  # Warnings for the main rank to show.
    findings: list[Finding]


def prepare_recipe(
    build: BuildRecipe,
    options: Options,
    distributed: DistributedContext,
    cleanup: ExitStack,
    trained: Weights | None = None,
) -> PreparedRecipe:
    """`cleanup` undoes what is done to the model's layers and to the process. A job that only scores has `trained`."""
    _set_up_process(options, distributed, cleanup)
    with seeded_for_building(options.building_seed), _collect_recipe_warnings() as remarks:
        with distributed.alone():
            recipe = build(options)
        if options.shards:  # The recipe may have changed these settings, as `cudnn.benchmark = True` does.
            cleanup.enter_context(deterministic_kernels(distributed.device))
        cleanup.enter_context(without_torchs_sync_batch_norm(recipe.model))
        options = options_as_used(options, recipe)
        prepare_streams(recipe, options)
        is_compared = not trained or bool(trained.data) or distributed.world_size > 1
        data = describe_data(recipe) if is_compared else {"data": {}}

        with distributed.alone():
            calibration = _calibrate(recipe, options, distributed, trained)
        splitter = make_splitter(calibration.runner, options, distributed, cleanup)
        context = splitter.context
        shard_buffers = context.buffers if isinstance(context, ShardContext) else None
        probe = SplitProbe(calibration, shard_buffers, options.samples_at_once)
        with distributed.alone(), context.suspended():  # A rank whose code fails would miss BatchNorm's all-reduce.
            findings = _find_faults(probe, options)

    recipe = calibration.runner.recipe
    if not trained:
        recipe = replace(recipe, _frozen_base=frozen_base_checksums(recipe.model))
    cannot_compile = bool(context.rng_mode.plans) and context.rng_mode.has_seen_backward
    context.rng_mode.begin_training(compiles=distributed.compiles and not cannot_compile)
    if distributed.compiles and cannot_compile:
        remarks.append(NOT_COMPILED)
    if is_out_of_memory(calibration.error):
        remarks.append(NOT_CALIBRATED)
    savings = Savings(options, calibration.runner, splitter, cleanup)
    if options.recompute and not savings.has_blocks_to_recompute():
        remarks.append(NO_BLOCKS_TO_RUN_AGAIN if savings.observed.written_through_data else NO_BLOCKS)
    if recipe.skipped:
        file, cause = next(iter(recipe.skipped.items()))
        remarks.append(f"Skipped {len(recipe.skipped)} file(s), such as {file}: {cause}.")
    return PreparedRecipe(recipe, options, data, savings, probe, remarks, findings)


def _calibrate(
    recipe: Recipe, options: Options, distributed: DistributedContext, trained: Weights | None
) -> Calibration:
    total_steps = trained.counters.get("total_steps") if trained else count_total_steps(recipe, options)
    counters = counters_to_try(recipe, options, total_steps)
    runner = DryRunner(recipe, distributed.device, distributed.dtype, None, distributed.autocast_dtype, counters)
    place_model(runner)
    if not trained:
        find_parts_without_gradient(runner.renewed())
    if options.shards and not trained:
        require_shards_large_enough(runner.renewed(), options)
    if not options.calibrate:
        return uncalibrated(runner)

    # A shard is the same on any number of ranks, so torch's own random numbers will do there.
    calibration = calibrate(runner, per_sample_noise=not options.shards)
    if not trained:
        find_side_effects(runner.renewed(rng_mode=calibration.runner.rng_mode.copy()))
        require_usable_mixing(calibration.runner.renewed(rng_mode=runner.rng_mode), options)
    return calibration


def _find_faults(probe: SplitProbe, options: Options) -> list[Finding]:
    """A crash may be a finding even with --no-rehearse, if it has cut the calibration short."""
    findings = Findings()
    error = probe.calibration.error
    try:
        for finding in probe.before_training() if options.rehearse else []:
            findings.add(finding)
    except RunError:
        raise
    except Exception as own_error:  # Training will either fail in the same way and say more, or be fine.
        error = error if is_out_of_memory(own_error) else own_error
    crash = diagnose.crash(probe.calibration.runner, error, has_shards=bool(options.shards)) if error else None
    return [*findings, *filter(None, [crash])]


def _set_up_process(options: Options, distributed: DistributedContext, cleanup: ExitStack) -> None:
    """These settings must be in place before any of the user's code runs."""
    cleanup.enter_context(without_searches_for_lomo())
    on_cpu = distributed.device.type == "cpu"
    if not on_cpu:
        cleanup.enter_context(torch.random.fork_rng(devices=[distributed.device]))
    if distributed.world_size > 1:
        cleanup.enter_context(distributed.collectives.noting_questions_for_the_rank())
    if options.shards:
        cleanup.enter_context(deterministic_kernels(distributed.device))
    elif distributed.world_size > 1:
        cleanup.enter_context(without_reentrant_checkpoints())


@contextmanager
def _collect_recipe_warnings() -> Iterator[list[str]]:
    """Every rank raises the same warnings about the recipe. Collect them, so that only the main rank shows them."""
    collected: list[str] = []
    show_warning = warnings.showwarning

    def collect_or_show(message: Warning | str, category: type[Warning], *args: Any) -> None:
        if category is RecipeWarning:
            collected.append(str(message))
        else:
            show_warning(message, category, *args)

    warnings.simplefilter("always", RecipeWarning)
    warnings.showwarning = collect_or_show  # type: ignore[assignment]
    try:
        yield collected
    finally:
        warnings.showwarning = show_warning
