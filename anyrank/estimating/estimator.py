"""One estimate: the job's own code prepares the recipe, takes a few steps of each phase, validates and draws."""

import gc
import warnings
from collections import defaultdict
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager
from copy import copy
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

from torch.optim import Optimizer

from anyrank import preparation
from anyrank.checks.hooks.guards import Guards
from anyrank.preparation import PreparedRecipe, prepare_recipe
from anyrank.recipes import build_recipe
from anyrank.scripts import patching
from anyrank.scripts.patching import returning, wrap
from anyrank.trainers import Options, Recipe
from anyrank.trainers.batching.batch import Batch, data_of
from anyrank.trainers.batching.loader import Loader
from anyrank.trainers.batching.loaders import options_as_used
from anyrank.trainers.batching.nested import tensors_in
from anyrank.trainers.batching.rng import seeded_for_building
from anyrank.trainers.distributed.context import weight_dtype
from anyrank.trainers.invariance.calibration import all_trials
from anyrank.trainers.invariance.dry_run import RecipeCall
from anyrank.trainers.invariance.global_batch import GlobalBatch
from anyrank.trainers.invariance.precision import cast_model
from anyrank.trainers.invariance.splitting import planner
from anyrank.trainers.invariance.splitting.effects import SteadyState
from anyrank.trainers.invariance.splitting.separability import Plan
from anyrank.trainers.progress import Progress
from anyrank.trainers.recipe import all_phases, single_updates
from anyrank.trainers.trainer import Trainer

from .gpu_kernels import gpu_kernels
from .gpu_paths import gpu_paths
from .hollow import HollowTensors
from .labels import LabelState, labelling_weights_and_gradients, making
from .ledger import ACTIVATIONS, OWN_COPIES, Ledger, Peak
from .ranks import fullest_rank, run_collective
from .samples import Samples, without_streams

DRY_RUN = "the dry run before training"
VALIDATION = "validation"

# So long may the large operators of one stage really run, where their values matter.
BUDGET_SECONDS = 2.0
MAX_GUESSES = 20_000

BATCH_SAMPLER = "The recipe has a batch_sampler. Its largest batch is taken to hold the longest sample too."
CALLBACKS = "The recipe's callbacks did not run, so what they keep on the GPU is not counted."
COMPILED = "--compile is left out. Its fused kernels usually need less memory."
GUESSED = "{} reads values that were too large to compute. They were made up, and a large mask selects everything."
PAUSED = "--max-steps ends the job before its last phase, so the later phases are left out."
NOT_EXAMINED = "The model is too large to try here whether its loss compares samples, so it is taken not to."


class Estimate(NamedTuple):
    options: Options  # As they really apply to the recipe.
    peak: Peak
    remarks: list[str]
    cuts: list[str]  # The options that limit a micro-batch without changing the result.
    switches: list[str]  # The other options that are off, would save memory, and do not change the result.


