"""A job is one launch of a run: its ranks join, build the recipe, open the run folder, train and leave again.

A run that is stopped and resumed consists of several jobs.
"""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from .checks.hooks.guards import Guards
from .checks.hooks.scores import ScoreChecks
from .checks.probe.shard_setup import remarks_on_shards
from .launch.busy_cores import CoreSharing
from .launch.failures import join_deadline
from .launch.hooks import ShareCores, StopOnSignal, WatchProgress
from .launch.process_state import (
    configure_process,
    keep_freed_memory,
    preserve_process_state,
    threads_chosen_by_user,
    threads_per_process,
)
from .launch.subprocesses import run_in_subprocesses
from .launch.watchdog import Watchdog
from .preparation import BuildRecipe, PreparedRecipe, prepare_recipe
from .trainers import Options, Recipe, warn
from .trainers.batching.loaders import Loaders
from .trainers.checkpoint.checkpointer import Checkpointer
from .trainers.checkpoint.environment import describe_environment
from .trainers.checkpoint.fingerprints import DataDescription
from .trainers.checkpoint.recipe_source import read_source, remark_on_edits, write_source
from .trainers.checkpoint.resume import Resumption, describe_run, find_checkpoint, held_out_changes, require_same_run
from .trainers.checkpoint.run_folder import RunFolder, run_folder_of
from .trainers.checkpoint.weights import Weights, load_weights, read_weights
from .trainers.distributed.context import DistributedContext, uses_gpu
from .trainers.errors import StopWithError
from .trainers.evaluation import Evaluator
from .trainers.hooks import Hook
from .trainers.invariance.calibration import Trial, all_trials
from .trainers.invariance.dry_run import evaluation_calls
from .trainers.invariance.precision import cast_model, holds_half_weights
from .trainers.memory.recovery import Recovery
from .trainers.metrics.logger import MetricsLogger
from .trainers.metrics.profiling import StepProfiler
from .trainers.metrics.trackers import require_trackers
from .trainers.progress import Progress
from .trainers.recipe import all_phases
from .trainers.state.state_dicts import copy_weights, savable_state_dict
from .trainers.steps.base import TrainStep
from .trainers.steps.choose import make_train_step
from .trainers.trainer import Trainer

TRAINED_ON_VALIDATION = (
    "The weights of --init were trained with another validation split. If that was of the same data, they have seen "
    "samples that are validated on now. Give this run the same --split-seed, --val-fraction and --fold."
)


class JobResult(NamedTuple):
    exit_status: int
    folder: Path
    model: nn.Module


class Rank(NamedTuple):
    """This process, once it has joined the others."""

    distributed: DistributedContext
    watchdog: Watchdog
    core_sharing: CoreSharing


def make_hooks(prepared: PreparedRecipe, rank: Rank, checkpointer: Checkpointer, logger: MetricsLogger) -> list[Hook]:
    """Return all that attaches to the loop.

    `on_end` goes backwards, so what a hook after the logger does there still reaches summary.json and the report.
    """
    profilers = [StepProfiler(rank.distributed, logger)] if prepared.options.profile else []
    return [
        StopOnSignal(),
        checkpointer,
        logger,
        ScoreChecks(),
        Guards(prepared.probe, prepared.findings, should_wait=lambda: any(each.is_running for each in profilers)),
        *profilers,
        ShareCores(rank.core_sharing),
        WatchProgress(rank.watchdog),
    ]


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
    rank = _join(options, report_failure, in_process=in_process)
    distributed = rank.distributed
    options = options.model_copy(update={"precision": distributed.precision})
    if distributed.device.type == "cpu" and not in_process:
        keep_freed_memory()

    with ExitStack() as cleanup, rank.watchdog:
        trainer, folder = _make_trainer(build, options, rank, cleanup)
        outcome = trainer.run()
        if outcome.error:
            distributed.barrier()  # The failure ends every rank, so the main rank must have written the report.
            raise outcome.error
    if not in_process:
        distributed.destroy_process_group()
    return JobResult(128 + outcome.signal if outcome.signal else 0, folder, trainer.model)


def train_in_subprocesses(build: BuildRecipe, options: Options, world_size: int) -> tuple[int, Path]:
    """Return the job's exit status and the run's folder, or raise the job's failure."""
    return run_in_subprocesses(_train_on_rank, build, options, world_size)


