"""Adding up the shards' tensors in one fixed order, whichever rank holds which shard.

Floating-point addition is not associative, and an all-reduce adds in an order that depends on the number of ranks.
Here the order is a binary tree over the shards. For six shards on two ranks:

    rank 0 holds   (0 + 1)   2
    rank 1 holds                 3    (4 + 5)
    the sum is     ((0 + 1) + (2 + 3)) + (4 + 5)

A rank adds two subtrees as soon as it has both, so it holds about log2(K) of them at most. The ranks then finish the
tree the way that a ring all-reduce works: each adds up one slice of the elements, and an all-gather joins the slices.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Generic, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from ...batching.sampler import shards_of_ranks
from ...distributed.context import DistributedContext
from ...distributed.gate import note_of, note_of_all_to_all
from ...distributed.named_tensors import Layout, Specs, specs_of
from ...invariance.terms import Sums

BUCKET_ELEMENTS = 2**22  # Tensors travel in buckets of about this size, so that sending them takes little memory.
FLAGS = "flags of the names"  # These travel among the tensors, which saves a collective of their own.

Value = TypeVar("Value")


class Subtree(NamedTuple, Generic[Value]):
    shards: range
    value: Value


class Tree(Generic[Value]):
    """Takes the values of consecutive ranges of shards, and keeps the sums of the largest complete subtrees."""

    def __init__(self, add: Callable[[Value, Value], Value]) -> None:
        self.add = add
        self.subtrees: list[Subtree[Value]] = []

    def append(self, shards: range, value: Value) -> None:
        while self.subtrees and _are_siblings(self.subtrees[-1].shards, shards):
            left = self.subtrees.pop()
            shards = range(left.shards.start, shards.stop)
            value = self.add(left.value, value)
        self.subtrees.append(Subtree(shards, value))

    def total(self) -> Value:
        """More than one subtree is left if the number of shards is no power of two."""
        value = self.subtrees.pop().value
        while self.subtrees:
            value = self.add(self.subtrees.pop().value, value)
        return value


def _are_siblings(left: range, right: range) -> bool:
    return len(left) == len(right) and left.start % (2 * len(left)) == 0


def subtrees_of(shards: range) -> list[range]:
    """Return the subtrees that a rank is left with after it has run `shards`."""
    tree: Tree[int] = Tree(int.__add__)
    for shard in shards:
        tree.append(range(shard, shard + 1), 0)
    return [subtree.shards for subtree in tree.subtrees]


class TreeSum:
    """Sums named tensors over the shards of a global batch. A name that a shard lacks counts as zero there."""

    def __init__(self, num_shards: int, distributed: DistributedContext) -> None:
        self.distributed = distributed
        shards_by_rank = shards_of_ranks(num_shards, distributed.world_size)
        self.own_shards = shards_by_rank[distributed.rank]
        self.subtrees_by_rank = [subtrees_of(shards) for shards in shards_by_rank]
        self._known: Specs = {}  # The names that any rank has had so far.
        self.clear()

    def clear(self) -> None:
        self._tree: Tree[Sums] = Tree(_add_by_name)
        self._next_shard = self.own_shards.start

    def add(self, tensors: Sums) -> None:
        """Add this rank's next shard. The dict and its tensors then belong to this object, which changes them."""
        self._tree.append(range(self._next_shard, self._next_shard + 1), tensors)
        self._next_shard += 1

    def total(self) -> Sums:
        """Return the sums on every rank, and start afresh. All ranks must call this together."""
        while self._next_shard < self.own_shards.stop:
            self.add({})  # A short batch leaves its last shards empty.
        self._next_shard = self.own_shards.start
        if self.distributed.world_size == 1:
            return {name: _without_negative_zeros(value) for name, value in self._tree.total().items()}

        self.distributed.collectives.record("the sum over the shards")
        own_subtrees = [subtree.value for subtree in self._tree.subtrees]
        self._tree.subtrees = []
        own: Specs = {}
        for tensors in own_subtrees:
            own |= specs_of(tensors)

        # The ranks expect the names of the steps before. If any rank has a new one, they all try again.
        has_new_name = any(self._known.get(name) != spec for name, spec in own.items())
        totals, any_has_new_name = self._sum_known_names(own_subtrees, has_new_name)
        if any_has_new_name:
            layout = Layout()
            layout.extend(self.distributed.all_gather_object(own))
            self._known |= layout.specs
            totals, _ = self._sum_known_names(own_subtrees, has_new_name=False)
        return totals

    def _sum_known_names(self, own_subtrees: list[Sums], has_new_name: bool) -> tuple[Sums, bool]:
        """Return the sums of the names that any rank has, and whether any rank has a new name."""
        has_names = [any(name in tensors for tensors in own_subtrees) for name in self._known]
        flags = torch.tensor([has_new_name, *has_names], dtype=torch.float32)
        sent = [{} if has_new_name else dict(tensors) for tensors in own_subtrees]
        sent[0][FLAGS] = flags

        totals: Sums = {}
        for bucket in _buckets(self._known | specs_of({FLAGS: flags})):
            flat = self._sum_over_ranks(self._flatten(sent, bucket))
            start = 0
            for name, (shape, _) in bucket.items():
                totals[name] = flat[start : start + shape.numel()].view(shape)
                start += shape.numel()

        ranks_with_new_names, *ranks_with_name = totals[FLAGS].tolist()
        self.distributed.gate.require_real_result()
        present = [name for name, count in zip(self._known, ranks_with_name, strict=True) if count]
        return {name: totals[name] for name in present}, ranks_with_new_names > 0

    def _flatten(self, own_subtrees: list[Sums], bucket: Specs) -> Tensor:
        """Copy a bucket's tensors into one, with a row for each subtree. Zeros pad it to a slice for each rank."""
        sizes = [shape.numel() for shape, _ in bucket.values()]
        padding = -sum(sizes) % self.distributed.world_size
        _, dtype = next(iter(bucket.values()))
        rows = torch.empty(len(own_subtrees), sum(sizes) + padding, dtype=dtype, device=self.distributed.device)
        for row, tensors in zip(rows, own_subtrees, strict=True):
            *places, padded_end = row.split([*sizes, padding])
            padded_end.zero_()
            for (name, (shape, _)), place in zip(bucket.items(), places, strict=True):
                if name in tensors:
                    place.view(shape).copy_(tensors[name])
                else:
                    place.zero_()
        return rows

    def _sum_over_ranks(self, rows: Tensor) -> Tensor:
        """These two collectives only move bytes. All additions happen here, in the order of the tree."""
        world_size = self.distributed.world_size
        all_subtrees = [shards for subtrees in self.subtrees_by_rank for shards in subtrees]
        if len(all_subtrees) == 2:
            return self._swap_and_add(rows)

        # Rank r receives slice r of every subtree.
        sent = rows.view(len(rows), world_size, -1).transpose(0, 1).flatten(0, 1).contiguous()
        received = sent.new_empty(len(all_subtrees), sent.shape[1])
        byte_counts = [[len(subtrees) * sent[0].nbytes] * world_size for subtrees in self.subtrees_by_rank]
        self.distributed.gate.enter(note_of_all_to_all(self.distributed.group, byte_counts))
        dist.all_to_all_single(
            received.view(torch.uint8),
            sent.view(torch.uint8),
            output_split_sizes=[len(subtrees) for subtrees in self.subtrees_by_rank],
            input_split_sizes=[len(rows)] * world_size,
            group=self.distributed.group,
        )

        tree: Tree[Tensor] = Tree(Tensor.add_)
        for shards, own_slice in zip(all_subtrees, received, strict=True):
            tree.append(shards, own_slice)
        own_sum = _without_negative_zeros(tree.total())

        slices = own_sum.new_empty(world_size, len(own_sum))
        self.distributed.gate.enter(note_of("all_gather", self.distributed.group, own_sum.view(torch.uint8)))
        dist.all_gather(list(slices.view(torch.uint8)), own_sum.view(torch.uint8), group=self.distributed.group)
        return slices.flatten()

    def _swap_and_add(self, own_row: Tensor) -> Tensor:
        """Two ranks with one subtree each need only one collective for the same traffic, since a + b equals b + a."""
        rows_for_ranks = [0, 1] if self.distributed.rank == 0 else [1, 0]
        other_row = torch.empty_like(own_row)
        byte_counts = [[0, own_row.nbytes], [own_row.nbytes, 0]]
        self.distributed.gate.enter(note_of_all_to_all(self.distributed.group, byte_counts))
        dist.all_to_all_single(
            other_row.view(torch.uint8),
            own_row.view(torch.uint8),
            rows_for_ranks,
            rows_for_ranks,
            self.distributed.group,
        )
        return _without_negative_zeros(own_row.add_(other_row)).flatten()


def _add_by_name(left: Sums, right: Sums) -> Sums:
    """Each tensor is let go as soon as it has been added. Adding in place could change one that shares its memory."""
    for name in list(right):
        value = right.pop(name)
        left[name] = left[name] + value if name in left else value
    return left


def _without_negative_zeros(tensor: Tensor) -> Tensor:
    """Between ranks, zeros stand in for a missing tensor. That changes nothing but -0.0, so every sum gets a zero."""
    return tensor.add_(tensor.new_zeros(()))


def _buckets(specs: Specs) -> Iterator[Specs]:
    """Yield groups of tensors that have one dtype."""
    open_buckets: dict[torch.dtype, Specs] = defaultdict(dict)
    elements: dict[torch.dtype, int] = defaultdict(int)
    for name, (shape, dtype) in specs.items():
        open_buckets[dtype][name] = (shape, dtype)
        elements[dtype] += shape.numel()
        if elements[dtype] >= BUCKET_ELEMENTS:
            elements[dtype] = 0
            yield open_buckets.pop(dtype)
    yield from open_buckets.values()
