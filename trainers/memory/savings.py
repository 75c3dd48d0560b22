"""The ways to save memory that leave a run's result as it is. Each is an option, and can begin at any step."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

from torch.nn.modules.batchnorm import _BatchNorm

from ..invariance.dry_run import DryRunner
from ..invariance.splitting.splitter import Splitter
from ..options import Options, flag
from ..state.buffers import parameters_likely_to_change
from ..state.saved_objects import is_small
from ..state.snapshot import nested_items
from ..steps.update import Update

Changes = dict[str, Any]  # New values of some options.

MAY_FAIL = ("recompute", "offload_activations")  # torch.func, for example, works with neither.
WHAT_THEY_DO = {
    "max_micro_batch": "runs at most {} sample(s) at a time in each process",
    "max_val_micro_batch": "validates at most {} sample(s) at a time in each process",
    "recompute": "recomputes activations",
    "offload_activations": "keeps activations in the machine's memory",
    "zero_redundancy": "divides the optimizer's state among the processes",
}


class Savings:
    """`runner` is that of the calibration. All ranks must make the same changes together."""

    def __init__(self, options: Options, runner: DryRunner, splitter: Splitter, cleanup: ExitStack) -> None:
        self.options = options  # With all changes so far.
        self.model = runner.model
        self.observed = runner.observed
        self.splitter = splitter
        self.context = splitter.context
        self.distributed = splitter.distributed
        self._recomputing = cleanup.enter_context(ExitStack())
        self._recomputes = False
        self._on_trial: list[str] = []  # The ways that this job has chosen by itself, and that some models cannot take.
        self._withdrawn: set[str] = set()
        self.context.written_through_data = self.observed.written_through_data
        self.apply({})

    def apply(self, changes: Changes, updates: Sequence[Update] = ()) -> None:
        self._on_trial += [name for name in MAY_FAIL if changes.get(name) and not getattr(self.options, name)]
        options = self.options = self.options.model_copy(update=changes)
        if options.recompute and not self._recomputes:
            from ..invariance.activation_checkpoint import activation_checkpointing  # It uses private parts of torch.

            self._recomputes = True
            self.context.changing = self._changing_tensors()
            self._recomputing.enter_context(activation_checkpointing(self.model, self.context))
        self.context.offloads_activations = options.offload_activations and self._has_gpu
        if options.micro_batch_limit(training=False):
            self.splitter.start_planning()
            self.splitter.watches_evaluation = True
        if options.zero_redundancy:
            for update in updates:
                update.divide()

    @property
    def is_on_trial(self) -> bool:
        """Whether an error may be the fault of a way that the user has not asked for."""
        return bool(self._on_trial)

    def withdraw(self) -> str:
        """Give up the latest way that is on trial, for the rest of this job. Returns the name of its option."""
        name = self._on_trial.pop()
        self._withdrawn.add(name)
        if name == "recompute":
            self._recomputing.close()
            self._recomputes = False
        self.apply({name: False})
        return name

    def flags_without_effect(self, updates: Sequence[Update]) -> Iterator[str]:
        """Yield a remark on each option that cannot save anything in this phase. The model must be in training mode."""
        cause = self.why_not_cut(training=True) if self.options.max_micro_batch else None
        if cause:
            yield f"--max-micro-batch has no effect on training, since {cause}. --recompute gives the same result."
        for update in updates if self.options.zero_redundancy and self.distributed.world_size > 1 else ():
            if not update.divided:
                yield (
                    f"--zero-redundancy has no effect on {type(update.optimizer).__name__}. It divides only "
                    "torch's own optimizers, without step hooks and with parameters of one dtype."
                )

    def micro_batch_limit(self, training: bool) -> int | None:
        """The loaders ask this before each pass, since one phase may train a BatchNorm that another has frozen."""
        limit = self.options.micro_batch_limit(training=training)
        return None if not limit or self.why_not_cut(training=training) else limit

    def why_not_cut(self, *, training: bool) -> str | None:
        """Say why smaller micro-batches would change the result, if they would. The model must be in that mode."""
        if self.options.shards:
            return "--shards has fixed the micro-batches"
        if not self.options.calibrate and not self.options.is_known_to_be_separable:
            return "only the calibration could tell how to split a batch"
        layers = [layer for layer in self.model.modules() if isinstance(layer, _BatchNorm)]
        if training in self.observed.batch_norm_modes or any(
            each.training or each.running_mean is None for each in layers
        ):
            return "BatchNorm takes its statistics over the batch"
        if training and self.context.rng_mode.has_fused_dropout:
            return "a fused kernel's dropout does not follow the samples"
        return None

    def has_blocks_to_recompute(self) -> bool:
        from ..invariance.activation_checkpoint import has_blocks

        return has_blocks(self.model, self.context)

    def leaner_ways(
        self, samples: int, updates: Sequence[Update], *, training: bool, has_backward: bool
    ) -> list[Changes]:
        """Return what is left to try on a global batch of so many `samples`, beginning with what costs least time."""
        options = self.options
        ways: list[Changes] = []
        share = math.ceil(max(samples, options.batch_size) / (options.accumulate * self.distributed.world_size))
        share = min(share, options.micro_batch_limit(training=training) or share)
        if share > 1 and not self.why_not_cut(training=training):
            ways.append({"max_micro_batch" if training else "max_val_micro_batch": math.ceil(share / 2)})
        if has_backward and not options.recompute and self.has_blocks_to_recompute():
            ways.append({"recompute": True})
        dividable = [update for update in updates if update.can_divide]
        if any(each.optimizer.state for each in dividable) and all(each.should_divide for each in dividable):
            ways.append({"zero_redundancy": True})
        if has_backward and not options.offload_activations and self._has_gpu:
            ways.append({"offload_activations": True})
        return [way for way in ways if self._withdrawn.isdisjoint(way)]

    def _changing_tensors(self) -> set[int]:
        likely = [each for module in self.model.modules() for each in parameters_likely_to_change(module)]
        written = [item for variable in self.observed.written.values() for item in nested_items(variable.value)]
        return set(map(id, [*filter(is_small, likely), *written]))

    @property
    def _has_gpu(self) -> bool:
        return self.distributed.device.type != "cpu"


def describe_changes(changes: Changes) -> str:
    return " and ".join(WHAT_THEY_DO[name].format(value) for name, value in changes.items())


def flags_for(changes: Changes) -> str:
    return " ".join(flag(name) if value is True else f"{flag(name)} {value}" for name, value in changes.items())
