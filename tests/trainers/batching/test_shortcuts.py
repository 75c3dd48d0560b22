"""A shortcut gives the batches of the plain way, bit for bit, and is taken wherever it can be."""

import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset, default_collate

from anyrank.custom.datasets import as_dataset, own_collate
from anyrank.trainers.batching.batch import MicroBatchDataset
from anyrank.trainers.batching.rng import seed_all_rngs
from anyrank.trainers.batching.sampler import GlobalBatchSampler
from anyrank.trainers.batching.samples import collate_samples

SIZE = 200
RARE = 150  # Only this sample is special, and it comes long after the shortcuts were tested.


class Table(Dataset):
    def __init__(self):
        self.array = np.asfortranarray(np.random.default_rng(0).normal(size=(SIZE, 5)))
        self.x = torch.tensor(self.array).float().contiguous()
        self.y = torch.arange(SIZE)
        self.special = np.array([RARE])
        self.transform = None

    def __len__(self):
        return SIZE


def table(getitem, **methods):
    return type("Rows", (Table,), {"__getitem__": getitem, **methods})()


def as_in_the_tutorial(self, index):
    if torch.is_tensor(index):
        index = index.tolist()
    sample = {"x": torch.tensor(self.array[index, :-1], dtype=torch.float32) / 3, "y": self.y[index]}
    if self.transform:
        sample = self.transform(sample)
    return sample


def rarely(draw):
    return table(lambda self, index: self.x[index] + (draw() if index == RARE else 0))


def with_own_seed(self, index):
    return self.x[index] + np.random.default_rng(torch.initial_seed()).random()


def drawing_and_restoring(self, index):
    with torch.random.fork_rng():
        return self.x[index] + torch.rand(1)


def hugging_face(form):
    datasets = pytest.importorskip("datasets")
    return form(datasets.Dataset.from_dict({"x": Table().array, "y": range(SIZE)}))


def centered(rows):
    return {"x": torch.tensor(rows["x"]) - torch.tensor(rows["x"]).mean(0)}


def plain_row(self, index):
    return self.x[int(index)]


# Each dataset, and the way that loads it in the end.
CASES = {
    "two tensors": (lambda: table(lambda self, index: (self.x[index], self.y[index])), "_as_table"),
    "an array": (lambda: table(lambda self, index: self.array[index]), "_as_table"),
    "the tutorial's table": (lambda: table(as_in_the_tutorial), "_as_table"),
    "a subset": (lambda: Subset(TensorDataset(Table().x), range(SIZE - 1, 0, -1)), "_as_table"),
    "part of a row": (lambda: table(lambda self, index: self.x[index][:-1]), "_one_by_one"),
    "a window": (lambda: Subset(table(lambda self, index: self.x[index : index + 3]), range(190)), "_one_by_one"),
    "a row's own mean": (lambda: table(lambda self, index: self.x[index] - self.x[index].mean()), "_one_by_one"),
    "a special row": (lambda: table(lambda self, index: self.x[index] * (index in self.special)), "_one_by_one"),
    "noise": (lambda: table(lambda self, index: self.array[index] + np.random.normal()), "_one_by_one"),
    "a rare draw of torch": (lambda: rarely(lambda: torch.rand(1)), "_one_by_one"),
    "a rare draw of NumPy": (lambda: rarely(lambda: np.random.normal()), "_one_by_one"),
    "a rare draw of Python": (lambda: rarely(lambda: random.gauss(0, 1)), "_one_by_one"),
    "a generator from torch's seed": (lambda: table(with_own_seed), None),
    "a draw that leaves no trace": (lambda: table(drawing_and_restoring), None),
    "getitems": (lambda: table(plain_row, __getitems__=lambda self, rows: list(self.x[rows])), "_by_getitems"),
    "getitems with a rare draw": (
        lambda: table(
            lambda self, index: self.__getitems__([index])[0],
            __getitems__=lambda self, rows: list(self.x[rows] + (random.random() if RARE in rows else 0)),
        ),
        "_one_by_one",
    ),
    "getitems that mixes only later": (
        lambda: table(
            plain_row, __getitems__=lambda self, rows: list(self.x[rows] * (len(rows) if rows[0] > 31 else 1))
        ),
        "_one_by_one",
    ),
    "Hugging Face, as tensors": (lambda: hugging_face(lambda rows: rows.with_format("torch")), "_as_table"),
    "Hugging Face, as lists": (lambda: hugging_face(lambda rows: rows), "_by_getitems"),
    "Hugging Face, mixing a batch": (lambda: hugging_face(lambda rows: rows.with_transform(centered)), "_one_by_one"),
}


