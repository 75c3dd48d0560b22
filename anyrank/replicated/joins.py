"""Joining a split call's results no sooner and no more often than a script needs them."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any
from weakref import WeakValueDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from anyrank.trainers.distributed.joining import SumOverRanks
from anyrank.trainers.invariance.splitting.deferred import Defer, Rows
from anyrank.trainers.locations import user_location

from .meetings import meetings
from .ranks import ranks

MAX_ENCLOSED_BYTES = 2**16  # On a CPU, a smaller result travels with the meeting at the end of its call.

_unread: WeakValueDictionary[int, Rows] = WeakValueDictionary()
_numbers = itertools.count()


def defer(
    own: Tensor, axis: int, order: Sequence[int], rows: range, count: int, join: Callable[[Tensor], Tensor]
) -> Tensor:
    """Return a tensor that calls `join` when it is first read. `own` has these `rows` of `count`."""
    size = own.shape[axis] // len(rows)
    own_rows = range(rows.start * size, rows.stop * size)
    number = next(_numbers)
    if own._base is not None and own._base.is_leaf:  # It may show a weight or an argument, which is about to change.
        own = own.clone()

    def join_now(own: Tensor) -> Tensor:
        if not meetings.is_in_step():
            meetings.abort(f"{user_location()}: Rank 0 alone reads a tensor whose rows are still on all ranks.")
        meetings.meet(f"the first read of the split result {number}")
        return join(own)

    share = _unread[number] = Rows(own, axis, own_rows, count * size, join_now)
    return Defer.apply(own, share, order, partial(_own_rows_of_gradient, axis, own_rows))


def join_all_deferred() -> None:
    """The ranks need not have freed the same ones."""
    alive = dict(_unread)
    unjoined = {number for number, rows in alive.items() if rows.own is not None}
    for number in sorted(set.intersection(*meetings.meet("a saving of split results", unjoined))):
        alive[number].whole()


def enclose(own: Tensor, order: Sequence[int], rows: range, count: int) -> bytearray | None:
    """Return the bytes of a result that is small enough to save a meeting of its own."""
    is_small = 0 < own.nbytes * count <= MAX_ENCLOSED_BYTES * len(rows)
    if not own.is_cpu or not is_small or list(order) != sorted(order):
        return None
    return bytearray(own.detach().reshape(-1).contiguous().view(torch.uint8).numpy())


class Unpack(torch.autograd.Function):
    """Joins what each rank has enclosed. To autograd, that follows from this rank's own rows."""

    @staticmethod
    def forward(ctx: Any, own: Tensor, enclosed: Sequence[bytearray], axis: int) -> Tensor:
        shape = (*own.shape[:axis], -1, *own.shape[axis + 1 :])
        parts = [torch.frombuffer(each, dtype=own.dtype).view(shape) for each in enclosed]
        start = sum(part.shape[axis] for part in parts[: ranks.rank])
        ctx.place = (axis, range(start, start + own.shape[axis]))
        return torch.cat(parts, axis)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _own_rows_of_gradient(*ctx.place, gradient), None, None  # type: ignore[call-arg]


class Gather(torch.autograd.Function):
    """Joins large results along their first axis. That moves half of what an all-reduce with zeros would, both ways."""

    @staticmethod
    def forward(ctx: Any, own: Tensor, sizes: Sequence[int]) -> Tensor:
        ctx.sizes = sizes
        whole = own.new_empty(sum(sizes), *own.shape[1:])
        parts = whole.split(list(sizes))
        parts[ranks.rank].copy_(own)
        ranks.collectives.record("the gathering of a result")
        for work in [ranks.broadcast(part, rank) for rank, part in enumerate(parts)]:
            work.wait()
        return whole

    @staticmethod
    def backward(ctx: Any, share: Tensor) -> tuple[Tensor, None]:
        start = sum(ctx.sizes[: ranks.rank])
        size = ctx.sizes[ranks.rank]
        if torch.is_grad_enabled() or share.is_complex():
            return _own_rows_of_gradient(0, range(start, start + size), share), None
        shares = share.new_empty(ranks.world_size * size, *share.shape[1:])
        ranks.collectives.record("the exchange of a result's gradient")
        group = ranks.group(share.device)
        dist.all_to_all_single(shares, share.contiguous(), [size] * ranks.world_size, list(ctx.sizes), group=group)
        return reduce(torch.add, shares.chunk(ranks.world_size)), None


def _own_rows_of_gradient(axis: int, rows: range, share: Tensor) -> Tensor:
    add_up = partial(ranks.sum_over_ranks, "a gradient", None)
    total = SumOverRanks.apply(share, add_up) if torch.is_grad_enabled() else add_up(share)
    return total.narrow(axis, rows.start, len(rows))
