"""Keeping the runs of `verify` in step, so that each takes every step from the same weights.

Training magnifies rounding, so two sound runs drift apart until they look like a faulty pair. Here each run writes
down the gradients that it has computed, and then hands its optimizer those of the reference run instead. Equal
gradients give equal weights and an equal optimizer state. So a gap holds the rounding of one step and no more.

Of a large gradient, only a rounded copy is kept for that. The reference run steps along that copy too.

Nothing but the gradients is replaced. An optimizer that loses its state in a stop still shows in the weights.
"""

import os
from collections.abc import Mapping
from dataclasses import replace
from functools import wraps
from pathlib import Path
from typing import Any

import torch
from accelerate.optimizer import AcceleratedOptimizer
from torch import Tensor, nn

from anyrank.trainers import Phase, Recipe
from anyrank.trainers.distributed import pickling

from .compact import LastDigits, Rounded, Sketch, largest_value, last_digits, rounded, sketch

SMALLEST_GRADIENT = 1e-2  # As a share of the model's largest. A smaller gradient is measured as if it had this size.
RESOLUTION = 1e-11  # A large gradient's gap is measured to this share of its size, as far as 127 times this share.

# What a step would move the weights along, by name: the gradients, or the changes that a local rule asks for.
Directions = dict[str, Tensor]
Sketches = dict[str, Tensor | Sketch]


def read_directions(run_folder: Path, step: int, rank: int = 0) -> Sketches:
    """Return what one rank of a run has computed for a step."""
    return pickling.load(_directions_file(run_folder, step, rank))


def remove_followed(reference_folder: Path, last_step: int) -> None:
    """Afterwards, no run can follow the reference through the steps up to `last_step`."""
    for step in range(1, last_step + 1):
        _followed_file(reference_folder, step).unlink(missing_ok=True)


def _directions_file(run_folder: Path, step: int, rank: int) -> Path:
    return run_folder / f"directions-{step}-rank-{rank}.pt"


def _followed_file(reference_folder: Path, step: int) -> Path:
    return reference_folder / f"followed-{step}.pt"


class Lockstep:
    """Each rank of a job has one. The reference run has no `reference_folder`, and rounds its own gradients."""

    def __init__(self, run_folder: Path, reference_folder: Path | None, steps_done: int) -> None:
        self.run_folder = run_folder
        self.reference_folder = reference_folder
        self.step = steps_done + 1
        self._directions: Directions = {}  # Those of this step so far.
        self._followed: dict[str, Rounded] = {}  # What all runs follow in this step.
        self._last_digits: dict[str, LastDigits | None] = {}  # Those of the reference's directions in this step.
        self._updates_done = 0

    def attach(self, recipe: Recipe) -> Recipe:
        """Return the recipe to train. This changes Accelerate for good, so call it only in a process of the job."""
        # torch's own step hooks would also run for an optimizer inside another, and for one that fits a probe.
        # Accelerate's wrapper steps exactly once in each update by backpropagation.
        real_step = AcceleratedOptimizer.step

        def step(optimizer: AcceleratedOptimizer, *args: Any, **kwargs: Any) -> Any:
            self._replace_gradients(recipe.model)
            return real_step(optimizer, *args, **kwargs)

        AcceleratedOptimizer.step = step
        phases = [self._attach_to_rule(phase) for phase in recipe.phases]
        return replace(recipe, phases=phases, callbacks=[*recipe.callbacks, self])

    def on_step_end(self, step: int) -> None:
        """This makes it a callback. It writes down the directions of the step that has ended."""
        rank = int(os.environ["RANK"])
        pickling.save(self._sketches(), _directions_file(self.run_folder, step, rank))
        if self.reference_folder is None and rank == 0:
            pickling.save((self._followed, self._own_last_digits()), _followed_file(self.run_folder, step))
        self.step = step + 1
        self._directions = {}
        self._followed = {}
        self._last_digits = {}
        self._updates_done = 0

    def _sketches(self) -> Sketches:
        sketches = {name: sketch(tensor) for name, tensor in self._directions.items()}
        for name, each in sketches.items():
            digits = self._last_digits.get(name)
            if digits and isinstance(each, Sketch):
                each.gap_limits = digits.gap_limits(self._directions[name])
        return sketches

    def _own_last_digits(self) -> dict[str, LastDigits | None]:
        sizes = {name: largest_value(tensor) for name, tensor in self._directions.items()}
        smallest_size = SMALLEST_GRADIENT * max(sizes.values(), default=0.0)
        units = {name: RESOLUTION * max(size, smallest_size) for name, size in sizes.items()}
        return {name: last_digits(tensor, units[name]) for name, tensor in self._directions.items()}

    def _attach_to_rule(self, phase: Phase) -> Phase:
        rule = phase.rule
        if rule is None:
            return phase

        @wraps(rule.change, updated=())  # The checkpoint follows this to the state of the user's function.
        def change(model: nn.Module, sums: Mapping[str, Tensor], batch_size: int, **counters: int) -> Directions:
            changes = rule.change(model, sums, batch_size, **counters)
            chosen = self._exchange({f"the change of {name}": value for name, value in changes.items()})
            return dict(zip(changes, chosen, strict=True))

        return replace(phase, rule=replace(rule, change=change))

    @torch.no_grad()
    def _replace_gradients(self, model: nn.Module) -> None:
        parameters = []
        gradients = {}
        for name, parameter in model.named_parameters():
            if parameter.grad is not None:
                parameters.append(parameter)
                gradients[f"{name}.grad"] = parameter.grad
        for parameter, gradient in zip(parameters, self._exchange(gradients), strict=True):
            parameter.grad = gradient

    def _exchange(self, own: Directions) -> list[Tensor]:
        """Note one update's directions, and return the ones to follow in their place."""
        self._updates_done += 1
        if self._updates_done > 1:
            own = {f"{name} of update {self._updates_done}": tensor for name, tensor in own.items()}
        self._directions |= {name: tensor.detach().clone() for name, tensor in own.items()}

        if self.reference_folder is None:
            self._followed |= {name: rounded(tensor) for name, tensor in own.items()}
        elif not self._followed:
            self._followed, self._last_digits = pickling.load(_followed_file(self.reference_folder, self.step))
        return [_in_place_of(tensor, self._followed.get(name)) for name, tensor in own.items()]


def _in_place_of(own: Tensor, reference: Rounded | None) -> Tensor:
    """Return the reference's values on this rank's device, and in the memory format that a fused optimizer expects."""
    if reference is None or reference.values.shape != own.shape:
        return own
    if own.is_sparse:
        values = reference.values.to(own.device, own.dtype, copy=True)
    else:
        values = torch.empty_like(own).copy_(reference.values.to_dense())
    return values if reference.scale == 1 else values.mul_(reference.scale)
