"""What fits on a card of a given size: the cheapest flags, the largest batch, and what to do if no flag suffices."""

import math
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

# The search for the largest batch ends here.
MAX_BATCH_SIZE = 2**16
MAX_MICRO_BATCHES = 256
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

        def with_share(share: int) -> Changes:
            size = min(share * pieces, most)
            return {} if size == self.batch_size else {"batch_size": size}

        share = self._largest(with_share, start=math.ceil(self.batch_size / pieces), most=math.ceil(most / pieces))
        return min(share * pieces, most)

    def _cheapest(self, changes: Changes) -> Way | None:
        """Smaller micro-batches cost the least time. The switches follow in their order, and then together."""
        way = self._with_micro_batches(changes)
        estimate = self._estimate(changes)
        if way or not estimate:
            return way
        switches = dict.fromkeys(estimate.switches, True)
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
            if name == "max_val_micro_batch" and VALIDATION not in estimate.peak.moment:
                continue
            most = min(share, getattr(options, name) or share)

            def with_limit(limit: int, name: str = name, most: int = most) -> Changes:
                return changes if limit == most else changes | {name: limit}

            if limit := self._largest(with_limit, start=most, most=most):
                even_limit = math.ceil(share / math.ceil(share / limit))  # This gives just as many micro-batches.
                return self._way(with_limit(even_limit)) or self._way(with_limit(limit))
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
        most = math.ceil(share / self.options.accumulate)

        def with_limit(limit: int) -> Changes:
            return changes if limit == most else changes | {"accumulate": math.ceil(share / limit)}

        limit = self._largest(with_limit, start=most, most=most)
        return self._way(with_limit(limit)) if limit else None

    def _largest(self, changes_for: Callable[[int], Changes], start: int, most: int) -> int:
        """Return the largest number up to `most` that fits, or 0.

        The need is made of straight pieces, so a line through the last two tries mostly hits it at once.
        """
        fitting, too_large = 0, most + 1
        tries: list[tuple[int, int]] = []
        number = start
        while too_large - fitting > 1:
            estimate = self._estimate(changes_for(number))
            if estimate and self._fits(estimate):
                fitting = number
            else:
                too_large = number
            guess = (fitting + too_large) / 2
            if estimate:
                need = needed_bytes(estimate)
                earlier, earlier_need = tries[-1] if tries else (0, need - estimate.peak.parts[ACTIVATIONS])
                slope = (need - earlier_need) / (number - earlier)
                tries.append((number, need))
                if slope > 0 and (len(tries) < 6 or len(tries) % 2):
                    guess = number + (self.memory - need) / slope
                elif not fitting:
                    guess = 1
            number = min(max(math.floor(guess), fitting + 1), too_large - 1)
        return fitting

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
