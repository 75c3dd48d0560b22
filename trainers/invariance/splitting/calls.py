"""Split calls: every rank runs the same code on the whole batch, but a module gets only this rank's rows.

A call takes its rows with `narrow`, and its outputs are joined by an all-reduce, so all ranks go on with the same
tensors. Both have exact derivatives of any order. If every rank backpropagates its own copy of the loss, the mean of
the ranks' gradients is the gradient that one large GPU would compute.

A module that is not separable runs its own code on every rank, and the rule goes on with its children.
"""

import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...batching.rng import RNGState, generator_checksums
from ...batching.sampler import split_evenly
from ...distributed.context import DistributedContext
from ...distributed.joining import SumOverRanks, among_zeros
from ...locations import user_location
from ...patches import replacing, replacing_forward
from ...state.buffers import BufferPlace, SavedBuffers, buffer_places
from ...state.scopes import Scope
from ..activation_checkpoint import run_checkpointed
from ..micro_batch import MicroBatchContext
from ..randomness.plain import PlainRandomness
from .call_probe import MEAN, SAME, Call, CallProbe, Obstacle, Split, combine_verdicts, hooks_inside, row_counts
from .effects import SteadyState
from .leaves import leaves_of, with_leaves
from .whole_batch_mode import WholeBatchMode
from .work import Work


class Piece(NamedTuple):
    """The rows that this rank runs in one accumulation step. A rank without any runs a copy of one, as padding."""

    rows: range
    is_padding: bool


@dataclass
class CallPlan:
    """What is known of the calls that have one module and one kind of arguments."""

    buffers: dict[str, BufferPlace]
    verdict: Split | Obstacle | None = None
    is_due: bool = True  # Whether the next call is probed first.
    paths: set[int] = field(default_factory=set)  # The numbers of calls to torch that a piece has been seen to make.
    steady_state: SteadyState = field(default_factory=SteadyState)


class _Moment:
    """All that a call may change, as far as it can be saved in every step."""

    def __init__(self, plan: CallPlan, rng_mode: PlainRandomness) -> None:
        self.rng_mode = rng_mode
        self.buffers = SavedBuffers(plan.buffers)
        self.variables = plan.steady_state.snapshot()
        self.generators = RNGState.capture()
        self.draws = rng_mode.position()

    def restore(self, *, keeps_statistics: bool = False) -> None:
        """BatchNorm's statistics should see every piece."""
        if not keeps_statistics:
            self.buffers.restore()
        self.variables.restore()
        self.generators.restore()
        self.rng_mode.return_to(self.draws)


