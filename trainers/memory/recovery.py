"""When any rank runs out of memory, all ranks drop what they were computing, and compute it again in a leaner way.

An attempt at a step lasts from `begin_attempt` until the all-reduce before the update. Up to there, only the forward
pass has changed anything, and `StepStart` undoes that. `distributed/gate.py` gets the other ranks out of their
collectives. An attempt at validation is a whole pass over its samples. `steps/update.py` looks after the update itself.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import count
from typing import NamedTuple, NoReturn, TypeVar

import torch
from torch import Tensor

from ..distributed.gate import AttemptDropped
from ..errors import Pause, RunError, StopWithError
from ..options import flag
from ..out_of_memory import free_memory, is_memory_of_gpu, is_out_of_memory
from ..recipe import Recipe
from ..state.scopes import recipe_scopes
from ..state.step_start import StepStart
from ..steps.base import TrainStep
from ..steps.update import Update, UpdateFailed
from .advice import MemoryUse, advice_on_optimizer, format_bytes
from .savings import Changes, Savings, describe_changes, flags_for

T = TypeVar("T")

# With no way left, the same attempt may still fit. The memory is less fragmented, or another program has let go of it.
MAX_REPEATS = 2
NOT_SAVED = "Nothing more was saved, and --resume goes on from the last checkpoint."


class Failure(NamedTuple):
    """What one rank tells the others."""

    rank: int
    text: str
    is_on_gpu: bool
    is_memory: bool = True  # Otherwise the model cannot run in the leaner way at all.
    attempt_bytes: int = 0  # What the attempt held on the GPU when it failed.


class Task(NamedTuple):
    """What is being computed. Validation has no `step`."""

    name: str
    step: TrainStep | None = None
    samples: int = 0


class Recovery:
    """All ranks must call each method together."""

    def __init__(
        self,
        recipe: Recipe,
        savings: Savings,
        heartbeat: Callable[[], None],
        report: Callable[[str, Changes], None],
        updates: Callable[[], Sequence[Update]] = list,
    ) -> None:
        """`report` is told once a retry has fitted. `updates()` returns those of all optimizers that have state."""
        self.model = recipe.model
        self.savings = savings
        self.splitter = savings.splitter
        self.distributed = savings.distributed
        self.gate = savings.distributed.gate
        self.heartbeat = heartbeat
        self.report = report
        self.updates = updates
        self._start = StepStart(partial(recipe_scopes, recipe), savings.observed.written.values())

    def begin_attempt(self, function: object = None) -> None:
        """`function` is the one of the recipe's that is about to learn."""
        if not self.gate.is_in_attempt:
            self.gate.begin_attempt()
        self._start.save(self.savings.observed.overwritten.get(id(function)))

    def end_attempt(self) -> None:
        """Call this right after a collective whose result the host has read."""
        self.gate.end_attempt()
        self._start.note_writes()

    def evaluating(self, name: str, work: Callable[[], T]) -> T:
        """Return `work()`, which runs a whole split, and may have to start again."""

        def attempt(_is_retry: bool) -> T:
            self.begin_attempt()
            result = work()
            self.distributed.all_agree(0)  # No rank may leave while another can still fail.
            self.end_attempt()
            return result

        return self.until_it_fits(attempt, Task(name))

    def until_it_fits(self, work: Callable[[bool], T], task: Task) -> T:
        """Return `work(is_retry)`. If nothing helps, raise `StopWithError`, so that the run is saved."""
        first_failure: Failure | None = None
        changes: Changes = {}
        repeats = 0
        for attempt in count():
            try:
                result = work(attempt > 0)
                break
            except UpdateFailed as error:
                self._give_up_on_update(error, task)
            except Exception as error:
                if not self._drops_attempt(error, is_leaner=bool(changes) or self.savings.is_on_trial):
                    self.gate.end_attempt()
                    raise
                self.gate.announce_drop()
                own_failure = self._describe(error)

            failure, is_undone = self._drop(own_failure, task)
            if is_undone and not failure.is_memory and self.savings.is_on_trial:
                changes.pop(self._withdraw(failure, task), None)
            else:
                first_failure = first_failure or failure
                ways = self._leaner_ways(failure, task)
                if not is_undone or not failure.is_memory or (repeats == MAX_REPEATS and not ways):
                    self._give_up(failure, task, changes, is_undone=is_undone)
                repeats += not ways
                changes |= ways[0] if ways else {}
                self.savings.apply(changes, self.updates())
            self.gate.begin_attempt()  # Loading the batch again may run out of memory too.

        self._report_success(first_failure, task, changes)
        return result

    def _drops_attempt(self, error: Exception, *, is_leaner: bool) -> bool:
        if not self.gate.is_in_attempt or isinstance(error, Pause):
            return False
        # At a closed gate, any error may come from the zeros that another rank has sent.
        return self.gate.is_closed or is_out_of_memory(error) or (is_leaner and not isinstance(error, RunError))

    def _describe(self, error: Exception) -> Failure | None:
        if isinstance(error, AttemptDropped):
            return None
        is_memory = is_out_of_memory(error)
        text = str(error) if is_memory else f"{type(error).__name__}: {error}"
        return Failure(self.distributed.rank, text, is_memory_of_gpu(error), is_memory, self._allocated_bytes())

    def _drop(self, own: Failure | None, task: Task) -> tuple[Failure, bool]:
        """Return the first rank's failure, and whether all ranks stand where the attempt began."""
        self.model.zero_grad()
        self.splitter.forget_attempt()
        free_memory()
        self.gate.free_other_ranks()
        self.distributed.forget_attempt()
        if task.step:
            task.step.forget_gradients()
        is_undone = self._start.restore()
        self.heartbeat()

        own = own and own._replace(attempt_bytes=own.attempt_bytes - self._allocated_bytes())
        gathered = self.distributed.all_gather_object((own, is_undone))
        failures = [failure for failure, _ in gathered if failure]
        return max(failures, key=lambda each: each.is_memory), all(is_undone for _, is_undone in gathered)

    def _withdraw(self, failure: Failure, task: Task) -> str:
        """If the error is the recipe's own, it comes again without that way, and then ends the job as any other."""
        name = self.savings.withdraw()
        text = f"With {flag(name)}, {task.name} has failed, so the run tries without it. {failure.text}"
        self.report(text, {name: False})
        return name

    def _leaner_ways(self, failure: Failure, task: Task) -> list[Changes]:
        step = task.step
        has_backward = bool(step and step.has_backward)
        ways = self.savings.leaner_ways(task.samples, self.updates(), training=bool(step), has_backward=has_backward)
        gathered = self.distributed.all_gather_object(ways)  # Perhaps only one rank has met a fused dropout so far.
        ways = [way for way in ways if all(way in each for each in gathered)]
        others_share = 1 - 1 / self.distributed.world_size
        if 0 < failure.attempt_bytes < others_share * self._optimizer_bytes():  # The other ways could free less.
            ways.sort(key=lambda way: "zero_redundancy" not in way)
        return ways

    def _report_success(self, failure: Failure | None, task: Task, changes: Changes) -> None:
        for update in task.step.updates if task.step else ():
            if update.late_failure:
                failure = failure or Failure(*update.late_failure, is_on_gpu=True)
                update.late_failure = None
                changes["zero_redundancy"] = True
                self.savings.apply(changes, self.updates())
        if not failure:
            return
        text = f"{self._heading(failure, task)}, but another try has fitted."
        if changes:
            text = (
                f"{self._heading(failure, task)}. The run now {describe_changes(changes)}, which leaves its result as "
                f"it is. {flags_for(changes)} would have avoided the retry."
            )
        self.report(text, changes)

    def _give_up(self, failure: Failure, task: Task, changes: Changes, *, is_undone: bool) -> NoReturn:
        heading = self._heading(failure, task)
        tried = f"It did not fit with {flags_for(changes)} either. " if changes else ""
        if not is_undone:
            ways = self._leaner_ways(failure, task)
            advice = f"Add {flags_for(ways[0])}." if ways else self._advice(failure, task)
            cause = "the recipe holds an iterator or has changed a large tensor, which cannot be put back"
            raise RunError(f"{heading}, and {cause}. {advice} {NOT_SAVED}\n{failure.text}")
        if not failure.is_memory:
            tried = f"With {flags_for(changes)}, it failed for the reason below. "
        self._stop(f"{heading}. {tried}{self._figures()} {self._advice(failure, task)}", failure.text, task)

    def _give_up_on_update(self, error: UpdateFailed, task: Task) -> NoReturn:
        assert task.step
        heading = self._heading(Failure(error.rank, str(error), is_on_gpu=True), task)
        advice = advice_on_optimizer(task.step.updates, self.savings.options, self.distributed)
        message = f"{heading}, in the optimizer. {self._figures()} {advice}"
        if not error.is_untouched or not self._start.restore():
            raise RunError(f"{message} The update may be half done. {NOT_SAVED}\n{error}") from None
        task.step.forget_gradients()
        self._stop(message, str(error), task)

    def _stop(self, message: str, details: str, task: Task) -> NoReturn:
        if task.step and task.step.is_half_taken:
            raise RunError(f"{message} Some of the step's updates were done. {NOT_SAVED}\n{details}") from None
        raise StopWithError(RunError(f"{message}\n{details}")) from None

    def _heading(self, failure: Failure, task: Task) -> str:
        on_rank = f" on rank {failure.rank}" if self.distributed.world_size > 1 else ""
        return f"Out of memory{on_rank} in {task.name}"

    def _advice(self, failure: Failure, task: Task) -> str:
        training = bool(task.step)
        # Recomputing has been tried if it could help, and a limit that is not exact has had no effect.
        tried = {"recompute": True, "max_micro_batch": self.savings.micro_batch_limit(training)}
        options = self.savings.options.model_copy(update=tried | {"max_val_micro_batch": None})
        has_gpu = self.distributed.device.type != "cpu"
        use = MemoryUse(self.distributed.world_size, has_gpu, options, is_training=training)
        advice = use.advice(is_on_gpu=has_gpu and failure.is_on_gpu)
        cause = self.savings.why_not_cut(training=training) if use.samples_at_once() > 1 else None
        return f"Smaller micro-batches would change the result, since {cause}. {advice}" if cause else advice

    def _figures(self) -> str:
        parameters = list(self.model.parameters())
        figures = {
            "weights": _bytes_of([*parameters, *self.model.buffers()]),
            "gradients": _bytes_of(each for each in parameters if each.requires_grad),
            "optimizer state": self._optimizer_bytes(),
        }
        listed = ", ".join(f"{format_bytes(size)} of {name}" for name, size in figures.items())
        return f"Apart from activations, a process holds {listed}."

    def _optimizer_bytes(self) -> int:
        states = [state for update in self.updates() for state in update.optimizer.state.values()]
        return _bytes_of(value for state in states for value in state.values())

    def _allocated_bytes(self) -> int:
        device = self.distributed.device
        return torch.cuda.memory_allocated(device) if device.type == "cuda" else 0


def _bytes_of(values: Iterable[object]) -> int:
    return sum(value.numel() * value.element_size() for value in values if isinstance(value, Tensor))