class Estimator:
    """Builds the recipe once, and then estimates it with any of the options that do not shape it."""

    def __init__(self, options: Options) -> None:
        with seeded_for_building(options.building_seed):
            recipe = build_recipe(options)
        self.options = options_as_used(options, recipe)
        self.remarks = [CALLBACKS] * bool(recipe.callbacks) + [COMPILED] * options.compile
        batching = recipe._batching
        if batching.sampler and batching.sampler.order(0).batch_bounds:
            self.remarks.append(BATCH_SAMPLER)
            self.options = self.options.model_copy(update={"batch_size": batching.batch_size})
            recipe = replace(recipe, _batching=replace(batching, sampler=None))
        probe = recipe.probe and replace(recipe.probe, score=returning({}))  # It scores on the host.
        self.recipe = replace(without_streams(recipe), callbacks=(), probe=probe)
        gc.freeze()  # Each estimate collects the garbage, and need not look through all that has been loaded.
        self.samples = Samples()
        self._reads_values = False  # Whether the recipe's code depends on values that take time to compute.
        self._plans: dict[planner.Key, Plan] = {}
        self._calls: dict[planner.Key, RecipeCall] = {}
        self._steady_states: dict[planner.Key, SteadyState] = {}

    def estimate(self, **changes: Any) -> Estimate:
        options = self.options.model_copy(update=changes)
        while True:
            gc.collect()  # The DDP wrapper of an earlier estimate would still watch the gradients.
            mode = HollowTensors(Ledger(self.recipe.model), run_collective, MAX_GUESSES if self._reads_values else 0)
            try:
                with warnings.catch_warnings(action="ignore"):  # Most would be about values that are made up.
                    return self._run(options, mode)
            except Exception:
                if self._reads_values or not mode.guessed_at:
                    raise
            self._reads_values = True  # The recipe has read a value that was made up. The next try computes more.

    def _run(self, options: Options, mode: HollowTensors) -> Estimate:
        ledger = mode.ledger
        remarks: list[str] = []
        with ExitStack() as cleanup:
            distributed = cleanup.enter_context(fullest_rank(options))
            cast_model(self.recipe.model, distributed.device, weight_dtype(options.precision))
            for context in (gpu_kernels(), gpu_paths(mode), self.samples.installed(mode), _shortened()):
                cleanup.enter_context(context)
            cleanup.enter_context(_with_optimizers_as_built(self.recipe))
            cleanup.enter_context(labelling_weights_and_gradients(self.recipe.model, ledger))
            cleanup.enter_context(mode)

            self.samples.wants_longest = False
            self._begin(DRY_RUN, mode, needs_values=bool(self.recipe.augment) and distributed.world_size > 1)
            in_one_process = {"workers": 0, "compile": False, "steps_per_epoch": None, "stream_parts": None}
            prepared = prepare_recipe(
                returning(self.recipe), options.model_copy(update=in_one_process), distributed, cleanup
            )
            self._examine(prepared, mode)
            cuts, switches = self._train(prepared, mode, cleanup, remarks)

        remarks += self.remarks + self.samples.remarks
        remarks += [GUESSED.format(location or "The recipe") for location in mode.guessed_at[:1]]
        return Estimate(options, ledger.peak(), remarks, cuts, switches)

    def _begin(self, stage: str, mode: HollowTensors, *, needs_values: bool = False) -> None:
        mode.ledger.stage = stage
        mode.budget_seconds = BUDGET_SECONDS if needs_values or self._reads_values else 0

    def _examine(self, prepared: PreparedRecipe, mode: HollowTensors) -> None:
        """Find out whether a loss runs on the whole global batch. That takes time, so the answer is remembered."""
        splitter = prepared.savings.splitter
        if not splitter.planner:
            return
        if self._plans:
            splitter.planner.plans = dict(self._plans)
            splitter.planner.calls = dict(self._calls)
            splitter.planner.steady_states.update(self._steady_states)
            return
        self._begin(DRY_RUN, mode, needs_values=True)
        comparisons = mode.true_comparisons
        splitter.examine(all_trials(prepared.probe.calibration))
        self._plans = dict(splitter.planner.plans)
        self._calls = dict(splitter.planner.calls)
        self._steady_states = dict(splitter.planner.steady_states)
        if mode.true_comparisons == comparisons and not splitter.needs_global_batches():
            self.remarks.append(NOT_EXAMINED)

    def _train(
        self, prepared: PreparedRecipe, mode: HollowTensors, cleanup: ExitStack, remarks: list[str]
    ) -> tuple[list[str], list[str]]:
        """Returns an estimate's `cuts` and `switches`."""
        recipe, options, _, savings, probe, _, _ = prepared
        ledger = mode.ledger
        self.samples.wants_longest = True
        ledger.stage = "the start of training"
        with making(OWN_COPIES, ledger):
            trainer = Trainer(recipe, options, savings, Progress(), [LabelState(ledger)])
        cleanup.callback(trainer.close)

        savers: set[str] = set()
        steps = 0
        while True:
            batches = _endless_batches(trainer)
            self._take_steps(trainer, batches, Guards(probe, []), mode)
            savers |= _ways_to_save(trainer, training=True)
            if not options.val_every:
                batches.close()  # It validates only at the end of an epoch, when the loader holds no batch.
            self._begin(VALIDATION, mode)
            with _remarking_on_failure("Validation", remarks):
                trainer.validate(with_probe=True)
            batches.close()
            trainer.model.eval()
            savers |= _ways_to_save(trainer, training=False)
            steps += trainer.phase.epochs * (trainer.phase.steps_per_epoch or 0)
            if trainer.phase.is_last:
                break
            if options.max_steps and options.max_steps < steps:
                remarks.append(PAUSED)
                break
            with making(OWN_COPIES, ledger):
                trainer.enter_next_phase()

        with _remarking_on_failure("The test", remarks):
            trainer.evaluator.scores(recipe.test, trainer.phase.step)
        self._begin("the report's pictures", mode)
        with _remarking_on_failure("The pictures", remarks):
            trainer.evaluator.pictures(options, trainer.phase.step)
        cuts: list[str] = [name for name in ("max_val_micro_batch", "max_micro_batch") if name in savers]
        return cuts, [name for name in ("zero_redundancy", "recompute", "offload_activations") if name in savers]

    def _take_steps(self, trainer: Trainer, batches: Iterator[Batch], guards: Guards, mode: HollowTensors) -> None:
        """The first step makes the optimizer's state, and the guards check the last, as they do in any run."""
        stage = f"the phase {trainer.phase.spec.name!r}" if trainer.recipe.phases else "a training step"
        all_counters = guards.probe.calibration.runner.counters_to_try  # A loss may change later in the run.
        trainer.recipe._modes.train()
        guards.on_start(trainer)
        guards.before_save(trainer)  # The first comparison of the ranks leaves the factors of its checksums on the GPU.
        for number, counters in enumerate([*all_counters, all_counters[-1]]):
            # The first step on a whole global batch finds out by their values which modules can be split.
            self._begin(stage, mode, needs_values=number == 0 and trainer.splitter.needs_global_batches())
            batch = next(batches)
            mode.ledger.label(tensors_in(data_of(batch)), ACTIVATIONS)  # Only those that wait are anyrank's copies.
            trainer.context.counters = counters
            trainer.context.phase_step = 0  # In this step, even those updates are due that skip most others.
            if number == len(all_counters):
                guards.before_step(trainer, batch)
            trainer._train_batch(batch)
        trainer.splitter.is_check_due = False


