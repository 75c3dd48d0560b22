"""What to tell a user who has run out of memory. An option is named only if changing it can help this job."""

import math
from dataclasses import dataclass

from anyrank.trainers.distributed.ranks import local_world_size
from anyrank.trainers.options import Options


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
        elif self._samples_at_once(options) == 1:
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

        text = ", ".join(remedies[:-1]) + ", or " * (len(remedies) > 1) + remedies[-1]
        return f"{cause}{text[0].upper()}{text[1:]}."

    def _samples_at_once(self, options: Options) -> int:
        parts = options.shards or options.accumulate * self.world_size
        return math.ceil(options.batch_size / parts)

    def _smaller_batches(self, options: Options, is_on_gpu: bool) -> list[str]:
        remedies = ["lower --batch-size"]
        if self.is_training:
            remedies.insert(0, "raise --shards" if options.shards else "raise --accumulate")
        if is_on_gpu and not options.shards:  # On a CPU, another process would share the same memory.
            remedies.append("add GPUs")
        return remedies
