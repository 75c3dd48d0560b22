"""Running a recipe's functions on a few chosen samples, in one process, without changing its model."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from itertools import product
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.utils._pytree import tree_leaves

from ..batching.loader import MicroBatch, MicroBatchDataset
from ..batching.loaders import count_epochs
from ..batching.nested import map_tensors, tensors_in
from ..batching.sampler import MicroBatchSpec
from ..batching.splits import collate_of, split_of
from ..batching.stream import indexable
from ..errors import UsageError
from ..guards.rollback import Rollback
from ..invariance.batchnorm import CrossRankBatchNorm, normalize_each_sample
from ..invariance.global_augment import Column, columns_of, with_rows_of
from ..invariance.micro_batch import MicroBatchContext
from ..invariance.precision import evaluation_autocast, has_half_weights, without_tf32
from ..invariance.random_ops import PerSampleRNGMode, RandomOp
from ..invariance.terms import NO_GRADIENT, Sums, loss_with_totals, mean_parts_of, per_sample_terms, sum_terms
from ..metrics.metric_objects import split_off_metric_calls
from ..options import Options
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
from .snapshot import Snapshot

# Before training, the batch has five samples. Each number stands for one of them.
WHOLE = (0, 1, 2, 3, 4)
FIRST_HALF = (0, 1)
SECOND_HALF = (2, 3, 4)

GRADIENT_PREFIX = "gradient of "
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


class DryRunner:
    def __init__(
        self,
        recipe: Recipe,
        device: torch.device,
        dtype: torch.dtype,
        rng_mode: PerSampleRNGMode | None = None,
        autocast_dtype: torch.dtype | None = None,
        counters: Sequence[Counters] = (FIRST_STEP,),
    ) -> None:
        """It runs in full precision. Only a model with half-precision weights may need the run's `autocast_dtype`."""
        self.recipe = recipe
        self.model = recipe.model
        self.device = device
        self.dtype = dtype
        self.rng_mode = rng_mode or PerSampleRNGMode()
        self.context = MicroBatchContext(recipe, _PerSampleNorm(), self.rng_mode)
        self.context.counters = counters[0]
        self.counters_to_try = counters
        self.has_half_weights = has_half_weights(self.model)
        self.autocast_dtype = autocast_dtype if self.has_half_weights else None

        self.has_seen_means = False
        self.has_seen_metric_objects = False

        self.seed = 0
        self.whole: tuple[int, ...] = WHOLE
        self.first_half: tuple[int, ...] = FIRST_HALF
        self.second_half: tuple[int, ...] = SECOND_HALF
        self._may_backward = True
        self._indices: Sequence[int] | None = None
        self._datasets: dict[tuple[int, bool], MicroBatchDataset] = {}

    def use_samples(self, indices: Sequence[int], seed: int) -> None:
        """During training, run the samples at these indices of the dataset in place of the usual five.

        Only their forward pass runs. DDP would take a backward pass for a part of the coming step.
        """
        self._may_backward = False
        self._indices = indices
        self.seed = seed
        self.whole = tuple(range(len(indices)))
        self.first_half = self.whole[: len(indices) // 2]
        self.second_half = self.whole[len(indices) // 2 :]

    def other_batches(self, count: int) -> list[Sequence[int]]:
        """Return batches of further samples, each as large as `whole`. During training there are none."""
        size = len(self.whole)
        return [] if self._indices else [range(start, start + size) for start in range(size, size * (count + 1), size)]

    @contextmanager
    def replacing_batch_norm(self) -> Iterator[None]:
        """Run the recipe inside this context."""
        with without_tf32(), self.context.batch_norm.installed(self.model):  # TF32's rounding would pass for a fault.
            yield

    @contextmanager
    def preserving_model(self) -> Iterator[None]:
        """Like `replacing_batch_norm`. Afterwards, the model and the recipe's variables are also as they were."""
        with self.replacing_batch_norm():
            self.initial_state = Snapshot(self.model)
            variables = Rollback(self.recipe, without=[*self.model.parameters(), *self.model.buffers()])
            try:
                yield
            finally:
                self.initial_state.restore()
                variables.restore()

    def collate(self, call: RecipeCall) -> Collate | None:
        return collate_of(self.recipe, call.dataset, training=call.training)

    def fetch(self, call: RecipeCall, samples: Sequence[int]) -> MicroBatch:
        key = (id(call.dataset), call.training)
        if key not in self._datasets:
            split = split_of(self.recipe, call.dataset, training=call.training)
            self._datasets[key] = MicroBatchDataset(call.dataset, self.dtype, self.collate(call), split)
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
        return {str(number): _as_real(tensor).cpu().double() for number, tensor in enumerate(tensors)}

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

        with torch.set_grad_enabled(call.enables_grad), tracer or nullcontext():
            if mixed:
                micro_batch = with_rows_of(micro_batch, self.context.augmented_as_a_whole(mixed), rows)
            with self.context.running(micro_batch) as data, evaluation_autocast(self.device, self.autocast_dtype):
                function = RecipeFunction(call.function)
                return function(self.model, data, keys=micro_batch.keys, **self.context.counters), micro_batch

    def learn_batch_axes(self, call: RecipeCall) -> None:
        """Show `rng_mode` the random ops of one call, on two samples and on three."""
        ops_of_two: list[RandomOp] = []
        ops_of_three: list[RandomOp] = []
        with self.rng_mode.recording(ops_of_two):
            self.forward(call, (0, 1))
        with self.rng_mode.recording(ops_of_three):
            self.forward(call, (0, 1, 0))
        self.rng_mode.learn(ops_of_two, ops_of_three)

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
            self.initial_state.restore()
        with torch.set_grad_enabled(call.has_gradient), warnings.catch_warnings(action="ignore"):
            result, micro_batch = self.forward(call, samples, tracer)
            sums = self._sum_result(
                call, result, micro_batch, backward=backward and call.has_gradient and self._may_backward
            )
        return {name: _as_real(value.detach().cpu().to_dense()).to(self.dtype) for name, value in sums.items()}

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
        if call.role in ("embed", "probe"):
            leaves = tree_leaves(result)
            return {f"embedding {number}": torch.as_tensor(leaf).sum(0) for number, leaf in enumerate(leaves)}

        result, metric_calls = split_off_metric_calls(result)
        self.has_seen_metric_objects |= bool(metric_calls)
        terms = per_sample_terms(result, micro_batch.keys, default_name="loss" if call.role == "loss" else "metric")
        sums = sum_terms(terms, micro_batch)
        self.has_seen_means |= call.role == "loss" and bool(mean_parts_of("loss", terms))
        if backward:
            sums |= self._gradients(loss_with_totals(terms))
        return sums

    def _gradients(self, losses: Tensor) -> Sums:
        trainable = {name: parameter for name, parameter in self.model.named_parameters() if parameter.requires_grad}
        if not trainable:
            return {}
        if losses.requires_grad:
            losses.sum().backward()
        elif len(losses) == len(WHOLE) and losses.any():
            raise UsageError(NO_GRADIENT)  # A loss of 0 may only mean that none of these samples count.

        gradients = {}
        for name, parameter in trainable.items():
            gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            gradients[GRADIENT_PREFIX + name] = gradient.to_dense()
        self.model.zero_grad()
        return gradients


def _as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def runs_without_error(runner: DryRunner) -> bool:
    """Whether the recipe's first loss or rule can run on two samples."""
    try:
        with runner.preserving_model():
            runner.run(recipe_calls(runner.recipe)[0], FIRST_HALF)
    except RuntimeError:
        return False
    return True


def initialize_lazy_modules(runner: DryRunner) -> None:
    """Run lazy layers, such as nn.LazyLinear, once, so that they have weights to sync and to optimize."""
    recipe = runner.recipe

    def has_lazy_tensors() -> bool:
        return any(map(nn.parameter.is_lazy, (*recipe.model.parameters(), *recipe.model.buffers())))

    if not has_lazy_tensors():
        return
    model = recipe.model
    lazy_modules = [module for module in model.modules() if isinstance(module, LazyModuleMixin)]
    variables = Rollback(recipe, without=[*lazy_modules, *model.parameters(), *model.buffers()])
    for call in recipe_calls(recipe):
        if not has_lazy_tensors():
            break
        micro_batch = runner.fetch(call, FIRST_HALF)
        data = micro_batch.data
        offered = {"keys": micro_batch.keys, **runner.context.counters}
        with torch.set_grad_enabled(bool(call.phase and call.phase.updates)):
            if recipe.augment:
                data = RecipeFunction(recipe.augment)(data, **offered)
            RecipeFunction(call.function)(recipe.model.eval(), data, **offered)
    variables.restore()
    if has_lazy_tensors():
        raise UsageError("A lazy layer never runs, and so has no shape. Remove it, or give it its sizes.")


def find_parts_without_gradient(runner: DryRunner) -> None:
    """Tell the recipe's `Modes` of each part in eval mode that the loss runs only under no_grad, or detaches."""
    modes = runner.recipe._modes
    parts = modes.set_apart()
    if not parts or any(phase.rule for phase in all_phases(runner.recipe)):
        return
    model = runner.model
    have_run: set[nn.Module] = set()
    have_gradient: set[nn.Parameter] = set()
    with suppress(Exception), ExitStack() as cleanup:  # The dry run meets any error again, and explains it.
        cleanup.enter_context(runner.preserving_model())
        cleanup.callback(model.zero_grad)
        for module in {module for part in parts for module in part.modules()}:
            cleanup.enter_context(module.register_forward_pre_hook(lambda module, _inputs: have_run.add(module)))

        calls = [call for call in recipe_calls(runner.recipe) if call.training]
        for call, counters in product(calls, runner.counters_to_try):
            runner.context.counters = counters
            result, _ = runner.forward(call, WHOLE)
            if call.role == "loss":
                result = loss_with_totals(per_sample_terms(result, torch.zeros(len(WHOLE), device=runner.device)))
            torch.autograd.backward([tensor.sum() for tensor in tensors_in(result) if tensor.requires_grad])
            have_gradient.update(parameter for parameter in model.parameters() if parameter.grad is not None)

        for part in parts:
            if not have_run.isdisjoint(part.modules()) and have_gradient.isdisjoint(part.parameters()):
                modes.without_gradient.add(part)
        modes.set_trained([parameter for parameter in model.parameters() if parameter.requires_grad])


class _PerSampleNorm(CrossRankBatchNorm):
    """Replaces BatchNorm during the dry run.

    BatchNorm mixes samples, but that is no fault, because training synchronizes it. Normalizing each sample by
    itself keeps the scale of the activations, and mixes nothing.
    """

    def batch_norm(self, x: Tensor, *_running: Any, weight: Any, bias: Any, **_kwargs: Any) -> Tensor:  # type: ignore[override]
        return normalize_each_sample(x, weight, bias)
