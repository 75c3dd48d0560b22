"""A tensor whose rows stay on their ranks until something reads them.

A neuron's membrane is read only by the next call of its own network, and a language model's logits often by nothing.
Joining them after each call would cost more than the call.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

# These operators need nothing but the shape.
MAKERS = (torch.ops.aten.zeros_like.default, torch.ops.aten.ones_like.default, torch.ops.aten.empty_like.default)


class Rows:
    """This rank's share of a tensor. `join` is a collective that makes the whole from it."""

    def __init__(self, own: Tensor, axis: int, rows: range, length: int, join: Callable[[Tensor], Tensor]) -> None:
        self.own: Tensor | None = own
        self.axis = axis
        self.rows = rows
        self.shape = (*own.shape[:axis], length, *own.shape[axis + 1 :])
        self._join = join
        self._whole: Tensor | None = None

    def whole(self) -> Tensor:
        if self._whole is None:
            assert self.own is not None
            with torch.no_grad():
                self._whole = self._join(self.own.detach()).detach()
            self.own = None  # From now on, the whole may be changed in place.
        return self._whole


class Deferred(Tensor):
    """It has the shape of the whole, and its place in autograd's graph. All ranks must read it at the same point."""

    share: Rows
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if operator in MAKERS:
            like = args[0]
            args = [torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=like.device)]
        args, kwargs = tree_map_only(Deferred, lambda each: each.share.whole(), (args, kwargs or {}))
        return operator(*args, **kwargs)

    def joined(self) -> Tensor:
        """Return an ordinary tensor that shares its memory and its history."""
        with torch.enable_grad():
            return self.view_as(self)

    # torch refuses these for a subclass, or would not give what it gives for an ordinary tensor.

    def numpy(self, *, force: bool = False) -> Any:
        return self.joined().numpy(force=force)

    def tolist(self) -> Any:
        return self.joined().tolist()

    def data_ptr(self) -> int:
        return self.share.whole().data_ptr()

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.joined())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.joined().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Any:
        return self.joined().__deepcopy__(memo)


class Defer(torch.autograd.Function):
    """Makes a `Deferred` from this rank's rows. `own_rows_of` turns the gradient of the whole into theirs."""

    @staticmethod
    def forward(ctx: Any, own: Tensor, share: Rows, order: Any, own_rows_of: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.own_rows_of = own_rows_of
        strides = _strides(share.shape, order)
        result = Deferred._make_wrapper_subclass(Deferred, share.shape, strides, dtype=own.dtype, device=own.device)
        result.share = share
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.own_rows_of(grad), None, None, None


@lru_cache
def _strides(shape: tuple[int, ...], order: tuple[int, ...]) -> tuple[int, ...]:
    return torch.empty_permuted(shape, order, device="meta").stride()


def take_rows(tensor: Tensor, axis: int, rows: range) -> Tensor:
    """Like `narrow`. If the tensor is deferred and these are the rows that it has here, no other rank is needed."""
    if type(tensor) is Deferred:
        share = tensor.share
        is_here = share.own is not None and (share.axis, share.rows) == (axis, rows)
        if share.own is not None and is_here and share.own.requires_grad >= tensor.requires_grad:
            return share.own if tensor.requires_grad else share.own.detach()
    return tensor.narrow(axis, rows.start, len(rows))
