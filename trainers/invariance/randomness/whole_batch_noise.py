"""The noise of a split call in a script: each rank draws it for the whole batch, and keeps its own rows.

That leaves torch's generators just where one process would leave them, so the script gets the random numbers that it
always gets. A recipe draws from its samples' keys instead, which costs less on many ranks.

A random operator does not say which of its axes is the batch. A probe's trials show it, since their sizes differ.
"""

import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...distributed.joining import memory_order
from .call_sites import is_part_of_site
from .interception import around_random_ops
from .noise import FROM_UNIFORM, args_by_name, distribution_of, is_fused_kernel
from .plain import PlainRandomness

# How many numbers these take from the generator depends only on their shapes.
DRAWN_BY_SHAPE = {*FROM_UNIFORM, "multinomial", "random", "log_normal", "cauchy", "geometric"}
IGNORES_ITS_VALUES = re.compile(r"_like$|_$")  # Its first argument only gives the shape, or is overwritten.
MIN_OWN_MASK = 2**14
END_OF_CALL = ("anyrank.trainers.invariance.splitting.calls", "anyrank.trainers.invariance.splitting.call_probe")

Shapes = list[tuple[int, ...] | None]  # Those of an operator's arguments, and then of its results.


class Draw(NamedTuple):
    """How the operator at one place in the code grows with the batch."""

    axes: tuple[int | None, ...]  # One for each of its `Shapes`.
    orders: tuple[tuple[int, ...] | None, ...]  # How its arguments lie in memory. A single row would not show that.


class _Sighting(NamedTuple):
    shapes: Shapes
    orders: tuple[tuple[int, ...] | None, ...]
    can_be_widened: bool


class WholeBatchNoise(PlainRandomness):
    advice = "Draw it with torch, outside of gradient checkpointing and of torch.compile"

    def __init__(self, is_compiled_noise_different: Callable[[], bool]) -> None:
        super().__init__()
        self.is_compiled_noise_different = is_compiled_noise_different
        self.draws: dict[int, Draw] = {}  # By the place in the code. These are those of the call that is running.
        self._rows = range(0)
        self._count = 0
        self._trials: list[tuple[int, dict[int, list[_Sighting]]]] = []  # With their numbers of rows.
        self._is_trial = False

    @contextmanager
    def on_rows(self, rows: range, count: int) -> Iterator[None]:
        self._rows = rows
        self._count = count
        with around_random_ops(self):
            yield

    @contextmanager
    def trying_rows(self, rows: range, count: int) -> Iterator[None]:
        self._trials.append((len(rows), defaultdict(list)))
        self._is_trial = True
        try:
            with self.on_rows(rows, count):
                yield
        finally:
            self._is_trial = False

    def forget_trials(self) -> None:
        self.draws = {}
        self._trials = []

    def learn_from_trials(self) -> tuple[Any, ...]:
        """Learn from the latest trials of some rows and of half of them. Any other draw counts as unkeyed."""
        longest = max(count for count, _ in self._trials)
        whole = next(sites for count, sites in reversed(self._trials) if count == longest)
        _, half = self._trials[-1]
        for site, sightings in whole.items():
            if len(sightings) == len(half[site]):
                ways = set(map(_batch_axes, sightings, half[site]))
                if len(ways) == 1 and (axes := ways.pop()) is not None:
                    self.draws[site] = Draw(axes, sightings[0].orders)
        return tuple(sorted(self.draws.items()))

    def intercept(self, operator: Any, args: Any, kwargs: Mapping[str, Any]) -> Any:
        if is_fused_kernel(operator) and not _drops_out(operator, args, kwargs):
            return operator(*args, **kwargs)
        site, modules = _place_in_the_call(operator, args)
        draw = self.draws.get(site)
        if draw is not None:
            return self._draw_for_all_rows(draw, operator, args, kwargs)

        self.unkeyed_draws += 1
        result = operator(*args, **kwargs)
        if self._is_trial:
            orders = tuple(memory_order(each) if isinstance(each, Tensor) else None for each in args)
            shapes = [_shape_of(each) for each in (*args, *_as_tuple(result))]
            can_be_widened = self._can_be_widened(operator, kwargs, modules)
            _, sites = self._trials[-1]
            sites[site].append(_Sighting(shapes, orders, can_be_widened))
        return result

    def _can_be_widened(self, operator: Any, kwargs: Mapping[str, Any], modules: Sequence[str]) -> bool:
        if "torch.utils.checkpoint" in modules:  # It draws again during the backward pass, outside of the call.
            return False
        if "torch._dynamo.eval_frame" in modules[2:] and self.is_compiled_noise_different():
            return False
        is_attention = "attention" in distribution_of(operator)
        return "out" not in kwargs and (is_attention or distribution_of(operator) in DRAWN_BY_SHAPE)

    def _draw_for_all_rows(self, draw: Draw, operator: Any, args: Any, kwargs: Mapping[str, Any]) -> Any:
        if all(axis is None for axis in draw.axes):
            return operator(*args, **kwargs)
        if operator is torch.ops.aten.bernoulli_.float and not kwargs.get("generator") and self._drew_mask(draw, *args):
            return args[0]
        is_dropout = operator is torch.ops.aten.native_dropout.default
        name = operator.overloadpacket.__name__
        wide_args = list(args)
        for position, (axis, order) in enumerate(zip(draw.axes, draw.orders, strict=False)):
            if axis is not None:
                needs_values = position > 0 or not (is_dropout or IGNORES_ITS_VALUES.search(name))
                wide_args[position] = self._widen(args[position], axis, order, needs_values=needs_values)

        result = operator(*wide_args, **kwargs)
        pairs = zip(_as_tuple(result), draw.axes[len(args) :], strict=True)
        own = [each if axis is None else self._own_rows(each, axis) for each, axis in pairs]
        if name.endswith("_"):
            return args[0].copy_(own[0])
        if is_dropout:  # In this way, autograd keeps only this rank's part of the mask.
            x, p, _ = args
            mask = own[1].clone()
            return x * mask * (1 / (1 - p) if p < 1 else 0), mask
        own = [each.clone() if isinstance(each, Tensor) else each for each in own]
        return tuple(own) if isinstance(result, tuple) else own[0]

    def _drew_mask(self, draw: Draw, mask: Tensor, p: float = 0.5) -> bool:
        """Dropout on a CPU would spend most of its time on the other ranks' rows, if torch drew them."""
        axis = draw.axes[0]
        is_plain = type(mask) is Tensor and mask.is_cpu and mask.dtype in (torch.float32, torch.float64)
        if axis is None or not is_plain or mask.requires_grad or mask.numel() < MIN_OWN_MASK or not 0 <= p <= 1:
            return False
        from .twister_numba import draw_rows, draws_like_torch  # Numba takes a moment to load.

        order = self._order_of(mask, draw.orders[0])
        in_memory = mask.permute(order)
        row, rest = divmod(in_memory.shape[order.index(axis) :].numel(), len(self._rows))
        if rest or not in_memory.is_contiguous() or not draws_like_torch():
            return False
        draw_rows(
            in_memory.view(-1, row * len(self._rows)), p, row * self._rows.start, row * (self._count - self._rows.stop)
        )
        return True

    def _order_of(self, tensor: Tensor, learnt: tuple[int, ...] | None) -> tuple[int, ...]:
        return memory_order(tensor) if len(self._rows) > 1 or learnt is None else learnt

    def _widen(self, value: Any, axis: int, order: tuple[int, ...] | None, *, needs_values: bool) -> Any:
        """Return a tensor or a list of sizes as it would be for the whole batch. The other ranks' rows hold ones."""
        shape = list(value.shape if isinstance(value, Tensor) else value)
        size, rest = divmod(shape[axis], len(self._rows))
        self.unkeyed_draws += bool(rest)
        shape[axis] = size * self._count
        if not isinstance(value, Tensor):
            return shape
        wide = torch.empty_permuted(shape, self._order_of(value, order), dtype=value.dtype, device=value.device)
        if needs_values:
            self._own_rows(wide.fill_(1), axis).copy_(value)
        return wide

    def _own_rows(self, tensor: Tensor, axis: int) -> Tensor:
        size = tensor.shape[axis] // self._count
        return tensor.narrow(axis, self._rows.start * size, len(self._rows) * size)


