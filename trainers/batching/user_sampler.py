"""Following the sampler of a user's DataLoader, such as a WeightedRandomSampler.

Every rank draws the whole epoch's indices, with the global generators seeded alike. The batches are then cut from
that order and shared out like any others.
"""

import operator
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, islice, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..distributed.world import among_all_ranks
from ..errors import UsageError
from ..state.encoding import tensor_checksum
from .rng import fork_global_rngs, make_key, seed_global_rngs

MAX_DRAWS_WITHOUT_LENGTH = 10**7  # A sampler without `__len__` that yields more than this is taken to be endless.


class EpochOrder(NamedTuple):
    indices: Tensor
    batch_bounds: list[tuple[int, int]] | None  # Only a batch sampler says where its batches start and stop.

    @property
    def checksum(self) -> int:
        return make_key(tensor_checksum(self.indices), str(self.batch_bounds))


class UserSampler:
    """Iterates over a sampler exactly once for each epoch, as a plain loop does.

    A resumed run first iterates over it for the epochs before. So a sampler may have a generator or a count of its own.
    """

    def __init__(self, sampler: Iterable[Any], *, yields_batches: bool, seed: int) -> None:
        self.sampler = sampler
        self.yields_batches = yields_batches
        self.seed = seed
        self._new_index: Mapping[int, int] | None = None
        self._limit: int | None = None
        self._epoch = -1  # The latest epoch that has been drawn.

    def restrict_to(self, indices: Sequence[int]) -> None:
        """The dataset has become `Subset(dataset, indices)`. Leave out all other samples, which are held out."""
        self._new_index = {old: new for new, old in enumerate(indices)}

    def shorten(self, count: int) -> None:
        """Keep only the first `count` indices of each epoch, or as many batches. This is for `anyrank verify`."""
        self._limit = count

    def order(self, epoch: int) -> EpochOrder:
        """`epoch` never goes back."""
        while self._epoch < epoch:
            self._epoch += 1
            self._order = self._draw(self._epoch)
        if self._limit is None:
            return self._order
        indices, bounds = self._order
        return EpochOrder(indices, bounds[: self._limit]) if bounds else EpochOrder(indices[: self._limit], None)

    def state_dict(self) -> dict[str, Any]:
        """A callback may have changed the sampler since it drew this epoch's order, so the order itself is saved."""
        return {"epoch": self._epoch, **self._order._asdict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.order(state["epoch"])
        self._order = EpochOrder(state["indices"], state["batch_bounds"])

    def _draw(self, epoch: int) -> EpochOrder:
        with fork_global_rngs(), among_all_ranks():
            seed_global_rngs(make_key(self.seed, "sampler", epoch))
            for sampler in (self.sampler, getattr(self.sampler, "sampler", None)):  # A BatchSampler holds another.
                if hasattr(sampler, "set_epoch"):
                    sampler.set_epoch(epoch)  # type: ignore[union-attr]
            limit = len(self.sampler) if hasattr(self.sampler, "__len__") else 0  # type: ignore[arg-type]
            limit += MAX_DRAWS_WITHOUT_LENGTH
            drawn = list(islice(self.sampler, limit))
        if len(drawn) == limit:
            raise UsageError(f"{type(self.sampler).__name__} does not end. Make it stop after one epoch.")

        batches = [self._as_indices(batch) for batch in (drawn if self.yields_batches else [drawn])]
        batches = [batch for batch in batches if batch]
        if not batches:
            raise UsageError(f"{type(self.sampler).__name__} yields no samples in epoch {epoch + 1}.")
        indices = torch.tensor([index for batch in batches for index in batch])
        bounds = list(pairwise(accumulate(map(len, batches), initial=0)))
        return EpochOrder(indices, bounds if self.yields_batches else None)

    def _as_indices(self, batch: Iterable[Any]) -> list[int]:
        try:
            indices = [operator.index(index) for index in batch]
        except TypeError as error:
            raise UsageError(
                f"{type(self.sampler).__name__} must yield indices that are whole numbers: {error}. Look up "
                "anything else in the dataset's `__getitem__`."
            ) from None
        if self._new_index is None:
            return indices
        return [self._new_index[index] for index in indices if index in self._new_index]
