"""Counting the bytes that a GPU would hold: when each tensor was made and freed, and what it was for."""

import math
import sys
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

BLOCK_BYTES = 512  # torch's caching allocator rounds each tensor up to a multiple of this.

WEIGHTS = "weights"
GRADIENTS = "gradients"
OPTIMIZER_STATE = "optimizer_state"
ACTIVATIONS = "activations"
OWN_COPIES = "anyrank_copies"
PARTS = (WEIGHTS, GRADIENTS, OPTIMIZER_STATE, ACTIVATIONS, OWN_COPIES)

# A tensor that is made while one of these modules runs belongs to that part. The innermost call decides.
PART_BY_MODULE = {
    "accelerate.optimizer": OPTIMIZER_STATE,
    "anyrank.trainers.state.snapshot": OWN_COPIES,
    "anyrank.trainers.state.buffers": OWN_COPIES,
    "anyrank.trainers.state.checksums": OWN_COPIES,
    "anyrank.trainers.callbacks.ema": OWN_COPIES,
    "anyrank.trainers.batching.bursts": OWN_COPIES,
    "anyrank.trainers.steps.shards.tree_sum": OWN_COPIES,
    "anyrank.trainers.invariance.global_batch": OWN_COPIES,
    "anyrank.checks.probe.batch_checks": OWN_COPIES,
}
# The same for what the job is doing. Here the outermost call decides.
MOMENT_BY_MODULE = {
    "accelerate.optimizer": "the optimizer's step",
    "torch.autograd.graph": "the backward pass",
    "anyrank.checks.hooks.guards": "a guard's check",
    "anyrank.trainers.invariance.splitting.planner": "a check of how the batch is split",
    "anyrank.trainers.invariance.splitting.call_probe": "a check of how the batch is split",
}


@dataclass(slots=True)
class Allocation:
    size: int
    part: str
    layer: str | None
    made: int  # This and the next count allocations, and so serve as a clock.
    freed: float = math.inf


class Peak(NamedTuple):
    total: int
    moment: str
    parts: dict[str, int]
    layers: dict[str, int]  # From the one that holds the most to the one that holds the least.


class Ledger:
    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.stage = ""  # What the job is doing, such as "validation".
        self.part = ACTIVATIONS  # That of new tensors, unless the code that makes them says otherwise.
        self._names = {id(module): name for name, module in model.named_modules()}
        self._allocations: list[Allocation] = []
        self._live: dict[int, tuple[Allocation, Any]] = {}  # By the identity of the storage.
        self._held = 0
        self._peak = (0, 0, "")  # The bytes, the clock and the moment.

    def count(self, tensor: Tensor) -> None:
        """Count a tensor from now until it is freed. Its views share its storage, and so cost nothing."""
        for storage in storages_of(tensor):
            if id(storage) in self._live or hasattr(storage, "is_on_host"):
                continue
            size = math.ceil(storage.nbytes() / BLOCK_BYTES) * BLOCK_BYTES
            is_worth_a_look = size > BLOCK_BYTES or self._held + size > self._peak[0]
            part, layer, moment = self._describe_caller() if is_worth_a_look else (self.part, None, None)
            allocation = Allocation(size, part, layer, made=len(self._allocations))
            self._allocations.append(allocation)
            self._live[id(storage)] = (allocation, weakref.ref(storage, partial(self._free, id(storage))))
            self._held += size
            if self._held > self._peak[0]:
                self._peak = (self._held, allocation.made, f"{moment}, in {self.stage}" if moment else self.stage)

    def label(self, tensors: Iterable[Tensor], part: str, layer: str | None = None) -> None:
        """Say what these tensors have turned out to be, also for the time before now."""
        for tensor in tensors:
            self.count(tensor)
            for storage in storages_of(tensor):
                if id(storage) in self._live:
                    allocation, _ = self._live[id(storage)]
                    allocation.part = part
                    allocation.layer = allocation.layer if layer is None else layer

    def peak(self) -> Peak:
        total, clock, moment = self._peak
        parts = dict.fromkeys(PARTS, 0)
        layers: Counter[str] = Counter()
        for allocation in self._allocations:
            if allocation.made <= clock < allocation.freed:
                parts[allocation.part] += allocation.size
                if allocation.layer is not None:
                    layers[allocation.layer] += allocation.size
        return Peak(total, moment, parts, dict(layers.most_common()))

    def _free(self, key: int, _reference: object) -> None:
        allocation, _ = self._live.pop(key)
        allocation.freed = len(self._allocations)
        self._held -= allocation.size

    def _describe_caller(self) -> tuple[str, str | None, str | None]:
        """Read the part, the layer and the moment from the call stack. Hooks would turn a model's fast paths off."""
        part = layer = moment = None
        for frame in frames():
            module = frame.f_globals.get("__name__", "")
            part = part or PART_BY_MODULE.get(module)
            moment = MOMENT_BY_MODULE.get(module, moment)
            if layer is None and frame.f_code.co_name == "_call_impl":
                layer = self._names.get(id(frame.f_locals.get("self")))
        return part or self.part, layer, moment


def frames() -> Iterator[FrameType]:
    """Yield the running calls, from the innermost outwards."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def storages_of(tensor: Tensor) -> list[Any]:
    with torch._C.DisableTorchFunction():  # A subclass or a mode must not see these questions.
        if tensor.layout == torch.strided:
            return [] if tensor.is_meta else [tensor.untyped_storage()]
        with torch._C._DisableTorchDispatch():
            return [*storages_of(tensor._indices()), *storages_of(tensor._values())] if tensor.is_sparse else []


def is_on_host(tensor: Tensor) -> bool:
    """All tensors here are CPU tensors. Only those with this mark would be so in the real job too."""
    return any(hasattr(storage, "is_on_host") for storage in storages_of(tensor))


def mark_as_on_host(tensor: Tensor) -> Tensor:
    for storage in storages_of(tensor):
        storage.is_on_host = True
    return tensor
