"""Completing the gradients. During a backward pass, each true gradient is the sum of the ranks' own.

Every rank backpropagates its own copy of the loss, but only rank 0 starts from 1, and the others from 0. Inside a split
call, a rank then has the true gradients of its rows. Everywhere else it has only a share, so whatever looks at one gets
the sum: `.grad`, `torch.autograd.grad`, a hook, and the `backward` of a user's Function, which need not be linear.
"""

import pickle
import weakref
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.utils._pytree import tree_leaves, tree_map_only

from anyrank.trainers.distributed.joining import SumOverRanks
from anyrank.trainers.invariance.splitting.call_probe import CannotSplit
from anyrank.trainers.locations import is_user_class, user_location

from .callers import is_called_through
from .calls import calls
from .drift import drift
from .meetings import meetings
from .numbering import weights
from .ranks import ranks

BUCKET_BYTES = 2**24  # Smaller gradients travel together.
ACCUMULATE_GRAD = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]
UNUSED = "appears to not have been used in the graph. Set allow_unused=True if this is the desired behavior."

_user_class = cache(is_user_class)


class Leaves:
    """The tensors whose `.grad` one backward pass adds to."""

    def __init__(self) -> None:
        self.numbered: dict[int, Tensor] = {}
        self.others: list[Tensor] = []  # Such as an input or a temperature. They are told apart by their order.
        self._held_back: dict[Tensor, tuple[Any, ...]] = {}
        self._seen: set[int] = set()

    def add(self, leaf: Tensor) -> None:
        if id(leaf) in self._seen:
            return
        self._seen.add(id(leaf))
        number = weights.number_of(leaf)
        if number is None:
            self.others.append(leaf)
        else:
            self.numbered[number] = leaf

        hooks = [leaf._backward_hooks or {}, leaf._post_accumulate_grad_hooks or {}]
        if any(hooks):  # They run afterwards, on the sum.
            self._held_back[leaf] = (leaf.grad, hooks, [dict(each) for each in hooks])
            leaf.grad = None
            for each in hooks:
                each.clear()
        elif leaf.grad is not None and ranks.rank:
            leaf.grad.detach().zero_()  # What it held must count once in the sum.

    def put_hooks_back(self) -> None:
        for _, hooks, contents in self._held_back.values():
            for each, content in zip(hooks, contents, strict=True):
                each.update(content)

    def sum_gradients(self) -> None:
        """A rank whose rows have not reached a weight has no gradient for it."""
        own = [number for number, leaf in self.numbered.items() if leaf.grad is not None]
        shapes = [None if leaf.grad is None else leaf.shape for leaf in self.others]
        sparse = [number for number in own if self.numbered[number].grad.is_sparse]  # type: ignore[union-attr]
        answers = meetings.meet("the end of a backward pass", (own, shapes, sparse))

        leaves = []
        sparse = {number for _, _, numbers in answers for number in numbers}  # type: ignore[assignment]
        for number in sorted({number for numbers, _, _ in answers for number in numbers}):
            leaf = weights.by_number[number]
            self.add(leaf)
            if number in sparse:
                leaf.grad = _sum_sparse(leaf.grad)
                continue
            if leaf.grad is None:
                leaf.grad = torch.zeros_like(leaf)
            leaves.append(leaf)
        if len({len(shapes) for _, shapes, _ in answers}) > 1:
            meetings.abort(f"{user_location()}: The ranks backpropagate to different tensors outside of modules.")
        # One whose shape differs was made inside a piece, as a first hidden state often is. Nothing reads its gradient.
        for leaf, *all_shapes in zip(self.others, *(shapes for _, shapes, _ in answers), strict=True):
            if len(set(all_shapes)) == 1 and leaf.grad is not None:
                leaves.append(leaf)
        _sum_in_place(leaves)
        self._run_hooks()

    def _run_hooks(self) -> None:
        for leaf, (earlier, (hooks, hooks_after), _) in self._held_back.items():
            gradient = leaf.grad
            if gradient is None:
                leaf.grad = earlier
                continue
            for hook in list(hooks.values()):
                changed = hook(gradient)
                gradient = gradient if changed is None else changed
            leaf.grad = gradient if earlier is None else earlier.add_(gradient)
            for hook in list(hooks_after.values()):
                hook(leaf)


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
            for leaf in _walk(roots)[0]:
                if isinstance(leaf, nn.Parameter):
                    self._leaves.add(leaf)
        if not self._has_shares(roots):
            return real(tensors, grad_tensors, *args, **kwargs)

        calls.meter.note_backward()
        with self._pass("a backward pass", roots) as found:
            leaves = Leaves()
            for leaf in found if kwargs.get("inputs") is None else tree_leaves(kwargs["inputs"]):
                leaves.add(leaf)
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
                totals.append(None if shape is None else _sum(tensor.new_zeros(shape) if share is None else share))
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
        changed = hook(*tree_map_only(Tensor, _sum, args))
        return tree_map_only(Tensor, _share, changed)

    def _has_shares(self, roots: Sequence[Any]) -> bool:
        if not calls.has_split or self.is_running or calls.is_running or not meetings.is_in_step():
            return False
        is_traced = torch._C._are_functorch_transforms_active() or is_called_through(
            ("torch._functorch", "torch._dynamo.convert_frame")
        )
        return not is_traced and all(isinstance(root, Tensor) and root.requires_grad for root in roots)

    @contextmanager
    def _pass(self, what: str, roots: Sequence[Tensor]) -> Iterator[list[Tensor]]:
        drift.meet(what, [root.shape for root in roots])
        drift.note("losses", roots)
        leaves, functions = _walk(roots)
        handles = []
        for node in functions:
            is_in_piece = bisect_right(calls.piece_bounds, node._sequence_nr()) % 2
            if not is_in_piece:
                handles.append(node.register_prehook(partial(tree_map_only, Tensor, _sum)))
                handles.append(node.register_hook(lambda results, _: tree_map_only(Tensor, _share, results)))
        self.is_running = meetings.is_in_backward = True
        try:
            yield leaves
        finally:
            self.is_running = meetings.is_in_backward = False
            for handle in handles:
                handle.remove()


