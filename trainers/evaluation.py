"""Scores and pictures of the validation and test splits. Every sample counts once, on any number of ranks."""

from collections.abc import Callable
from contextlib import AbstractContextManager, closing
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from accelerate.utils import convert_to_fp32
from torch import Tensor
from torch.utils._pytree import tree_map
from torch.utils.data import Subset

from .batching.batch import Batch, MicroBatch, MicroBatchDataset
from .batching.loaders import Loaders
from .batching.sampler import MicroBatchSpec, evenly_spaced
from .batching.splits import collate_of
from .batching.stream import Stream, indexable
from .distributed.context import DistributedContext
from .errors import UsageError, warn
from .invariance.metric_objects import MetricAccumulator, split_off_metric_calls
from .invariance.precision import evaluation_autocast
from .invariance.terms import MEAN_PART, StepOutputs, Sums, add_to, add_up_shards, divide_means, per_sample_terms
from .memory.recovery import Recovery
from .options import Options
from .out_of_memory import ignoring_out_of_memory
from .progress import Scores
from .recipe import (
    Cases,
    CoupledLoss,
    Pictures,
    Probe,
    Recipe,
    RecipeFunction,
    SizedDataset,
    all_phases,
    sample_name,
    signature_of,
    single_updates,
)
from .steps.base import TermsHook, TrainStep

PICTURED_SAMPLES = 8


def _ignore_terms(_micro_batch: MicroBatch, _terms: Sums) -> None:
    pass


