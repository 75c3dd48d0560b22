"""Hebbian rules for a weight matrix W (units, inputs).

For inputs X and currents I = X W^T, each rule changes W by g^T X - (sum of g * I) W. They differ in the activity g.

An update has two steps. `statistics` is a sum over samples, so it can be added up over micro-batches and ranks.
`direction` is not linear, so it must be given the sum over the whole batch.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

import torch
from torch import Tensor

from .errors import ModelError

SHORT_NORM = 0.9  # A row that has learned has the norm 1.


@dataclass(frozen=True)
class HebbianRule(ABC):
    """The base class of the rules. `rate` multiplies the phase's learning rate, so that each layer can have its own."""

    rate: float = field(default=1.0, kw_only=True)

    @abstractmethod
    def statistics(self, weight: Tensor, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the raw change of `weight`, summed over `inputs`, and each input's distance from its winner.

        The winner is the unit with the largest current. The distance is 1 - cosine, or its counterpart in a p-norm.
        """

    def catch_up(self, weight: Tensor, inputs: Tensor) -> Tensor | None:
        """Return a further raw change for the rows that are still short, from a competition among those alone.

        torch's initial rows are shorter than learned ones, so a unit that does not win early would never win.
        """
        is_short = (self._norms(weight) < SHORT_NORM)[:, None]
        if weight.is_cpu and not is_short.any():  # On a GPU, asking would synchronize.
            return None
        change, _ = self.statistics(weight * is_short, inputs)
        return change.to_dense() * is_short

    def direction(self, change: Tensor, weight: Tensor, samples: Tensor | int) -> Tensor:
        """Scale the `change` of a whole batch of `samples`. By default, its largest magnitude becomes `rate`."""
        if change.is_sparse:
            # A sparse change is always on a CPU, where NumPy is much faster than torch for so few rows.
            change = change.coalesce()
            rows = change.values().numpy()
            largest = max(float(rows.max()), -float(rows.min()), 1e-30)
            return change * (self.rate / largest)
        largest_magnitude = change.abs().max().clamp_min(1e-30)
        return change * (self.rate / largest_magnitude)

    def currents(self, weight: Tensor, inputs: Tensor) -> Tensor:
        """Return how strongly each input drives each unit, as (inputs, units)."""
        return inputs @ weight.T

    def wins(self, weight: Tensor, inputs: Tensor) -> Tensor:
        """For `inputs` (batch, patches, size), return the share of each sample's patches that each unit wins."""
        batch_size, num_patches, _ = inputs.shape
        winners = self.currents(weight, inputs.flatten(0, 1)).argmax(1).view(batch_size, num_patches)
        counts = winners.new_zeros(batch_size, len(weight))
        counts.scatter_add_(1, winners, torch.ones_like(winners))
        return counts.double() / num_patches

    def converged(self, weight: Tensor, tolerance: float = 0.01) -> Tensor:
        """Return the fraction of rows that have reached the rule's fixed point, which is a norm of 1."""
        is_converged = (self._norms(weight) - 1).abs() < tolerance
        return is_converged.double().mean()

    def _norms(self, rows: Tensor) -> Tensor:
        return torch.linalg.vector_norm(rows, dim=1)


class _DenseRule(HebbianRule):
    """A rule in which every unit learns from every sample."""

    def statistics(self, weight: Tensor, inputs: Tensor) -> tuple[Tensor, Tensor]:
        currents = self.currents(weight, inputs)
        strongest, winners = currents.max(1)
        activity = self.activity(currents, winners)
        change = activity.T @ inputs
        decay = torch.linalg.vecdot(activity, currents, dim=0)
        change.addcmul_(weight, decay[:, None], value=-1)  # This is change -= weight * decay, without a temporary.
        norms = self._norms(weight)[winners] * self._norms(inputs)
        distances = 1 - strongest / norms.clamp_min(1e-30)
        return change, distances

    @abstractmethod
    def activity(self, currents: Tensor, winners: Tensor) -> Tensor:
        """Return the activity g for the currents I = X W^T."""


@dataclass(frozen=True)
class OjaRule(_DenseRule):
    """Oja 1982. Units do not compete, so each turns towards the inputs' first principal component."""

    def activity(self, currents: Tensor, winners: Tensor) -> Tensor:
        return currents

    def direction(self, change: Tensor, weight: Tensor, samples: Tensor | int) -> Tensor:
        return change * self.rate / samples


@dataclass(frozen=True)
class SoftHebbRule(_DenseRule):
    """Journé et al. 2023. The winner of a softmax is pulled, the rest are pushed, and a unit slows as it converges."""

    inverse_temperature: float = 1.0

    def activity(self, currents: Tensor, winners: Tensor) -> Tensor:
        probabilities = (currents * self.inverse_temperature).softmax(1)
        winner_probabilities = probabilities.gather(1, winners[:, None])
        activity = -probabilities
        return activity.scatter_(1, winners[:, None], winner_probabilities)

    def direction(self, change: Tensor, weight: Tensor, samples: Tensor | int) -> Tensor:
        direction = super().direction(change, weight, samples)
        unit_rates = (self._norms(weight) - 1).abs().sqrt()
        return direction * unit_rates[:, None]


@dataclass(frozen=True)
class KrotovRule(HebbianRule):
    """Krotov and Hopfield 2019. A sample pulls its most driven unit, and pushes the k-th with strength `delta`."""

    p: float = 2.0
    k: int = 2
    delta: float = 0.1  # With the 0.4 of the paper's MNIST layer, other layers learn worse features than random ones.

    def statistics(self, weight: Tensor, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """On a CPU the change is a sparse tensor. On a GPU it is dense, since counting its rows would synchronize."""
        if not 2 <= self.k <= len(weight):
            raise ModelError(f"k must be between 2 and the number of units, {len(weight)}, not {self.k}.")
        currents = self.currents(weight, inputs)
        if weight.is_cpu and currents.dtype in (torch.float32, torch.float64):
            from .kernels.krotov import sparse_change

            return sparse_change(weight, inputs, currents, float(self.p), self.k, float(self.delta))
        return self._dense_change(weight, inputs, currents.to(weight.dtype))

    def currents(self, weight: Tensor, inputs: Tensor) -> Tensor:
        signed_power = weight  # This is sign(W) |W|^(p - 1), which is W itself for p = 2.
        if self.p != 2:
            signed_power = weight.abs().pow_(self.p - 1).copysign_(weight)
        return inputs @ signed_power.T

    def _dense_change(self, weight: Tensor, inputs: Tensor, currents: Tensor) -> tuple[Tensor, Tensor]:
        """Only two units learn from each sample, so `index_add_` can replace a second matrix product."""
        top_currents, top_units = currents.topk(self.k)
        winners = top_units[:, 0]
        rivals = top_units[:, -1]

        decay = weight.new_zeros(len(weight))
        decay.index_add_(0, winners, top_currents[:, 0], alpha=-1)
        decay.index_add_(0, rivals, top_currents[:, -1], alpha=self.delta)
        change = weight * decay[:, None]
        change.index_add_(0, winners, inputs)
        change.index_add_(0, rivals, inputs, alpha=-self.delta)

        largest_possible = self._norms(weight)[winners] ** (self.p - 1) * self._norms(inputs)
        distances = 1 - top_currents[:, 0] / largest_possible.clamp_min(1e-30)
        return change, distances

    def _norms(self, rows: Tensor) -> Tensor:
        return torch.linalg.vector_norm(rows, self.p, dim=1)
