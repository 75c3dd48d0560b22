"""A large dataset is ordered piece by piece, and gets the order that sorting it whole would give."""

import tracemalloc
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import anyrank
from anyrank.custom.datasets import with_plain_datasets
from anyrank.trainers import Options
from anyrank.trainers.batching import order
from anyrank.trainers.batching.rng import fold_in
from anyrank.trainers.batching.sampler import GlobalBatchSampler


@given(
    samples=st.integers(1, 200),
    start=st.integers(0, 199),
    key=st.integers(-(2**63), 2**63 - 1),
    at_once=st.integers(2, 50),
)
def test_the_pieces_join_to_the_whole_order(samples, start, key, at_once):
    start %= samples
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(order, "MAX_SORTED_AT_ONCE", at_once)
        patch.setattr(order, "HASHED_AT_ONCE", 37)
        pieces = list(order.shuffled(samples, key, start))
    assert np.concatenate(pieces).tolist() == fold_in(key, torch.arange(samples)).argsort()[start:].tolist()


@given(samples=st.integers(1, 90), size=st.integers(1, 40), start=st.integers(0, 5), training=st.booleans())
def test_batches_may_span_several_pieces(samples, size, start, training):
    sampler = GlobalBatchSampler(samples, size, seed=3, training=training)
    sampler.seek(1, start)
    expected = [spec._replace(whole=None) for spec in sampler]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(order, "MAX_SORTED_AT_ONCE", 4)
        patch.setattr(order, "HASHED_AT_ONCE", 7)
        assert [spec._replace(whole=None) for spec in sampler] == expected


def test_the_first_batches_of_many_samples_need_less_memory_than_their_indices(monkeypatch):
    monkeypatch.setattr(order, "MAX_SORTED_AT_ONCE", 2**15)
    samples = 2_000_000
    tracemalloc.start()
    try:
        sampler = GlobalBatchSampler(samples, 2, seed=0, training=True)
        assert (len(sampler), len(list(islice(sampler, 3)))) == (samples // 2, 3)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 8 * samples / 4


@pytest.mark.parametrize("samples", [10, 1001])
def test_the_validation_split_is_that_of_random_split(samples):
    recipe = anyrank.Recipe(model=nn.Linear(1, 1), train=range(samples), loss=lambda model, batch: 0)
    split = with_plain_datasets(recipe, Options(model="any", val_fraction=0.2, seed=4))
    sizes = [len(split.train), len(split.val)]
    expected = torch.utils.data.random_split(range(samples), sizes, torch.Generator().manual_seed(4))
    assert [list(split.train.indices), list(split.val.indices)] == [part.indices for part in expected]
    assert (type(split.val.indices[0]), sizes[1]) == (int, round(0.2 * samples))
