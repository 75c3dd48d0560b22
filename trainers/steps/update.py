"""`optimizer.step()`, when memory runs out in it.

By then the ranks have agreed on the step, and each updates its own copy of the weights. So a rank that fails is on its
own. It tries again if nothing has changed yet. A half-done update cannot be undone without a copy of the weights and of
the optimizer's state, which is just what there is no room for.

An optimizer makes its state in its first update, so that is the likeliest to fail. After that one alone, the ranks
compare notes, and may divide the state among them.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from enum import Enum, auto
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..batching.rng import RNGState
from ..distributed.context import DistributedContext
from ..errors import warn
from ..out_of_memory import free_memory, is_out_of_memory
from ..state.checksums import sum_of_bits
from ..state.data_writes import DataWrites
from ..state.optimizer_state import UPDATE, extra_attributes, has_torchs_step, parameters_of, unwrap_optimizer
from .zero_redundancy import DividedState, can_be_divided


class Result(Enum):
    DONE = auto()
    UNTOUCHED = auto()
    HALF_DONE = auto()


class UpdateFailed(Exception):
    """With `is_untouched`, all ranks raise this together, and none has changed its weights or its optimizer."""

    def __init__(self, rank: int, text: str, *, is_untouched: bool) -> None:
        super().__init__(text)
        self.rank = rank
        self.is_untouched = is_untouched


class Update:
    """Takes the place of an optimizer's `step`. So it lies below Accelerate's wrapper, and below fp16's scaler."""

    def __init__(self, optimizer: Optimizer, distributed: DistributedContext, *, may_divide_unasked: bool) -> None:
        self.optimizer = optimizer
        self.may_divide_unasked = may_divide_unasked
        self.distributed = distributed
        self.divided: DividedState | None = None
        self.late_failure: tuple[int, str] | None = None  # The rank and the error that have made it divide the state.
        self._own_step = vars(optimizer).get("step")
        self._step: Callable[[], Any] = optimizer.step
        self._before = _Before(optimizer)
        self._is_first = True
        self._shows_writes = False  # Whether the tensors' versions tell that an update has begun.
        self._error = ""

        def step(_optimizer: Optimizer, closure: None = None) -> None:
            self.run()

        optimizer.step = MethodType(step, optimizer)  # type: ignore[method-assign]
        setattr(optimizer, UPDATE, self)

    def remove(self) -> None:
        """Give a recipe's own optimizer back as it was."""
        if self.divided:  # Each rank has another share of the state, so a later run could not go on from it.
            self.optimizer.state.clear()
        delattr(self.optimizer, UPDATE)
        del self.optimizer.step
        if self._own_step:
            self.optimizer.step = self._own_step  # type: ignore[method-assign]

    @property
    def can_divide(self) -> bool:
        return self.distributed.world_size > 1 and not self.divided and can_be_divided(self.optimizer)

    @property
    def should_divide(self) -> bool:
        """Whether that is a safe way to go on when memory has run out."""
        return self.can_divide and self.may_divide_unasked

    def divide(self) -> None:
        """All ranks must call this together."""
        if self.can_divide:
            self._before.forget()
            self.divided = DividedState(self.optimizer, self.distributed)

    def run(self) -> None:
        if self.divided:
            self.divided.step(self._run_alone)
        elif self._is_first and self.distributed.world_size > 1:
            self._run_together()
        else:
            self._run_alone()

    def _run_alone(self) -> None:
        result = self._try_twice()
        if result is not Result.DONE:
            is_untouched = result is Result.UNTOUCHED and self.distributed.world_size == 1
            raise UpdateFailed(self.distributed.rank, self._error, is_untouched=is_untouched)

    def _run_together(self) -> None:
        own = self._try_twice()
        if self.distributed.all_agree(0 if own is Result.DONE else None):
            return
        gathered = self.distributed.all_gather_object((own, self._error))
        results = {result for result, _ in gathered}
        rank, error = next((rank, error) for rank, (result, error) in enumerate(gathered) if result is not Result.DONE)
        if Result.HALF_DONE in results or not self.should_divide:
            raise UpdateFailed(rank, error, is_untouched=results == {Result.UNTOUCHED})

        self.divide()
        assert self.divided
        self.late_failure = (rank, error)
        self.divided.step((lambda: None) if own is Result.DONE else self._run_alone)

    def _try_twice(self) -> Result:
        before = self._before
        before.note(with_checksums=self._is_first)
        for is_second_try in (False, True):
            data_writes = DataWrites() if self._is_first and before.is_hand_written else None
            try:
                with data_writes or nullcontext():
                    self._step()
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                self._error = str(error)
            else:
                if self._is_first:
                    self._is_first = False
                    self._shows_writes = before.has_seen_all_writes() and not (data_writes and data_writes.written())
                if is_second_try:
                    warn(
                        f"Rank {self.distributed.rank} ran out of memory in the optimizer, but a second try has fitted."
                    )
                return Result.DONE
            if not (self._is_first or self._shows_writes) or not before.restore():
                return Result.HALF_DONE
            free_memory()
        return Result.UNTOUCHED


