"""A phase's optimizer and its learning rate schedule."""

import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from types import MethodType
from typing import Any, NamedTuple, get_args

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from .batching.loaders import GIVE_A_LENGTH
from .distributed.context import has_sparse_gradients
from .errors import UsageError
from .options import DEFAULT_LR, Options, Schedule
from .recipe import (
    MakeOptimizer,
    MakeScheduler,
    Phase,
    Recipe,
    required_arguments,
    signature_of,
    single_updates,
    term_name,
)
from .state.optimizer_state import LR_FIELDS, unwrap_optimizer

WORDS_FOR_A_TOTAL = ("num", "n", "total", "max", "train", "training")  # As in `num_training_steps`.


def make_optimizer(model: nn.Module, parameters: list[nn.Parameter], phase: Phase, options: Options) -> Optimizer:
    """Make the phase's optimizer, which is either the recipe's own or the one that --optimizer names.

    A recipe's optimizer keeps its learning rates, unless the phase or --lr gives one. Its parameter groups then
    keep their ratios.
    """
    lr: float | None = phase.lr or options.lr
    if phase.optimizer is not None:
        optimizer = _custom_optimizer(phase.optimizer, model, parameters, lr)
    elif phase.rule:
        optimizer = torch.optim.SGD(parameters, lr or DEFAULT_LR)
    else:
        optimizer = _built_in_optimizer(model, parameters, lr or DEFAULT_LR, options)

    rates = [group.get("initial_lr", group["lr"]) for group in optimizer.param_groups]
    scale = lr / rates[0] if lr and rates[0] else 1
    for group, rate in zip(optimizer.param_groups, rates, strict=True):
        group["lr"] = rate * scale
        group["initial_lr"] = rate * scale
    return optimizer


def _built_in_optimizer(model: nn.Module, parameters: list[nn.Parameter], lr: float, options: Options) -> Optimizer:
    fused = all(parameter.is_floating_point() for parameter in parameters)
    if options.optimizer == "adam":
        return torch.optim.Adam(parameters, lr, weight_decay=options.weight_decay, fused=fused)
    if options.optimizer == "adamw":
        return torch.optim.AdamW(parameters, lr, weight_decay=options.weight_decay, fused=fused)

    if has_sparse_gradients(model):  # torch's fused SGD refuses them.
        fused = False
    optimizer = torch.optim.SGD(parameters, lr, momentum=0.9, weight_decay=options.weight_decay, fused=fused)
    if fused:
        optimizer.register_step_pre_hook(_start_momentum_at_zero)
    return optimizer


def _start_momentum_at_zero(optimizer: Optimizer, *_args: Any) -> None:
    """Fused SGD makes momentum buffers only in its first step.

    It fails on a parameter that is first used later, and leaves them uninitialized if fp16 skips that step.
    """
    for parameter in optimizer.param_groups[0]["params"]:
        if parameter.grad is not None and optimizer.state[parameter].get("momentum_buffer") is None:
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)


def _custom_optimizer(
    given: MakeOptimizer | Optimizer, model: nn.Module, parameters: list[nn.Parameter], lr: float | None
) -> Optimizer:
    if isinstance(given, Optimizer):
        optimizer = given
    else:
        names = list(signature_of(given))
        first_argument = model if names[:1] == ["model"] else parameters
        if "lr" in names and (lr or "lr" in required_arguments(given)):
            optimizer = given(first_argument, lr=lr or DEFAULT_LR)
        else:
            optimizer = given(first_argument)
    _require_usable(optimizer, model)
    _accept_closure(optimizer)
    return optimizer


def _require_usable(optimizer: object, model: nn.Module) -> None:
    if not isinstance(optimizer, Optimizer):
        raise UsageError(
            f"`optimizer` gave a {type(optimizer).__name__}, not an optimizer. A scheduler belongs in `schedule`."
        )
    if isinstance(optimizer, torch.optim.LBFGS):
        raise UsageError("LBFGS evaluates the loss several times in a step, which the loop does not. Use another.")
    optimized = {parameter for group in optimizer.param_groups for parameter in group["params"]}
    if optimized - set(model.parameters()):
        raise UsageError(
            "The optimizer holds parameters that are not the model's, and would be neither synced nor saved. "
            "Put every module that learns into the model, for example with nn.ModuleDict."
        )


def _accept_closure(optimizer: Optimizer) -> None:
    """Accelerate calls `optimizer.step(None)`, and many hand-written optimizers take no closure in that place."""
    step = optimizer.step
    if list(signature_of(step))[:1] == ["closure"]:
        return

    def step_without_closure(_optimizer: Optimizer, closure: None = None) -> None:
        step()

    optimizer.step = MethodType(step_without_closure, optimizer)  # type: ignore[method-assign]


