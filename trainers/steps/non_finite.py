"""Naming the samples behind a loss or a gradient that is NaN or infinite."""

import math
from collections.abc import Sequence
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor, nn

from ..batching.batch import MicroBatch
from ..batching.nested import tensors_in
from ..distributed.context import DistributedContext
from ..errors import RunError, UsageError
from ..invariance.terms import NO_GRADIENT, StepOutputs
from ..progress import Scores
from .base import TrainStep

MAX_NAMED_SAMPLES = 16


class Evidence(IntEnum):
    """A bad input weighs most, since BatchNorm spreads one sample's NaN to the losses of all the others."""

    NONE = 0
    BAD_LOSS = 1
    BAD_INPUT = 2


HEADINGS = {
    Evidence.NONE: "Samples in the batch",
    Evidence.BAD_LOSS: "Samples with such a loss",
    Evidence.BAD_INPUT: "Samples whose input is not finite",
}


def reduce_to_scalar(tensors: Sequence[Tensor]) -> Tensor:
    """Return a number that is not finite if any value in `tensors` is not. This does not wait for the device."""
    if tensors and tensors[0].is_cpu:  # Here torch's norm would take twice as long.
        return torch.stack([tensor.sum() for tensor in tensors]).sum().abs()
    # In torch 2.11, a sparse tensor has no norm.
    return nn.utils.get_total_norm([tensor._values() if tensor.is_sparse else tensor for tensor in tensors])


def require_sound_step(
    totals: Scores, gradient: float, number: int, step: TrainStep, outputs: StepOutputs, dataset: Any
) -> None:
    """Raise, on all ranks together, unless the step with this `number` may be taken. `totals` are sums over them."""
    if not math.isfinite(totals.get("loss", 0)):
        raise _non_finite_error("loss", number, outputs, dataset, step.distributed)
    if not math.isfinite(gradient) and not step.skips_overflow():
        raise _non_finite_error("gradient", number, outputs, dataset, step.distributed)
    if totals.get("loss") and step.lacks_gradients():  # A loss of 0 may mean that no sample counts.
        raise UsageError(NO_GRADIENT)


def _non_finite_error(
    culprit: str, step: int, outputs: StepOutputs, dataset: Any, distributed: DistributedContext
) -> RunError:
    """Return the error for a step whose "loss" or "gradient" is not finite. All ranks must call this together."""
    evidence: dict[int, Evidence] = {}
    for rank_evidence in distributed.all_gather_object(_local_evidence(outputs)):
        evidence |= rank_evidence
    strongest = max(evidence.values())
    suspects = sorted(index for index, strength in evidence.items() if strength == strongest)

    names = ", ".join(_describe_sample(dataset, index) for index in suspects[:MAX_NAMED_SAMPLES])
    if len(suspects) > MAX_NAMED_SAMPLES:
        names += f" and {len(suspects) - MAX_NAMED_SAMPLES} more"
    return RunError(
        f"The {culprit} of step {step} is not finite, so the step was not taken. {HEADINGS[strongest]}: {names}.\n"
        "Check those samples, or run again with --resume and a lower --lr."
    )


def non_finite_parameters(model: nn.Module) -> list[str]:
    """Minus infinity does not count, since it may be a mask."""
    names = []
    for name, parameter in model.named_parameters():
        if parameter.is_floating_point() and (parameter.isnan() | parameter.isposinf()).any():
            names.append(name)
    return names


def _local_evidence(outputs: StepOutputs) -> dict[int, Evidence]:
    """Return what speaks against each of this rank's samples, by its index in the dataset."""
    evidence = {}
    for number, micro_batch in enumerate(outputs.batch):
        if micro_batch.is_padding:
            continue
        for row, index in enumerate(micro_batch.indices.tolist()):
            if not _has_finite_inputs(micro_batch, row):
                evidence[index] = Evidence.BAD_INPUT
            elif outputs.losses and not outputs.losses[number][row].isfinite():
                evidence[index] = Evidence.BAD_LOSS
            else:
                evidence[index] = Evidence.NONE
    return evidence


def _has_finite_inputs(micro_batch: MicroBatch, row: int) -> bool:
    per_sample = [tensor for tensor in tensors_in(micro_batch.data) if tensor.shape[:1] == micro_batch.keys.shape]
    return all(tensor[row].isfinite().all() for tensor in per_sample)


def _describe_sample(dataset: Any, index: int) -> str:
    return f"{index} ({dataset.sample_name(index)})" if hasattr(dataset, "sample_name") else str(index)
