"""Running a recipe's functions on a few chosen samples, in one process, without changing its model."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ..batching.loader import MicroBatch, MicroBatchDataset
from ..batching.nested import tensors_in
from ..batching.sampler import MicroBatchSpec
from ..errors import UsageError
from ..invariance.batchnorm import CrossRankBatchNorm
from ..invariance.micro_batch import MicroBatchContext
from ..invariance.precision import evaluation_autocast, has_half_weights
from ..invariance.random_ops import PerSampleRNGMode
from ..invariance.terms import NO_GRADIENT, Sums, per_sample_terms, sum_terms
from ..recipe import CoupledLoss, Phase, Recipe, RecipeFunction, all_phases
from .snapshot import Snapshot

# Before training, the batch has five samples. Each number stands for one of them.
WHOLE = (0, 1, 2, 3, 4)
FIRST_HALF = (0, 1)
SECOND_HALF = (2, 3, 4)

GRADIENT_PREFIX = "gradient of "


class RecipeCall(NamedTuple):
    """One of a recipe's per-sample functions, in training or in evaluation."""

    role: Literal["loss", "embed", "statistics", "metrics", "probe"]
    function: Callable[..., Any]
    dataset: Any
    training: bool
    phase: Phase | None = None

    @property
    def has_gradient(self) -> bool:
        return self.training and self.role != "statistics"


def recipe_calls(recipe: Recipe) -> list[RecipeCall]:
    """Return every way in which the loop calls the recipe on a micro-batch."""
    calls = [_training_call(phase, recipe.train) for phase in all_phases(recipe)]
    held_out = recipe.val or recipe.test
    if held_out:
        calls += [call._replace(dataset=held_out, training=False) for call in calls]
        if recipe.metrics:
            calls.append(RecipeCall("metrics", recipe.metrics, held_out, training=False))
        if recipe.probe:
            calls.append(RecipeCall("probe", recipe.probe.embed, held_out, training=False))
    return calls


def _training_call(phase: Phase, dataset: Any) -> RecipeCall:
    if phase.rule:
        return RecipeCall("statistics", phase.rule.statistics, dataset, training=True, phase=phase)
    if isinstance(phase.loss, CoupledLoss):
        return RecipeCall("embed", phase.loss.embed, dataset, training=True, phase=phase)
    assert phase.loss
    return RecipeCall("loss", phase.loss, dataset, training=True, phase=phase)


