"""Loading a recipe, and giving it a dry run on a pretend GPU."""

import warnings

import torch
import torch._dynamo  # It inspects torch while it loads, and must see the real one.

from anyrank.recipes import build_recipe
from anyrank.scripts.patching import replace
from anyrank.trainers import CoupledLoss, Options, Recipe, RecipeWarning, RunError
from anyrank.trainers.batching.loaders import count_total_steps, options_as_used
from anyrank.trainers.batching.rng import seeded_for_building
from anyrank.trainers.errors import UnrepeatableResult
from anyrank.trainers.invariance.calibration import calibrate, initialize_lazy_modules
from anyrank.trainers.invariance.dry_run import FIRST_HALF, DryRunner, counters_to_try, recipe_calls
from anyrank.trainers.invariance.mixing import require_usable_mixing
from anyrank.trainers.invariance.splitting.planner import Planner
from anyrank.trainers.locations import error_location
from anyrank.trainers.optim import make_optimizer
from anyrank.trainers.recipe import RecipeFunction, all_phases, required_arguments, single_updates
from anyrank.trainers.steps.shards.buffers import ShardBuffers

from ..findings import Finding, Findings, describe_error, in_order_of_lines
from ..pretend.devices import CPU, OWN_GPU
from ..probe.split_probe import SplitProbe
from .collectives import PretendGroup
from .gpu import RecipeGPU, inspect_attributes


def find_faults(options: Options) -> list[Finding]:
    """Return the findings in the order of their lines."""
    findings = Findings()
    gpu = RecipeGPU(findings)
    group = PretendGroup(findings)
    with (
        warnings.catch_warnings(record=True) as caught,
        gpu.installed(),
        group.installed(),
        seeded_for_building(options.building_seed),
    ):
        warnings.simplefilter("always", RecipeWarning)
        try:
            options = options.model_copy(update={"precision": "fp32"})
            recipe = build_recipe(options)
            with group.watching():
                _check(recipe, options, gpu)
        except UnrepeatableResult as error:
            findings.report("unrepeatable-result", error.location)
        except RunError:
            raise
        except Exception as error:
            findings.report("crash", error_location(error), error=describe_error(error))
    for warning in caught:
        if warning.category is RecipeWarning:
            findings.report("recipe", None, message=warning.message)
    return in_order_of_lines(findings)


def _check(recipe: Recipe, options: Options, gpu: RecipeGPU) -> None:
    with replace(gpu, is_loading_data=True):  # Datasets and collate functions must not touch a GPU at all.
        for call in recipe_calls(recipe):
            DryRunner(recipe, CPU, torch.float32).fetch(call, FIRST_HALF)

    initialize_lazy_modules(_make_runner(recipe, options, CPU, torch.float32))
    recipe.model.to(OWN_GPU)
    attributes_on_cpu = inspect_attributes(recipe.model, gpu)
    calibration = calibrate(_make_runner(recipe, options, OWN_GPU, torch.float32), per_sample_noise=not options.shards)
    runner = calibration.runner
    require_usable_mixing(runner.renewed(), options_as_used(options, recipe))
    _run_whole_batch_functions(runner.renewed(rng_mode=runner.rng_mode.copy()))
    for phase in all_phases(recipe):
        for update in single_updates(phase):
            make_optimizer(recipe.model, list(recipe.model.parameters()), update, options)
    for attribute in attributes_on_cpu.keys() - gpu.used_attributes:
        gpu.findings.report("unused-attribute", attributes_on_cpu[attribute], attribute=attribute)

    shard_size = options_as_used(options, recipe).samples_at_once
    shard_buffers = ShardBuffers(recipe.model) if options.shards else None
    if shard_buffers:
        shard_buffers.include_those_that_change(runner.renewed(), shard_size)
    _add_findings(SplitProbe(calibration, shard_buffers, shard_size), gpu.findings)
    if not options.shards:
        Planner(runner).examine_trials(calibration.trials)
    for plan in runner.rng_mode.plans.values():
        if plan.batch_axis is not None and not plan.op.is_dropout:
            gpu.findings.report("implicit-key", plan.op.location)


def _add_findings(probe: SplitProbe, findings: Findings) -> None:
    for finding in probe.before_training():
        findings.add(finding)
    if probe.calibration.error:
        raise probe.calibration.error


def _make_runner(recipe: Recipe, options: Options, device: torch.device, dtype: torch.dtype) -> DryRunner:
    total_steps = count_total_steps(recipe, options_as_used(options, recipe))
    return DryRunner(recipe, device, dtype, counters=counters_to_try(recipe, options, total_steps))


def _run_whole_batch_functions(runner: DryRunner) -> None:
    """Run `change`, `combine` and `pictures` too. They may mix samples, so the dry run itself leaves them out."""
    with runner.isolated(), torch.no_grad():
        for call in recipe_calls(runner.recipe):
            runner.reset_model()
            result, micro_batch = runner.forward(call, (0, 1, 2))
            counters = runner.context.counters
            if call.update and call.update.rule:
                RecipeFunction(call.update.rule.change)(runner.model, result, len(micro_batch.keys), **counters)
            elif call.update and isinstance(call.update.loss, CoupledLoss):
                RecipeFunction(call.update.loss.combine)(runner.model, result, **counters)
        batch = runner.fetch(call, (0, 1, 2)).data
        draw = runner.recipe.pictures
        if draw and "cases" not in required_arguments(draw):  # Those would take a pass over the whole validation split.
            draw(runner.model.eval(), batch)
