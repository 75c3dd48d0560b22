"""Dry runs that tell what a retry has to put back, beyond what the calibration has seen change."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import product
from typing import Any

import torch
from torch.nn.modules.batchnorm import _BatchNorm

from ..state.data_writes import DataWrites
from ..state.snapshot import Snapshot, Variable, nested_items
from .dry_run import FIRST_HALF, SECOND_HALF, DryRunner, RecipeCall, recipe_calls
from .terms import Sums


def find_side_effects(runner: DryRunner) -> None:
    """The results go into `runner.observed`."""
    _find_written_weights(runner)
    for call in recipe_calls(runner.recipe):
        with suppress(Exception), runner.isolated():  # The dry run meets any error again, and explains it.
            variables = _overwritten_by(runner, call) if call.training else set()
            runner.snapshot.restore()
            if variables:
                runner.observed.overwritten[id(call.function)] = Snapshot.of(variables)


def _find_written_weights(runner: DryRunner) -> None:
    """No value shows it if a loss changes weights for one call, or moves a teacher towards a student that equals it."""
    parameters = [each for each in runner.model.parameters() if not each.is_inference()]
    frozen = [each for each in parameters if not each.requires_grad and each.layout == torch.strided]
    calls = [call for call in recipe_calls(runner.recipe) if call.training]
    with suppress(Exception), runner.isolated():  # The dry run meets any error again, and explains it.
        versions = [each._version for each in parameters]
        aliases = [each.detach() for each in frozen]
        with _showing_writes(aliases), DataWrites(set(map(id, parameters))) as data_writes:
            for call, counters in product(calls, runner.counters_to_try):
                runner.context.counters = counters
                runner.forward(call, FIRST_HALF)

        written = data_writes.written()
        runner.observed.written_through_data |= written
        written |= {id(each) for each, version in zip(parameters, versions, strict=True) if each._version != version}
        written |= {id(each) for each, alias in zip(frozen, aliases, strict=True) if not each.is_set_to(alias)}
        for scope in runner.model_scopes:
            names = [name for name, value in scope.read().items() if id(value) in written]
            runner.observed.note_written(Variable(scope, name) for name in names)


@contextmanager
def _showing_writes(aliases: list[torch.Tensor]) -> Iterator[None]:
    """`CopyOnWrite` is slow, but also sees a write through a `.data` that the recipe has taken beforehand."""
    with ExitStack() as stack:
        if "torch._dynamo" in sys.modules:  # Otherwise nothing is compiled, and the import would take a second.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        if aliases:
            from ..state.copy_on_write import CopyOnWrite  # It uses private parts of torch.

            stack.enter_context(CopyOnWrite(aliases))
        yield


def _overwritten_by(runner: DryRunner, call: RecipeCall) -> set[Variable]:
    """Return the variables in which it leaves tensors, if nothing at all carries over from one batch to the next."""

    def outcome(*batches: tuple[int, ...]) -> tuple[Sums, dict[Variable, Any]]:
        runner.snapshot.restore()
        sums = [runner.run(call, samples, reset=False) for samples in batches][-1]
        changed = runner.snapshot.changed()
        return sums, {each: value for each, value in changed.items() if not isinstance(each.module, _BatchNorm)}

    variables: set[Variable] = set()
    for counters in runner.counters_to_try:
        runner.context.counters = counters
        sums, state = outcome(FIRST_HALF)
        found = {each for each in state if not each.is_in_state_dict and _holds_tensors(each)}
        if not found:
            return set()
        later_sums, later_state = outcome(SECOND_HALF[:2], FIRST_HALF)
        if later_state != state or not all(torch.equal(sums[name], later_sums[name]) for name in sums):
            return set()
        variables = variables & found if variables else found
    return variables


def _holds_tensors(variable: Variable) -> bool:
    return any(isinstance(item, torch.Tensor) for item in nested_items(variable.value))