def _place_in_the_call(operator: Any, args: Any) -> tuple[int, list[str]]:
    """Return a number that is the same on all ranks, and the modules of the frames since the split call began."""
    lines = []
    modules = []
    frame: Any = sys._getframe(2)
    while frame and (module := frame.f_globals.get("__name__", "")) not in END_OF_CALL:
        modules.append(module)
        if is_part_of_site(frame) and not module.startswith("anyrank."):
            lines.append((module, frame.f_lineno or 0, frame.f_lasti))
        frame = frame.f_back
    dimensions = [len(shape) for shape in map(_shape_of, args) if shape is not None]
    return hash((operator.name(), *dimensions, *lines)), modules


def _drops_out(operator: Any, args: Any, kwargs: Mapping[str, Any]) -> bool:
    named = args_by_name(operator, args, kwargs)
    has_layers = named.get("train", True) and named.get("num_layers", 2) > 1
    return bool(named.get("dropout_p") or named.get("dropout")) and has_layers


def _as_tuple(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


def _shape_of(value: Any) -> tuple[int, ...] | None:
    if isinstance(value, Tensor):
        return tuple(value.shape)
    return tuple(value) if isinstance(value, list) and all(isinstance(each, int) for each in value) else None


def _batch_axes(whole: _Sighting, half: _Sighting) -> tuple[int | None, ...] | None:
    """Return the axis of each shape that is twice as long in the whole. With None, the draw grows in another way."""
    axes: list[int | None] = []
    for large, small in zip(whole.shapes, half.shapes, strict=True):
        if large is None or small is None or large == small:
            axes.append(None)
            continue
        changed = [axis for axis, (one, other) in enumerate(zip(large, small, strict=True)) if one != other]
        if len(changed) > 1 or large[changed[0]] != 2 * small[changed[0]]:
            return None
        axes.append(changed[0])
    if all(axis is None for axis in axes):
        return tuple(axes)
    has_growing_argument = any(axis is not None for axis in axes[: len(whole.orders)])
    return tuple(axes) if whole.can_be_widened and has_growing_argument else None
