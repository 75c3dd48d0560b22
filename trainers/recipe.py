"""What the loop needs to know about a model. Nothing here mentions a rank or a device."""

import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import Subset

from .errors import UsageError
from .modes import Modes
from .options import Schedule

if TYPE_CHECKING:
    from .batching.user_sampler import UserSampler

# A function that has one of these parameters, without a default, is told how far the run is.
COUNTERS = ("step", "epoch", "total_steps")
Counters = Mapping[str, int | None]
FINAL_LOSS = "final_loss"  # The validation loss, with the counters that the phase will end on.

Terms = Mapping[str, Tensor]  # The named values that a loss returns, such as "loss", "kl" and "accuracy".
Loss = Callable[..., Any]  # Returns a tensor, a `Mean`, or a dict of such.
Collate = Callable[[list[Any]], Any]
MakeOptimizer = Callable[..., Optimizer]
MakeScheduler = Callable[..., LRScheduler]


class SizedDataset(Protocol):
    """A map-style dataset with a length."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


@dataclass(frozen=True, kw_only=True)
class CoupledLoss:
    """A loss that compares samples, such as a contrastive one. It has two halves, so that it sees the global batch."""

    embed: Callable[..., Any]
    """`embed(model, batch)` returns a tensor with a row for each sample, or a tuple or dict of such tensors."""
    combine: Callable[..., Tensor | Terms]
    """`combine(model, embeddings)` gets those of the global batch, and returns its loss or a dict with a "loss"."""


@dataclass(frozen=True, kw_only=True)
class LocalRule:
    """Learning without gradients. It has two halves, so that it does not matter how a batch is split."""

    statistics: Callable[..., Terms]
    """`statistics(model, batch)` returns named sums over the samples. One named "loss" is only logged."""
    change: Callable[..., Terms]
    """`change(model, sums, batch_size)` gets the global batch's sums, and returns a direction by parameter name."""


@dataclass(frozen=True, kw_only=True)
class Probe:
    """Scores that fit something to the training samples' embeddings and test it on held-out ones: a linear probe."""

    embed: Callable[..., Any]
    """`embed(model, batch)` returns a tensor with a row for each sample, or a tuple or dict of such tensors."""
    score: Callable[[Any, Any], Mapping[str, Tensor | float]]
    """`score(training_embeddings, held_out_embeddings)` runs on the CPU and returns named scores."""
    every: int = 1
    """The number of validations between probes. The best weights are always probed at the end."""
    samples: int | None = None
    """The most training samples to fit to. They are evenly spaced, and never augmented."""


@dataclass(frozen=True, kw_only=True)
class Update:
    """One of several optimizer steps that are taken in turn on each batch, such as that of a GAN's discriminator."""

    name: str
    """It goes before the names of the terms, so the loss of the update "d" is logged as "d_loss"."""
    loss: Loss | CoupledLoss
    parameters: Callable[[Any], Iterable[nn.Parameter]] | None = None
    """`parameters(model)` returns what this update trains. The default is what its optimizer holds, or all."""
    optimizer: MakeOptimizer | Optimizer | None = None
    schedule: Schedule | MakeScheduler | None = None
    every: int = 1
    """It runs in the first step of a phase, and then in every so many steps."""

    def __post_init__(self) -> None:
        if not isinstance(self.every, int) or self.every < 1:
            raise UsageError(f"The update {self.name!r} has every={self.every!r}, but needs a positive whole number.")
        if self.parameters is not None and (not callable(self.parameters) or isinstance(self.parameters, nn.Module)):
            raise UsageError(
                f"The `parameters` of the update {self.name!r} must be a function, such as "
                "`lambda model: model.critic.parameters()`."
            )


@dataclass(frozen=True, kw_only=True)
class Phase:
    """Some epochs of training with a `loss`, a `rule` or `updates`. The recipe and the options fill in the rest."""

    name: str
    loss: Loss | CoupledLoss | None = None
    rule: LocalRule | None = None
    updates: Sequence[Update] = ()
    epochs: int | None = None
    lr: float | None = None
    parameters: Callable[[Any], Iterable[nn.Parameter]] | None = None
    """`parameters(model)` returns the parameters that the loss trains. The others are frozen during the phase."""
    optimizer: MakeOptimizer | Optimizer | None = None
    """Like a recipe's optimizer. By default, a rule takes a plain step along its direction."""
    schedule: Schedule | MakeScheduler | None = None

    def __post_init__(self) -> None:
        if (self.loss is not None) + (self.rule is not None) + bool(self.updates) != 1:
            raise UsageError(f"The phase {self.name!r} needs either a loss or a rule, or else a list of updates.")
        _require_valid_updates(self.updates)


def _require_valid_updates(updates: Sequence[Update]) -> None:
    if not all(isinstance(update, Update) for update in updates):
        raise UsageError("Each item of `updates` must be an anyrank.Update(name=..., loss=..., parameters=...).")
    if len({update.name for update in updates}) < len(updates):
        raise UsageError("Each update needs a name of its own.")
    if updates and min(update.every for update in updates) > 1:
        raise UsageError("Some steps would have no update. Give at least one of the updates every=1.")