class Evaluator:
    """All ranks must call each method together. `after_batch` may raise, on all ranks at once, to cut one short."""

    def __init__(self, recipe: Recipe, recovery: Recovery, loaders: Loaders, after_batch: Callable[[], None]) -> None:
        self.recipe = recipe
        self.model = recipe.model
        self.recovery = recovery
        self.splitter = splitter = recovery.splitter
        self.context = splitter.context
        self.loaders = loaders
        self.distributed = splitter.distributed
        self.after_batch = after_batch

        self.sample_count = 0  # Of the split that was scored last.

        self._probe_train_set: Any = recipe.train
        if recipe.probe and isinstance(recipe.train, Stream):
            raise UsageError("A probe reads the training samples by their index, which an IterableDataset lacks.")
        if recipe.probe and recipe.probe.samples and recipe.probe.samples < len(recipe.train):
            indices = evenly_spaced(len(recipe.train), recipe.probe.samples)
            self._probe_train_set = Subset(recipe.train, indices)

    @torch.no_grad()
    def scores(self, dataset: SizedDataset | None, step: TrainStep, on_terms: TermsHook = _ignore_terms) -> Scores:
        """Return the means of the loss's terms and of the metrics, and the recipe's summary of them."""
        if not dataset:
            return {}
        self.model.eval()
        name = "the test" if dataset is self.recipe.test else "validation"
        means = self.recovery.evaluating(name, partial(self._means, dataset, step, on_terms))
        if self.recipe.summarize:
            summary = self.recipe.summarize(self.model, means)
            means |= {name: _as_tensor(value) for name, value in summary.items()}
        return {name: float(value) for name, value in means.items() if value.dim() == 0}

    def _means(self, dataset: SizedDataset, step: TrainStep, on_terms: TermsHook) -> Sums:
        sums: Sums = {}
        metric_objects = MetricAccumulator(self.recipe.metrics, self.distributed)
        self.sample_count = 0
        for batch in self.loaders.get(dataset).batches():
            add_to(sums, step.eval_step(batch, on_terms) | self._sum_metrics(batch, metric_objects, on_terms))
            self.sample_count += batch[0].global_batch_size
            self.after_batch()

        # Reduce sums and divide once. A mean of the ranks' means would be wrong for unequal shares.
        totals = self.distributed.all_reduce_sum(sums, "scores")
        totals = add_up_shards(totals)  # This does nothing without --shards.
        means = {name: total / self.sample_count for name, total in totals.items()}
        return divide_means(means) | metric_objects.compute()

    def scores_and_cases(self, dataset: SizedDataset, step: TrainStep) -> tuple[Scores, Sums]:
        """Also return each sample's value of every term that is one number, in the dataset's order.

        A term that is a mean has its micro-batch's value. `scores_and_own_cases` takes longer, and mends that.
        """
        cases = _Cases()
        scores = self.scores(dataset, step, cases.add)
        return scores, cases.gather(self.distributed, self.sample_count)

    @torch.no_grad()
    def scores_and_own_cases(self, dataset: SizedDataset, step: TrainStep) -> tuple[Scores, Sums]:
        """If some term is a mean over its batch, as a Hugging Face model's loss is, run each sample alone too."""
        in_batches = _Cases()
        scores = self.scores(dataset, step, in_batches.add)
        cases = in_batches.gather(self.distributed, self.sample_count)
        means = in_batches.means(self.distributed)
        if not means:
            return scores, cases

        options = self.loaders.options
        one_each = {"batch_size": options.shards or self.distributed.world_size, "accumulate": 1}
        loaders = Loaders(self.recipe, options.model_copy(update=one_each), self.distributed)
        compares_samples = any(
            isinstance(each.loss, CoupledLoss) for each in single_updates(all_phases(self.recipe)[-1])
        )
        alone = _Cases()
        with closing(loaders), self.splitter.turned_off():
            for batch in loaders.get(dataset).batches():
                if not compares_samples:  # Otherwise a sample has no loss of its own.
                    step.eval_step(batch, alone.add)
                self._sum_metrics(batch, None, alone.add)
                self.after_batch()
        own = alone.gather(self.distributed, self.sample_count)
        names = [name for name in cases if name in own or name not in means]
        return scores, {name: own[name] if name in means else cases[name] for name in names}

    @torch.no_grad()
    def probe(self, dataset: SizedDataset | None) -> Scores:
        probe = self.recipe.probe
        if not dataset or not probe:
            return {}
        self.model.eval()
        splits = (self._probe_train_set, dataset)
        scores = probe.score(
            *(self.recovery.evaluating("the probe", partial(self._embed, probe, each)) for each in splits)
        )
        return {name: float(value) for name, value in scores.items()}

    @torch.no_grad()
    def pictures(self, options: Options, step: TrainStep) -> Pictures:
        """Draw a few samples. A recipe that takes `cases` gets the best and the worst by its monitored score."""
        draw = self.recipe.pictures
        if not draw:
            return {}
        dataset = indexable(self.recipe.val or self.recipe.train)
        count = min(
            PICTURED_SAMPLES, len(dataset), options.samples_at_once, self.loaders.max_samples(False) or PICTURED_SAMPLES
        )
        indices = evenly_spaced(len(dataset), count)

        kwargs = {}
        if "cases" in signature_of(draw):
            _, terms = self.scores_and_cases(dataset, step)
            if self.recipe.monitor in terms:
                indices = _best_and_worst(terms[self.recipe.monitor], count, maximize=self.recipe.maximize)
            kwargs["cases"] = Cases(terms, indices, [sample_name(dataset, index) for index in indices])

        samples = MicroBatchDataset(dataset, self.distributed.dtype, collate_of(self.recipe, dataset, training=False))
        with ignoring_out_of_memory():
            micro_batch = samples.fetch(MicroBatchSpec.from_indices(indices), self.distributed.device)
            with self._autocast():
                return draw(self.model.eval(), micro_batch.data, **kwargs)
        if self.distributed.is_main:
            warn(f"The report has no pictures, since {count} sample(s) at a time ran out of memory.")
        return {}

    def run(
        self, function: Callable[..., Any], batch: Batch, finish: Callable[[Any, MicroBatch], Any] | None = None
    ) -> list[tuple[MicroBatch, Any]]:
        """Return each micro-batch with its result. That may be a single one, which holds the whole global batch.

        The function runs as the prepared model runs the loss: under autocast, with its results in float32.
        """
        recipe_function = RecipeFunction(function)

        def run_one(micro_batch: MicroBatch) -> Any:
            with self.context.running(micro_batch) as data, self._autocast():
                result = recipe_function(self.model, data, keys=micro_batch.keys, **self.context.counters)
            result = convert_to_fp32(result) if self.distributed.autocast_dtype else result
            return finish(result, micro_batch) if finish else result

        return self.splitter.evaluate(function, batch, lambda pieces: [(each, run_one(each)) for each in pieces])

    def _autocast(self) -> AbstractContextManager[None]:
        return evaluation_autocast(self.distributed.device, self.distributed.autocast_dtype)

    def _sum_metrics(self, batch: Batch, metric_objects: MetricAccumulator | None, on_terms: TermsHook) -> Sums:
        if not self.recipe.metrics:
            return {}
        keep_shapes = self.recipe.summarize is not None

        def as_terms(result: Any, micro_batch: MicroBatch) -> tuple[Sums, Any]:
            result, calls = split_off_metric_calls(result)
            terms = per_sample_terms(result, micro_batch.keys, default_name="metric", keep_shapes=keep_shapes)
            return self.splitter.sums_as_means(terms, micro_batch), calls

        outputs = StepOutputs(batch)
        for micro_batch, (terms, calls) in self.run(self.recipe.metrics, batch, as_terms):
            if metric_objects:
                metric_objects.add(calls, micro_batch)
            on_terms(micro_batch, terms)
            outputs.add(terms, micro_batch)
        if metric_objects:
            metric_objects.end_batch()
        return outputs.sums

    def _embed(self, probe: Probe, dataset: SizedDataset) -> Any:
        """Return every sample's embedding, in the dataset's order, on the CPU of every rank."""
        local_embeddings = []
        for batch in self.loaders.get(dataset).batches():
            for micro_batch, embeddings in self.run(probe.embed, batch):
                if not micro_batch.is_padding:
                    local_embeddings.append((micro_batch.indices, tree_map(Tensor.cpu, embeddings)))
            self.after_batch()

        gathered = chain.from_iterable(self.distributed.all_gather_object(local_embeddings))
        indices, chunks = zip(*gathered, strict=True)
        order = np.concatenate(indices).argsort()
        return tree_map(lambda *tensors: torch.cat(tensors)[order], *chunks)