def _walk(roots: Iterable[Tensor]) -> tuple[list[Tensor], list[Any]]:
    """Return the graph's leaves in the order of their first use, and the nodes of the user's own Functions."""
    first_uses: dict[Any, tuple[int, int]] = {}
    functions = []
    stack = [root.grad_fn for root in roots if root.grad_fn]
    seen = set(stack)
    while stack:
        node = stack.pop()
        if isinstance(node, BackwardCFunction) and _user_class(node._forward_cls):  # type: ignore[attr-defined]
            functions.append(node)
        for position, (child, _) in enumerate(node.next_functions):
            if type(child) is ACCUMULATE_GRAD:
                use = (node._sequence_nr(), position)
                first_uses[child] = min(use, first_uses.get(child, use))
            elif child is not None and child not in seen:
                seen.add(child)
                stack.append(child)
    leaves = [node.variable for node in sorted(first_uses, key=first_uses.__getitem__)]
    return [*leaves, *(root for root in roots if root.is_leaf)], functions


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


def _sum(share: Tensor) -> Tensor:
    if share.is_sparse:
        return _sum_sparse(share)
    return SumOverRanks.apply(share, partial(ranks.sum_over_ranks, "a gradient", None))


def _sum_sparse(share: Tensor | None) -> Tensor:
    """NCCL refuses sparse tensors."""
    with meetings.alone():
        own = None if share is None else pickle.dumps(share.coalesce())
    first, *others = [pickle.loads(each) for each in meetings.meet("a sparse gradient", own) if each]
    return sum(others, first)


def _sum_in_place(leaves: Sequence[Tensor]) -> None:
    buckets: dict[Any, list[list[Tensor]]] = defaultdict(lambda: [[]])
    sizes: dict[Any, int] = defaultdict(int)
    for leaf in leaves:
        gradient = leaf.grad
        assert gradient is not None
        if torch.is_grad_enabled() or gradient.is_sparse:
            leaf.grad = _sum(gradient)
            continue
        kind = (gradient.device, gradient.dtype)
        if sizes[kind] > BUCKET_BYTES:
            buckets[kind].append([])
            sizes[kind] = 0
        buckets[kind][-1].append(gradient)
        sizes[kind] += gradient.nbytes

    sending = []
    for bucket in [bucket for own_buckets in buckets.values() for bucket in own_buckets]:
        flat = torch._utils._flatten_dense_tensors(bucket)
        ranks.collectives.record("the all-reduce of the gradients")
        sending.append((bucket, flat, dist.all_reduce(flat, group=ranks.group(flat.device), async_op=True)))
        if len(sending) > 1:  # One bucket is copied while another travels.
            _finish(*sending.pop(0))
    for each in sending:
        _finish(*each)


def _finish(bucket: list[Tensor], flat: Tensor, work: Any) -> None:
    work.wait()
    torch._foreach_copy_(bucket, torch._utils._unflatten_dense_tensors(flat, bucket))


gradients = Gradients()
