"""--fold and --val-fraction for a recipe's own samples and groups."""

from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

from anyrank.custom.options import CustomOptions
from anyrank.custom.splitting import held_out_indices
from anyrank.trainers import UsageError

GROUPS = st.lists(st.integers(-3, 12), min_size=2, max_size=60)
SEEDS = st.integers(0, 2**32 - 1)


def split(groups, count=None, **options):
    return held_out_indices(count or len(groups), groups, CustomOptions(model="python:recipe", **options))


@given(GROUPS, st.integers(2, 6), SEEDS)
def test_folds_cover_every_sample_once_keep_groups_whole_and_ignore_the_seed(groups, count, seed):
    assume(len(set(groups)) >= count)
    folds = []
    for number in range(1, count + 1):
        train, val = split(groups, fold=f"{number}/{count}")
        assert sorted(train + val) == list(range(len(groups)))
        assert not {groups[index] for index in train} & {groups[index] for index in val}
        assert split(groups, fold=f"{number}/{count}", seed=seed, val_fraction=0.5) == (train, val)
        folds.append(val)
    assert sorted(index for fold in folds for index in fold) == list(range(len(groups)))

    # No group could move to the smallest fold and make the folds more even.
    sizes = Counter(groups)
    smallest = min(map(len, folds))
    assert smallest > 0
    for fold in folds:
        assert len(fold) - smallest <= min(sizes[groups[index]] for index in fold)


@given(st.integers(6, 200), st.integers(2, 6))
def test_without_groups_the_folds_differ_by_at_most_one_sample(samples, count):
    folds = [split(None, samples, fold=f"{number + 1}/{count}")[1] for number in range(count)]
    assert sorted(index for fold in folds for index in fold) == list(range(samples))
    assert max(map(len, folds)) - min(map(len, folds)) <= 1


@given(GROUPS, SEEDS, st.floats(0.01, 0.5))
def test_a_fraction_of_the_groups_is_held_out_whole(groups, seed, fraction):
    assume(len(set(groups)) >= 2)
    train, val = split(groups, val_fraction=fraction, seed=seed)
    held_out = {groups[index] for index in val}
    assert sorted(train + val) == list(range(len(groups)))
    assert not held_out & {groups[index] for index in train}
    assert len(held_out) == max(1, round(fraction * len(set(groups))))


def test_the_seed_chooses_the_fraction_and_a_fraction_of_zero_holds_nothing_out():
    groups = list(range(20))
    assert split(groups, val_fraction=0.3, seed=0) != split(groups, val_fraction=0.3, seed=1)
    assert split(groups) == (groups, [])


def test_the_splits_are_those_that_stored_runs_have():
    """These numbers also show that Python's hash seed, which differs in each process, plays no part."""
    patients = list("aabbbcdeeffg")
    assert split(None, 10, fold="2/5")[1] == [7, 8]
    assert split(patients, fold="2/3")[1] == [0, 1, 7, 8]
    assert split(patients, val_fraction=0.3, seed=1)[1] == [5, 11]


@pytest.mark.parametrize(
    "convert",
    [np.array, torch.tensor, tuple, lambda ids: list(torch.tensor(ids)), lambda ids: np.array(ids, float)],
    ids=["array", "tensor", "tuple", "list of tensors", "floats"],
)
def test_the_container_of_the_groups_does_not_matter(convert):
    ids = [index % 12 for index in range(30)]
    assert split(convert(ids), fold="1/3") == split(ids, fold="1/3")


def test_a_pandas_series_is_read_by_position():
    pandas = pytest.importorskip("pandas")
    names = list("aabbbcdeeffg")
    assert split(pandas.Series(names, index=range(12, 0, -1)), fold="1/3") == split(names, fold="1/3")


@pytest.mark.parametrize(
    ("groups", "options", "message"),
    [
        ([1, 2, 3], {"fold": "1/2"}, "has 3 entries, but `train` has 4 samples"),
        ([1, 1, 2, 2], {"fold": "1/3"}, r"2 training group\(s\) are too few for --fold 1/3"),
        (None, {"fold": "1/5"}, r"4 training sample\(s\) are too few"),
        ([1, 1, 1, 1], {"val_fraction": 0.2}, r"1 training group\(s\) are too few"),
        ([1, 2, float("nan"), 3], {"fold": "1/2"}, r"`groups\[2\]` is nan"),
        (np.zeros((4, 2), int), {"fold": "1/2"}, "must be an int or a string"),
        ("name", {"fold": "1/2"}, "is a str, but must be a list"),
    ],
)
def test_groups_that_cannot_be_split_are_refused(groups, options, message):
    with pytest.raises(UsageError, match=message):
        split(groups, 4, **options)
