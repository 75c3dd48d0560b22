"""Completing the gradients. During a backward pass, each true gradient is the sum of the ranks' own.

Every rank backpropagates its own copy of the loss, but only rank 0 starts from 1, and the others from 0. Inside a split
call, a rank then has the true gradients of its rows. Everywhere else it has only a share, so whatever looks at one gets
the sum: `.grad`, `torch.autograd.grad`, a hook, and the `backward` of a user's Function, which need not be linear.
"""

import weakref
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from anyrank.trainers.invariance.splitting.call_probe import CannotSplit

from .callers import is_called_through
from .calls import calls
from .drift import drift
from .leaves import Graph, Leaves, sum_over_ranks, walk
from .meetings import meetings

UNUSED = "appears to not have been used in the graph. Set allow_unused=True if this is the desired behavior."


class Gradients:
    def __init__(self) -> None:
        self.is_running = False  # Whether a backward pass is running in which the ranks have shares.
        self._leaves: Leaves | None = None

    def backward(
        self, real: Callable[..., Any], tensors: Any, grad_tensors: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        """Stands in for `torch.autograd.backward`."""
        if meetings.is_in_step() and calls.is_running and not self.is_running:
            raise CannotSplit("it calls backward()")
        roots = _as_list(tensors)
        if self._leaves and meetings.is_in_step():  # Activation checkpointing has started a pass within the pass.
            for leaf in walk(roots).leaves:
                if isinstance(leaf, nn.Parameter):
                    self._leaves.add(leaf)
        elif meetings.is_in_step():
            calls.meter.note_backward()
        if not self._has_shares(roots):
            return real(tensors, grad_tensors, *args, **kwargs)

        with self._pass("a backward pass", roots) as graph:
            leaves = Leaves()
            for leaf in graph.leaves if kwargs.get("inputs") is None else tree_leaves(kwargs["inputs"]):
                leaves.add(leaf, is_cast_to_fp16=leaf in graph.cast_to_fp16)
            self._leaves = leaves
            try:
                real(roots, _shares(roots, grad_tensors), *args, **kwargs)
            finally:
                self._leaves = None
                leaves.put_hooks_back()
        with torch.set_grad_enabled(bool(kwargs.get("create_graph"))):
            leaves.sum_gradients()
        return None

    def grad(
        self, real: Callable[..., Any], outputs: Any, inputs: Any, grad_outputs: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        """Stands in for `torch.autograd.grad`."""
        roots = _as_list(outputs)
        if not self._has_shares(roots):
            return real(outputs, inputs, grad_outputs, *args, **kwargs)
        names = ("retain_graph", "create_graph", "only_inputs", "allow_unused", "is_grads_batched", "materialize_grads")
        kwargs |= dict(zip(names, args, strict=False))
        if kwargs.pop("is_grads_batched", False):  # torch would vectorize the backward pass, and so its collectives.
            kwargs["retain_graph"] = True
            rows = [
                self.grad(real, roots, inputs, each, **kwargs) for each in zip(*_as_list(grad_outputs), strict=True)
            ]
            return tuple(None if each[0] is None else torch.stack(each) for each in zip(*rows, strict=True))
        with self._pass("torch.autograd.grad", roots):
            shares = real(roots, inputs, _shares(roots, grad_outputs), **kwargs | {"allow_unused": True})

        own = list(shares.values() if isinstance(shares, dict) else shares)
        answers = meetings.meet("the end of torch.autograd.grad", [each is None or each.shape for each in own])
        totals = []
        for position, (share, tensor) in enumerate(zip(own, tree_leaves(inputs), strict=True)):
            shape = next((each[position] for each in answers if each[position] is not True), None)
            if shape is None and not kwargs.get("allow_unused"):
                raise RuntimeError(f"The differentiated Tensor at index {position} {UNUSED}")
            with torch.set_grad_enabled(bool(kwargs.get("create_graph"))):
                totals.append(
                    None if shape is None else sum_over_ranks(tensor.new_zeros(shape) if share is None else share)
                )
        return dict(zip(shares, totals, strict=True)) if isinstance(shares, dict) else tuple(totals)

    def register_hook(self, real: Callable[..., Any], tensor: Tensor, hook: Callable[..., Any]) -> Any:
        """Stands in for `Tensor.register_hook`. `Leaves` sees to the hooks of weights."""
        if meetings.is_in_step() and calls.is_running:
            raise CannotSplit("it hooks a gradient")
        return real(tensor, hook if tensor.is_leaf else partial(self._on_sums, hook))

    def retain_grad(self, tensor: Tensor) -> None:
        """Stands in for `Tensor.retain_grad`."""
        reference = weakref.ref(tensor)

        def keep(gradient: Tensor) -> None:
            if (tensor := reference()) is not None:
                earlier = kept[-1] if kept else None
                tensor.grad = gradient.clone() if earlier is None else earlier + gradient
                kept[:] = [tensor.grad]

        kept: list[Tensor] = []
        if not tensor.is_leaf or not tensor.requires_grad:
            tensor.register_hook(keep)

    def register_module_hook(
        self, real: Callable[..., Any], module: nn.Module, hook: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Stands in for the methods that give a module a backward hook."""
        return real(module, partial(self._on_sums, hook), *args, **kwargs)

    def _on_sums(self, hook: Callable[..., Any], *args: Any) -> Any:
        if not self.is_running:
            return hook(*args)
        changed = hook(*tree_map_only(Tensor, sum_over_ranks, args))
        return tree_map_only(Tensor, _share, changed)

    def _has_shares(self, roots: Sequence[Any]) -> bool:
        if not calls.has_split or self.is_running or calls.is_running or not meetings.is_in_step():
            return False
        is_traced = torch._C._are_functorch_transforms_active() or is_called_through(
            ("torch._functorch", "torch._dynamo.convert_frame")
        )
        return not is_traced and all(isinstance(root, Tensor) and root.requires_grad for root in roots)

    @contextmanager
    def _pass(self, what: str, roots: Sequence[Tensor]) -> Iterator[Graph]:
        drift.meet(what, tuple(root.shape for root in roots))
        drift.note("losses", roots)
        calls.begin_step()
        graph = walk(roots)
        handles = []
        for node in graph.functions:
            is_in_piece = bisect_right(calls.piece_bounds, node._sequence_nr()) % 2
            if not is_in_piece:
                handles.append(node.register_prehook(partial(tree_map_only, Tensor, sum_over_ranks)))
                handles.append(node.register_hook(lambda results, _: tree_map_only(Tensor, _share, results)))
        self.is_running = meetings.is_in_backward = True
        try:
            yield graph
        finally:
            self.is_running = meetings.is_in_backward = False
            for handle in handles:
                handle.remove()


def _as_list(tensors: Any) -> list[Any]:
    return list(tensors) if isinstance(tensors, list | tuple) else [tensors]


def _shares(roots: Sequence[Tensor], gradients: Any) -> list[Tensor | None]:
    """Without a gradient, only a single number can be backpropagated. For others, torch raises its own error."""
    given = [None] * len(roots) if gradients is None else _as_list(gradients)
    ones = [torch.ones_like(root) if root.numel() == 1 else None for root in roots]
    return tree_map_only(
        Tensor, _share, [one if each is None else each for each, one in zip(given, ones, strict=False)]
    )


def _share(gradient: Tensor) -> Tensor:
    """Dividing by three would round. All ranks multiply, so that their graphs stay alike."""
    return gradient * int(meetings.is_leader)


gradients = Gradients()
