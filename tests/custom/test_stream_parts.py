"""A stream that can be divided is read once in all, and one with a `state_dict` resumes without being read again."""

import multiprocessing
import os
import pickle
import random
from collections import Counter
from itertools import chain, pairwise
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, default_collate, get_worker_info

import anyrank
from anyrank.trainers.batching.rng import make_key, seed_all_rngs
from anyrank.trainers.batching.samples import pickle_samples
from anyrank.trainers.batching.stream import Stream
from anyrank.trainers.batching.stream_division import divide
from anyrank.trainers.batching.stream_part import StreamPart

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

IN_A_WORKER = -1
FILES = [list(range(*bounds)) for bounds in pairwise([0, 30, 41, 70, 90, 100])]


def decode(number, log):
    """Notes the rank that has decoded the sample, and gives it noise."""
    with Path(log).open("a") as file:
        is_worker = multiprocessing.current_process().daemon and "ANYRANK_LAUNCHER" not in os.environ
        print(IN_A_WORKER if is_worker else os.environ.get("RANK", "0"), number, file=file)
    return {"number": torch.tensor(number), "inputs": torch.rand(2, 3, dtype=torch.float64).T + np.random.normal()}


class ByWorkers(IterableDataset):
    def __init__(self, log):
        self.log = log
        self.files = list(FILES)
        self.passes = 0

    def __iter__(self):
        self.passes += 1
        random.shuffle(self.files)
        worker = get_worker_info()
        for file in self.files[worker.id :: worker.num_workers] if worker else self.files:
            for number in file if self.passes % 2 else reversed(file):
                yield decode(number, self.log)


class ByInitFunction(IterableDataset):
    def __init__(self, log, files=FILES):
        self.log = log
        self.files = files

    def __iter__(self):
        return (decode(number, self.log) for file in self.files for number in file)


def give_files(index):
    worker = get_worker_info()
    worker.dataset.files = FILES[index :: worker.num_workers]


class ByShards(ByInitFunction):
    num_shards = len(FILES)

    def shard(self, num_shards, index):
        return ByShards(self.log, self.files[index::num_shards])


def numbers_in(files):
    for file in files:
        yield from ({"number": number} for number in file)


def hugging_face(log, prepare=lambda stream: stream):
    import datasets

    stream = datasets.IterableDataset.from_generator(numbers_in, gen_kwargs={"files": FILES})
    return prepare(stream).map(lambda row: decode(row["number"], log))


DIVIDED = {
    "workers": lambda log: DataLoader(ByWorkers(log), 8, num_workers=3),
    "worker_init_fn": lambda log: DataLoader(ByInitFunction(log), 8, num_workers=3, worker_init_fn=give_files),
    "shards": ByShards,
    "Hugging Face": hugging_face,
    "Hugging Face, shuffled": lambda log: hugging_face(log, lambda stream: stream.shuffle(seed=0, buffer_size=4)),
}


def train(make_stream, out, callbacks=lambda _stream: [], val=lambda _log: None, **options):
    """Returns the run, and how often each rank has decoded each sample."""
    log = out.with_suffix(".log")
    log.write_text("")

    def recipe():
        def loss(model, batch):
            terms = {"loss": model(batch["inputs"]).square().mean((1, 2)), "number": batch["number"].double()}
            return terms | {"square": terms["number"].square()}

        stream = make_stream(str(log))
        return anyrank.Recipe(
            model=nn.Linear(2, 1), train=stream, val=val(str(log)), loss=loss, callbacks=callbacks(stream)
        )

    defaults = {"epochs": 3, "batch_size": 8, "precision": "fp64", "log_every": 1, "log_with": ["none"]}
    run = anyrank.train(recipe, out=out, **defaults | options)
    assert run.summary["processes"] == options.get("processes", 1)
    return run, Counter(tuple(map(int, line.split())) for line in log.read_text().splitlines())


def column(run, name):
    return [row[f"train/{name}"] for row in run.history]


def assert_each_epoch_has(run, numbers):
    for epoch in (1, 2, 3):
        rows = [row for row in run.history if row["epoch"] == epoch]
        sizes = [8] * (len(rows) - 1) + [len(numbers) - 8 * (len(rows) - 1)]
        for name, power in (("number", 1), ("square", 2)):
            total = sum(row[f"train/{name}"] * size for row, size in zip(rows, sizes, strict=True))
            assert total == pytest.approx(sum(number**power for number in numbers))


