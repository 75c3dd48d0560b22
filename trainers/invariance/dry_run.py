"""A dry run: a recipe's functions on a few chosen samples, in one process, without any trace in the recipe.

Calibration uses it to set training up, and anyrank's checks use it to look for faults.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ..batching.batch import MicroBatch, MicroBatchDataset
from ..batching.dataset_state import preserve_own_generators
from ..batching.loaders import count_epochs
from ..batching.nested import map_tensors, tensors_in
from ..batching.rng import fork_global_rngs, rand
from ..batching.sampler import MicroBatchSpec
from ..batching.splits import collate_of, split_of
from ..batching.stream import indexable
from ..errors import RunError, UsageError
from ..options import Options
from ..out_of_memory import free_memory
from ..recipe import (
    Collate,
    Counters,
    CoupledLoss,
    Phase,
    Recipe,
    RecipeFunction,
    all_phases,
    counters_used_by,
    single_updates,
)
from ..state.scopes import recipe_scopes
from ..state.snapshot import Snapshot, Variable
from .batchnorm import PerSampleNorm
from .device_asserts import raising_instead_of_asserting
from .global_batch import Column, columns_of, with_rows_of
from .metric_objects import split_off_metric_calls
from .micro_batch import MicroBatchContext
from .precision import evaluation_autocast, has_half_weights, without_tf32
from .randomness.plain import PlainRandomness
from .terms import NO_GRADIENT, Sums, add_to, loss_with_totals, mean_parts_of, per_sample_terms, sum_terms

# Before training, the batch has five samples. Each number stands for one of them.
WHOLE = (0, 1, 2, 3, 4)
FIRST_HALF = (0, 1)
SECOND_HALF = (2, 3, 4)

GRADIENT_PREFIX = "gradient of "
MAX_COMPARED_VALUES = 2**16
FIRST_STEP: Counters = {"step": 0, "epoch": 0, "total_steps": 1}


class RecipeCall(NamedTuple):
    """One of a recipe's per-sample functions, in training or in evaluation."""

    role: Literal["loss", "embed", "statistics", "metrics", "probe", "predict"]
    function: Callable[..., Any]
    dataset: Any
    training: bool
    phase: Phase | None = None
    update: Phase | None = None  # The phase itself, unless that has several updates.

    @property
    def has_gradient(self) -> bool:
        return self.training and self.role != "statistics"

    @property
    def enables_grad(self) -> bool:
        """Updates are validated with gradients enabled, for the sake of gradient penalties."""
        return self.has_gradient or bool(self.phase and self.phase.updates)


def recipe_calls(recipe: Recipe) -> list[RecipeCall]:
    """Return every way in which the loop calls the recipe on a micro-batch."""
    calls = []
    for phase in all_phases(recipe):
        calls += [_training_call(phase, update, indexable(recipe.train)) for update in single_updates(phase)]
    held_out = indexable(recipe.val or recipe.test)
    if held_out:
        calls += [call._replace(dataset=held_out, training=False) for call in calls]
        if recipe.metrics:
            calls.append(RecipeCall("metrics", recipe.metrics, held_out, training=False))
        if recipe.probe:
            calls.append(RecipeCall("probe", recipe.probe.embed, held_out, training=False))
    return calls


def evaluation_calls(recipe: Recipe) -> list[RecipeCall]:
    """Return the calls that score a split. A recipe without a held-out one may still score its training samples."""
    has_held_out = bool(recipe.val or recipe.test)
    calls = recipe_calls(recipe if has_held_out else replace(recipe, val=recipe.train))
    return [call for call in calls if not call.training]


def _training_call(phase: Phase, update: Phase, dataset: Any) -> RecipeCall:
    if update.rule:
        return RecipeCall("statistics", update.rule.statistics, dataset, True, phase, update)
    if isinstance(update.loss, CoupledLoss):
        return RecipeCall("embed", update.loss.embed, dataset, True, phase, update)
    assert update.loss
    return RecipeCall("loss", update.loss, dataset, True, phase, update)