def specs_of(dataset, batch_size):
    return list(GlobalBatchSampler(len(dataset), batch_size, seed=0, training=False))


def loaded_plainly(dataset, spec, collate):
    samples = []
    for index, key in zip(spec.indices, spec.keys, strict=True):
        seed_all_rngs(key)
        samples.append(dataset[index])
    return collate(samples)


def drawing_collate(samples):
    return default_collate(samples), torch.rand(2), np.random.normal(), random.random()


@pytest.mark.parametrize("batch_size", [1, 5, 32])
@pytest.mark.parametrize("collate", [None, drawing_collate])
@pytest.mark.parametrize("case", CASES)
def test_a_shortcut_gives_the_batches_of_the_plain_way(case, collate, batch_size, monkeypatch):
    monkeypatch.setattr("anyrank.trainers.batching.shortcuts.SLOW_SAMPLE_SECONDS", 60)
    make, way = CASES[case]
    dataset = make()
    batches = MicroBatchDataset(dataset, torch.float32, collate)
    batches.look_for_shortcuts()
    for spec in specs_of(dataset, batch_size):
        expected = loaded_plainly(dataset, spec, collate or default_collate)
        batch = batches.__getitems__(spec).data
        assert type(batch) is type(expected)
        torch.testing.assert_close(batch, expected, rtol=0, atol=0, check_stride=True)
    if not collate and batch_size > 1:
        assert [each.__name__ for each in batches.shortcuts.ways[:1]] == ([way] if way else [])


def test_a_dataset_with_side_effects_never_gets_an_array_for_its_index():
    seen = []

    def getitem(self, index):
        seen.append(type(index))
        return self.x[index]

    batches = MicroBatchDataset(table(getitem), torch.float32)
    batches.look_for_shortcuts()
    for spec in specs_of(batches.dataset, 20):
        batches.__getitems__(spec)
    assert set(seen) == {int}
    assert len(seen) <= SIZE + 16


@pytest.mark.parametrize(
    ("getitem", "first_size"),
    [(lambda self, index: self.x[index][:16], 16), (lambda self, index: self.x[index, :1] * self.y[index], 1)],
)
def test_a_lookup_that_fits_only_the_tested_size_is_not_used_for_another(getitem, first_size):
    batches = MicroBatchDataset(table(getitem), torch.float32)
    batches.look_for_shortcuts()
    for spec in specs_of(batches.dataset, first_size) + specs_of(batches.dataset, 40):
        assert torch.equal(batches.__getitems__(spec).data, loaded_plainly(batches.dataset, spec, default_collate))


def test_a_sample_that_fails_on_a_shortcut_is_named():
    batches = MicroBatchDataset(table(lambda self, index: 1 / (index - RARE)), torch.float32)
    batches.look_for_shortcuts()
    with pytest.raises(ZeroDivisionError, match=f"loading sample {RARE}"):
        list(map(batches.__getitems__, specs_of(batches.dataset, 20)))


@pytest.mark.parametrize("has_getitem", [False, True])
@pytest.mark.parametrize("returns_batches", [False, True])
def test_a_dataloader_over_getitems_gives_its_own_batches(returns_batches, has_getitem):
    calls = []

    class Rows(Table):
        def __getitems__(self, rows):
            calls.append(len(rows))
            if returns_batches:
                return {"x": self.array[rows], "y": self.y[rows], "numbers": list(rows), "more": tuple(rows)}
            return list(self.x[rows])

    if has_getitem:
        Rows.__getitem__ = plain_row
    loader = DataLoader(Rows(), 20, collate_fn=(lambda batch: batch) if returns_batches else None)
    expected = list(loader)
    batches = MicroBatchDataset(as_dataset("train", loader, torch.float32), torch.float32, own_collate(loader))
    batches.look_for_shortcuts()
    loaded = [batches.__getitems__(spec).data for spec in specs_of(loader.dataset, 20)]
    torch.testing.assert_close(loaded, expected, rtol=0, atol=0)
    assert calls.count(20) == len(expected) + 9  # Only the first batch is loaded one sample at a time.


@given(
    st.lists(st.sampled_from(["f4", "f8", "i8", "u1", "?"]), min_size=1, max_size=3),
    st.lists(st.integers(0, 3), max_size=3),
)
def test_arrays_are_collated_as_torch_does(dtypes, shape):
    samples = [(np.full(shape, number).astype(dtype).T, "a") for number, dtype in enumerate(dtypes)]
    (batch, names), (expected, expected_names) = collate_samples(samples), default_collate(samples)
    torch.testing.assert_close(batch, expected, rtol=0, atol=0)
    assert names == expected_names