@pytest.mark.parametrize("kind", DIVIDED)
def test_a_divided_stream_is_one_run_and_each_sample_is_decoded_once(kind, tmp_path):
    alone, _ = train(DIVIDED[kind], tmp_path / "alone")
    assert_each_epoch_has(alone, range(100))

    run, decoded = train(DIVIDED[kind], tmp_path / "two", processes=2)
    assert run.summary["warnings"] == []
    assert column(run, "number") == column(alone, "number")
    assert column(run, "loss") == pytest.approx(column(alone, "loss"), rel=1e-10)
    by_rank = [sum(count for (rank, _), count in decoded.items() if rank == each) for each in (0, 1)]
    assert 300 <= sum(by_rank) <= 300 + 2 * 24  # Before training, each rank looks at a few samples.
    assert max(by_rank) < 300

    train(DIVIDED[kind], tmp_path / "stopped", max_steps=19)
    resumed, _ = train(DIVIDED[kind], tmp_path / "stopped", resume=True, max_steps=None, processes=3)
    assert resumed.summary["warnings"] == []
    assert column(resumed, "loss") == pytest.approx(column(alone, "loss"), rel=1e-10)


@pytest.mark.parametrize("kind", ["workers", "Hugging Face, shuffled"])
def test_workers_read_the_parts_and_change_nothing(kind, tmp_path):
    alone, _ = train(DIVIDED[kind], tmp_path / "alone")
    train(DIVIDED[kind], tmp_path / "run", max_steps=13, workers=2)
    train(DIVIDED[kind], tmp_path / "run", resume=True, max_steps=25, workers=1, processes=2)
    run, decoded = train(DIVIDED[kind], tmp_path / "run", resume=True, max_steps=None, workers=3)
    assert run.summary["warnings"] == []
    assert column(run, "loss") == pytest.approx(column(alone, "loss"), rel=1e-10)
    assert sum(count for (rank, _), count in decoded.items() if rank == IN_A_WORKER) >= 100


def test_samples_that_cannot_be_pickled_come_in_the_same_order(tmp_path):
    class Unpicklable(ByShards):
        def __iter__(self):
            return ((sample, lambda: None) for sample in super().__iter__())

        def shard(self, num_shards, index):
            return Unpicklable(self.log, self.files[index::num_shards])

    def loader(log):
        return DataLoader(Unpicklable(log), 8, collate_fn=lambda pairs: default_collate([pair[0] for pair in pairs]))

    run, _ = train(loader, tmp_path / "run", processes=2)
    expected, _ = train(ByShards, tmp_path / "expected")
    assert column(run, "number") == column(expected, "number")


LEVEL = 0


def test_a_stream_that_a_callback_steers_through_a_global_is_not_read_far_ahead(tmp_path):
    class Levels(ByInitFunction):
        def __iter__(self):
            return (decode(LEVEL, self.log) for _ in range(80))

    class Curriculum:
        def on_step_end(self, step):
            global LEVEL
            LEVEL = step

    run, _ = train(Levels, tmp_path / "run", callbacks=lambda _stream: [Curriculum()], epochs=1)
    assert column(run, "number") == [0, 0, 1, 1, 3, 3, 5, 5, 7, 7]


class SeededByWorker(ByInitFunction):
    """Each of its workers would yield every sample."""

    def __iter__(self):
        worker = get_worker_info()
        numbers = random.Random(worker.id if worker else 0).sample(range(100), 100)
        return (decode(number, self.log) for number in numbers)


SHARED_GENERATOR = np.random.default_rng(0)


class WithSharedGenerator(ByWorkers):
    def __iter__(self):
        return (sample | {"inputs": sample["inputs"] + SHARED_GENERATOR.random()} for sample in super().__iter__())


class AroundHuggingFace(ByInitFunction):
    def __iter__(self):
        return iter(hugging_face(self.log).skip(10))


class RarelyNoisy(ByWorkers):
    def __iter__(self):
        for sample in super().__iter__():
            yield sample | {"inputs": sample["inputs"] * (SHARED_GENERATOR.random() < 0.99)}


class HandingOn(ByShards):
    def __init__(self, log, files, generator):
        super().__init__(log, files)
        self.generator = generator

    def shard(self, num_shards, index):
        return HandingOn(self.log, self.files[index::num_shards], self.generator)


def without_repeats(log):
    seen = set()

    def is_new(row):
        if len(seen) == 100:
            seen.clear()
        number = int(row["number"])
        return number not in seen and not seen.add(number)

    return hugging_face(log).filter(is_new)


def with_generator_in_map(log):
    generator = np.random.default_rng(0)
    return hugging_face(log).map(lambda row: {"inputs": row["inputs"] + generator.random()})


