"""What fits on a card of a given size: the cheapest flags, the largest batch, and what to do if no flag suffices."""

import math
from bisect import bisect
from collections.abc import Callable, Iterator
from itertools import combinations
from typing import NamedTuple

from anyrank.trainers.memory.savings import Changes

from .estimator import DRY_RUN, VALIDATION, Estimate, Estimator
from .ledger import ACTIVATIONS

MIB = 2**20
# These lie outside of the peak, and differ with the card and the driver. They are assumptions, and were not measured.
CUDA_CONTEXT_BYTES = 600 * MIB
CUBLAS_WORKSPACE_BYTES = 64 * MIB  # torch gives 32 MiB each to the forward and the backward pass on an H100.
NCCL_BYTES = 400 * MIB
FRAGMENTATION_SHARE = 0.1

# The searches end here.
MAX_BATCH_SIZE = 2**16
MAX_MICRO_BATCHES = 1024
MAX_TRIES_BY_LINE = 6  # After these, every second try halves what is left.
MORE_PROCESSES = (2, 4, 8, 16)


class Way(NamedTuple):
    changes: Changes
    estimate: Estimate
    keeps_result: bool = True


def allowance(estimate: Estimate) -> dict[str, int]:
    return {
        "cuda_context": CUDA_CONTEXT_BYTES,
        "cublas_workspaces": CUBLAS_WORKSPACE_BYTES,
        "nccl": NCCL_BYTES if (estimate.options.processes or 1) > 1 else 0,
        "fragmentation": round(FRAGMENTATION_SHARE * estimate.peak.total),
    }


def needed_bytes(estimate: Estimate) -> int:
    return estimate.peak.total + sum(allowance(estimate).values())