@dataclass(frozen=True, kw_only=True)
class Batching:
    """What anyrank has found out about a recipe's batches, from its DataLoaders and from the dry run."""

    batch_size: int | None = None
    drop_last: bool = False
    shuffle: bool = True
    sampler: "UserSampler | None" = None
    workers: int | None = None
    worker_init_fn: Callable[[int], None] | None = None
    held_out_collates: Mapping[str, Collate | None] = field(default_factory=dict)  # For "validation" and "test".
    validates_like_test: bool = False  # Samples that were split off from `train` have the test set's transform.
    augment_mixes_samples: bool = False


class Source(NamedTuple):
    """The code of a user's recipe."""

    files: dict[str, str]  # The text of each file, by its name in the run's copy.
    network: dict[str, str]  # A description of each layer, and a checksum of each method of the user's modules.


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """A model, its data, and either a `loss`, a list of `updates` or a list of `phases`.

    A loss, `metrics`, `augment`, `embed` or `statistics` may have a parameter `keys`. It then gets one int64 for
    each sample, made from the seed, the epoch and the sample's index. `rand` and `randn` turn keys into noise.

    They may also have the parameters `step` and `epoch`, which count what is complete, and `total_steps`.
    """

    model: nn.Module
    train: Any
    """A Dataset, an IterableDataset, a DataLoader, a tensor, or a tuple of tensors. So are `val` and `test`."""
    val: Any = None
    test: Any = None
    loss: Loss | CoupledLoss | None = None
    """`loss(model, batch)` returns one value for each sample, or their mean, or a dict of such with a "loss"."""
    updates: Sequence[Update] = ()
    phases: Sequence[Phase] = ()
    metrics: Any = None
    """`metrics(model, batch)` is like a loss that returns a dict, but runs only for validation and test.

    It may also be a torchmetrics object or a dict of them, and the function may return such objects."""
    augment: Callable[..., Any] | None = None
    """`augment(batch)` returns another batch. It runs on the device, and only in training."""
    collate: Collate | None = None
    """`collate(samples)` returns a batch, like a DataLoader's `collate_fn`. It runs on the CPU."""
    optimizer: MakeOptimizer | Optimizer | None = None
    """An optimizer, its class, or a function of `(parameters)`, `(parameters, lr)` or `(model)` that makes one."""
    schedule: Schedule | MakeScheduler | None = None
    """`schedule(optimizer, steps)` returns a scheduler for each step, or `schedule(optimizer, epochs)` each epoch."""
    callbacks: Sequence[Any] = ()
    """Objects with any of the methods `on_step_end`, `on_validation_end`, `state_dict` and `load_state_dict`."""
    summarize: Callable[[Any, Terms], Terms] | None = None
    """`summarize(model, means)` gets each term's mean over a split, and returns scores that are not means."""
    probe: Probe | None = None
    diagnose: Callable[[Mapping[str, Any]], str | None] | None = None
    """`diagnose(row)` gets each row of metrics, and returns a warning or None. Each text is shown once."""
    pictures: Callable[..., Mapping[str, Any]] | None = None
    """`pictures(model, batch)` returns named stacks of images (count, 1 or 3, height, width) in [0, 1]."""
    predict: Callable[..., Any] | None = None
    """`predict(model, batch)` returns a tensor or a list with a row for each sample, or a tuple or dict of such."""
    groups: Sequence[Any] | None = None
    """A group for each training sample, such as its patient. --fold and --val-fraction keep each group whole."""
    unaugmented: Any = None
    """The samples of `train` without its random transforms. --fold and --val-fraction validate on these."""
    monitor: str | None = "loss"
    """The validation score for choosing the best weights and for early stopping. With None, the last are best."""
    maximize: bool = False
    description: str = ""
    """A line about the data, shown when the run starts."""
    facts: Mapping[str, Any] = field(default_factory=dict)
    """JSON to keep with the weights, such as the names of the classes."""
    skipped: Mapping[str, str] = field(default_factory=dict)
    """Files that were left out of the data, each with the reason, to keep in the run's summary."""
    _batching: Batching = field(default=Batching(), repr=False)
    _corrections: Sequence[str] = field(default=(), repr=False)  # A zoo model's `Parts.corrections`.
    _corrections_of_rules: Sequence[str] = field(default=(), repr=False)  # How its local rules have changed.
    _unused_options: Mapping[str, Any] = field(default_factory=dict, repr=False)  # With the values to record.
    _frozen_base: Mapping[str, int] = field(default_factory=dict, repr=False)  # See `frozen_base_checksums`.
    _source: Source | None = field(default=None, repr=False)
    _modes: Modes = field(default=None, repr=False)  # type: ignore[assignment]

    def __post_init__(self) -> None:
        if not isinstance(self.model, nn.Module):
            raise UsageError(f"`model` must be an instance of nn.Module, not {self.model!r}.")
        if self._modes is None or self._modes.model is not self.model:
            object.__setattr__(self, "_modes", Modes(self.model))
        if (self.loss is not None) + bool(self.updates) + bool(self.phases) != 1:
            raise UsageError("A recipe needs either a loss or a list of phases, or else a list of updates.")
        _require_valid_updates(self.updates)
        if len({phase.name for phase in self.phases}) < len(self.phases):
            raise UsageError("Each phase needs a name of its own.")