# Each stream, the samples of its epoch, and why it is left whole.
UNDIVIDED = {
    "no division": (lambda log: DataLoader(ByInitFunction(log), 8, num_workers=2), range(100), "does not divide"),
    "a seed for each worker": (
        lambda log: DataLoader(SeededByWorker(log), 8, num_workers=2),
        range(100),
        "does not divide",
    ),
    "a global generator": (
        lambda log: DataLoader(WithSharedGenerator(log), 8, num_workers=2),
        range(100),
        "share a random",
    ),
    "skip": (lambda log: hugging_face(log).skip(10), range(10, 100), "spans its shards"),
    "a hidden skip": (lambda log: DataLoader(AroundHuggingFace(log), 8, num_workers=2), range(10, 100), "spans its"),
    "a generator in map": (with_generator_in_map, range(100), "share a random"),
    "a rare global draw": (lambda log: DataLoader(RarelyNoisy(log), 8, num_workers=2), range(100), "share a random"),
    "a generator in shards": (lambda log: HandingOn(log, FILES, random.Random(0)), range(100), "share a random"),
    "samples seen so far": (without_repeats, range(100), "share some state"),
}


@pytest.mark.parametrize("kind", UNDIVIDED)
def test_a_stream_whose_parts_would_go_wrong_is_left_whole(kind, tmp_path):
    make_stream, numbers, reason = UNDIVIDED[kind]
    run, _ = train(make_stream, tmp_path / "run")
    assert_each_epoch_has(run, numbers)
    with pytest.raises(anyrank.UsageError, match=f"--stream-parts cannot divide .*{reason}"):
        train(make_stream, tmp_path / "refused", stream_parts=2)


class EveryFifth(ByInitFunction):
    def __init__(self, log, is_held_out):
        super().__init__(log)
        self.is_held_out = is_held_out

    def __iter__(self):
        worker = get_worker_info()
        numbers = chain.from_iterable(FILES[worker.id :: worker.num_workers] if worker else FILES)
        return (decode(each, self.log) for place, each in enumerate(numbers) if (place % 5 == 0) == self.is_held_out)


@pytest.mark.parametrize("processes", [1, 2])
def test_splits_that_count_within_each_worker_stay_apart(processes, tmp_path):
    def loader(log, is_held_out=False):
        return DataLoader(EveryFifth(log, is_held_out), 8, num_workers=2)

    expected = torch.cat([batch["number"] for batch in loader(os.devnull, is_held_out=True)])
    run, _ = train(loader, tmp_path / "run", val=lambda log: loader(log, is_held_out=True), processes=processes)
    assert_each_epoch_has(run, set(range(100)) - set(expected.tolist()))
    assert run.summary["val"]["square"] == pytest.approx(expected.double().square().mean().item())


class NoiseForEachFile(ByShards):
    def __iter__(self):
        worker = get_worker_info()
        for file in self.files[worker.id :: worker.num_workers] if worker else self.files:
            yield from zip(file, torch.rand(len(file), dtype=torch.float64).tolist(), strict=True)

    def shard(self, num_shards, index):
        return NoiseForEachFile(self.log, self.files[index::num_shards])


@pytest.mark.parametrize("by_workers", [False, True])
def test_each_part_has_noise_of_its_own(by_workers):
    source = NoiseForEachFile(None)
    if by_workers:
        source.shard = None
    stream = Stream(source, seed=0)
    assert divide(stream, parts=4) is None
    samples = [sample for index in range(4) for sample in stream.part(index, 4).read(100)]
    assert sorted(number for number, _ in samples) == list(range(100))
    assert len({noise for _, noise in samples}) == 100


def test_the_parts_of_a_parquet_stream_do_not_each_sleep_in_every_pass(tmp_path, monkeypatch):
    import datasets

    for index, file in enumerate(FILES):
        datasets.Dataset.from_dict({"number": file}).to_parquet(tmp_path / f"{index}.parquet")
    sleeps = []
    monkeypatch.setattr("datasets.iterable_dataset.time", SimpleNamespace(sleep=sleeps.append))

    def stream(log):
        rows = datasets.IterableDataset.from_parquet(str(tmp_path / "*.parquet"), cache_dir=str(tmp_path))
        return rows.shuffle(seed=0, buffer_size=4).map(lambda row: decode(row["number"], log))

    run, _ = train(stream, tmp_path / "run")
    assert_each_epoch_has(run, range(100))
    assert len(sleeps) >= 3 * len(FILES)
    assert sum(map(bool, sleeps)) <= 1


def test_one_part_keeps_the_order_of_the_stream(tmp_path):
    run, _ = train(ByShards, tmp_path / "run", stream_parts=1)
    assert column(run, "number")[:3] == [3.5, 11.5, 19.5]


def test_a_callback_still_reaches_a_stream_with_workers(tmp_path):
    class Curriculum:
        def __init__(self, stream):
            self.stream = stream

        def on_step_end(self, step):
            self.stream.files = [range(16)]

    run, _ = train(DIVIDED["worker_init_fn"], tmp_path / "run", callbacks=lambda loader: [Curriculum(loader.dataset)])
    assert column(run, "number")[13:] == [3.5, 11.5] * 2