def update_of(optimizer: Optimizer) -> Update | None:
    return getattr(unwrap_optimizer(optimizer), UPDATE, None)


@contextmanager
def whole_state_on_main_rank(updates: Sequence[Update]) -> Iterator[None]:
    """Save a checkpoint inside this context. It is the same with and without --zero-redundancy."""
    all_divided = [update.divided for update in updates if update.divided]
    for divided in all_divided:
        divided.gather_on_main_rank()
    yield
    for divided in all_divided:
        divided.keep_own_share()


class _Before:
    """Enough of an optimizer to tell later whether an update has begun to change it, its weights or their gradients."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self.is_hand_written = not has_torchs_step(optimizer)
        self.forget()

    def forget(self) -> None:
        """Let go of the optimizer's tensors."""
        self.states: list[dict[str, Any]] = []
        self.tensors: list[Tensor] = []

    def note(self, *, with_checksums: bool) -> None:
        """torch's optimizers keep the same tensors from step to step, so those need not be looked up each time."""
        optimizer = self.optimizer
        if self.is_hand_written or with_checksums or len(self.states) != len(optimizer.state):
            self.parameters = parameters_of(optimizer)
            self.states = [each.copy() for each in optimizer.state.values()]
            values = [value for state in self.states for value in state.values()]
            self.tensors = self.parameters + [value for value in values if isinstance(value, Tensor)]
        self.watches_gradients = self.is_hand_written or with_checksums  # Later, torch's change their state first.
        self.versions = self._versions()
        self.checksums = self._checksums() if with_checksums else None

        if self.is_hand_written:  # It may count its steps anywhere, and may draw noise.
            self.attributes = extra_attributes(optimizer)
            self.groups = [group.copy() for group in optimizer.param_groups]
            self.generators = RNGState.capture()

    def restore(self) -> bool:
        """Return False if that is impossible. State that the update has only just made is thrown away."""
        optimizer = self.optimizer
        if self._versions() != self.versions:
            return False
        if self.checksums and not all(map(torch.equal, self._checksums(), self.checksums)):
            return False
        for parameter in list(optimizer.state)[len(self.states) :]:
            del optimizer.state[parameter]
        for state, saved in zip(optimizer.state.values(), self.states, strict=True):
            state.clear()
            state.update(saved)
        if not self.is_hand_written:
            return True

        vars(optimizer).update(self.attributes)
        for group, saved in zip(optimizer.param_groups, self.groups, strict=True):
            group.update(saved)
        self.generators.restore()
        others = [value for state in self.states for value in state.values() if not isinstance(value, Tensor)]
        values = [*self.attributes.values(), *others]
        return all(isinstance(each, str | int | float | None) or callable(each) for each in values)

    def has_seen_all_writes(self) -> bool:
        """Call this after a whole update. A version does not count a write through `.data`, or by a fused kernel."""
        counts_first = all(group.get("fused") and "betas" in group for group in self.optimizer.param_groups)
        pairs = zip(self.parameters, self.versions, strict=False)
        return counts_first or all(each._version != version for each, version in pairs if each.grad is not None)

    def _versions(self) -> list[int]:
        versions = [tensor._version for tensor in self.tensors]
        return versions + [number for each in self._gradients() for number in (id(each), each._version)]

    def _checksums(self) -> list[Tensor]:
        return list(map(sum_of_bits, self.tensors + self._gradients()))

    def _gradients(self) -> list[Tensor]:
        """These are not kept, so that `zero_grad` can free them."""
        return [each.grad for each in self.parameters if each.grad is not None] if self.watches_gradients else []
