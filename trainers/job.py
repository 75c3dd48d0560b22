"""A job is one launch of a run: its ranks join, build the recipe, open the run folder, train and leave again.

A run that is stopped and resumed consists of several jobs.
"""

import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from .batching.loaders import Loaders, count_total_steps, options_as_used
from .batching.rng import seeded_for_building
from .checkpoint.checkpointer import Checkpointer
from .checkpoint.fingerprints import DataDescription, describe_data
from .checkpoint.kept_weights import frozen_base_checksums
from .checkpoint.progress import Progress
from .checkpoint.recipe_source import read_source, remark_on_edits, write_source
from .checkpoint.resume import Resumption, describe_run, find_checkpoint, held_out_changes, require_same_run
from .checkpoint.run_folder import RunFolder, run_folder_of
from .checkpoint.weights import Weights, copy_weights, load_weights, read_weights, savable_state_dict
from .distributed.context import DistributedContext
from .distributed.failures import join_deadline
from .distributed.process_state import keep_freed_memory, preserve_process_state
from .distributed.watchdog import Watchdog
from .dry_run.checks import dry_run, run_checks
from .dry_run.mixing import note_mixing, require_usable_mixing
from .dry_run.runner import (
    DryRunner,
    counters_to_try,
    find_parts_without_gradient,
    initialize_lazy_modules,
    runs_without_error,
)
from .errors import RecipeWarning, warn
from .evaluation import Evaluator
from .findings import Finding
from .invariance.activation_checkpoint import activation_checkpointing, without_reentrant_checkpoints
from .invariance.batchnorm import CrossRankBatchNorm, sync_batch_norm, without_torchs_sync_batch_norm
from .invariance.global_count import loss_mentions_mean
from .invariance.micro_batch import MicroBatchContext
from .invariance.precision import cast_model, has_half_weights, holds_half_weights
from .invariance.random_ops import PerSampleRNGMode
from .metrics.logger import MetricsLogger
from .metrics.trackers import require_trackers
from .options import Options
from .recipe import Recipe, all_phases
from .shards.buffers import ShardBuffers
from .shards.context import ShardContext
from .shards.determinism import describe_environment, deterministic_kernels
from .shards.escaping_state import run_shard_checks
from .shards.setup_checks import remarks_on_shards, require_shards_large_enough
from .step_variants.choose import make_train_step
from .steps import TrainStep
from .trainer import Trainer

BuildRecipe = Callable[[Any], Recipe]  # Takes the options.

NOT_COMPILED = "--compile has no effect, since the loss takes gradients, and a compiled graph has no second ones."
NO_BLOCKS = (
    "--recompute found no blocks in the model, so it saves memory only if the loss calls the model several times. "
    "Group layers in modules or nn.Sequential, or use --accumulate."
)
TRAINED_ON_VALIDATION = (
    "The weights of --init were trained with another validation split. If that was of the same data, they have seen "
    "samples that are validated on now. Give this run the same --split-seed, --val-fraction and --fold."
)


class JobResult(NamedTuple):
    exit_status: int
    folder: Path
    model: nn.Module


class PreparedRecipe(NamedTuple):
    recipe: Recipe
    options: Options  # As they really apply to the recipe.
    data: DataDescription
    context: MicroBatchContext
    remarks: list[str]  # Warnings for the main rank to show.
    findings: list[Finding]  # Those of the dry run.


def print_failure(message: str) -> None:
    print(f"\nanyrank: {message}", file=sys.stderr, flush=True)


def run_job(
    build: BuildRecipe,
    options: Options,
    report_failure: Callable[[str], None] = print_failure,
    *,
    in_process: bool = False,
) -> JobResult:
    """Train `build(options)` as one of the launcher's ranks. `Watchdog` explains the other arguments."""
    distributed, watchdog = _join(options, report_failure, in_process=in_process)
    options = options.model_copy(update={"precision": distributed.precision})
    if distributed.device.type == "cpu" and not in_process:
        keep_freed_memory()

    with ExitStack() as cleanup, watchdog:
        trainer, folder = _make_trainer(build, options, distributed, watchdog, cleanup)
        watchdog.expect_batches(trainer.options, is_training=True)
        exit_status = trainer.run()
    if not in_process:
        distributed.destroy_process_group()
    return JobResult(exit_status, folder, trainer.model)


def run_job_in_process(build: BuildRecipe, options: Options) -> JobResult:
    """Like `run_job`, but inside a user's program, such as a notebook's kernel, which is left as it was found."""
    with preserve_process_state():
        return run_job(build, options, in_process=True)