@contextmanager
def preserve_learning_rates(optimizer: object) -> Iterator[None]:
    """If a recipe has given an optimizer object, put its rates back after a phase, since another may use it too."""
    if not isinstance(optimizer, Optimizer):
        yield
        return
    saved = [{name: group[name] for name in LR_FIELDS if name in group} for group in optimizer.param_groups]
    try:
        yield
    finally:
        for group, rates in zip(optimizer.param_groups, saved, strict=False):
            for name in LR_FIELDS:
                group.pop(name, None)
            group.update(rates)


class PhaseLength(NamedTuple):
    epochs: int
    steps_per_epoch: int | None  # A stream need not have a length.

    @property
    def steps(self) -> int | None:
        return self.steps_per_epoch and self.epochs * self.steps_per_epoch


class LRSchedule:
    """Sets an optimizer's learning rates as a function of the step and the epoch within one phase.

    A recipe's scheduler does not go through `accelerator.prepare`, which would step it once for every process. It
    is not saved either: a resumed run steps it again from the start, with the same scores if it takes any.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        schedule: Schedule | MakeScheduler,
        length: PhaseLength,
        warmup: int,
        every: int = 1,
        *,
        requires_lr: bool = False,
    ) -> None:
        """The optimizer is used only in `every` so many steps, and a scheduler counts only those.

        With `requires_lr`, the user has given --lr, and a scheduler that ignores it is refused.
        """
        self.optimizer = unwrap_optimizer(optimizer)
        self.length = length
        self.warmup = warmup
        self.every = every

        self.shape: Schedule = "constant"
        self.scheduler: LRScheduler | None = None
        self._asked_for: dict[str, int] = {}  # The lengths that the scheduler was made with.
        self._scheduler_steps = 0
        if callable(schedule):
            self.scheduler = self._make_scheduler(schedule, requires_lr=requires_lr)
        elif schedule in get_args(Schedule):
            self.shape = schedule
        else:
            names = ", ".join(get_args(Schedule))
            raise UsageError(f"There is no schedule {schedule!r}. Choose {names} or a function.")
        if self.shape == "cosine" and length.steps is None:
            raise UsageError(f"A cosine schedule needs the number of steps, but the stream has none. {GIVE_A_LENGTH}")
        self._base_rates = self._get_rates()

    @property
    def plateau(self) -> ReduceLROnPlateau | None:
        return self.scheduler if isinstance(self.scheduler, ReduceLROnPlateau) else None

    def set_step(self, step: int, epoch: int) -> float:
        """Set the rates for a step. Both numbers count from 0 and never go back. Returns the first group's rate."""
        if self.scheduler and not self.plateau:
            target = self._scheduler_step_for(step, epoch)
            if target > self._scheduler_steps:
                with self._changing_base_rates():
                    for _ in range(self._scheduler_steps, target):
                        self.scheduler.step()
                self._scheduler_steps = target
        factor = lr_factor(self.shape, step, epoch, self.length, self.warmup)
        self._set_rates([rate * factor for rate in self._base_rates])
        return float(self._base_rates[0] * factor)

    def count_validation(self, score: float) -> None:
        if self.plateau:
            with self._changing_base_rates():
                self.plateau.step(score)

    def _scheduler_step_for(self, step: int, epoch: int) -> int:
        if self._asked_for.keys() == {"epochs"}:
            return epoch
        # A sampler or a stream may give more steps than were planned, and OneCycleLR would then raise.
        last_step = self._asked_for.get("steps", math.inf) - 1
        return int(min(step // self.every, last_step))

    @contextmanager
    def _changing_base_rates(self) -> Iterator[None]:
        """Schedulers build on the rates that they find, so the warm-up's factor is taken out first."""
        self._set_rates(self._base_rates)
        with warnings.catch_warnings(action="ignore"):  # torch warns if the optimizer has not stepped yet.
            yield
        self._base_rates = self._get_rates()

    def _make_scheduler(self, make: MakeScheduler, *, requires_lr: bool) -> LRScheduler:
        keywords = {}
        for name in required_arguments(make)[1:]:
            unit = _unit_of(name)
            if unit == "steps" and self.length.steps is None:
                raise UsageError(f"The schedule asks for `{name}`, but the stream has no length. {GIVE_A_LENGTH}")
            steps = math.ceil((self.length.steps or 0) / self.every)
            keywords[name] = self._asked_for[unit] = steps if unit == "steps" else self.length.epochs

        untouched = _copy_with_doubled_rates(self.optimizer) if requires_lr else None
        rate = self.optimizer.param_groups[0].get("initial_lr")
        scheduler = make(self.optimizer, **keywords)
        if untouched and self.optimizer.param_groups[0].get("initial_lr") != rate:
            # The scheduler has set a rate of its own, as OneCycleLR does. It may still have derived that from --lr.
            trial = make(untouched, **keywords)
            if trial.optimizer is untouched and trial.base_lrs == scheduler.base_lrs:
                raise UsageError(
                    f"--lr would have no effect, since the recipe's {type(scheduler).__name__} sets the rate itself. "
                    'Leave it out, or give the scheduler `optimizer.param_groups[0]["lr"]`.'
                )
        return scheduler

    def _get_rates(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups]

    def _set_rates(self, rates: list[float]) -> None:
        for group, rate in zip(self.optimizer.param_groups, rates, strict=True):
            group["lr"] = rate


def _unit_of(parameter: str) -> str:
    """A schedule's parameter is told the number of steps or of epochs, as its name says."""
    words = set(parameter.lower().split("_"))
    units = [unit for unit in ("steps", "epochs") if unit in words]
    if len(units) == 1 and words <= {*units, *WORDS_FOR_A_TOTAL}:
        return units[0]
    raise UsageError(
        f"`schedule` takes {parameter!r}, which anyrank cannot fill. After the optimizer, it may take `steps` or "
        "`epochs`, for their total number. Give any other parameter a value in the function."
    )


def _copy_with_doubled_rates(optimizer: Optimizer) -> Optimizer:
    doubled = copy(optimizer)
    doubled.param_groups = [
        group | {"lr": 2 * group["lr"], "initial_lr": 2 * group["lr"]} for group in optimizer.param_groups
    ]
    return doubled


def lr_factor(schedule: Schedule, step: int, epoch: int, length: PhaseLength, warmup: int = 0) -> float:
    """Return the share of the learning rate for a phase's `step` and `epoch`, which count from 0."""
    warmup_factor = min(1, (step + 1) / warmup) if warmup else 1
    match schedule:
        case "constant":
            return warmup_factor
        case "cosine":
            assert length.steps
            return warmup_factor * (1 + math.cos(math.pi * min(step, length.steps) / length.steps)) / 2
        case "linear":
            return warmup_factor * (1 - epoch / length.epochs)


class PhaseSchedules:
    """A schedule for each of a phase's optimizers."""

    def __init__(
        self, recipe: Recipe, phase: Phase, optimizers: Sequence[Optimizer], length: PhaseLength, options: Options
    ) -> None:
        self.schedules: dict[str, LRSchedule] = {}  # By the column of metrics that logs the rate.
        periods = [update.every for update in phase.updates] or [1]
        for update, optimizer, every in zip(single_updates(phase), optimizers, periods, strict=True):
            column = f"lr/{update.name}" if self.schedules else "lr"
            schedule = update.schedule or options.schedule
            has_lr = "lr" in options.given_now and options.lr is not None and not update.lr
            self.schedules[column] = LRSchedule(optimizer, schedule, length, options.warmup, every, requires_lr=has_lr)

        self._plateau_scores: list[dict[str, float]] = []
        self._watched: dict[str, str] = {}  # The score that each ReduceLROnPlateau is stepped with.
        for (column, each), update in zip(self.schedules.items(), single_updates(phase), strict=True):
            if each.plateau:
                loss_name = term_name(update, "loss") if phase.updates else "loss"
                self._watched[column] = _score_for_plateau(each.plateau, recipe, loss_name)

    @property
    def names(self) -> list[str]:
        return [type(each.scheduler).__name__ if each.scheduler else each.shape for each in self.schedules.values()]

    def set_step(self, step: int, epoch: int) -> dict[str, float]:
        return {column: schedule.set_step(step, epoch) for column, schedule in self.schedules.items()}

    def count_validation(self, scores: Mapping[str, float]) -> None:
        """Step each ReduceLROnPlateau. Every rank has the same scores, so all lower their rates together."""
        watched = {name: scores[name] for name in self._watched.values() if name in scores}
        if watched:
            self._plateau_scores.append(watched)
        for column, name in self._watched.items():
            if name in watched:
                self.schedules[column].count_validation(watched[name])

    def state_dict(self) -> dict[str, Any]:
        return {"plateau_scores": self._plateau_scores}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for scores in state["plateau_scores"]:
            self.count_validation(scores)


def _score_for_plateau(scheduler: ReduceLROnPlateau, recipe: Recipe, loss_name: str) -> str:
    """It follows the monitored score if that should move in the scheduler's direction, and else the loss."""
    if not recipe.val:
        raise UsageError("ReduceLROnPlateau needs validation scores. Give the recipe `val`, or pass --val-fraction.")
    maximizes = scheduler.mode == "max"
    if recipe.monitor not in (None, "loss") and recipe.maximize == maximizes:
        return str(recipe.monitor)
    if maximizes:
        raise UsageError(
            'ReduceLROnPlateau has mode="max", so name its score in the recipe: monitor="accuracy", maximize=True.'
        )
    return loss_name
