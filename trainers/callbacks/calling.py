"""Calling a recipe's callbacks. They run on every rank, so that what they do to the model is done everywhere."""

from collections.abc import Callable, Mapping
from inspect import Parameter
from typing import Any

import torch

from ..batching.loaders import Loaders
from ..batching.rng import make_key, seed_all_rngs
from ..errors import UsageError
from ..invariance.micro_batch import MicroBatchContext
from ..locations import definition_location
from ..progress import Progress, Scores
from ..recipe import COUNTERS, Recipe, required_arguments, signature_of
from ..state.encoding import can_encode
from ..state.python_state import cannot_save
from .dataset_changes import DatasetChanges
from .ema import ExponentialMovingAverage

HOOKS = ("on_step_end", "on_validation_end")
STATE_METHODS = ("state_dict", "load_state_dict")
ARGUMENTS = (*COUNTERS, "scores", "model", "log", "stop", "is_main")  # A hook gets those that it names.


class Callbacks:
    """All ranks must call `on_step_end` and `on_validation_end` together."""

    def __init__(
        self,
        recipe: Recipe,
        ema: ExponentialMovingAverage | None,
        loaders: Loaders,
        context: MicroBatchContext,
        progress: Progress,
        warn: Callable[[str], None],
    ) -> None:
        self.callbacks = [*recipe.callbacks, ema] if ema else list(recipe.callbacks)
        self.dataset_changes = DatasetChanges(recipe, on_change=loaders.reload)
        self.seed = loaders.options.seed
        self.distributed = loaders.distributed
        self.context = context
        self.progress = progress
        self.warn = warn
        self._hooks: dict[str, list[tuple[Callable[..., Any], list[str]]]] = {name: [] for name in HOOKS}
        for callback in self.callbacks:
            for name in HOOKS:
                if hasattr(callback, name):
                    hook = getattr(callback, name)
                    self._hooks[name].append((hook, arguments_of(hook)))
        self._step_may_stop = any("stop" in arguments for _, arguments in self._hooks["on_step_end"])

    def on_step_end(self, sums: Scores, samples: int) -> None:
        if not self._hooks["on_step_end"]:
            return
        logged, wants_to_stop = self._call("on_step_end", {name: total / samples for name, total in sums.items()})
        self.progress.from_callbacks |= logged
        if self._step_may_stop:
            votes = {"stop": torch.tensor(int(wants_to_stop), device=self.distributed.device)}
            self.progress.is_stopped_by_callback |= bool(self.distributed.all_reduce_sum(votes, "votes")["stop"])

    def on_validation_end(self, scores: Scores) -> Scores:
        """Return the scores together with what the main rank's callbacks have logged."""
        if not self._hooks["on_validation_end"]:
            return scores
        results = self.distributed.all_gather_object(self._call("on_validation_end", scores))
        self.progress.is_stopped_by_callback |= any(wants_to_stop for _, wants_to_stop in results)
        logged_by_main_rank, _ = results[0]
        return scores | logged_by_main_rank

    def state_dict(self) -> dict[str, Any]:
        """The attributes of a callback without a `state_dict` are saved with the recipe's other Python state."""
        states = []
        for callback in self._stateful():
            state = callback.state_dict()
            if not can_encode(state):
                self.warn(cannot_save(f"{callback.state_dict.__qualname__}()", state))
                state = None
            states.append(state)
        return {"callbacks": states, "datasets": self.dataset_changes.state_dict(self.warn)}

    def load_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        self.dataset_changes.load_state_dict(checkpoint["datasets"])
        states = checkpoint["callbacks"]
        stateful = self._stateful()
        if states and len(states) != len(stateful):
            raise UsageError(
                f"Cannot resume: the checkpoint has the state of {len(states)} callback(s), but the recipe has "
                f"{len(stateful)} with a `state_dict`. Undo that, or start afresh with another --out."
            )
        for callback, state in zip(stateful, states, strict=False):
            if state is not None:
                callback.load_state_dict(state)

    def _stateful(self) -> list[Any]:
        return [callback for callback in self.callbacks if hasattr(callback, "state_dict")]

    def _call(self, name: str, scores: Scores) -> tuple[Scores, bool]:
        """Return what the hooks have logged, and whether one of them wants to stop."""
        model = self.context.model
        logged: Scores = {}
        stops: list[bool] = []

        def log(name: str | Mapping[str, Any], value: Any = None) -> None:
            values = name if isinstance(name, Mapping) else {name: value}
            logged.update({str(key): float(number) for key, number in values.items()})

        offered = {"model": model, "log": log, "stop": lambda: stops.append(True), "is_main": self.distributed.is_main}
        offered |= self.context.counters
        modes = [(module, module.training) for module in model.modules()]
        trainable = [parameter.requires_grad for parameter in model.parameters()]

        seed_all_rngs(make_key(self.seed, name, self.progress.step))  # The ranks draw the same numbers.
        watching = self.dataset_changes.watching(thoroughly=name == "on_validation_end")
        with torch.no_grad(), self.context.suspended(), watching:
            for hook, arguments in self._hooks[name]:
                offered["scores"] = scores | logged
                hook(**{argument: offered[argument] for argument in arguments})

        for module, training in modes:
            module.training = training
        if trainable != [parameter.requires_grad for parameter in model.parameters()]:
            raise UsageError(
                "A callback has frozen or unfrozen parameters, which DDP and the optimizer would not follow. "
                "Use phases instead: anyrank.Phase(name=..., loss=..., epochs=..., parameters=...)."
            )
        return logged, bool(stops)


def arguments_of(hook: Callable[..., Any]) -> list[str]:
    parameters = signature_of(hook)
    if any(parameter.kind is Parameter.VAR_KEYWORD for parameter in parameters.values()):
        return list(ARGUMENTS)
    return [name for name in parameters if name in ARGUMENTS]


def require_valid_callback(callback: Any) -> None:
    """A hook that is never called would go unnoticed, so an unknown one is refused."""
    if isinstance(callback, type):
        raise UsageError(f"`callbacks` takes objects, not classes. Write {callback.__name__}().")
    name = type(callback).__name__
    known = f"A callback may have the methods {', '.join((*HOOKS, *STATE_METHODS))}."
    if not any(hasattr(callback, method) for method in (*HOOKS, *STATE_METHODS)):
        raise UsageError(f"The callback {name} has no hook. {known}")
    if hasattr(callback, "state_dict") != hasattr(callback, "load_state_dict"):
        raise UsageError(f"The callback {name} needs both `state_dict` and `load_state_dict`, or neither.")

    for method_name in dir(callback):
        method = getattr(callback, method_name) if method_name.startswith("on_") else None
        if not callable(method):
            continue
        location = definition_location(method)
        where = f"{location}: {name}.{method_name}" if location else f"{name}.{method_name}"
        if method_name not in HOOKS:
            raise UsageError(f"{where} would never be called. {known}")
        unknown = [parameter for parameter in required_arguments(method) if parameter not in ARGUMENTS]
        if unknown:
            raise UsageError(
                f"{where} takes {unknown[0]!r}, which anyrank cannot fill. A hook may take any of "
                f"{', '.join(ARGUMENTS)}, by name."
            )