def counters_to_try(recipe: Recipe, options: Options, total_steps: int | None) -> list[Counters]:
    """Code that asks for the step may change later on, so it is tried at the start, the middle and the end."""
    last_step = (total_steps or 10**6) - 1
    last_epoch = count_epochs(recipe, options) - 1
    moments = [(0, 0)]
    if counters_used_by(recipe):
        moments += [(last_step // 2, last_epoch // 2), (last_step, last_epoch)]
    return [{"step": step, "epoch": epoch, "total_steps": total_steps} for step, epoch in moments]


class NeedsActivations(RunError):
    """The recipe has begun to take gradients itself. Run it again, since its activations are kept from now on."""


@dataclass
class Observed:
    """What any dry run of a recipe has come across. A runner shares this with those that are renewed from it."""

    written: dict[str, Variable] = field(default_factory=dict)  # A forward pass has changed these in place.
    written_through_data: set[int] = field(default_factory=set)  # The identities of such weights, even if put back.
    overwritten: dict[int, Snapshot] = field(default_factory=dict)  # By the function's identity. See `StepStart.save`.
    batch_norm_modes: set[bool] = field(default_factory=set)  # Whether it was training, when BatchNorm took statistics.
    may_take_gradients: bool = True  # Whether the recipe's own code may, as a gradient penalty does.
    is_short_of_memory: bool = False  # Then activations wait in the host's memory.

    def note_written(self, variables: Iterable[Variable]) -> None:
        self.written |= {str(variable): variable for variable in variables}


class DryRunner:
    def __init__(
        self,
        recipe: Recipe,
        device: torch.device,
        dtype: torch.dtype,
        rng_mode: PlainRandomness | None = None,
        autocast_dtype: torch.dtype | None = None,
        counters: Sequence[Counters] = (FIRST_STEP,),
    ) -> None:
        """It runs in full precision. Only a model with half-precision weights may need the run's `autocast_dtype`."""
        self.recipe = recipe
        self.model = recipe.model
        self.device = device
        self.dtype = dtype
        self.rng_mode = rng_mode or PlainRandomness()
        self.batch_norm = PerSampleNorm()
        self.context = MicroBatchContext(recipe, self.batch_norm, self.rng_mode)
        self.context.counters = counters[0]
        self.counters_to_try = counters
        self._run_autocast_dtype = autocast_dtype
        self.has_half_weights = has_half_weights(self.model)
        self.autocast_dtype = autocast_dtype if self.has_half_weights else None

        self.observed = Observed()
        self.has_seen_means = False
        self.has_seen_metric_objects = False

        self.source: MicroBatchDataset | None = None  # With this, the samples come from there instead.
        self.remembers_samples = False
        self.seed = 0
        self.whole: tuple[int, ...] = WHOLE
        self.first_half: tuple[int, ...] = FIRST_HALF
        self.second_half: tuple[int, ...] = SECOND_HALF
        self._may_backward = True
        self._indices: Sequence[int] | None = None
        self._datasets: dict[tuple[int, bool], MicroBatchDataset] = {}

    def renewed(self, recipe: Recipe | None = None, rng_mode: PlainRandomness | None = None) -> "DryRunner":
        """Return a runner that starts afresh, and sees the model as it is now."""
        recipe = recipe or self.recipe
        rng_mode = rng_mode or self.rng_mode
        runner = DryRunner(recipe, self.device, self.dtype, rng_mode, self._run_autocast_dtype, self.counters_to_try)
        runner.observed = self.observed
        return runner

    def use_evenly_spaced(self, call: RecipeCall, count: int) -> None:
        self.use_samples([number * len(call.dataset) // count for number in range(count)], seed=0)

    def use_samples(self, indices: Sequence[int], seed: int, *, may_backward: bool = False) -> None:
        """Run the samples at these indices of the dataset in place of the usual five.

        During training only their forward pass may run. DDP would take a backward pass for a part of the step.
        """
        self._may_backward = may_backward
        self._indices = indices
        self.seed = seed
        self.whole = tuple(range(len(indices)))
        self.first_half = self.whole[: len(indices) // 2]
        self.second_half = self.whole[len(indices) // 2 :]

    def save_memory(self) -> bool:
        """Call this when memory has run out. Returns False if the runner has already been told."""
        was_short = self.observed.is_short_of_memory
        self.observed.is_short_of_memory = True
        if self._may_backward:  # Otherwise, any gradients are those of a real step.
            self.model.zero_grad()
        free_memory()
        return not was_short

    def use_fewer_samples(self) -> bool:
        """Keep about half of those from `use_samples`, around their middle. Returns False if only two are left."""
        assert self._indices
        cut = (len(self._indices) + 1) // 4
        if cut:
            self.use_samples(self._indices[cut:-cut], self.seed, may_backward=self._may_backward)
        return cut > 0

    @contextmanager
    def isolated(self, *, keeps_batch_norm: bool = False) -> Iterator[None]:
        """Run the recipe inside this context. Afterwards, it and all random generators are as they were."""
        with ExitStack() as stack:
            self.snapshot = Snapshot(recipe_scopes(self.recipe), during=stack)
            modules = set(self.model.modules())
            self.model_scopes = [scope for scope in self.snapshot.scopes if getattr(scope, "module", None) in modules]
            stack.callback(delattr, self, "snapshot")  # It is as large as the model.
            stack.callback(lambda: self.observed.note_written(self.snapshot.restore()))
            stack.enter_context(fork_global_rngs())
            for dataset in (self.recipe.train, self.recipe.val or self.recipe.test):
                stack.enter_context(preserve_own_generators(indexable(dataset)))
            stack.enter_context(raising_instead_of_asserting())
            stack.enter_context(without_tf32())  # TF32's rounding would pass for a fault.
            if not keeps_batch_norm:
                stack.enter_context(self.context.batch_norm.installed(self.model))
            yield

    def reset_model(self) -> None:
        """Closures, globals and random generators are not reset, so that they show in the next result."""
        self.observed.note_written(self.snapshot.restore(set(self.model_scopes), keep=self.snapshot.generators))

    def collate(self, call: RecipeCall) -> Collate | None:
        return collate_of(self.recipe, call.dataset, training=call.training)

    def fetch(self, call: RecipeCall, samples: Sequence[int]) -> MicroBatch:
        key = (id(call.dataset), call.training)
        if key not in self._datasets:
            split = split_of(self.recipe, call.dataset, training=call.training)
            dataset = self.source.dataset if self.source else call.dataset
            collate = self.source.collate if self.source else self.collate(call)
            self._datasets[key] = MicroBatchDataset(dataset, self.dtype, collate, split)
            self._datasets[key].remembered = {} if self.remembers_samples else None
        return self._datasets[key].fetch(self._spec(call, samples), self.device)

    def samples(self, call: RecipeCall, samples: Sequence[int]) -> list[Any]:
        """Return those samples as the collate function gets them."""
        return MicroBatchDataset(call.dataset, torch.float32, list).__getitems__(self._spec(call, samples)).data

    def _spec(self, call: RecipeCall, samples: Sequence[int]) -> MicroBatchSpec:
        if self._indices:
            indices = [self._indices[sample] for sample in samples]
        else:
            stride = len(call.dataset) // len(WHOLE) + 1  # Samples that lie far apart have different labels.
            indices = [sample * stride % len(call.dataset) for sample in samples]
        return MicroBatchSpec.from_indices(indices, self.seed)

    def inputs(self, call: RecipeCall, samples: Sequence[int]) -> Sums:
        """Return the tensors of those samples' batch, by their position in it."""
        tensors = tensors_in(self.fetch(call, samples).data)
        return {str(number): _as_real(tensor).double() for number, tensor in enumerate(tensors)}

    def augment(self, micro_batch: MicroBatch, seed: int) -> list[Column]:
        """Return the tensors that `augment` makes of a copy of the samples."""
        copy = micro_batch._replace(data=map_tensors(Tensor.clone, micro_batch.data), seed=seed)
        return columns_of(self.context.augmented_as_a_whole(copy).data)

    def forward(
        self, call: RecipeCall, samples: Sequence[int], tracer: AbstractContextManager[Any] | None = None
    ) -> tuple[Any, MicroBatch]:
        """Return what the recipe's function returns for some samples, and their micro-batch."""
        self.recipe._modes.train(call.training)
        micro_batch = self.fetch(call, samples)
        mixed = None
        if call.training and self.recipe._batching.augment_mixes_samples:
            mixed_samples, rows = self._samples_to_mix(samples)
            mixed = self.fetch(call, mixed_samples)

        self.context.offloads_activations = self.observed.is_short_of_memory
        batch_norm_calls = self.batch_norm.calls
        with torch.set_grad_enabled(call.enables_grad), self._dropping_activations(), tracer or nullcontext():
            if mixed:
                micro_batch = with_rows_of(micro_batch, self.context.augmented_as_a_whole(mixed), rows)
            with self.context.running(micro_batch) as data, evaluation_autocast(self.device, self.autocast_dtype):
                function = RecipeFunction(call.function)
                result = function(self.model, data, keys=micro_batch.keys, **self.context.counters)
        if self.batch_norm.calls > batch_norm_calls:
            self.observed.batch_norm_modes.add(call.training)
        return result, micro_batch

    def _dropping_activations(self) -> AbstractContextManager[Any]:
        """Without a backward pass, nothing needs them. In full precision, they could be the peak of the whole run."""
        if self._may_backward or self.observed.may_take_gradients:
            return nullcontext()

        def unpack(_nothing: None) -> Tensor:
            self.observed.may_take_gradients = True
            raise NeedsActivations

        return torch.autograd.graph.saved_tensors_hooks(lambda _tensor: None, unpack)

    def _samples_to_mix(self, samples: Sequence[int]) -> tuple[Sequence[int], Sequence[int]]:
        """Return the global batch to augment, and where `samples` stand in it. timm's Mixup needs an even size."""
        if self.rng_mode.is_recording:  # To show its batch axis, a random op has to grow with the samples.
            return (*samples, *samples), range(len(samples))
        padding = self.whole[: len(self.whole) % 2]
        return (*self.whole, *padding), samples

    def run(
        self,
        call: RecipeCall,
        samples: Sequence[int],
        *,
        reset: bool = True,
        backward: bool = False,
        tracer: AbstractContextManager[Any] | None = None,
    ) -> Sums:
        """Return sums over the samples. Those of the two halves of a batch must add up to those of the whole.

        With `reset`, the model starts from its initial state. With `backward`, the sums include the gradients.
        """
        if reset:
            self.reset_model()
        with torch.set_grad_enabled(call.has_gradient), warnings.catch_warnings(action="ignore"):
            result, micro_batch = self.forward(call, samples, tracer)
            sums = self._sum_result(
                call, result, micro_batch, backward=backward and call.has_gradient and self._may_backward
            )
        return {name: _as_real(value.detach().to_dense()).to(self.device, self.dtype) for name, value in sums.items()}

    def changed_by_splitting(self, call: RecipeCall, whole: Sums) -> list[str]:
        """Run the two halves, and return the names of the sums that do not add up to those of the `whole`."""
        halves = self.run(call, self.first_half, backward=True)
        add_to(halves, self.run(call, self.second_half, backward=True))
        return self.differences(whole, halves)

    def differences(self, first: Sums, second: Sums) -> list[str]:
        """Return the names of the sums that differ by more than rounding."""
        gradient_norms = [value.norm() for name, value in first.items() if name.startswith(GRADIENT_PREFIX)]
        largest_gradient = max(gradient_norms, default=0)

        def differs(name: str) -> bool:
            if first[name].shape != second[name].shape:
                return True
            gap = (first[name] - second[name]).norm()
            size = first[name].norm() + second[name].norm()
            floor = 1e-4
            if name.startswith(GRADIENT_PREFIX):
                floor += 1e-2 * largest_gradient  # Some gradients consist of nothing but rounding.
            return bool(size.isfinite() and gap > self._tolerance(name) * (size + floor))

        return [name for name in first if name in second and differs(name)]

    def _tolerance(self, name: str) -> float:
        if self.has_half_weights:
            return 5e-2
        if self.dtype == torch.float64:
            return 1e-8
        # In float32, one pixel or ReLU that rounding tips over moves a score or a gradient far more than a loss.
        return 1e-4 if name.partition("/")[0] == "loss" else 1e-2

    def _sum_result(self, call: RecipeCall, result: Any, micro_batch: MicroBatch, *, backward: bool) -> Sums:
        if call.role == "statistics":
            return dict(result)
        if call.role in ("embed", "probe", "predict"):
            return _sum_rows("embedding", result, micro_batch.keys)

        result, metric_calls = split_off_metric_calls(result)
        self.has_seen_metric_objects |= bool(metric_calls)
        terms = per_sample_terms(result, micro_batch.keys, default_name="loss" if call.role == "loss" else "metric")
        sums = sum_terms(terms, micro_batch) | _sum_rows("metric's argument", metric_calls, micro_batch.keys)
        self.has_seen_means |= call.role == "loss" and bool(mean_parts_of("loss", terms))
        if backward:
            sums |= self._gradients(loss_with_totals(terms))
        return sums

    def _gradients(self, losses: Tensor) -> Sums:
        trainable = {name: parameter for name, parameter in self.model.named_parameters() if parameter.requires_grad}
        if not trainable:
            return {}
        if losses.requires_grad:
            with self.rng_mode.during_dry_backward():
                losses.sum().backward()
        elif len(losses) == len(WHOLE) and losses.any():
            raise UsageError(NO_GRADIENT)  # A loss of 0 may only mean that none of these samples count.

        gradients = {}
        for name, parameter in trainable.items():
            gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            gradients[GRADIENT_PREFIX + name] = _evenly_spaced_values(gradient.to_dense())
        self.model.zero_grad()
        return gradients


def _sum_rows(name: str, result: Any, keys: Tensor) -> Sums:
    """Each sample's row has a weight of its own. A plain sum would be 0 for any rows that are centred on their mean."""
    sums = {}
    for number, leaf in enumerate(leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor | np.ndarray)):
        rows = _as_real(torch.as_tensor(leaf).detach().to(keys.device)).double()
        weights = rand(keys, dtype=torch.float64)
        if rows.dim() and len(rows) % len(keys) == 0:
            rows = rows.unflatten(0, (len(keys), -1)).sum(1)
            sums[f"{name} {number}"] = torch.tensordot(weights, rows, dims=1)
        else:
            sums[f"{name} {number}"] = rows.sum()
    return sums


def _evenly_spaced_values(gradient: Tensor) -> Tensor:
    """A part of a large gradient shows as much as the whole, and three copies of the whole may not fit on a GPU."""
    stride = gradient.numel() // MAX_COMPARED_VALUES | 1  # An odd stride visits all columns of the usual shapes.
    return gradient if stride == 1 else gradient.flatten()[::stride].clone()


def _as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
