"""The phase that a run is in: which parameters it trains, with which step, and at which learning rates."""

import gc
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from torch import nn
from torch.optim import Optimizer

from .batching.loaders import count_steps_per_epoch, count_total_steps
from .errors import UsageError, another_run
from .invariance.splitting.splitter import Splitter
from .optim import PhaseLength, PhaseSchedules, preserve_learning_rates
from .options import Options
from .progress import Progress
from .recipe import Counters, Phase, Recipe, all_phases, single_updates, term_name
from .state.optimizer_settings import as_record, describe_optimizer, optimizer_changes
from .state.optimizer_state import load_optimizer_state, optimizer_state
from .steps.choose import make_train_step
from .steps.update import Update, update_of

UNKNOWN_STEPS = 10**6  # This stands for the last step of a stream that has no length.


class CurrentPhase:
    """A recipe with a plain `loss` has a single phase."""

    def __init__(
        self,
        recipe: Recipe,
        options: Options,
        splitter: Splitter,
        progress: Progress,
        warn: Callable[[str], None],
    ) -> None:
        self.recipe = recipe
        self.model = recipe.model
        self.options = options
        self.splitter = splitter
        self.distributed = splitter.distributed
        self.context = splitter.context
        self.progress = progress
        self.warn = warn

        self.all = all_phases(recipe)
        self._require_a_score_for_patience()
        self.steps_per_epoch = count_steps_per_epoch(recipe, options)
        self.total_steps = count_total_steps(recipe, options)
        self._trainable = {parameter for parameter in self.model.parameters() if parameter.requires_grad}
        self._cleanup = ExitStack()
        self._begin()

    @property
    def is_last(self) -> bool:
        return self.progress.phase + 1 == len(self.all)

    @property
    def is_in_last_epoch(self) -> bool:
        return self.progress.phase_epoch + 1 == self.epochs

    @property
    def epoch_title(self) -> str:
        title = f"epoch {self.progress.phase_epoch + 1}/{self.epochs}"
        return f"{self.spec.name} {title}" if self.recipe.phases else title

    def enter_next(self) -> None:
        self.progress.enter_next_phase()
        self.distributed.accelerator.free_memory()  # This lets go of the last phase's DDP wrapper.
        self._begin()
        gc.collect()  # This frees the last phase's optimizer.

    def update_counters(self) -> None:
        """Tell the recipe's functions how many steps and epochs are complete."""
        progress = self.progress
        epoch = progress.epoch + progress.has_finished_batches
        self.context.counters = {"step": progress.step, "epoch": epoch, "total_steps": self.total_steps}
        self.context.phase_step = progress.phase_step

    def final_counters(self) -> Counters:
        """Return the counters that this phase will end on."""
        progress = self.progress
        steps = self.epochs * self.steps_per_epoch if self.steps_per_epoch else UNKNOWN_STEPS
        epoch = progress.epoch - progress.phase_epoch + self.epochs
        return {"step": progress.phase_start + steps, "epoch": epoch, "total_steps": self.total_steps}

    def ever_trained(self) -> set[nn.Parameter]:
        """Return the parameters that any phase of the run trains."""
        return set().union(*map(self._trained_in, self.all))

    def updates(self) -> list[Update]:
        """Return those of all optimizers that may have state."""
        return self.step.updates + list(filter(None, map(update_of, self._later_optimizers().values())))

    def state_dict(self) -> dict[str, Any]:
        later = {name: optimizer_state(each, self.warn) for name, each in self._later_optimizers().items()}
        return {
            "schedules": self.schedules.state_dict(),
            "optimizer_settings": self.optimizer_settings,
            "later_optimizers": later,
            **self.step.state_dict(self.warn),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.schedules.load_state_dict(state["schedules"])
        self.step.load_state_dict(state)
        for name, optimizer in self._later_optimizers().items():
            if name in state["later_optimizers"]:
                load_optimizer_state(optimizer, state["later_optimizers"][name])

    def compare_optimizers(self, state: Mapping[str, Any]) -> list[str]:
        """Return how the learning rates differ from a checkpoint's, and refuse any other change of an optimizer."""
        changes: dict[str, str] = {}
        for name, old in state["optimizer_settings"].items():
            latest = state["updates"][name] if self.spec.updates else state
            changes |= optimizer_changes(old, self.optimizer_settings[name], latest["groups"])
        if changes.keys() - {"lr"}:
            raise another_run(changes.values())
        return list(changes.values())

    def close(self) -> None:
        self._freeze_all_but(self._trainable)
        self._cleanup.close()

    def _begin(self) -> None:
        self.spec = self.all[self.progress.phase]  # As the recipe describes it.
        self.epochs = self.spec.epochs or self.options.epochs
        self._freeze_all_but(self._needing_gradients_in(self.spec))

        self._cleanup.close()
        for update in single_updates(self.spec):
            self._cleanup.enter_context(preserve_learning_rates(update.optimizer))
        self.step = make_train_step(self.recipe, self.spec, self.options, self.splitter)
        length = PhaseLength(self.epochs, self.steps_per_epoch)
        self.schedules = PhaseSchedules(self.recipe, self.spec, self.step.optimizers, length, self.options)
        self.update_counters()

        groups = [group for optimizer in self.step.optimizers for group in optimizer.param_groups]
        optimized = {parameter for group in groups for parameter in group["params"]}
        self.recipe._modes.set_trained(self._trainable if self.spec.rule else optimized & self._trained_in(self.spec))
        self._record_optimizers()

    def _record_optimizers(self) -> None:
        self.optimizer_settings = {}
        updates = single_updates(self.spec)
        for update, optimizer, schedule in zip(updates, self.step.optimizers, self.schedules.names, strict=True):
            settings = describe_optimizer(self.model, optimizer) | {"schedule": schedule}
            self.optimizer_settings[update.name] = settings
            name = f"{self.spec.name}/{update.name}" if self.spec.updates and self.recipe.phases else update.name
            if self.progress.test is None or self.progress.phase_epoch < self.epochs:  # It will take steps.
                self.progress.optimizers[name] = as_record(settings)

    def _later_optimizers(self) -> dict[str, Optimizer]:
        """Return the optimizer objects that later phases will use. They may hold state from an earlier phase."""
        in_use = [update.optimizer for update in single_updates(self.spec)]
        later = {}
        for phase in self.all[self.progress.phase + 1 :]:
            for update in single_updates(phase):
                name = f"{phase.name}/{update.name}" if phase.updates else phase.name
                if isinstance(update.optimizer, Optimizer) and update.optimizer not in in_use:
                    later[name] = update.optimizer
        return later

    def _needing_gradients_in(self, phase: Phase) -> set[nn.Parameter]:
        return set(phase.parameters(self.model)) if phase.parameters else self._trainable

    def _trained_in(self, phase: Phase) -> set[nn.Parameter]:
        """A local rule may change any parameter."""
        return set(self.model.parameters()) if phase.rule else self._needing_gradients_in(phase)

    def _freeze_all_but(self, trainable: set[nn.Parameter]) -> None:
        for parameter in self.model.parameters():
            parameter.requires_grad_(parameter in trainable)

    def _require_a_score_for_patience(self) -> None:
        if self.options.patience and self.recipe.monitor == "loss" and all(phase.updates for phase in self.all):
            example = term_name(single_updates(self.all[-1])[-1], "loss")
            raise UsageError(
                '--patience watches the score "loss", which a recipe with `updates` does not have. '
                f'Name another in the recipe, such as monitor="{example}".'
            )
