"""The gradients of weights and other leaves: finding them in autograd's graph, and summing them over the ranks."""

import pickle
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from anyrank.trainers.distributed.joining import SumOverRanks
from anyrank.trainers.locations import is_user_class, user_location

from .meetings import meetings
from .numbering import weights
from .ranks import MAX_BYTES_IN_A_MEETING, ranks

BUCKET_BYTES = 2**24  # Smaller gradients travel together.
ACCUMULATE_GRAD = torch._C._functions.AccumulateGrad

_user_class = cache(is_user_class)


class Graph(NamedTuple):
    leaves: list[Tensor]  # In the order of their first use.
    cast_to_fp16: set[Tensor]  # One GPU would compute the gradients of these leaves in fp16, where they can overflow.
    functions: list[Any]  # The nodes of the user's own Functions.


class Leaves:
    """The tensors whose `.grad` one backward pass adds to."""

    def __init__(self) -> None:
        self.numbered: dict[int, Tensor] = {}
        self.others: list[Tensor] = []  # Such as an input or a temperature. They are told apart by their order.
        self._held_back: dict[Tensor, tuple[Any, ...]] = {}
        self._in_fp16: set[Tensor] = set()
        self._seen: set[int] = set()

    def add(self, leaf: Tensor, *, is_cast_to_fp16: bool = False) -> None:
        if id(leaf) in self._seen:
            return
        self._seen.add(id(leaf))
        number = weights.number_of(leaf)
        if number is None:
            self.others.append(leaf)
        else:
            self.numbered[number] = leaf

        hooks = [leaf._backward_hooks or {}, leaf._post_accumulate_grad_hooks or {}]
        if is_cast_to_fp16:
            self._in_fp16.add(leaf)
        if any(hooks) or is_cast_to_fp16:  # They run afterwards, on the sum.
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
        in_fp16 = [number for number in own if self.numbered[number] in self._in_fp16]
        answers = meetings.meet("the end of a backward pass", (shapes, own, sparse, in_fp16))
        all_shapes, *lists = zip(*answers, strict=True)
        numbers, any_sparse, any_in_fp16 = (set().union(*each) for each in lists)

        leaves = []
        for number in sorted(numbers):
            leaf = weights.by_number[number]
            self.add(leaf, is_cast_to_fp16=number in any_in_fp16)
            if number in any_sparse:
                leaf.grad = _sum_sparse(leaf.grad)
                continue
            if leaf.grad is None:
                leaf.grad = torch.zeros_like(leaf)
            leaves.append(leaf)
        if len(set(map(len, all_shapes))) > 1:
            meetings.abort(f"{user_location()}: The ranks backpropagate to different tensors outside of modules.")
        # One whose shape differs was made inside a piece, as a first hidden state often is. Nothing reads its gradient.
        for leaf, *its_shapes in zip(self.others, *all_shapes, strict=True):
            if len(set(its_shapes)) == 1 and leaf.grad is not None:
                leaves.append(leaf)
        _sum_in_place(leaves)
        self.put_hooks_back()
        self._run_hooks()

    def _run_hooks(self) -> None:
        for leaf, (earlier, (hooks, hooks_after), _) in self._held_back.items():
            gradient = leaf.grad
            if gradient is None:
                leaf.grad = earlier
                continue
            if leaf in self._in_fp16 and not gradient.is_sparse:  # GradScaler must skip the steps that one GPU skips.
                gradient = gradient.half().to(gradient.dtype)
            for hook in list(hooks.values()):
                changed = hook(gradient)
                gradient = gradient if changed is None else changed
            leaf.grad = gradient if earlier is None else earlier.add_(gradient)
            for hook in list(hooks_after.values()):
                hook(leaf)


def walk(roots: Iterable[Tensor]) -> Graph:
    cast_to_fp16: set[Tensor] = set()
    first_uses: dict[Any, tuple[int, int]] = {}
    functions: list[Any] = []
    stack = [root.grad_fn for root in roots if root.grad_fn]
    seen = set(stack)
    while stack:
        node = stack.pop()
        if isinstance(node, BackwardCFunction) and _user_class(node._forward_cls):
            functions.append(node)
        for position, (child, _) in enumerate(node.next_functions):
            if type(child) is ACCUMULATE_GRAD:
                use = (node._sequence_nr(), position)
                first_uses[child] = min(use, first_uses.get(child, use))
                if node.name() == "ToCopyBackward0" and node._input_metadata[0].dtype == torch.float16:
                    cast_to_fp16.add(child.variable)
            elif child is not None and child not in seen:
                seen.add(child)
                stack.append(child)
    leaves = [node.variable for node in sorted(first_uses, key=first_uses.__getitem__)]
    return Graph([*leaves, *(root for root in roots if root.is_leaf)], cast_to_fp16, functions)


def sum_over_ranks(share: Tensor) -> Tensor:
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
            leaf.grad = sum_over_ranks(gradient)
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
        if flat.is_cpu and flat.nbytes <= MAX_BYTES_IN_A_MEETING:
            _copy_back(bucket, ranks.sum_over_ranks("the gradients", None, flat))
            continue
        ranks.collectives.record("the all-reduce of the gradients")
        sending.append((bucket, flat, dist.all_reduce(flat, group=ranks.group(flat.device), async_op=True)))
        if len(sending) > 1:  # One bucket is copied while another travels.
            _finish(*sending.pop(0))
    for each in sending:
        _finish(*each)


def _finish(bucket: list[Tensor], flat: Tensor, work: Any) -> None:
    work.wait()
    _copy_back(bucket, flat)


def _copy_back(bucket: list[Tensor], flat: Tensor) -> None:
    torch._foreach_copy_(bucket, torch._utils._unflatten_dense_tensors(flat, bucket))
