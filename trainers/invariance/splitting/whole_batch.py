"""Running one of a recipe's functions on the whole global batch, on every rank, with its calls of modules split."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

import torch
from torch.nn.modules.batchnorm import _BatchNorm

from ...batching.batch import Batch, MicroBatch
from ...distributed.context import DistributedContext
from ...recipe import Recipe
from ...state.buffers import buffer_places
from ...state.scopes import GENERATORS, get_generator_state, recipe_scopes, scopes_under, set_generator_state
from ..micro_batch import MicroBatchContext
from .calls import SplitCalls
from .planner import Key
from .separability import Plan
from .work import Work

NOTHING_SPLIT = (
    "nothing, since the loss looks at gradients or changes them. For more speed, take them with torch.autograd.grad "
    "in place of backward() or a hook"
)


class WholeBatchRunner:
    def __init__(self, recipe: Recipe, context: MicroBatchContext, distributed: DistributedContext) -> None:
        self.recipe = recipe
        self.context = context
        self.distributed = distributed
        self.calls = SplitCalls(context, distributed, lambda module: scopes_under({"module": module}, recipe))
        self.description = ""  # One line on what is split in training.
        self._work = Work()
        self._measured: set[Key] = set()
        self._revisions = 0  # Those of the calls' verdicts that the description knows.
        self._buffers = buffer_places(recipe.model, without=(_BatchNorm,))
        self._share_own_generators()

    def installed(self) -> AbstractContextManager[None]:
        return self.calls.installed(self.recipe.model)

    @contextmanager
    def running(self, key: Key, plan: Plan, batch: Batch) -> Iterator[None]:
        """`batch` is this rank's share of the global batch."""
        _, training = key
        if self._revisions != self.calls.revisions:
            self._revisions = self.calls.revisions
            self._work = Work()
            self._measured.clear()
        is_measured = training and key not in self._measured
        self._measured.add(key)
        with ExitStack() as stack:
            stack.enter_context(self.context.on_whole_batch())
            if plan.splits_calls:
                stack.enter_context(self.calls.splitting(batch[0].global_batch_size, len(batch)))
                self.calls.mode.work = self._work if is_measured else None
                self.context.around_forward = self._around_forward
                stack.callback(setattr, self.context, "around_forward", nullcontext)
            yield
        if is_measured:
            self.description = self._work.describe() if plan.splits_calls else NOTHING_SPLIT
        if training and plan.has_state:
            # A GPU adds in another order each time, so a codebook would drift apart between the ranks by rounding.
            buffers = [place.get() for place in self._buffers.values()]
            self.distributed.broadcast_tensors(
                [each for each in buffers if each is not None and each.is_floating_point()]
            )

    @contextmanager
    def _around_forward(self, _micro_batch: MicroBatch) -> Iterator[None]:
        """A compiled graph would hide the calls of its modules."""
        with torch.compiler.set_stance("force_eager") if self.distributed.compiles else nullcontext(), self.calls.mode:
            yield

    def _share_own_generators(self) -> None:
        """One that was made without a seed differs between the ranks."""
        values = [value for scope in recipe_scopes(self.recipe) for value in scope.read().values()]
        generators = [value for value in values if isinstance(value, GENERATORS)]
        states = self.distributed.all_gather_object(list(map(get_generator_state, generators)))[0]
        for generator, state in zip(generators, states, strict=True):
            set_generator_state(generator, state)
