"""The probe's checks of a recipe's data and of the names of its scores."""

from contextlib import suppress

from anyrank.trainers.batching.dataset_state import own_generators
from anyrank.trainers.errors import UsageError
from anyrank.trainers.invariance.dry_run import DryRunner, RecipeCall, recipe_calls
from anyrank.trainers.invariance.terms import divide_means
from anyrank.trainers.recipe import FINAL_LOSS, term_name
from anyrank.trainers.state.fingerprint import fingerprint

from ..findings import Finding
from . import diagnose


def check_loading(runner: DryRunner, call: RecipeCall) -> Finding | None:
    """Do the same samples load the same way twice?"""
    inputs = runner.inputs(call, runner.whole)
    generators = own_generators(call.dataset)
    states = {path: fingerprint(generator) for path, generator in generators.items()}
    inputs_differ = runner.differences(inputs, runner.inputs(call, runner.whole))
    used_generators = [path for path, generator in generators.items() if fingerprint(generator) != states[path]]
    if inputs_differ or used_generators:
        return diagnose.unrepeatable_data(call, used_generators)
    return None


def require_monitored_score(runner: DryRunner) -> None:
    recipe = runner.recipe
    if not recipe.val or recipe.monitor in ("loss", FINAL_LOSS, None):
        return
    evaluation_calls = [call for call in recipe_calls(recipe) if not call.training]
    has_coupled_loss = any(call.role == "embed" for call in evaluation_calls)
    if recipe.summarize or recipe.probe or recipe.callbacks or has_coupled_loss or runner.has_seen_metric_objects:
        return  # These add scores that the dry run does not compute. The trainer checks after the first validation.

    def names_of(call: RecipeCall, samples: tuple[int, ...]) -> list[str]:
        names = list(divide_means(runner.run(call, samples)))
        if call.phase and call.phase.updates and call.update:
            return [term_name(call.update, name) for name in names]
        return names

    names_by_batch = set()
    for samples in (runner.first_half, runner.second_half, runner.whole[:1]):
        with suppress(Exception):  # That a single sample fails is another finding.
            names_by_batch.add(frozenset(name for call in evaluation_calls for name in names_of(call, samples)))
    if len(names_by_batch) != 1:
        return  # The names depend on the samples, so the score may belong to a rare class.
    (names,) = names_by_batch
    if recipe.monitor not in names:
        raise UsageError(f"The recipe monitors {recipe.monitor!r}, but its scores are {', '.join(sorted(names))}.")