class SplitCalls:
    """`scopes_of(module)` returns the variables that a module can reach. All ranks must make the same calls."""

    def __init__(
        self, context: MicroBatchContext, distributed: DistributedContext, scopes_of: Callable[[nn.Module], list[Scope]]
    ) -> None:
        self.context = context
        self.distributed = distributed
        self.scopes_of = scopes_of
        self.mode = WholeBatchMode(self._average if distributed.world_size > 1 else None)
        self.late_obstacles: list[Obstacle] = []  # Those that only `probe_again` has shown.
        self.revisions = 0  # How often a verdict has changed.
        self.probe_seconds = 0.0
        self._plans: dict[Any, CallPlan] = {}
        self._batch_size = 0  # While this is 0, nothing is split.
        self._steps = 1
        self._ran_in_piece: set[nn.Module] = set()

    @contextmanager
    def installed(self, model: nn.Module) -> Iterator[None]:
        """Hooks on a module run outside of its `forward`, so they see all rows."""
        with ExitStack() as stack:
            for name, module in model.named_modules():
                # For a norm or an activation, joining the rows would cost more than computing them.
                has_matrix = any(parameter.dim() > 1 for parameter in module.parameters())
                if has_matrix and not isinstance(module, torch.jit.ScriptModule):
                    stack.enter_context(replacing_forward(module, self._wrap(module, name or "the model")))
            yield

    @contextmanager
    def splitting(self, batch_size: int, accumulation_steps: int) -> Iterator[None]:
        """The backward pass belongs inside too, since activation checkpointing calls modules again."""
        self._batch_size = batch_size
        self._steps = accumulation_steps
        try:
            yield
        finally:
            self._batch_size = 0

    def probe_again(self) -> None:
        """A gate that starts at zero can hide a coupling, and no path changes when it opens."""
        for plan in self._plans.values():
            plan.is_due = isinstance(plan.verdict, Split)

    def _wrap(self, module: nn.Module, name: str) -> Callable[..., Any]:
        forward = module.forward
        submodules = list(module.modules())[1:]

        def split_forward(*args: Any, **kwargs: Any) -> Any:
            if not self._batch_size or torch.compiler.is_compiling():
                return forward(*args, **kwargs)
            if self.mode.is_in_piece:
                self._ran_in_piece.add(module)
                return forward(*args, **kwargs)
            is_recomputed = torch._C._current_graph_task_id() >= 0
            if (is_recomputed and module in self._ran_in_piece) or torch._C._are_functorch_transforms_active():
                return forward(*args, **kwargs)
            self._ran_in_piece.discard(module)
            call = Call(module, forward, (args, kwargs), leaves_of((args, kwargs)))
            return self._run(call, name, len(hooks_inside(submodules)), is_recomputed=is_recomputed)

        return split_forward

    def _run(self, call: Call, name: str, hooks: int, *, is_recomputed: bool) -> Any:
        counts = row_counts(call.leaves, self._batch_size)
        if not counts:
            return call.forward(*call.arguments[0], **call.arguments[1])
        has_single_rows = any(self._has_single_rows(count) for count in counts)
        key = (call.module, call.module.training, hooks, has_single_rows, *call.arguments[1], *_kinds(call, counts))
        if key not in self._plans:
            self._plans[key] = CallPlan(buffer_places(call.module))
        plan = self._plans[key]

        is_probed = plan.is_due and not is_recomputed
        if is_probed:
            self._probe(call, plan, has_cue=False)
        while isinstance(split := plan.verdict, Split):
            before = _Moment(plan, self.context.rng_mode)
            known_paths = len(plan.paths)
            results, checksum = self._run_pieces(call, plan, split, before)
            has_new_path = len(plan.paths) > known_paths and not is_probed and not is_recomputed

            # Nothing is joined until all ranks agree that it can be. If one has a doubt, these very rows are probed.
            self.distributed.collectives.record(f"the end of {name}", user_location())
            if not self.distributed.all_agree(None if has_new_path else checksum):
                after = _Moment(plan, self.context.rng_mode)
                before.restore()
                self._probe(call, plan, has_cue=True)
                if plan.verdict == split and not self.distributed.all_agree(checksum):
                    self._decide(plan, Obstacle("its outputs have other shapes on other ranks", user_location()))
                if plan.verdict != split:
                    is_probed = True
                    continue
                after.restore()
            return self._join(results, split, call.count_rows(split.axes), name)

        assert isinstance(plan.verdict, Obstacle)
        with self._counting_as_unsplit(name, plan.verdict):
            return call.forward(*call.arguments[0], **call.arguments[1])

    def _probe(self, call: Call, plan: CallPlan, *, has_cue: bool) -> None:
        started = time.perf_counter()
        with self._in_piece(work_factor=None):
            probe = CallProbe(call, self.scopes_of(call.module), self.context.rng_mode, plan.steady_state)
            own_verdict = probe.judge(self._batch_size, self._windows)
        verdict = combine_verdicts(self.distributed.all_gather_object(own_verdict))
        if isinstance(plan.verdict, Split) and isinstance(verdict, Obstacle) and not has_cue:
            self.late_obstacles.append(verdict)
        self._decide(plan, verdict)
        self.probe_seconds += time.perf_counter() - started

    def _decide(self, plan: CallPlan, verdict: Split | Obstacle) -> None:
        self.revisions += plan.verdict not in (None, verdict)
        plan.verdict = verdict
        plan.is_due = False

    def _run_pieces(self, call: Call, plan: CallPlan, split: Split, start: _Moment) -> tuple[list[Any], int | None]:
        """Return each piece's result, and a checksum of their shapes if those are alike."""
        count = call.count_rows(split.axes)
        pieces = self._pieces(count)
        results: list[Any] = []
        checksums = set()
        for piece in pieces:
            if results:
                start.restore(keeps_statistics=True)
            first_call = self.mode.calls
            results.append(self._run_piece(call, split, piece, count, is_checkpointed=len(pieces) > 1))
            plan.paths.add(self.mode.calls - first_call)
            checksums.add(_describe(leaves_of(results[-1]), split, len(piece.rows)))
        return results, checksums.pop() if len(checksums) == 1 else None

    def _run_piece(self, call: Call, split: Split, piece: Piece, count: int, *, is_checkpointed: bool) -> Any:
        """With --accumulate, a piece keeps only its inputs, and runs again during the backward pass."""
        context = self.context
        own_rows = sum(len(each.rows) for each in self._pieces(count))

        def forward(*leaves: Any) -> Any:
            args, kwargs = with_leaves(call.arguments, leaves)
            with self._in_piece(count / own_rows), context.on_rows(piece.rows, count, is_padding=piece.is_padding):
                return call.forward(*args, **kwargs)

        leaves = call.leaves_for(split.axes, piece.rows)
        return run_checkpointed(forward, [call.module], context, *leaves) if is_checkpointed else forward(*leaves)

    def _join(self, results: Sequence[Any], split: Split, count: int, name: str) -> Any:
        if self.mode.work:
            self.mode.work.split_names[name] = None
        with self._in_piece(work_factor=None):
            return with_leaves(results[0], self._join_leaves(results, split, count, name))

    def _join_leaves(self, results: Sequence[Any], split: Split, count: int, name: str) -> list[Any]:
        pieces = self._pieces(count)
        joined = []
        for join, *values in zip(split.joins, *map(leaves_of, results), strict=True):
            pairs = list(zip(values, pieces, strict=True))
            if join == SAME:
                joined.append(values[0])
                continue
            if isinstance(join, int):
                # A padding piece gives no row, but stays in the graph, so that it joins BatchNorm's backward pass.
                size = values[0].shape[join] // len(pieces[0].rows)
                parts = [(each.narrow(join, 0, 0) if p.is_padding else each, p.rows.start * size) for each, p in pairs]
                own = among_zeros(parts, count * size, join)
            else:
                shares = [0 if p.is_padding else len(p.rows) / count if join == MEAN else 1 for p in pieces]
                own = reduce(torch.add, map(torch.mul, values, shares))
            joined.append(self._sum(own, f"the outputs of {name}"))
        return joined

    def _sum(self, tensor: Tensor, description: str) -> Tensor:
        if self.distributed.world_size == 1:
            return tensor
        return SumOverRanks.apply(tensor, partial(self.distributed.sum_over_ranks, description, user_location()))

    def _average(self, gradient: Tensor) -> Tensor:
        return self._sum(gradient, "a gradient that the loss takes") / self.distributed.world_size

    def _pieces(self, count: int) -> list[Piece]:
        """Rows are cut as `BatchSplitter` cuts samples, so BatchNorm sees the same ones together."""
        pieces = []
        for step_rows in split_evenly(range(count), self._steps_for(count)):
            rows = split_evenly(step_rows, self.distributed.world_size)[self.distributed.rank]
            pieces.append(Piece(rows or step_rows[:1], is_padding=not rows))
        return pieces

    def _steps_for(self, count: int) -> int:
        return self._steps if count >= self._batch_size else max(1, min(self._steps, count // 2))

    def _has_single_rows(self, count: int) -> bool:
        return count < 2 * self._steps_for(count) * self.distributed.world_size

    def _windows(self, count: int) -> list[range]:
        """Return this rank's rows, with as many neighbours as it takes to cut each piece into two equal halves."""
        windows = []
        for rows, _ in self._pieces(count):
            length = 2 if self._has_single_rows(count) else max(4, len(rows) + len(rows) % 2)
            length = min(length, count - count % 2)
            start = min(rows.start, count - length)
            windows.append(range(start, start + length))
        return windows

    @contextmanager
    def _in_piece(self, work_factor: float | None) -> Iterator[None]:
        """Without a `work_factor`, this is the splitter's own work, and does not count."""
        was_in_piece = self.mode.is_in_piece
        work = self.mode.work or Work()
        self.mode.is_in_piece = True
        work.factor = work_factor or 0.0
        work.is_paused = work_factor is None
        try:
            yield
        finally:
            self.mode.is_in_piece = was_in_piece
            work.factor = 0.0
            work.is_paused = False

    def _counting_as_unsplit(self, name: str, obstacle: Obstacle) -> Any:
        work = self.mode.work
        if not work:
            return nullcontext()
        work.unsplit_names[name] = None
        return replacing(work, "obstacle", obstacle)


def _kinds(call: Call, counts: Sequence[int]) -> Iterator[Any]:
    """Yield what must be the same about each argument, for two calls to be split in the same way."""
    for leaf in call.leaves:
        if isinstance(leaf, Tensor):
            yield leaf.dim(), *(size == count for size in leaf.shape[:2] for count in counts)
        else:
            yield leaf if leaf is None or isinstance(leaf, bool) else type(leaf)


def _describe(outputs: Sequence[Any], split: Split, rows: int) -> int | None:
    """Return a number that is the same for all pieces if they can be joined, and have left the generators alike."""
    if len(outputs) != len(split.joins):
        return None
    parts: list[Any] = [generator_checksums()]
    for output, join in zip(outputs, split.joins, strict=True):
        if isinstance(output, Tensor):
            shape = list(output.shape)
            if isinstance(join, int):
                if join >= len(shape) or shape[join] % rows:
                    return None
                shape[join] //= rows
            parts.append((shape, output.dtype, output.requires_grad))
        elif join != SAME:
            return None
        elif isinstance(output, int | float | str):
            parts.append(output)
    return zlib.crc32(repr(parts).encode())
