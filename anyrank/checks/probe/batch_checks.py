"""The probe's checks of one function. Most of them run a batch whole and in two halves, and compare the results."""

from collections.abc import Collection, Iterator
from contextlib import suppress

import torch

from anyrank.trainers.batching.dataset_state import own_generators
from anyrank.trainers.batching.nested import tensors_in
from anyrank.trainers.batching.rng import fork_global_rngs, seed_global_rngs
from anyrank.trainers.errors import UsageError
from anyrank.trainers.invariance.coverage import comparable_host_rng_state
from anyrank.trainers.invariance.dry_run import DryRunner, RecipeCall, recipe_calls
from anyrank.trainers.invariance.terms import MEAN_PART, divide_means, mean_parts_of
from anyrank.trainers.locations import SourceLocation
from anyrank.trainers.recipe import FINAL_LOSS, term_name
from anyrank.trainers.state.fingerprint import fingerprint
from anyrank.trainers.state.snapshot import Snapshot, Variable

from ..findings import Finding
from . import diagnose
from .tracing import TensorTrace

MAX_SEEDS_FOR_COLLATE = 48
MAX_BATCHES_FOR_PADDING = 6


def check_call(runner: DryRunner, call: RecipeCall, confirmed_sums: Collection[str] | None = None) -> Iterator[Finding]:
    """With `confirmed_sums`, a difference in any other sum is taken for rounding."""
    for op in runner.rng_mode.unkeyed_ops:
        yield diagnose.unkeyed_randomness(op.location, has_own_generator=op.has_own_generator)

    loading_fault = check_loading(runner, call)
    if loading_fault:
        yield loading_fault
        return

    # Does the collate function draw random numbers? It may use them only now and then.
    has_random_collate = _has_random_collate(runner, call)
    if has_random_collate:
        yield diagnose.faulty_collate(runner, call)

    # Does the same batch give the same result twice?
    whole = runner.run(call, runner.whole, backward=True)
    changed_by_forward = runner.changed_in_model()
    changed_ids = {id(variable.value) for variable in changed_by_forward}
    unchanged_weights = [parameter for parameter in runner.model.parameters() if id(parameter) not in changed_ids]
    state_after_whole = Snapshot(runner.model_scopes, without=unchanged_weights)
    trace = TensorTrace(runner.dtype)
    if runner.differences(whole, runner.run(call, runner.whole, tracer=trace)):
        yield diagnose.unrepeatable_result(runner, call, trace)
        return

    # A mean with class weights is reported on sight, since a few samples may not show its effect. A loss that
    # returns an `anyrank.Mean` may have multiplied it by its count again, so only the halves can judge that.
    has_own_counts = mean_parts_of("loss", whole) if call.role == "loss" else any(map(MEAN_PART.fullmatch, whole))
    if not has_own_counts:
        for location in _uneven_means(runner, call, trace):
            yield Finding.of("weighted-mean", location).offering_shards()

    # Do the two halves add up to the whole?
    different_sums = runner.changed_by_splitting(call, whole)
    if confirmed_sums is not None:
        different_sums = [name for name in different_sums if name in confirmed_sums]
    depends_on_data = set(state_after_whole.changed())
    if different_sums and not runner.rng_mode.unkeyed_ops and not has_random_collate:
        yield diagnose.coupling(runner, call, different_sums[0])

    # Does the forward pass leave state behind that would differ between the ranks?
    one_of_each_kind = {attribute.kind: attribute for attribute in changed_by_forward}
    for attribute in one_of_each_kind.values():
        if attribute.is_in_state_dict:
            is_fault = attribute in depends_on_data
        else:
            is_fault = _affects_next_batch(runner, call, attribute)
        if is_fault:
            yield diagnose.carried_state(runner.model, attribute)

    # Can a rank run a single sample?
    try:
        runner.run(call, (0,))
    except Exception as error:
        yield diagnose.single_sample_error(runner, error)


def _uneven_means(runner: DryRunner, call: RecipeCall, trace: TensorTrace) -> list[SourceLocation]:
    """Return the lines of the means in which some samples count for more than others."""
    size = len(runner.whole)
    other_batches = runner.other_batches(MAX_BATCHES_FOR_PADDING)
    while trace.weighted_means:
        uneven = [mean.location for mean in trace.weighted_means if not mean.weighs_samples_alike(size)]
        if uneven or not other_batches:
            return uneven
        trace = TensorTrace(runner.dtype)  # Perhaps only a few of the texts are padded.
        runner.run(call, other_batches.pop(), tracer=trace)
    return []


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


def _has_random_collate(runner: DryRunner, call: RecipeCall) -> bool:
    """Whether another seed makes another batch of the same samples."""
    collate = runner.collate(call)
    if collate is None:
        return False
    batches = []
    with fork_global_rngs():
        for seed in range(MAX_SEEDS_FOR_COLLATE):
            samples = runner.samples(call, runner.whole)
            seed_global_rngs(seed)
            state = _global_rng_state()
            batches.append(fingerprint(tensors_in(collate(samples))))
            if _global_rng_state() == state or batches[-1] != batches[0]:
                break
    return batches[-1] != batches[0]


def _global_rng_state() -> tuple[object, ...]:
    return fingerprint(torch.default_generator), comparable_host_rng_state()


def _affects_next_batch(runner: DryRunner, call: RecipeCall, attribute: Variable) -> bool:
    """Whether what one batch leaves in `attribute` changes the result of the next, of the same size or another."""
    previous_batch = runner.whole[: len(runner.second_half)]
    for samples in (runner.second_half, runner.first_half):
        expected = runner.run(call, samples)
        runner.run(call, previous_batch)
        same_kind = [other for other in runner.changed_in_model() if other.kind == attribute.kind]
        runner.reset_model(keep=same_kind)
        try:
            if runner.differences(expected, runner.run(call, samples, reset=False)):
                return True
        except Exception:  # The same batch ran well from the initial state.
            return True
    return False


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