class _Cases:
    """Collects each sample's value of every term that is one number."""

    def __init__(self) -> None:
        self.local_values: list[tuple[str, np.ndarray, Tensor]] = []

    def add(self, micro_batch: MicroBatch, terms: Sums) -> None:
        for name, values in terms.items():
            if values.dim() == 1 and not micro_batch.is_padding:
                self.local_values.append((name, micro_batch.indices, values.cpu()))

    def gather(self, distributed: DistributedContext, sample_count: int) -> Sums:
        cases: Sums = {}
        for name, indices, values in chain.from_iterable(distributed.all_gather_object(self.local_values)):
            if name not in cases:
                cases[name] = values.new_zeros(sample_count)
            cases[name][indices] = values
        return divide_means(cases)

    def means(self, distributed: DistributedContext) -> set[str]:
        """Return the terms that had one value for all samples of each micro-batch."""
        is_uniform: dict[str, bool] = {}
        for name, _, values in self.local_values:
            if len(values) > 1:
                is_uniform[name] = is_uniform.get(name, True) and bool((values == values[0]).all())
        gathered = distributed.all_gather_object(is_uniform)
        names = {name for each in gathered for name in each if all(other.get(name, True) for other in gathered)}
        return {match["term"] if (match := MEAN_PART.fullmatch(name)) else name for name in names}


def _as_tensor(score: Any) -> Tensor:
    return score if isinstance(score, Tensor) else torch.as_tensor(score, dtype=torch.float64)


def _best_and_worst(scores: Tensor, count: int, *, maximize: bool) -> list[int]:
    """A sample without a score, such as one with an empty mask, comes into it only if too few have one."""
    best_first = scores.double().argsort(descending=maximize, stable=True).tolist()
    scored = [index for index in best_first if not scores[index].isnan()]
    if len(scored) >= count:
        best_first = scored
    best_count = count // 2
    worst_count = count - best_count
    return best_first[:best_count] + best_first[-worst_count:]