@contextmanager
def evaluation_job(
    build: BuildRecipe, options: Options, weights: Weights, *, same_data: bool, in_process: bool = False
) -> Iterator[tuple[Evaluator, TrainStep]]:
    """A job that only scores given weights. Yields an evaluator, and the last phase's step for it to score with.

    `same_data` says that the data should be what the weights were trained on.
    """
    distributed, watchdog = _join(options, print_failure, in_process=in_process)
    with ExitStack() as cleanup, watchdog:
        prepared = _prepare_recipe(build, options, distributed, cleanup, weights)
        recipe, options, data, context, remarks, findings = prepared
        require_same_run(describe_run(recipe, options, data, {}), recipe, options, distributed)
        folder = run_folder_of(Path(options.init)) if options.init else None
        if folder:
            is_named = "model" in options.given_now
            remarks += filter(None, [remark_on_edits(folder, read_source(folder), recipe._source, is_named=is_named)])
        weights.load_into(recipe.model, options.init)
        context.counters = weights.counters or context.counters
        changes = held_out_changes(weights.data, data) if same_data else []
        if changes:
            remarks.append(f"Since the run, {' and '.join(changes)}, so it may have trained on what is scored.")
        if distributed.is_main:
            for remark in (*remarks, *findings):
                warn(str(remark))

        loaders = Loaders(recipe, options, distributed)
        cleanup.callback(loaders.close)
        step = make_train_step(recipe, all_phases(recipe)[-1], options, distributed, context)
        watchdog.expect_batches(options, is_training=False)
        yield Evaluator(recipe, context, loaders, distributed, after_batch=watchdog.heartbeat), step
    if not in_process:
        distributed.destroy_process_group()


def _join(
    options: Options, report_failure: Callable[[str], None], *, in_process: bool
) -> tuple[DistributedContext, Watchdog]:
    with join_deadline(options.timeout, report_failure):
        distributed = DistributedContext(options)
        return distributed, Watchdog(distributed, options.timeout, report_failure, in_process=in_process)


def _make_trainer(
    build: BuildRecipe, options: Options, distributed: DistributedContext, watchdog: Watchdog, cleanup: ExitStack
) -> tuple[Trainer, Path]:
    """Return a trainer that stands where the run left off, with the same weights on every rank, and its folder."""
    require_trackers(options.log_with)
    recipe, options, data, context, remarks, findings = _prepare_recipe(build, options, distributed, cleanup)
    frozen_base = frozen_base_checksums(recipe.model)
    environment = describe_environment(distributed.device) if options.shards else {}
    description = describe_run(recipe, options, data, environment)
    require_same_run(description, recipe, options, distributed)
    if options.shards:
        remarks += remarks_on_shards(recipe, options, distributed.all_gather_object(environment))

    # Only the main rank touches the folder, since other machines may not see it. It broadcasts what it reads.
    folder = cleanup.enter_context(RunFolder(options)) if distributed.is_main else None
    resumed = distributed.broadcast_object(find_checkpoint(folder, recipe, description, options) if folder else None)
    if resumed:
        checkpoint = resumed.checkpoint
        options = options.model_copy(update=resumed.kept_options)
        description = describe_run(recipe, options, data, environment)
        progress = Progress(**checkpoint["progress"])
        if not holds_half_weights(checkpoint["model"]):  # The run has kept even its frozen weights in full precision.
            cast_model(recipe.model, distributed.device, distributed.dtype, keep_frozen_half=False)
        load_weights(recipe.model, checkpoint["model"], "the checkpoint", checkpoint.get("frozen"))
    else:
        progress = Progress()
        weights = distributed.broadcast_object(_initial_weights(recipe, options) if distributed.is_main else None)
        assert weights
        weights.load_into(recipe.model, options.init or "rank 0")
        if _may_validate_on_trained_samples(weights.data, data):
            remarks.append(TRAINED_ON_VALIDATION)

    logger = MetricsLogger(options, distributed, folder, progress, environment)
    checkpointer = Checkpointer(options, folder, description, recipe.facts, progress.step)
    trainer = Trainer(recipe, context, options, distributed, progress, logger, checkpointer, watchdog, frozen_base)
    cleanup.callback(trainer.close)
    if resumed:
        _resume(trainer, resumed)
    if folder and recipe._source and not (resumed and resumed.is_done):
        write_source(folder, recipe._source, progress.step)

    checkpointer.stop_request.listen()
    watchdog.on_failure = logger.record_failure
    if options.rehearse and not options.shards:
        context.rng_mode.on_unknown_op = trainer.guards.note
    cleanup.enter_context(logger.showing_log_records())
    for remark in remarks:
        logger.warn(remark, "recipe")
    for finding in findings:
        trainer.guards.report(finding, during_training=False)
    logger.start(recipe, trainer.steps_per_epoch, trainer.train_loader.workers)

    # This broadcast also makes the other ranks wait until the main rank has started its logging.
    return trainer, distributed.broadcast_object(folder.path if folder else Path())


def _resume(trainer: Trainer, resumed: Resumption) -> None:
    """Load the checkpoint, and record what has changed since it was saved."""
    changes = list(resumed.changed_options.values())
    new_rates = trainer.compare_optimizers(resumed.checkpoint)
    if "lr" not in resumed.changed_options and not resumed.is_done:
        changes += new_rates
    trainer.load_state_dict(resumed.checkpoint)

    progress = trainer.progress
    for note in (*(f"{change} at step {progress.step}." for change in changes), *resumed.notes):
        progress.changes.append(note)
        trainer.logger.warn(note, "changed")