class Captioned(NamedTuple):
    """A picture for the report: a stack of images, each with a caption."""

    images: Tensor
    captions: Sequence[str]


class Grid(NamedTuple):
    """A picture for the report: a table of numbers, such as a confusion matrix."""

    values: Tensor
    rows: Sequence[str]
    columns: Sequence[str]


class Cases(NamedTuple):
    """What a `pictures` function gets if it has a parameter `cases`."""

    terms: Mapping[str, Tensor]  # Each term's value for every sample of the split.
    rows: Sequence[int]  # The indices of the samples in the batch that is drawn.
    names: Sequence[str]  # The names of those samples.


Pictures = Mapping[str, Tensor | Captioned | Grid]


def all_phases(recipe: Recipe) -> list[Phase]:
    """Return a recipe's phases, or its loss as the only phase, with its optimizer and schedule filled in."""
    phases = []
    for phase in recipe.phases or [Phase(name="train", loss=recipe.loss, updates=recipe.updates)]:
        optimizer = phase.optimizer
        if optimizer is None and not phase.rule:
            optimizer = recipe.optimizer
        phases.append(replace(phase, optimizer=optimizer, schedule=phase.schedule or recipe.schedule))
    return phases


def single_updates(phase: Phase) -> list[Phase]:
    """Return each of a phase's updates as a phase with one loss and one optimizer, or else the phase itself."""
    singles = []
    for update in phase.updates:
        single = Phase(
            name=update.name,
            loss=update.loss,
            lr=phase.lr,
            parameters=update.parameters,
            optimizer=update.optimizer or phase.optimizer,
            schedule=update.schedule or phase.schedule,
        )
        singles.append(single)
    return singles or [phase]


def term_name(update: Phase, name: str) -> str:
    """Return the name under which a term of one of several updates is logged."""
    return f"{update.name}_{name}"


def learning_functions(phase: Phase) -> list[Callable[..., Any]]:
    """Return the functions that make up a phase's losses or its rule."""
    functions: list[Callable[..., Any]] = []
    for single in single_updates(phase):
        if single.rule:
            functions += [single.rule.statistics, single.rule.change]
        elif isinstance(single.loss, CoupledLoss):
            functions += [single.loss.embed, single.loss.combine]
        elif single.loss is not None:
            functions.append(single.loss)
    return functions


def counters_used_by(recipe: Recipe) -> set[str]:
    """Return those of `step`, `epoch` and `total_steps` that some function of the recipe asks for."""
    functions: list[Any] = [function for phase in all_phases(recipe) for function in learning_functions(phase)]
    functions += [recipe.augment, recipe.metrics, recipe.probe.embed if recipe.probe else None]
    return {name for function in functions if function for name in required_arguments(function) if name in COUNTERS}


def sample_name(dataset: Any, index: int) -> str:
    if isinstance(dataset, Subset) and not hasattr(dataset, "sample_name"):
        return sample_name(dataset.dataset, int(dataset.indices[index]))
    return dataset.sample_name(index) if hasattr(dataset, "sample_name") else str(index)


class RecipeFunction:
    """One of a recipe's functions. It is offered `keys` and the counters by name, and gets those that it asks for."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self._positions: dict[str, float] = {}  # Where each parameter that it asks for stands in its signature.
        for position, (name, parameter) in enumerate(signature_of(function).items()):
            if name == "keys" or (name in COUNTERS and parameter.default is parameter.empty):
                self._positions[name] = math.inf if parameter.kind is parameter.KEYWORD_ONLY else position

    def wanted_after(self, positional_count: int) -> list[str]:
        """In `loss(model, epoch)`, the second parameter is the batch, whatever its name."""
        return [name for name, position in self._positions.items() if position >= positional_count]

    def __call__(self, *args: Any, **offered: Any) -> Any:
        kwargs = {name: offered[name] for name in self.wanted_after(len(args)) if name in offered}
        return self.function(*args, **kwargs)


def signature_of(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    """Return the parameters of a function, or of a module's `forward`, by name."""
    if isinstance(function, nn.Module):
        function = function.forward
    try:
        return inspect.signature(function).parameters
    except ValueError:  # A built-in function has no signature.
        return {}


def required_arguments(function: Callable[..., Any]) -> list[str]:
    """Return the names of a function's parameters that have no default."""
    variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    parameters = signature_of(function).values()
    return [each.name for each in parameters if each.default is each.empty and each.kind not in variadic]
