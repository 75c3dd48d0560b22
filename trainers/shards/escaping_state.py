"""Finding what can still make a run with --shards depend on the number of processes.

A process runs its shards one after another, and only buffers and the global generators are reset between them. So
anything else that one shard leaves for the next is a fault, such as a Python counter or a generator of the user's own.
"""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple

from torch import nn
from torch.utils._pytree import tree_leaves

from ..checkpoint.encoding import can_encode
from ..checkpoint.python_state import fingerprint
from ..distributed.collective_log import CollectiveForbidden
from ..dry_run.checks import check_loading, require_monitored_score
from ..dry_run.runner import DryRunner, RecipeCall, recipe_calls
from ..dry_run.tracing import TensorTrace
from ..findings import Finding, SourceLocation, attribute_location, definition_location, error_location
from ..guards.rollback import Rollback
from ..introspection import GENERATORS, ModuleScope, Scope, recipe_scopes
from ..invariance.terms import Sums
from .buffers import ShardBuffers

ESCAPES = "Even with --shards, the run may then depend on the number of processes."
USE_A_BUFFER = "Keep it in the model with register_buffer, or take the parameter `step` in place of a counter."
USE_GLOBAL_GENERATORS = "Draw from the global generators of torch, NumPy or `random`, which are seeded for each shard."


class Variable(NamedTuple):
    scope: Scope
    name: str
    value: Any


def run_shard_checks(runner: DryRunner, buffers: ShardBuffers, shard_size: int) -> Iterator[Finding]:
    """This is the dry run with --shards. It also adds the parameters that a forward pass changes to `buffers`."""
    reported = set()
    with runner.preserving_model():
        for counters, call in product(runner.counters_to_try, recipe_calls(runner.recipe)):
            runner.context.counters = counters
            count = 2 * shard_size
            runner.use_samples([number * len(call.dataset) // count for number in range(count)], seed=0)
            rollback = Rollback(runner.recipe)
            for finding in find_escaping_state(runner, call, buffers, rollback, may_include_parameters=True):
                if (finding.kind, finding.location) not in reported:
                    reported.add((finding.kind, finding.location))
                    yield finding
        if not reported:
            require_monitored_score(runner)


def find_escaping_state(
    runner: DryRunner,
    call: RecipeCall,
    buffers: ShardBuffers,
    rollback: Rollback,
    *,
    may_include_parameters: bool = False,
) -> list[Finding]:
    """Run the runner's two halves as two shards, in several orders. Afterwards the recipe is as it was."""
    loading_fault = check_loading(runner, call)
    if loading_fault:
        return [loading_fault]
    try:
        return list(_compare_orders(runner, call, buffers, rollback, may_include_parameters))
    except CollectiveForbidden as error:
        problem = f"This collective joins whichever shards the ranks happen to run at the same time. {ESCAPES}"
        fix = "Remove it. For a loss that needs the whole batch, use anyrank.CoupledLoss."
        return [Finding("collective", error_location(error), problem, fix)]
    finally:
        rollback.restore()


def _compare_orders(
    runner: DryRunner, call: RecipeCall, buffers: ShardBuffers, rollback: Rollback, may_include_parameters: bool
) -> Iterator[Finding]:
    def run_shard(samples: Sequence[int], trace: TensorTrace | None = None) -> Sums:
        saved = buffers.save()
        sums = runner.run(call, samples, reset=False, tracer=trace)
        buffers.restore(saved)
        return sums

    def locate(variable: Variable | None) -> SourceLocation | None:
        location = None
        if variable and isinstance(variable.scope, ModuleScope):
            location = attribute_location(variable.scope.module, variable.name, in_constructor=False)
        if location is None:
            traces = [TensorTrace(runner.dtype), TensorTrace(runner.dtype)]
            for trace in traces:
                run_shard(runner.second_half, trace)
            location = traces[0].first_difference(traces[1])
        return location or definition_location(call.function)

    # Does a shard change a parameter?
    expected = run_shard(runner.second_half)
    variables = _variables_of(runner)
    changed = [path for path in sorted(rollback.restore()) if path in variables]
    for path in changed:
        parameter = variables[path].value
        if isinstance(parameter, nn.Parameter):
            if may_include_parameters:
                buffers.include({parameter})
            if parameter not in buffers:
                problem = f"The forward pass changes the parameter {path}, which is not reset between shards. {ESCAPES}"
                yield Finding("state", locate(variables[path]), problem, USE_A_BUFFER)
                return

    # Does anything go on changing when one shard runs again and again? A cache does not, but a counter does.
    run_shard(runner.first_half)
    after_one = _describe_plain_data(runner, changed)
    run_shard(runner.first_half)
    after_two = _describe_plain_data(runner, changed)
    actual = run_shard(runner.second_half)
    for path in sorted(after_one.keys() & after_two.keys()):
        is_growing_log = after_one[path].size != after_two[path].size
        if after_one[path] != after_two[path] and not is_growing_log:
            problem = f"{path} changes with every shard, and each process has its own. {ESCAPES}"
            fix = USE_GLOBAL_GENERATORS if isinstance(variables[path].value, GENERATORS) else USE_A_BUFFER
            yield Finding("randomness or state", locate(variables[path]), problem, fix)
            return

    # Does a shard give another result after other shards?
    if runner.differences(expected, actual):
        suspects = [path for path in changed if not isinstance(variables[path].value, nn.Parameter)]
        through = f", perhaps through {' or '.join(suspects[:3])}" if suspects else ""
        problem = f"A shard's result depends on what its process has run before{through}. {ESCAPES}"
        fix = f"Start such state afresh in each call. {USE_A_BUFFER} {USE_GLOBAL_GENERATORS}"
        yield Finding("randomness or state", locate(variables[suspects[0]] if suspects else None), problem, fix)


def _variables_of(runner: DryRunner) -> dict[str, Variable]:
    variables = {}
    for scope in recipe_scopes(runner.recipe):
        for name, value in scope.read().items():
            variables[f"{scope.path}.{name}"] = Variable(scope, name, value)
    return variables


class PlainData(NamedTuple):
    size: int
    fingerprint: Any


def _describe_plain_data(runner: DryRunner, paths: Sequence[str]) -> dict[str, PlainData]:
    """Other objects than numbers, tensors and generators are left out, since a new one need not be a different one."""
    if not paths:
        return {}
    descriptions = {}
    for path, (_, _, value) in _variables_of(runner).items():
        if path in paths and (isinstance(value, GENERATORS) or can_encode(value)):
            descriptions[path] = PlainData(len(tree_leaves(value)), fingerprint(value))
    return descriptions