@contextmanager
def _with_optimizers_as_built(recipe: Recipe) -> Iterator[None]:
    """A recipe's own optimizer objects would carry their state into the next estimate."""
    optimizers = [update.optimizer for phase in all_phases(recipe) for update in single_updates(phase)]
    with ExitStack() as stack:
        for optimizer in optimizers:
            if isinstance(optimizer, Optimizer):
                state = defaultdict(dict, {parameter: copy(each) for parameter, each in optimizer.state.items()})
                stack.enter_context(patching.replace(optimizer, state=state))
        yield


@contextmanager
def _shortened() -> Iterator[None]:
    """Leave out the work that takes time, but no more memory."""

    def first_batches(real: Any, loader: Loader, *args: Any, **kwargs: Any) -> Iterator[Any]:
        """Two full batches are followed by the short one that ends the split."""
        size = loader.sampler.global_batch_size
        loader.dataset = range(min(len(loader.dataset), 2 * size + len(loader.dataset) % size))
        return islice(real(loader, *args, **kwargs), 3)

    def first_and_last(real: Any, batch: GlobalBatch) -> Batch:
        """From the second micro-batch on, the gradients are there. The last one is the largest."""
        pieces = real(batch)
        return pieces if len(pieces) <= 3 or pieces[0].shard is not None else [pieces[0], *pieces[-2:]]

    with (
        patching.replace(preparation, describe_data=returning({}), frozen_base_checksums=returning({})),
        wrap(Loader, "batches", first_batches),
        wrap(GlobalBatch, "pieces", first_and_last),
        wrap(planner, "_windows", lambda real, batch: islice(real(batch[-1:]), 1)),
    ):
        yield


def _endless_batches(trainer: Trainer) -> Generator[Batch, None, None]:
    """An epoch's last batch may be short, and then the next epoch begins in its place."""
    while True:
        for number, batch in enumerate(trainer.train_loader.batches()):
            if not number or batch[0].global_batch_size == trainer.options.batch_size:
                yield batch


def _ways_to_save(trainer: Trainer, *, training: bool) -> set[str]:
    has_backward = training and trainer.phase.step.has_backward
    updates = trainer.phase.updates()
    ways = trainer.savings.leaner_ways(0, updates, training=training, has_backward=has_backward)
    return {name for way in ways for name in way}


@contextmanager
def _remarking_on_failure(name: str, remarks: list[str]) -> Iterator[None]:
    """A metric may well refuse predictions that are made up."""
    try:
        yield
    except Exception as error:
        remarks.append(f"{name} could be followed only up to {type(error).__name__}: {error}")