def _train_on_rank(load: Callable[[], Any], options: Options, report_failure: Callable[[str], None]) -> tuple[int, Any]:
    result = run_job(lambda options: load()(options), options, report_failure)
    return result.exit_status, result.folder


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
    distributed, watchdog, _ = _join(options, print_failure, in_process=in_process)
    with ExitStack() as cleanup, watchdog:
        prepared = prepare_recipe(build, options, distributed, cleanup, weights)
        recipe, options, data, savings, _, remarks, findings = prepared
        splitter = savings.splitter
        context = splitter.context
        require_same_run(describe_run(recipe, options, data, {}), recipe, options, distributed)
        folder = run_folder_of(Path(options.init)) if options.init else None
        if folder:
            is_named = "model" in options.given_now
            remarks += filter(None, [remark_on_edits(folder, read_source(folder), recipe._source, is_named=is_named)])
        weights.load_into(recipe.model, options.init)
        context.counters = weights.counters or context.counters
        splitter.examine(Trial(call, context.counters) for call in evaluation_calls(recipe))
        changes = held_out_changes(weights.data, data) if same_data else []
        if changes:
            remarks.append(f"Since the run, {' and '.join(changes)}, so it may have trained on what is scored.")
        if distributed.is_main:
            for remark in (*remarks, *findings):
                warn(str(remark))

        loaders = Loaders(recipe, options, distributed, savings.micro_batch_limit)
        cleanup.callback(loaders.close)
        loaders.sends_samples = splitter.needs_global_batches()
        step = make_train_step(recipe, all_phases(recipe)[-1], options, splitter)
        watchdog.expect_batches(options, is_training=False)
        recovery = Recovery(
            recipe, savings, watchdog.heartbeat, lambda text, _: warn(text) if distributed.is_main else None
        )
        try:
            yield Evaluator(recipe, recovery, loaders, after_batch=watchdog.heartbeat), step
        except StopWithError as stop:  # There is nothing to save first.
            raise stop.error from None
    if not in_process:
        distributed.destroy_process_group()


def _join(options: Options, report_failure: Callable[[str], None], *, in_process: bool) -> Rank:
    cores = threads_per_process(options.threads)
    has_fixed_threads = threads_chosen_by_user(options.threads) is not None
    threads = 1 if options.shards else cores
    core_sharing = CoreSharing(threads, has_fixed_threads=has_fixed_threads, on_cpu=not uses_gpu())
    configure_process(threads)
    with join_deadline(options.timeout, report_failure):
        distributed = DistributedContext(options, cores, threads)
        watchdog = Watchdog(distributed, options.timeout, report_failure, in_process=in_process)
    return Rank(distributed, watchdog, core_sharing)


def _make_trainer(build: BuildRecipe, options: Options, rank: Rank, cleanup: ExitStack) -> tuple[Trainer, Path]:
    """Return a trainer that stands where the run left off, with the same weights on every rank, and its folder."""
    distributed = rank.distributed
    require_trackers(options.log_with)
    prepared = prepare_recipe(build, options, distributed, cleanup)
    recipe, options, data, savings, probe, remarks, _ = prepared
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
        load_weights(recipe.model, checkpoint["model"], "the checkpoint", checkpoint["frozen"])
    else:
        progress = Progress()
        weights = distributed.broadcast_object(_initial_weights(recipe, options) if distributed.is_main else None)
        assert weights
        weights.load_into(recipe.model, options.init or "rank 0")
        if _may_validate_on_trained_samples(weights.data, data):
            remarks.append(TRAINED_ON_VALIDATION)

    # This comes after the weights, since some couplings show only with trained ones.
    savings.splitter.examine(all_trials(probe.calibration))

    logger = MetricsLogger(options, distributed, folder, progress, environment)
    hooks = make_hooks(prepared, rank, Checkpointer(options, folder, description), logger)
    trainer = Trainer(recipe, options, savings, progress, hooks)
    cleanup.callback(trainer.close)
    if resumed:
        _resume(trainer, resumed)
    if folder and recipe._source and not (resumed and resumed.is_done):
        write_source(folder, recipe._source, progress.step)

    rank.watchdog.on_failure = logger.record_failure
    cleanup.enter_context(logger.showing_log_records())
    for remark in remarks:
        trainer.warn("recipe", remark)
    return trainer, distributed.broadcast_object(folder.path if folder else Path())


def _resume(trainer: Trainer, resumed: Resumption) -> None:
    """Load the checkpoint, and record what has changed since it was saved."""
    changes = list(resumed.changed_options.values())
    new_rates = trainer.phase.compare_optimizers(resumed.checkpoint)
    if "lr" not in resumed.changed_options and not resumed.is_done:
        changes += new_rates
    trainer.load_state_dict(resumed.checkpoint)

    progress = trainer.progress
    for note in (*(f"{change} at step {progress.step}." for change in changes), *resumed.notes):
        progress.changes.append(note)
        trainer.warn("changed", note)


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