def _may_validate_on_trained_samples(earlier: Mapping[str, Any], data: DataDescription) -> bool:
    """Whether the weights of --init were trained on as many samples as there are now, but with another split."""
    if not earlier or not data["data"]["validation"][0]:
        return False
    totals = [sum(splits[name][0] or 0 for name in ("training", "validation")) for splits in (earlier, data["data"])]
    is_same_test = earlier["test"] == data["data"]["test"]
    return totals[0] == totals[1] and is_same_test and bool(held_out_changes(earlier, data))


def _initial_weights(recipe: Recipe, options: Options) -> Weights:
    if options.init:
        return read_weights(options.init)
    tensors = copy_weights(savable_state_dict(recipe.model, warn=lambda _text: None))
    return Weights(tensors, facts={}, options={}, data={})


def _prepare_recipe(
    build: BuildRecipe,
    options: Options,
    distributed: DistributedContext,
    cleanup: ExitStack,
    trained: Weights | None = None,
) -> PreparedRecipe:
    """Build the recipe on this rank's device, and give it a dry run.

    `cleanup` undoes what is done to the model's layers and to the process. A job that only evaluates has `trained`.
    """
    _set_up_process(options, distributed, cleanup)
    rng_mode = PerSampleRNGMode()
    with seeded_for_building(options.building_seed), _collect_recipe_warnings() as remarks:
        recipe = build(options)
        if options.shards:  # The recipe may have changed these settings, as `cudnn.benchmark = True` does.
            cleanup.enter_context(deterministic_kernels(distributed.device))
        cleanup.enter_context(without_torchs_sync_batch_norm(recipe.model))
        options = options_as_used(options, recipe)
        is_compared = not trained or bool(trained.data) or distributed.world_size > 1
        data = describe_data(recipe) if is_compared else {"data": {}}
        total_steps = trained.counters.get("total_steps") if trained else count_total_steps(recipe, options)
        counters = counters_to_try(recipe, options, total_steps)

        def make_runner(rng_mode: PerSampleRNGMode = rng_mode) -> DryRunner:
            device = distributed.device
            return DryRunner(recipe, device, distributed.dtype, rng_mode, distributed.autocast_dtype, counters)

        cast_model(recipe.model, distributed.device, distributed.dtype)
        initialize_lazy_modules(make_runner())
        if has_half_weights(recipe.model) and not runs_without_error(make_runner()):
            # The recipe gives float32 inputs to its frozen half-precision layers.
            cast_model(recipe.model, distributed.device, distributed.dtype, keep_frozen_half=False)

        if not trained:
            find_parts_without_gradient(make_runner(PerSampleRNGMode()))
        if options.shards and not trained:
            require_shards_large_enough(make_runner(), options)

        findings = []
        shard_buffers = ShardBuffers(recipe.model) if options.shards else None
        has_means = loss_mentions_mean(recipe)
        if options.rehearse:
            recipe = note_mixing(make_runner())
            if not trained:
                require_usable_mixing(make_runner(), options)
            runner = make_runner()
            if shard_buffers:
                with distributed.collectives.forbidden():
                    findings = dry_run(runner, run_shard_checks(runner, shard_buffers, options.micro_batch_size))
            else:
                findings = dry_run(runner, run_checks(runner))
            has_means = has_means or runner.has_seen_means

    cannot_compile = bool(rng_mode.plans) and rng_mode.has_seen_backward
    rng_mode.end_dry_run(compiles=distributed.compiles and not cannot_compile)
    if distributed.compiles and cannot_compile:
        remarks.append(NOT_COMPILED)

    context: MicroBatchContext
    if shard_buffers:
        context = ShardContext(recipe, shard_buffers, options.seed, distributed)
    elif distributed.world_size > 1:
        batch_norm = cleanup.enter_context(sync_batch_norm(recipe.model, distributed))
        context = MicroBatchContext(recipe, batch_norm, rng_mode, distributed)
    else:
        # This CrossRankBatchNorm is not installed, so one process keeps torch's own BatchNorm.
        context = MicroBatchContext(recipe, CrossRankBatchNorm(), rng_mode, distributed)
    context.counters = counters[-1]
    context.has_means = has_means

    if options.recompute:
        has_blocks = cleanup.enter_context(activation_checkpointing(recipe.model, context))
        if not has_blocks:
            remarks.append(NO_BLOCKS)
    if recipe.skipped:
        file, cause = next(iter(recipe.skipped.items()))
        remarks.append(f"Skipped {len(recipe.skipped)} file(s), such as {file}: {cause}.")
    return PreparedRecipe(recipe, options, data, context, remarks, findings)


def _set_up_process(options: Options, distributed: DistributedContext, cleanup: ExitStack) -> None:
    """These settings must be in place before any of the user's code runs."""
    on_cpu = distributed.device.type == "cpu"
    if not on_cpu:
        cleanup.enter_context(torch.random.fork_rng(devices=[distributed.device]))
    if distributed.world_size > 1:
        cleanup.enter_context(distributed.collectives.watching_torch_distributed(on_cpu=on_cpu))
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