class DryRunner:
    def __init__(
        self,
        recipe: Recipe,
        device: torch.device,
        dtype: torch.dtype,
        rng_mode: PerSampleRNGMode | None = None,
        autocast_dtype: torch.dtype | None = None,
    ) -> None:
        """It runs in full precision. Only a model with half-precision weights may need the run's `autocast_dtype`."""
        self.recipe = recipe
        self.model = recipe.model
        self.device = device
        self.dtype = dtype
        self.rng_mode = rng_mode or PerSampleRNGMode()
        self.context = MicroBatchContext(recipe, _PerSampleNorm(), self.rng_mode)
        self.has_half_weights = has_half_weights(self.model)
        self.autocast_dtype = autocast_dtype if self.has_half_weights else None

        self.seed = 0
        self.whole: tuple[int, ...] = WHOLE
        self.first_half: tuple[int, ...] = FIRST_HALF
        self.second_half: tuple[int, ...] = SECOND_HALF
        self._may_backward = True
        self._indices: Sequence[int] | None = None
        self._datasets: dict[int, MicroBatchDataset] = {}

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

    @contextmanager
    def replacing_batch_norm(self) -> Iterator[None]:
        """Run the recipe inside this context."""
        allow_tf32 = torch.backends.cudnn.allow_tf32
        torch.backends.cudnn.allow_tf32 = False  # Its rounding would pass for a fault.
        try:
            with self.context.batch_norm.installed(self.model):
                yield
        finally:
            torch.backends.cudnn.allow_tf32 = allow_tf32

    @contextmanager
    def preserving_model(self) -> Iterator[None]:
        """Like `replacing_batch_norm`. Afterwards, the model is also as it was."""
        with self.replacing_batch_norm():
            self.initial_state = Snapshot(self.model)
            try:
                yield
            finally:
                self.initial_state.restore()

    def fetch(self, call: RecipeCall, samples: Sequence[int]) -> MicroBatch:
        if self._indices:
            indices = [self._indices[sample] for sample in samples]
        else:
            stride = len(call.dataset) // len(WHOLE) + 1  # Samples that lie far apart have different labels.
            indices = [sample * stride % len(call.dataset) for sample in samples]
        if id(call.dataset) not in self._datasets:
            self._datasets[id(call.dataset)] = MicroBatchDataset(call.dataset, self.dtype, self.recipe.collate)
        return self._datasets[id(call.dataset)].fetch(MicroBatchSpec.from_indices(indices, self.seed), self.device)

    def inputs(self, call: RecipeCall, samples: Sequence[int]) -> Sums:
        """Return the tensors of those samples' batch, by their position in it."""
        tensors = tensors_in(self.fetch(call, samples).data)
        return {str(number): _as_real(tensor).cpu().double() for number, tensor in enumerate(tensors)}

    def forward(self, call: RecipeCall, micro_batch: MicroBatch) -> Any:
        """Return what the recipe's function returns."""
        self.model.train(call.training)
        with (
            torch.set_grad_enabled(call.has_gradient),
            self.context.running(micro_batch) as data,
            evaluation_autocast(self.device, self.autocast_dtype),
        ):
            return RecipeFunction(call.function)(self.model, data, keys=micro_batch.keys)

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
        micro_batch = self.fetch(call, samples)
        with torch.set_grad_enabled(call.has_gradient), warnings.catch_warnings(action="ignore"):
            with tracer or nullcontext():
                result = self.forward(call, micro_batch)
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
        return 1e-4 if name == "loss" else 1e-2

    def _sum_result(self, call: RecipeCall, result: Any, micro_batch: MicroBatch, *, backward: bool) -> Sums:
        if call.role == "statistics":
            return dict(result)
        if call.role in ("embed", "probe"):
            leaves = tree_leaves(result)
            return {f"embedding {number}": torch.as_tensor(leaf).sum(0) for number, leaf in enumerate(leaves)}

        terms = per_sample_terms(result, micro_batch.keys, default_name="loss" if call.role == "loss" else "metric")
        sums = sum_terms(terms, micro_batch)
        if backward:
            sums |= self._gradients(terms["loss"])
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


def initialize_lazy_modules(recipe: Recipe, device: torch.device, dtype: torch.dtype) -> None:
    """Run lazy layers, such as nn.LazyLinear, once, so that they have weights to sync and to optimize."""

    def has_lazy_tensors() -> bool:
        return any(map(nn.parameter.is_lazy, (*recipe.model.parameters(), *recipe.model.buffers())))

    for call in recipe_calls(recipe):
        if not has_lazy_tensors():
            return
        micro_batch = DryRunner(recipe, device, dtype).fetch(call, FIRST_HALF)
        data = micro_batch.data
        with torch.no_grad():
            if recipe.augment:
                data = RecipeFunction(recipe.augment)(data, keys=micro_batch.keys)
            RecipeFunction(call.function)(recipe.model.eval(), data, keys=micro_batch.keys)
    if has_lazy_tensors():
        raise UsageError("A lazy layer never runs, and so has no shape. Remove it, or give it its sizes.")


class _PerSampleNorm(CrossRankBatchNorm):
    """Replaces BatchNorm during the dry run.

    BatchNorm mixes samples, but that is no fault, because training synchronizes it. Normalizing each sample by
    itself keeps the scale of the activations, and mixes nothing.
    """

    def batch_norm(self, x: Tensor, *_running: Any, weight: Any, bias: Any, **_kwargs: Any) -> Tensor:  # type: ignore[override]
        return torch.group_norm(x, 1, weight, bias) if x.numel() else x
