"""A phase's optimizer and its learning rate schedule."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any, get_args

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from .checkpoint.optimizer_state import LR_FIELDS, unwrap_optimizer
from .errors import UsageError
from .options import DEFAULT_LR, Options, Schedule
from .recipe import MakeOptimizer, MakeScheduler, Phase, required_arguments, signature_of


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

    # torch's fused SGD refuses sparse gradients, such as those of nn.Embedding(sparse=True).
    if any(getattr(layer, "sparse", False) is True for layer in model.modules()):
        fused = False
    optimizer = torch.optim.SGD(parameters, lr, momentum=0.9, weight_decay=options.weight_decay, fused=fused)
    if fused:
        optimizer.register_step_pre_hook(_start_momentum_at_zero)
    return optimizer


def _start_momentum_at_zero(optimizer: Optimizer, *_args: Any) -> None:
    """Fused SGD makes momentum buffers only in its first step, and fails on a parameter that is first used later."""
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


class LRSchedule:
    """Sets an optimizer's learning rates as a function of the step within one phase.

    A recipe's scheduler does not go through `accelerator.prepare`, which would step it once for every process. It
    is not saved either: a resumed run steps it again from the start.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        schedule: Schedule | MakeScheduler,
        *,
        steps_per_epoch: int,
        epochs: int,
        warmup: int,
    ) -> None:
        self.optimizer = unwrap_optimizer(optimizer)
        self.steps_per_epoch = steps_per_epoch
        self.epochs = epochs
        self.warmup = warmup

        self.shape: Schedule = "constant"
        self.scheduler: LRScheduler | None = None
        self._interval = 1  # Optimizer steps for each step of the scheduler.
        self._scheduler_steps = 0
        if callable(schedule):
            self.scheduler = self._make_scheduler(schedule)
        elif schedule in get_args(Schedule):
            self.shape = schedule
        else:
            names = ", ".join(get_args(Schedule))
            raise UsageError(f"There is no schedule {schedule!r}. Choose {names} or a function.")
        self._base_rates = self._get_rates()

    def set_step(self, step: int) -> float:
        """Set the rates for `step`, which counts from 0 and never goes back. Returns the first group's rate."""
        if self.scheduler:
            self._advance(self.scheduler, step // self._interval)
        factor = lr_factor(self.shape, step, self.steps_per_epoch, self.epochs, self.warmup)
        self._set_rates([rate * factor for rate in self._base_rates])
        return float(self._base_rates[0] * factor)

    def _advance(self, scheduler: LRScheduler, target: int) -> None:
        if self._scheduler_steps >= target:
            return
        # Schedulers build on the rates that they find, so the warm-up's factor is taken out first.
        self._set_rates(self._base_rates)
        with warnings.catch_warnings(action="ignore"):  # torch warns if the optimizer has not stepped yet.
            for _ in range(self._scheduler_steps, target):
                scheduler.step()
        self._base_rates = self._get_rates()
        self._scheduler_steps = target

    def _make_scheduler(self, make: MakeScheduler) -> LRScheduler:
        lengths = {"steps": self.epochs * self.steps_per_epoch, "epochs": self.epochs}
        kwargs = {name: lengths[name] for name in required_arguments(make) if name in lengths}
        if kwargs.keys() == {"epochs"}:
            self._interval = self.steps_per_epoch
        scheduler = make(self.optimizer, **kwargs)
        if isinstance(scheduler, ReduceLROnPlateau):
            raise UsageError(
                "ReduceLROnPlateau is not a function of the step, so a run could not resume with it. "
                "Use --schedule cosine or MultiStepLR, and --patience to stop early."
            )
        return scheduler

    def _get_rates(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups]

    def _set_rates(self, rates: list[float]) -> None:
        for group, rate in zip(self.optimizer.param_groups, rates, strict=True):
            group["lr"] = rate


def lr_factor(schedule: Schedule, step: int, steps_per_epoch: int, epochs: int, warmup: int = 0) -> float:
    """Return the share of the learning rate for a phase's `step`, which counts from 0."""
    warmup_factor = min(1, (step + 1) / warmup) if warmup else 1
    match schedule:
        case "constant":
            return warmup_factor
        case "cosine":
            return warmup_factor * (1 + math.cos(math.pi * step / (steps_per_epoch * epochs))) / 2
        case "linear":
            epoch = step // steps_per_epoch
            return warmup_factor * (1 - epoch / epochs)
