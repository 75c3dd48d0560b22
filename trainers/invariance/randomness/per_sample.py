"""Per-sample dropout: torch's random ops are intercepted, and their values are drawn again from the samples' keys.

A random op does not say which of its axes is the batch. Calibration learns that for each call site, by running the
recipe on two batch sizes. An op without a batch axis is left alone, since the ranks share a seed and so agree on it.

Call sites are numbered in the order in which they are first seen, and that number goes into the noise. A resumed
run must see the same noise, so this order is part of the stored format.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode

from ...locations import recipe_frames, user_location
from .call_sites import CallSite, call_site
from .noise import (
    FROM_UNIFORM,
    NoiseSpec,
    args_by_name,
    distribution_of,
    draw_dropout_mask,
    is_dropout_mask,
    is_fused_kernel,
    is_random,
    overwrite,
    without_dropout,
)
from .plain import DROPOUT_FUNCTIONS, PlainRandomness, RandomOp, SitePlan, Tape

IRREGULAR = -1  # In place of a batch axis: the shape changes with the batch size, but not along one axis.

GeneratorStates = list[tuple[torch.Generator, Tensor]]


class PerSampleRNGMode(PlainRandomness, TorchDispatchMode):
    """Replaces the output of each random op. It does nothing until `learn` has been shown the recipe's ops."""

    supports_higher_order_operators = True  # Those, such as `flex_attention`, pass as they are.

    def __init__(self) -> None:
        super().__init__()
        self._drops_in_fused_kernels = False
        self._rows: tuple[range, int] | None = None
        self._is_training_run = False
        self._compiles = False
        self._sites_by_lines: dict[tuple[Any, Any], CallSite] = {}
        self._sees_whole_batch = False
        self._calls: Counter[int] = Counter()  # By the number of the call site.
        self._recorded_ops: list[RandomOp] | None = None
        self._tape: Tape | None = None
        self._replay: Iterator[NoiseSpec | None] | None = None

    def copy(self) -> "PerSampleRNGMode":
        other = PerSampleRNGMode()
        other.plans = {site: replace(plan) for site, plan in self.plans.items()}
        other.unkeyed_ops = list(self.unkeyed_ops)
        other.has_fused_dropout = self.has_fused_dropout
        return other

    def begin_training(self, *, compiles: bool) -> None:
        """From now on, let other operators pass at full speed. `compiles` says that Inductor is going to be used."""
        self._is_training_run = True
        self._drops_in_fused_kernels = True
        self._compiles = compiles

    @contextmanager
    def using_keys(self, keys: Tensor) -> Iterator[None]:
        """Draw from `keys` inside this context."""
        self.keys = keys
        self._calls = Counter()
        with self._intercepting() if self.plans or self.is_recording else nullcontext():
            yield

    @contextmanager
    def _intercepting(self) -> Iterator[None]:
        if not self._is_training_run or self.is_recording:
            # `flex_attention` compiles itself, which would raise an error inside a mode.
            with self, torch.compiler.set_stance("force_eager"):
                yield
            return

        from .interception import around_random_ops  # A recipe without random ops never gets here.

        if self._compiles:
            from .compiling import keyed_inductor

            with around_random_ops(self), torch.compiler.set_stance(force_backend=keyed_inductor):
                yield
        else:
            with around_random_ops(self), torch.compiler.set_stance("force_eager"):
                yield

    def recording(self, ops: list[RandomOp]) -> AbstractContextManager[None]:
        """Append each random op to `ops`, and leave its output alone."""
        return self._temporarily("_recorded_ops", ops)

    @property
    def is_recording(self) -> bool:
        return self._recorded_ops is not None

    @contextmanager
    def during_dry_backward(self) -> Iterator[None]:
        """A fused kernel whose dropout the dry run has turned off needs the same in its backward pass."""
        if not self.has_fused_dropout:
            yield
            return
        with self, self._temporarily("keys", None):
            yield

    def on_whole_batch(self) -> AbstractContextManager[None]:
        """The ops inside this context run on the whole global batch, on every rank."""
        return self._temporarily("_sees_whole_batch", True)

    def on_rows(self, rows: range, count: int) -> AbstractContextManager[None]:
        """The ops inside this context run on some rows of a tensor that has `count` for the whole batch."""
        return self._temporarily("_rows", (rows, count))

    @contextmanager
    def trying_rows(self, rows: range, count: int) -> Iterator[None]:
        """Like `on_rows`, for a trial that later draws must not notice."""
        position = self.position()
        try:
            with self.on_rows(rows, count), self._temporarily("_tape", None):
                yield
        finally:
            self.return_to(position)

    def position(self) -> Counter[int]:
        """Return how often each call site has drawn from the present keys."""
        return self._calls.copy()

    def return_to(self, position: Counter[int]) -> None:
        self._calls = position.copy()

    def without_fused_dropout(self) -> AbstractContextManager[None]:
        return self._temporarily("_drops_in_fused_kernels", False)

    def learn(self, ops_of_two: list[RandomOp], ops_of_three: list[RandomOp]) -> None:
        """Find each call site's batch axis from the ops that batches of two and of three samples made."""
        op_by_site = {op.site: op for op in ops_of_two + ops_of_three}
        for site, op in op_by_site.items():
            shapes_of_two = [other.shape for other in ops_of_two if other.site == site]
            shapes_of_three = [other.shape for other in ops_of_three if other.site == site]
            axis = _common_batch_axis(shapes_of_two, shapes_of_three)
            if axis == IRREGULAR or (axis is not None and not op.can_be_keyed):
                axis = None
                if is_fused_kernel(site[0]):
                    self.has_fused_dropout = True
                elif not op.sees_whole_batch:
                    self.unkeyed_ops.append(op)
            self.plans.setdefault(site, SitePlan(op, len(self.plans), axis))

    def is_keyed(self, op: RandomOp) -> bool:
        return op.site in self.plans and self.plans[op.site].batch_axis is not None

    def try_repeats(self, ops: list[RandomOp], batch_size: int) -> Iterator[None]:
        """Adopt, one after another, each guess at how often the batch axes repeat the batch.

        Stop iterating to keep a guess. The last one is that nothing is repeated.
        """
        rows_per_sample = []
        for op in filter(self.is_keyed, ops):
            plan = self.plans[op.site]
            rows_per_sample.append((plan, op.shape[plan.batch_axis or 0] // batch_size))

        guesses = {2} | {rows for _, rows in rows_per_sample}
        for repeats in [*sorted(guesses - {1}), 1]:
            for plan, rows in rows_per_sample:
                plan.repeats = repeats if rows % repeats == 0 else 1
            if any(plan.repeats > 1 for plan, _ in rows_per_sample):
                yield

    @contextmanager
    def taping(self, tape: Tape) -> Iterator[None]:
        """Note each op's keys, so that activation checkpointing can draw the same noise again during backward."""
        with self._temporarily("_tape", tape):
            yield
        if self._tape is not None:  # This block has run inside another, whose second run draws all of this too.
            self._tape += tape

    @contextmanager
    def replaying(self, tape: Tape) -> Iterator[None]:
        with self._temporarily("_replay", iter(tape)), self._intercepting() if tape else nullcontext():
            yield

    def intercept(self, operator: Any, args: Any, kwargs: Mapping[str, Any]) -> Any:
        if _is_plain_mask(operator, args):
            return self.draw(operator, args, kwargs)
        with self:
            return operator(*args, **kwargs)

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.has_seen_backward |= self.is_recording and torch._C._current_graph_task_id() >= 0
        if not self._drops_in_fused_kernels and not self.is_recording and is_fused_kernel(operator):
            return without_dropout(operator, args, kwargs or {})  # Its masks would hide what else differs.
        if not is_random(operator):
            return operator(*args, **(kwargs or {}))
        return self.draw(operator, args, kwargs or {})

    def draw(self, operator: Any, args: Any, kwargs: Mapping[str, Any], noted_site: str | None = None) -> Any:
        """Return the result of a random op. `noted_site` says where it stands in a compiled graph, if it does."""
        if self.keys is None:
            return operator(*args, **kwargs)

        has_generator = bool(kwargs.get("generator"))
        if is_dropout_mask(operator, args) and not has_generator and not self.is_recording:
            spec = self._next_spec(operator, args[0], self.keys, noted_site)
            return draw_dropout_mask(spec, operator, args) if spec else operator(*args, **kwargs)

        states = _generator_states()
        result = operator(*args, **kwargs)
        if not has_generator and not _any_advanced(states) and not _is_rnn_with_dropout(operator, args, kwargs):
            return result  # The op drew nothing, like attention without dropout.
        output = result[0] if isinstance(result, tuple) else result

        if self._recorded_ops is not None:
            op = _describe(operator, output, has_generator=has_generator)
            self._recorded_ops.append(op._replace(sees_whole_batch=self._sees_whole_batch))
            # Reseed, so that later draws, and the branches that they choose, do not depend on the batch size.
            for generator, _ in states:
                generator.manual_seed((generator.initial_seed() + 1) % 2**63)
            return result

        spec = self._next_spec(operator, output, self.keys, noted_site)
        if spec:
            for generator, state in states:
                generator.set_state(state)
            overwrite(result, spec, operator, args, kwargs)
        return result

    def _next_spec(self, operator: Any, output: Tensor, keys: Tensor, noted_site: str | None) -> NoiseSpec | None:
        if self._replay:
            spec = next(self._replay)
        else:
            site = self._compiled_site(operator, noted_site) if self._compiles else call_site(operator)
            spec = self._spec_for(site, output, keys)
        if self._tape is not None:
            self._tape.append(spec)
        return spec

    def _spec_for(self, site: CallSite, output: Tensor, keys: Tensor) -> NoiseSpec | None:
        plan = self.plans.get(site)
        if plan is None:
            op = _describe(site[0], output, has_generator=False)
            plan = SitePlan(op, len(self.plans), batch_axis=None)
            self.plans[site] = plan
            self.has_fused_dropout |= is_fused_kernel(site[0])

        if plan.batch_axis is None:
            self.unkeyed_draws += not self._sees_whole_batch and any(op.site == site for op in self.unkeyed_ops)
            return None
        rows, count = self._rows or (range(1), 1)
        size, rest = divmod(output.shape[plan.batch_axis], len(rows))
        if rest or size * count % (len(keys) * plan.repeats):
            return None
        self._calls[plan.number] += 1
        spec = NoiseSpec(keys, (~plan.number, self._calls[plan.number]), plan.batch_axis, plan.repeats)
        if self._rows and count == len(keys):  # The rows are samples.
            return spec._replace(sample_keys=keys[rows.start : rows.stop]) if size % plan.repeats == 0 else None
        return spec.narrowed(rows.start * size, rows.stop * size, count * size) if self._rows else spec

    def _compiled_site(self, operator: Any, noted_site: str | None) -> CallSite:
        from .traced_sites import closest_site, running_lines

        if noted_site is None:  # Between two graphs, the frames may be the same as in the dry run.
            uncompiled_site = call_site(operator)
            if uncompiled_site in self.plans:
                return uncompiled_site
        lines = running_lines(noted_site)
        if (operator, lines) not in self._sites_by_lines:
            site = closest_site(operator, lines, self.plans)
            if site is None and noted_site is None and self.unkeyed_ops:
                site = self.unkeyed_ops[0].site  # A draw inside a compiled checkpoint has no lines, and no keys either.
            self._sites_by_lines[operator, lines] = site or call_site(operator)
        return self._sites_by_lines[operator, lines]

    @contextmanager
    def _temporarily(self, attribute: str, value: Any) -> Iterator[None]:
        previous = getattr(self, attribute)
        setattr(self, attribute, value)
        try:
            yield
        finally:
            setattr(self, attribute, previous)


def _is_plain_mask(operator: Any, args: Any) -> bool:
    """Dropout's mask on a CPU needs nothing from autograd, so it can skip the way through the dispatcher."""
    if operator is not torch.ops.aten.bernoulli_.float:
        return False
    return type(args[0]) is Tensor and not args[0].requires_grad and not torch._C._are_functorch_transforms_active()


def _describe(operator: Any, output: Tensor, *, has_generator: bool) -> RandomOp:
    frames = list(recipe_frames())
    # The user's own `torch.utils.checkpoint` runs the op again during backward, outside of this mode.
    is_checkpointed = any(frame.f_globals is vars(checkpoint) for frame in frames)
    return RandomOp(
        site=call_site(operator),
        shape=output.shape,
        location=user_location(),
        can_be_keyed=distribution_of(operator) in FROM_UNIFORM and not is_checkpointed and not has_generator,
        is_dropout=any(DROPOUT_FUNCTIONS.search(frame.f_code.co_name) for frame in frames),
    )


def _common_batch_axis(shapes_of_two: list[torch.Size], shapes_of_three: list[torch.Size]) -> int | None:
    """Return the batch axis that all calls at one site agree on."""
    if len(shapes_of_two) != len(shapes_of_three):
        return IRREGULAR
    axes = set(map(_batch_axis, shapes_of_two, shapes_of_three))
    return axes.pop() if len(axes) == 1 else IRREGULAR


def _batch_axis(two: torch.Size, three: torch.Size) -> int | None:
    """Return the one axis that grows in proportion to the batch size, or None if no axis grows."""
    if two == three:
        return None
    if len(two) != len(three):
        return IRREGULAR
    changed = [axis for axis in range(len(two)) if two[axis] != three[axis]]
    if len(changed) == 1 and 3 * two[changed[0]] == 2 * three[changed[0]]:
        return changed[0]
    return IRREGULAR


def _is_rnn_with_dropout(operator: Any, args: Any, kwargs: Mapping[str, Any]) -> bool:
    """cuDNN keeps a generator of its own for this, so torch's does not advance."""
    if not distribution_of(operator).endswith("_rnn"):
        return False
    named = args_by_name(operator, args, kwargs)
    return named["train"] and named["dropout"] > 0 and named["num_layers"] > 1


def _generator_states() -> GeneratorStates:
    generators = [torch.default_generator]
    if torch.cuda.is_initialized():
        generators.append(torch.cuda.default_generators[torch.cuda.current_device()])
    return [(generator, generator.get_state()) for generator in generators]


def _any_advanced(states: GeneratorStates) -> bool:
    return not all(torch.equal(generator.get_state(), state) for generator, state in states)
