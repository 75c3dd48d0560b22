"""The shards are the same on any number of ranks, and so is the order in which they are added."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from jobs import spawn

from anyrank.trainers import Options
from anyrank.trainers.batching.sampler import ShardSplitter, shards_of_ranks
from anyrank.trainers.distributed.context import DistributedContext
from anyrank.trainers.steps.shards import tree_sum
from anyrank.trainers.steps.shards.tree_sum import Tree, TreeSum

shards_and_ranks = st.integers(1, 40).flatmap(lambda shards: st.tuples(st.just(shards), st.integers(1, shards)))


def bracket(left, right):
    return f"({left} + {right})"


def formula(shards, world_size):
    """Return the sum as text, and the most subtrees that a rank has held."""
    whole = Tree(bracket)
    most = 0
    for own_shards in shards_of_ranks(shards, world_size):
        own = Tree(bracket)
        for shard in own_shards:
            own.append(range(shard, shard + 1), str(shard))
            most = max(most, len(own.subtrees))
        for subtree in own.subtrees:
            whole.append(*subtree)
    return whole.total(), most


def test_the_tree_is_the_one_that_stored_runs_depend_on():
    assert formula(7, 2)[0] == "(((0 + 1) + (2 + 3)) + ((4 + 5) + 6))"


@given(shards_and_ranks)
def test_the_order_is_the_same_on_any_number_of_ranks_and_takes_few_copies(counts):
    shards, world_size = counts
    text, most = formula(shards, world_size)
    assert text == formula(shards, 1)[0]
    assert most <= math.log2(shards) + 1


@given(shards_and_ranks, st.integers(1, 90), st.integers(1, 90))
def test_the_shards_hold_each_sample_once_on_any_number_of_ranks(counts, usual_size, size):
    shards, world_size = counts

    def split(world_size):
        specs = list(ShardSplitter(usual_size, shards, world_size).split(np.arange(size), np.arange(size) + 100))
        assert [spec.sync_gradients for spec in specs] == [False] * (len(specs) - world_size) + [True] * world_size
        for rank, own in enumerate(shards_of_ranks(shards, world_size)):
            filled = [spec.shard for spec in specs[rank::world_size] if not spec.is_padding]
            assert filled == list(own)[: len(filled)]
        return sorted((spec.shard, spec.indices, spec.seed) for spec in specs if not spec.is_padding)

    assert split(world_size) == split(1)
    assert [index for _, indices, _ in split(1) for index in indices] == list(range(size))
    assert len({seed for _, _, seed in split(1)}) == len(split(1))


def tensors_of(shard, step):
    generator = torch.Generator().manual_seed(100 * step + shard)
    tensors = {"wide": torch.randn(7, 11, generator=generator).T * 10.0 ** (shard % 5), "count": torch.tensor(shard)}
    tensors["half"] = torch.randn(5, generator=generator).bfloat16()
    tensors["complex"] = torch.randn(3, generator=generator, dtype=torch.complex64)
    if shard == step:
        tensors["only here"] = torch.tensor([-0.0, 1.0] * (1 + step))
    return tensors


def save_sums(folder, shards):
    tree_sum.BUCKET_ELEMENTS = 50
    distributed = DistributedContext(Options(model="none"))
    summer = TreeSum(shards, distributed)
    results = []
    for step, filled in enumerate((7, 7, 2, 7)):
        for shard in summer.own_shards:
            if shard < filled:
                summer.add(tensors_of(shard, step))
        results.append(summer.total())
    torch.save(results, folder / f"{distributed.rank}-of-{distributed.world_size}.pt")


@pytest.mark.parametrize(("shards", "world_size"), [(7, 3), (4, 2)])
def test_real_ranks_get_the_bits_of_one_process(shards, world_size, tmp_path):
    for job in [spawn(save_sums, tmp_path, shards, processes=processes) for processes in (1, world_size)]:
        job.wait()

    def bits(file):
        steps = torch.load(tmp_path / file)
        return [{name: value.flatten().view(torch.uint8).tolist() for name, value in sums.items()} for sums in steps]

    for rank in range(world_size):
        assert bits(f"{rank}-of-{world_size}.pt") == bits("0-of-1.pt")
    assert ["only here" in sums for sums in bits("0-of-1.pt")] == [True, True, False, True]
    total = torch.load(tmp_path / "0-of-1.pt")[0]["wide"]
    one_by_one = sum(tensors_of(shard, 0)["wide"] for shard in range(shards))
    assert torch.allclose(total, one_by_one, atol=0.01)
    assert not torch.equal(total, one_by_one)  # So another order would have shown.
