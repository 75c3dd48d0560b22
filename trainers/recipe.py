"""What the loop needs to know about a model. Nothing here mentions a rank or a device."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from .errors import UsageError
from .options import Schedule

Terms = Mapping[str, Tensor]  # The named values that a loss returns, such as "loss", "kl" and "accuracy".
Loss = Callable[..., Tensor | Terms]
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
    combine: Callable[[Any, Any], Tensor | Terms]
    """`combine(model, embeddings)` gets those of the global batch, and returns its loss or a dict with a "loss"."""


@dataclass(frozen=True, kw_only=True)
class LocalRule:
    """Learning without gradients. It has two halves, so that it does not matter how a batch is split."""

    statistics: Callable[..., Terms]
    """`statistics(model, batch)` returns named sums over the samples. One named "loss" is only logged."""
    change: Callable[[Any, Terms, int], Terms]
    """`change(model, sums, batch_size)` gets the global batch's sums, and returns a direction by parameter name."""


@dataclass(frozen=True, kw_only=True)
class Probe:
    """Scores that fit something to the training samples' embeddings and test it on held-out ones: a linear probe."""

    embed: Callable[..., Any]
    """`embed(model, batch)` returns a tensor with a row for each sample, or a tuple or dict of such tensors."""
    score: Callable[[Any, Any], Mapping[str, Tensor | float]]
    """`score(training_embeddings, held_out_embeddings)` runs on the CPU and returns named scores."""
    every: int = 1
    """The number of epochs between probes. The best weights are always probed at the end."""
    samples: int | None = None
    """The most training samples to fit to. They are evenly spaced, and never augmented."""


@dataclass(frozen=True, kw_only=True)
class Phase:
    """Some epochs of training with either a `loss` or a `rule`. The recipe and the options fill in the rest."""

    name: str
    loss: Loss | CoupledLoss | None = None
    rule: LocalRule | None = None
    epochs: int | None = None
    lr: float | None = None
    parameters: Callable[[Any], Iterable[nn.Parameter]] | None = None
    """`parameters(model)` returns the parameters that the loss trains. The others are frozen during the phase."""
    optimizer: MakeOptimizer | Optimizer | None = None
    """Like a recipe's optimizer. By default, a rule takes a plain step along its direction."""
    schedule: Schedule | MakeScheduler | None = None

    def __post_init__(self) -> None:
        if (self.loss is None) == (self.rule is None):
            raise UsageError(f"The phase {self.name!r} needs either a loss or a rule.")


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """A model, its data, and either a `loss` or a list of `phases`.

    A loss, `metrics`, `augment`, `embed` or `statistics` may have a parameter `keys`. It then gets one int64 for
    each sample, made from the seed, the epoch and the sample's index. `rand` and `randn` turn keys into noise.
    """

    model: nn.Module
    train: SizedDataset
    val: SizedDataset | None = None
    test: SizedDataset | None = None
    loss: Loss | CoupledLoss | None = None
    """`loss(model, batch)` returns one value for each sample, or their mean, or a dict of such with a "loss"."""
    phases: Sequence[Phase] = ()
    metrics: Loss | None = None
    """`metrics(model, batch)` is like a loss that returns a dict, but runs only for validation and test."""
    augment: Callable[..., Any] | None = None
    """`augment(batch)` returns another batch. It runs on the device, and only in training."""
    collate: Callable[[list[Any]], Any] | None = None
    """`collate(samples)` returns a batch, like a DataLoader's `collate_fn`. It runs on the CPU."""
    optimizer: MakeOptimizer | Optimizer | None = None
    """An optimizer, its class, or a function of `(parameters)`, `(parameters, lr)` or `(model)` that makes one."""
    schedule: Schedule | MakeScheduler | None = None
    """`schedule(optimizer, steps)` returns a scheduler for each step, or `schedule(optimizer, epochs)` each epoch."""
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
    monitor: str | None = "loss"
    """The validation score for choosing the best weights and for early stopping. With None, the last are best."""
    maximize: bool = False
    description: str = ""
    """A line about the data, shown when the run starts."""
    facts: Mapping[str, Any] = field(default_factory=dict)
    """JSON to keep with the weights, such as the names of the classes."""
    skipped: Mapping[str, str] = field(default_factory=dict)
    """Files that were left out of the data, each with the reason, to keep in the run's summary."""

    def __post_init__(self) -> None:
        if (self.loss is None) == (not self.phases):
            raise UsageError("A recipe needs either a loss or a list of phases.")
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
    for phase in recipe.phases or [Phase(name="train", loss=recipe.loss)]:
        optimizer = phase.optimizer
        if optimizer is None and phase.loss:
            optimizer = recipe.optimizer
        phases.append(replace(phase, optimizer=optimizer, schedule=phase.schedule or recipe.schedule))
    return phases


def sample_name(dataset: Any, index: int) -> str:
    return dataset.sample_name(index) if hasattr(dataset, "sample_name") else str(index)


class RecipeFunction:
    """One of a recipe's functions. It can be called with `keys=`, whether or not it has such a parameter."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.takes_keys = "keys" in signature_of(function)

    def __call__(self, *args: Any, keys: Tensor) -> Any:
        if self.takes_keys:
            return self.function(*args, keys=keys)
        return self.function(*args)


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