class Advisor:
    """All that it offers has been estimated to fit. `given` is the estimate with the user's own options."""

    def __init__(self, estimator: Estimator, given: Estimate, memory: int) -> None:
        self.estimator = estimator
        self.given = given
        self.options = options = given.options
        self.memory = memory
        self.samples = len(estimator.recipe.train)
        self.batch_size = min(options.batch_size, self.samples)
        self._estimates: dict[frozenset[tuple[str, object]], Estimate | None] = {frozenset(): given}

    def ways_to_fit(self) -> list[Way]:
        """Return the cheapest way that keeps the result on these GPUs. Only if there is none, return the others."""
        if self.memory <= needed_bytes(self.given._replace(peak=self.given.peak._replace(total=0))):
            return []
        way = self._cheapest({})
        return [way] if way else list(filter(None, self._other_ways()))

    @property
    def largest_batch_tried(self) -> int:
        most = MAX_BATCH_SIZE
        if self.options.max_micro_batch:
            most = min(most, MAX_MICRO_BATCHES * self.options.max_micro_batch * (self.options.processes or 1))
        return min(self.samples, max(most, self.batch_size))

    def largest_batch(self) -> int:
        """The fullest rank gets one more sample only when the batch grows by one for each of its pieces."""
        pieces = self.options.shards or self.options.accumulate * (self.options.processes or 1)
        most = self.largest_batch_tried
        sizes = sorted({*range(pieces, most, pieces), self.batch_size, most})
        return self._largest(sizes, self.batch_size, {}, lambda size: {"batch_size": size})[0]

    def _cheapest(self, changes: Changes) -> Way | None:
        """Smaller micro-batches cost the least time. The switches follow in their order, and then together."""
        way = self._with_micro_batches(changes)
        estimate = self._estimate(changes)
        if way or not estimate:
            return way
        switches = dict.fromkeys(estimate.switches, True)
        if not self._estimate(changes | switches):  # The model cannot run with one of them.
            switches = {name: True for name in switches if self._estimate(changes | {name: True})}
        leanest = self._estimate(changes | switches)
        if leanest and DRY_RUN in leanest.peak.moment and leanest.options.rehearse and not self._fits(leanest):
            return self._cheapest(changes | {"rehearse": False})
        way = self._with_micro_batches(changes | switches)
        if not way:
            return None
        subsets = [subset for size in range(1, len(switches)) for subset in combinations(switches, size)]
        subsets.sort(key=lambda subset: sum(2 ** estimate.switches.index(name) for name in subset))
        ways = (self._with_micro_batches(changes | dict.fromkeys(subset, True)) for subset in subsets)
        return next(filter(None, ways), way)

    def _with_micro_batches(self, changes: Changes) -> Way | None:
        estimate = self._estimate(changes)
        if not estimate or self._fits(estimate):
            return estimate and Way(changes, estimate)
        options = estimate.options
        share = math.ceil(self.batch_size / (options.accumulate * (options.processes or 1)))
        for name in estimate.cuts:
            if name == "max_micro_batch" or VALIDATION in estimate.peak.moment:
                sizes = _micro_batch_sizes(share, min(share, getattr(options, name) or share))
                _, way = self._largest(sizes, sizes[-1], changes, lambda size, name=name: {name: size})  # type: ignore[misc]
                if way:
                    return way
        return None

    def _other_ways(self) -> Iterator[Way | None]:
        options = self.options
        if not options.shards and "max_micro_batch" not in self.given.cuts:
            way = self._with_accumulation({}) or self._with_accumulation(dict.fromkeys(self.given.switches, True))
            yield way and way._replace(keeps_result=False)
        candidates: list[Changes] = [{"precision": "bf16"}] if options.precision in (None, "fp32") else []
        if options.calibrate and any(each and DRY_RUN in each.peak.moment for each in self._estimates.values()):
            candidates.append({"calibrate": False, "rehearse": False})
        for changes in candidates:
            way = self._cheapest(changes)
            yield way and way._replace(keeps_result=False)

        most = min(options.shards or self.batch_size, self.batch_size)
        counts = [count for count in MORE_PROCESSES if (options.processes or 1) < count <= most]
        ways = (self._way({"processes": count}) for count in counts)
        yield next(filter(None, ways), None) or (self._cheapest({"processes": counts[-1]}) if counts else None)

    def _with_accumulation(self, changes: Changes) -> Way | None:
        share = math.ceil(self.batch_size / (self.options.processes or 1))
        sizes = _micro_batch_sizes(share, math.ceil(share / self.options.accumulate))
        _, way = self._largest(sizes, sizes[-1], changes, lambda size: {"accumulate": math.ceil(share / size)})
        return way

    def _largest(
        self, sizes: list[int], present: int, changes: Changes, to_get: Callable[[int], Changes]
    ) -> tuple[int, Way | None]:
        """Return the largest of the `sizes` that fits, or 0. `changes` give the `present` one, and `to_get` any other.

        The need is made of straight pieces, so a line through the last two tries mostly hits it at once.
        """
        best: tuple[int, Way | None] = (0, None)
        tries: list[tuple[int, int]] = []
        size = present
        while True:
            tried = changes if size == present else changes | to_get(size)
            estimate = self._estimate(tried)
            if way := self._way(tried):
                best = (size, way)
            sizes = [each for each in sizes if (each > size if way else each < size)]
            if not sizes:
                return best

            guess: float = sizes[len(sizes) // 2]
            if estimate:
                need = needed_bytes(estimate)
                earlier, earlier_need = tries[-1] if tries else (0, need - estimate.peak.parts[ACTIVATIONS])
                slope = (need - earlier_need) / (size - earlier)
                tries.append((size, need))
                if slope <= 0 and not best[0]:
                    guess = 0  # Something else than the batch makes the peak, so perhaps nothing fits.
                elif slope > 0 and (len(tries) < MAX_TRIES_BY_LINE or len(tries) % 2):
                    guess = size + (self.memory - need) / slope
            size = sizes[max(bisect(sizes, guess) - 1, 0)]

    def _way(self, changes: Changes) -> Way | None:
        estimate = self._estimate(changes)
        return Way(changes, estimate) if estimate and self._fits(estimate) else None

    def _fits(self, estimate: Estimate) -> bool:
        return needed_bytes(estimate) <= self.memory

    def _estimate(self, changes: Changes) -> Estimate | None:
        key = frozenset(changes.items())
        if key not in self._estimates:
            try:
                self._estimates[key] = self.estimator.estimate(**changes)
            except Exception:  # The recipe cannot run so. BatchNorm refuses a single sample, for example.
                self._estimates[key] = None
        return self._estimates[key]


def _micro_batch_sizes(share: int, most: int) -> list[int]:
    """Return the sizes up to `most` that cutting a rank's share into equal pieces gives."""
    sizes = {math.ceil(share / count) for count in range(1, min(share, MAX_MICRO_BATCHES) + 1)}
    return sorted({size for size in sizes if size < most} | {most})
