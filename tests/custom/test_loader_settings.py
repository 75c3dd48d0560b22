"""What a recipe's DataLoaders and datasets say is followed: their collates, order, workers and state."""

import os
from collections import deque

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, TensorDataset, default_collate

import anyrank
from anyrank.trainers.batching.stream import Stream


@pytest.fixture
def train(tmp_path):
    """Trains on batches whose first entry is logged as "value"."""

    def run(recipe_fields, **options):
        def recipe():
            def loss(model, batch):
                return {"loss": model(torch.ones(len(batch[0]), 1)).square(), "value": batch[0].double()}

            return anyrank.Recipe(**{"model": nn.Linear(1, 1), "loss": loss} | recipe_fields())

        defaults = {"out": tmp_path / "run", "log_every": 1, "log_with": ["none"]}
        return anyrank.train(recipe, **defaults | ({} if options.get("resume") else {"epochs": 1}) | options)

    return run


def values(run):
    return [row["train/value"] for row in run.history]


def numbers(count=8):
    return TensorDataset(torch.arange(float(count)))


def adding(amount):
    return lambda samples: [default_collate(samples)[0] + amount]


def test_each_split_keeps_the_collate_of_its_own_loader(train):
    loaders = {"train": adding(100), "val": None, "test": adding(10)}
    run = train(lambda: {name: DataLoader(numbers(), 8, collate_fn=collate) for name, collate in loaders.items()})
    assert (values(run), run.summary["val"]["value"], run.summary["test"]["value"]) == ([103.5], 3.5, 13.5)


def test_a_split_without_a_loader_borrows_the_collate(train):
    run = train(lambda: {"train": DataLoader(numbers(), 8, collate_fn=adding(100)), "val": numbers()})
    assert run.summary["val"]["value"] == 103.5


@pytest.mark.parametrize("processes", [1, 2])
def test_a_loader_that_does_not_shuffle_keeps_its_order(processes, train):
    def fields():
        dataset = numbers()
        sampler = DistributedSampler(dataset, shuffle=False) if processes > 1 else None
        return {"train": DataLoader(dataset, batch_size=2, sampler=sampler)}

    run = train(fields, epochs=2, processes=processes)
    assert (run.summary["processes"], values(run)) == (processes, [0.5, 2.5, 4.5, 6.5] * 2)


def test_the_order_survives_a_validation_split_and_shuffling_still_shuffles(train, tmp_path):
    in_order = values(train(lambda: {"train": DataLoader(numbers(20), 1)}, val_fraction=0.25))
    shuffled = values(train(lambda: {"train": DataLoader(numbers(20), 1, True)}, val_fraction=0.25, out=tmp_path / "b"))
    assert in_order == sorted(shuffled) != shuffled


def test_drop_last_holds_with_another_batch_size(train):
    assert values(train(lambda: {"train": DataLoader(numbers(), 2, drop_last=True)}, batch_size=3)) == [1, 4]


class KnowsItsWorker(Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return [int(os.environ.get("WORKER_OF_TEST", -1))]


def note_worker(number):
    os.environ["WORKER_OF_TEST"] = str(number)


def test_a_loaders_workers_are_the_default(train, capsys):
    run = train(lambda: {"train": DataLoader(KnowsItsWorker(), 2, num_workers=2, worker_init_fn=note_worker)})
    assert (values(run), run.options["workers"]) == ([0, 1], 2)
    assert "2 sample(s) at a time, 2 loader worker(s)" in capsys.readouterr().out


def test_the_banner_says_that_a_rank_is_idle(train, capfd):
    assert train(lambda: {"train": numbers(2)}, batch_size=1, processes=2).summary["processes"] == 2
    assert "1 of 2 ranks get none and are idle" in capfd.readouterr().out


def test_the_banner_counts_no_more_samples_than_there_are(train, capsys):
    train(lambda: {"train": numbers(3)}, batch_size=10**6)
    assert "3 sample(s) at a time" in capsys.readouterr().out


class Transformed(Dataset):
    def __init__(self, transform):
        self.transform = transform

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return [self.transform(torch.tensor(1.0))]


def noisy():
    return Transformed(lambda value: value + 1 + torch.rand(()))


def test_validating_on_augmented_samples_is_said(train):
    run = train(lambda: {"train": noisy()}, val_fraction=0.25)
    assert "scores are those of augmented samples" in run.summary["warnings"][0]


@pytest.mark.parametrize("offer", ["unaugmented", "test"])
@pytest.mark.parametrize("split", [{"val_fraction": 0.25}, {"fold": "1/2"}])
def test_split_off_samples_lose_their_random_transform(offer, split, train):
    run = train(lambda: {"train": noisy(), offer: Transformed(torch.clone)}, **split)
    assert run.summary["val"]["value"] == 1
    assert values(run)[0] > 2


class Curriculum(Dataset):
    level = 0

    def __init__(self):
        self.size = 4
        self.settings = {"bonus": 0}
        self.cache = {}

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.cache[index] = object()  # A checkpoint could not hold this, and need not.
        return [self.level + self.settings["bonus"]]


class RaiseLevel:
    def __init__(self, dataset):
        self.dataset = dataset

    def on_validation_end(self):
        self.dataset.level += 1
        self.dataset.size += 2


class RaiseBonus:
    def __init__(self, settings):
        self.settings = settings

    def on_step_end(self):
        self.settings["bonus"] += 1


@pytest.mark.parametrize("options", [{}, {"workers": 1}, {"processes": 2}])
@pytest.mark.parametrize("each_step", [False, True])
def test_a_curriculum_reaches_the_samples_and_survives_a_resume(options, each_step, train):
    def fields():
        dataset = Curriculum()
        callback = RaiseBonus(dataset.settings) if each_step else RaiseLevel(dataset)
        return {"train": dataset, "val": numbers(), "callbacks": [callback]}

    train(fields, epochs=3, batch_size=2, max_steps=3, **options)
    run = train(fields, resume=True, **options)
    assert values(run) == ([0, 1, 2, 3, 4, 5] if each_step else [0, 0, 1, 1, 1, 2, 2, 2, 2])
    assert (run.summary["processes"], run.summary["warnings"]) == (options.get("processes", 1), [])


def test_a_streams_examples_do_not_copy_the_tensor_that_they_are_rows_of():
    class Rows(IterableDataset):
        table = torch.zeros(1000, 4)

        def __iter__(self):
            return ({"inputs": deque([row])} for row in self.table)

    stream = Stream(Rows(), seed=0)
    for sample in (stream.examples[0], stream.whole.read(1)[0]):
        assert sample["inputs"][0].untyped_storage().nbytes() == 16


def test_the_dry_run_leaves_no_trace_in_closures_and_attributes(train):
    def fields():
        calls = 0
        seen = set()
        model = nn.Sequential(nn.LazyLinear(1))
        model.recent = deque(maxlen=50)

        def loss(model, batch):
            nonlocal calls
            calls += 1
            seen.add(calls)
            model.recent.append(calls)
            return {"loss": model(batch[0][:, None]).square(), "value": calls + len(seen) + len(model.recent)}

        return {"model": model, "train": numbers(), "loss": loss}

    assert values(train(fields, batch_size=4)) == [3, 6]
