"""A call's rows may meet only in its backward pass, as in a Function that normalizes a gradient.

A recipe's calibration compares the gradients of its whole loss. A script has no such moment, so each call is tried.
"""

from collections.abc import Sequence
from contextlib import ExitStack

import torch
from torch import Tensor

from ...locations import user_location
from ...patches import without_reentrant_checkpoints
from .call_probe import MEAN, SAME, Axes, CannotSplit, Obstacle, Split, half_of, obstacle_from
from .reduction_probe import ReductionProbe

# A ReLU that rounding has flipped changes a gradient by much more than rounding itself does.
FACTOR_ON_TOLERANCE = 1000
MAX_TOLERANCE = 0.1


class GradientProbe(ReductionProbe):
    """After the outputs, it compares the gradients of the weights and of the arguments."""

    def _judge_rows(self, axes: Axes, rows: range) -> Split | Obstacle:
        verdict = super()._judge_rows(axes, rows)
        if isinstance(verdict, Obstacle):
            return verdict
        try:
            whole, first, second = self._gradients(verdict, rows)
        except CannotSplit as error:
            return obstacle_from(error)
        except Exception:  # The script may never backpropagate through all of these outputs.
            return verdict

        gaps = []
        sizes = []
        for expected, *parts in zip(whole, first, second, strict=True):
            actual = torch.add(*parts) if parts[0].shape == expected.shape else _concatenated(parts, expected)
            gaps.append((expected - actual).norm().double().cpu())
            sizes.append(expected.norm().double().cpu())
        tolerance = min(FACTOR_ON_TOLERANCE * self.watch.tolerance, MAX_TOLERANCE)
        if gaps and torch.stack(gaps).norm() > tolerance * torch.stack(sizes).norm():
            return Obstacle("the gradients of its rows depend on each other", user_location())
        return verdict

    def _gradients(self, split: Split, rows: range) -> list[list[Tensor]]:
        """Return those of all the rows, and those of each half."""
        weights = [each for each in self.call.module.parameters() if each.requires_grad]
        results = []
        divisor = None
        with ExitStack() as stack:
            stack.enter_context(without_reentrant_checkpoints())
            # The hooks of a checkpoint around this call must not see these tensors.
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor))
            for weight in weights:
                stack.enter_context(_without_hooks(weight))
            for half, part in ((None, rows), (0, rows[: len(rows) // 2]), (1, rows[len(rows) // 2 :])):
                trial = self._run(split.axes, part, torch.enable_grad(), divisor)
                divisor = divisor or half_of(trial.label_counts)
                pairs = [pair for pair in zip(trial.outputs, split.joins, strict=True) if _needs_gradient(pair[0])]
                starts = [_start(output, join, half) for output, join in pairs]
                inputs = [*weights, *filter(_needs_gradient, trial.arguments)]
                outputs = [output for output, _ in pairs]
                gradients = torch.autograd.grad(outputs, inputs, starts, retain_graph=True, materialize_grads=True)
                results.append([each.to_dense() for each in gradients])
                del trial, pairs, outputs
        return results


def _without_hooks(weight: Tensor) -> ExitStack:
    stack = ExitStack()
    if hooks := weight._backward_hooks:
        stack.callback(hooks.update, dict(hooks))
        hooks.clear()
    return stack


def _needs_gradient(value: object) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def _start(output: Tensor, join: int | str, half: int | None) -> Tensor:
    """Return a gradient for an output that differs from value to value, and is the same in the whole and the halves."""
    shape = list(output.shape)
    if isinstance(join, int) and half is not None:
        shape[join] *= 2
    start = torch.arange(1, 1 + torch.Size(shape).numel(), device=output.device).float().sin().view(shape).to(output)
    if half is None:
        return start
    if isinstance(join, int):
        return start.chunk(2, join)[half]
    return start / 2 if join in (MEAN, SAME) else start


def _concatenated(parts: Sequence[Tensor], whole: Tensor) -> Tensor:
    axis = next(axis for axis in range(whole.dim()) if parts[0].shape[axis] != whole.shape[axis])
    return torch.cat(list(parts), axis)
