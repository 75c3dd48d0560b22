"""Quicker ways to load the very samples that the plain way gives.

The plain way seeds every global generator before each sample. A shortcut is taken only once it has given the same first
samples. From then on it is watched: if it draws from a generator that it has not seeded, the batch is loaded again.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torch.utils.data import Subset

from .dataset_state import own_generators, seedable_transforms
from .rng import fork_global_rngs
from .sampler import MicroBatchSpec
from .samples import Rows, collate_samples, pickle_samples
from .seeding import DrawWatch
from .tables import look_up_rows

TESTED_SAMPLES = 16
SLOW_SAMPLE_SECONDS = 0.002  # Beside this, seeding takes no time, and is not worth loading a few samples twice.

Way = Callable[[MicroBatchSpec], list[Any]]


class Shortcuts:
    """`has_collate` says that the user's own function collates, and needs single samples."""

    def __init__(self, dataset: Any, *, has_collate: bool) -> None:
        self.dataset = dataset
        self.watch = DrawWatch()
        self.untested = TESTED_SAMPLES
        innermost = innermost_dataset(dataset)
        self.has_getitems = hasattr(innermost, "__getitems__")

        self.ways: list[Way] = []  # The quickest comes first.
        if own_generators(dataset) or seedable_transforms(dataset):
            return  # Loading a sample twice would move those generators.
        has_batch_transform = getattr(innermost, "_format_type", None) == "custom"  # Hugging Face's `with_transform`.
        if not has_collate and not has_batch_transform:
            self.ways.append(self._as_table)
        if self.has_getitems and not has_batch_transform:
            self.ways.append(self._by_getitems)
        self.ways.append(self._one_by_one)

    def load(self, spec: MicroBatchSpec) -> list[Any] | None:
        """Return the samples, or None if the plain way has to load them. That also names a sample that fails."""
        if not self.ways or self.untested:
            return None
        try:
            return self._load_watched(spec)
        except Exception:
            return None

    def test(self, spec: MicroBatchSpec, samples: list[Any], seconds: float) -> None:
        """Drop each way that does not give the first of these `samples`, which the plain way loaded in `seconds`."""
        is_slow = seconds > SLOW_SAMPLE_SECONDS * len(samples) and not self.has_getitems
        if not self.untested or is_slow:
            return
        if len(samples) == 1:  # One sample cannot show whether a way mixes the samples of a batch.
            self.ways = self.ways[-1:]
        first = spec._replace(indices=spec.indices[:TESTED_SAMPLES], keys=spec.keys[:TESTED_SAMPLES])
        with fork_global_rngs():
            while self.ways and not self._gives(first, samples[:TESTED_SAMPLES]):
                del self.ways[0]
                self.untested = TESTED_SAMPLES
        self.untested = max(0, self.untested - len(first.indices))

    def _gives(self, spec: MicroBatchSpec, expected: list[Any]) -> bool:
        with suppress(Exception):
            samples = self._load_watched(spec)
            if isinstance(samples[0], Rows):
                return pickle_samples(collate_samples(samples)) == pickle_samples(collate_samples(expected))
            return pickle_samples(samples) == pickle_samples(expected)
        return False

    def _load_watched(self, spec: MicroBatchSpec) -> list[Any]:
        while True:
            known = len(self.watch.drawn)
            with self.watch.watching(spec.seed):
                samples = self.ways[0](spec)
            if len(self.watch.drawn) == known:
                self.watch.seed_the_others(spec.keys[-1])  # A collate function draws on from the last sample's seed.
                return samples
            self.ways = [self._one_by_one]

    def _as_table(self, spec: MicroBatchSpec) -> list[Any]:
        return [look_up_rows(self.dataset, spec.indices)]

    def _by_getitems(self, spec: MicroBatchSpec) -> list[Any]:
        """The method may pad to the longest sample, which need not show at first. So one of each batch is compared."""
        samples = self.dataset.__getitems__(list(spec.indices))
        position = spec.seed % len(samples)
        if not isinstance(samples[0], Rows):
            alone = self.dataset[spec.indices[position]]
            if pickle_samples(alone) != pickle_samples(samples[position]):
                self.ways = [self._one_by_one]
                return self._one_by_one(spec)
        return samples

    def _one_by_one(self, spec: MicroBatchSpec) -> list[Any]:
        dataset = self.dataset
        if not self.watch.drawn:
            return [dataset[index] for index in spec.indices]
        samples = []
        for index, key in zip(spec.indices, spec.keys, strict=True):
            for generator in self.watch.drawn:
                generator.seed(key)
            samples.append(dataset[index])
        return samples


def innermost_dataset(dataset: Any) -> Any:
    """A Subset always has `__getitems__`, and hands on to its dataset."""
    return innermost_dataset(dataset.dataset) if isinstance(dataset, Subset) else dataset