class WithPosition(IterableDataset):
    def __init__(self, log):
        self.log = log
        self.position = 0

    def __iter__(self):
        while self.position < 2000:
            self.position += 1
            yield decode(self.position - 1, self.log)
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class OffByOne(WithPosition):
    def __iter__(self):
        for number in range(self.position, 2000):
            yield decode(number, self.log)
            self.position = number + 1
        self.position = 0


class WithRareNoise(WithPosition):
    """Its generator is not in its state, and hardly ever shows in a sample."""

    def __iter__(self):
        generator = random.Random(0)
        for sample in super().__iter__():
            yield sample | {"inputs": sample["inputs"] * (generator.random() < 0.99)}


class Unordered(WithPosition):
    """Its state misses something that no sum of a sample shows."""

    def __iter__(self):
        for count, sample in enumerate(super().__iter__()):
            yield sample | {"inputs": sample["inputs"].roll(count // 1000, 1)}


def with_noise_in_map(log):
    generator = np.random.default_rng(0)
    return long_hugging_face(log).map(lambda row: {"inputs": row["inputs"] + generator.random()})


def long_hugging_face(log, prepare=lambda stream: stream):
    import datasets

    rows = datasets.Dataset.from_dict({"number": range(2000)}).to_iterable_dataset(2)
    return prepare(rows).map(lambda row: decode(row["number"], log))


# Each stream, and whether its state is complete.
STATEFUL = {
    "own": (WithPosition, True),
    "own, with a wrong state": (OffByOne, False),
    "own, with a generator": (WithRareNoise, False),
    "own, with a count": (Unordered, False),
    "Hugging Face, with a generator": (with_noise_in_map, False),
    "Hugging Face": (long_hugging_face, True),
    "Hugging Face, shuffled": (
        lambda log: long_hugging_face(log, lambda stream: stream.shuffle(seed=0, buffer_size=50)),
        False,
    ),
}


@pytest.mark.parametrize("stop", [30, 70])
@pytest.mark.parametrize("kind", STATEFUL)
def test_a_stream_resumes_from_its_state_dict_if_that_is_exact(kind, stop, tmp_path, monkeypatch):
    monkeypatch.setattr("anyrank.trainers.batching.stream_part.MARKING_SHARE", 1e9)
    monkeypatch.setattr("anyrank.trainers.batching.bursts.BURST_SECONDS", 0)  # Reading ahead would count as decoded.
    make_stream, is_complete = STATEFUL[kind]
    options = {"batch_size": 50, "guards": False}
    unbroken, _ = train(make_stream, tmp_path / "unbroken", max_steps=stop + 2, **options)
    train(make_stream, tmp_path / "run", max_steps=stop, **options)
    resumed, decoded = train(make_stream, tmp_path / "run", resume=True, max_steps=stop + 2, **options)
    assert resumed.summary["warnings"] == []
    assert column(resumed, "loss") == column(unbroken, "loss")
    assert decoded.total() < 500 if is_complete else decoded.total() > 1500


@pytest.mark.parametrize("first_draw", [0, 15, 100])
def test_a_stream_that_draws_gets_a_seed_for_each_sample(first_draw):
    def samples():
        return (random.random() if number >= first_draw else 0 for number in range(200))

    class Source:
        def __iter__(self):
            return samples()

    expected = []
    plain = samples()
    for position in range(200):
        seed_all_rngs(make_key(7, "stream", 0, *[position - 1] * bool(position)))
        expected.append(next(plain))

    for always_seeds in (False, True):
        part = StreamPart(Source(), seed=7)
        part.begin(0, always_seeds=always_seeds)
        read = [sample for _ in range(13) for sample in part.read(16)]
        # A first draw that comes late has the seed of its chunk, up to that chunk's end.
        start = 112 if first_draw == 100 and not always_seeds else 0
        assert read[start:] == expected[start:]
        assert len(set(read[first_draw:])) == 200 - first_draw


def test_a_pickled_sample_keeps_its_values_and_its_layout():
    image = torch.rand(100, 4, 5, 3)[7]
    samples = [image.permute(2, 0, 1), image.bfloat16()[::2], image > 0.5, image[0, 0, 0], image[:0]]
    samples.append(image.numpy().transpose(2, 0, 1))
    pickled = pickle_samples(samples)
    assert len(pickled) < 3000
    for received, sample in zip(pickle.loads(pickled), samples, strict=True):
        torch.testing.assert_close(torch.as_tensor(received), torch.as_tensor(sample).clone(), check_stride=True)
