"""What to tell a user who has run out of memory. An option is named only if changing it can help this job."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ..distributed.context import DistributedContext
from ..distributed.ranks import local_world_size
from ..options import Options
from ..steps.update import Update
from ..steps.zero_redundancy import can_be_divided


@dataclass(frozen=True)
class MemoryUse:
    world_size: int
    has_gpu: bool
    options: Options | None = None  # As they apply to the recipe. None until the job runs batches.
    is_training: bool = False

    def advice(self, *, is_on_gpu: bool) -> str:
        """`is_on_gpu` says whether it is a GPU's memory that has run out, or the machine's."""
        options = self.options
        cause = ""
        remedies = []
        if options is None:
            cause = "No batch had run yet. "
        elif self.samples_at_once() == 1:
            cause = "Each rank already runs one sample at a time. "
        else:
            remedies += self._smaller_batches(options, is_on_gpu)

        if options and is_on_gpu == self.has_gpu:  # The model computes in the memory that has run out.
            if self.is_training and not options.recompute:
                remedies.append("use --recompute")
            if options.precision not in ("bf16", "fp16"):
                remedies.append("use --precision bf16")
        if not is_on_gpu:
            if options and (options.workers or (options.workers is None and self.has_gpu)):
                remedies.append("lower --workers")
            if local_world_size() > 1:  # Each has its own copy of the model and of the dataset.
                remedies.append("start fewer processes on this machine")
        remedies.append("make the model or the samples smaller" if options else "make the model or its data smaller")
        return cause + _one_of(remedies)

    def samples_at_once(self) -> int:
        options = self.options
        assert options
        share = math.ceil(options.batch_size / (options.shards or options.accumulate * self.world_size))
        return min(share, options.micro_batch_limit(training=self.is_training) or share)

    def _smaller_batches(self, options: Options, is_on_gpu: bool) -> list[str]:
        remedies = ["lower --batch-size"]
        if self.is_training:
            remedies.insert(0, "raise --shards" if options.shards else "raise --accumulate")
        if is_on_gpu and not options.shards:  # On a CPU, another process would share the same memory.
            remedies.append("add GPUs")
        return remedies


def advice_on_optimizer(updates: Sequence[Update], options: Options, distributed: DistributedContext) -> str:
    """No activation is left by the time of the update, so nothing that concerns the batch can help."""
    remedies = []
    if any(update.can_divide for update in updates):
        remedies.append("use --zero-redundancy")
    elif distributed.device.type != "cpu" and any(can_be_divided(update.optimizer) for update in updates):
        remedies.append("add GPUs, with --zero-redundancy")
    if options.ema:
        remedies.append("leave out --ema")
    return _one_of([*remedies, "choose an optimizer with less state", "train fewer parameters"])


def format_bytes(size: float) -> str:
    return f"{size / 2**30:.2f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"


def _one_of(remedies: Sequence[str]) -> str:
    text = ", ".join(remedies[:-1]) + ", or " * (len(remedies) > 1) + remedies[-1]
    return f"{text[0].upper()}{text[1:]}."
