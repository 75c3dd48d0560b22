"""A loss that compares samples, such as a contrastive loss, computed on the embeddings of the whole global batch.

Every micro-batch computes the loss of the whole batch, but backpropagates only into its own embeddings. The sum of
those gradients is the gradient of the whole batch. With gradient accumulation, a first pass without gradients
caches the embeddings of all micro-batches.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_map, tree_map_only

from ..batching.batch import Batch
from ..distributed.context import DistributedContext
from ..distributed.joining import among_zeros
from ..errors import UsageError
from ..recipe import CoupledLoss, RecipeFunction, Terms
from ..state.buffers import preserve_buffers
from .global_batch import gather_rows
from .micro_batch import MicroBatchContext
from .terms import divide_means, per_sample_terms


class GatheredLoss:
    """Makes a `CoupledLoss` look like any other loss to the training step."""

    def __init__(self, loss: CoupledLoss, context: MicroBatchContext, distributed: DistributedContext) -> None:
        self.embed = RecipeFunction(loss.embed)
        self.combine = RecipeFunction(loss.combine)
        self.context = context
        self.distributed = distributed
        self._cached: Any = None

    def cache_embeddings(self, batch: Batch) -> None:
        """Call this before each global batch. Without gradient accumulation, there is nothing to cache."""
        self._cached = None
        if len(batch) == 1:
            return
        model = self.context.model
        embeddings = []
        # Some kernels round differently without gradients. A shard must give the same bits with and without this pass.
        keeps_grad_mode = batch[0].shard is not None
        with preserve_buffers(model), nullcontext() if keeps_grad_mode else torch.no_grad():
            for micro_batch in batch:
                with self.context.running(micro_batch) as data, self.distributed.accelerator.autocast():
                    result = self.embed(model, data, keys=micro_batch.keys, **self.context.counters)
                    result = tree_map_only(Tensor, Tensor.detach, result)
                embeddings.append(result)
        self._cached = self._all_gather(batch, embeddings)

    def __call__(self, model: nn.Module, data: Any, keys: Tensor) -> Terms:
        return self._combine(model, self.embed(model, data, keys=keys, **self.context.counters))

    @torch.compiler.disable
    def _combine(self, model: nn.Module, local_embeddings: Any) -> Terms:
        micro_batch = self.context.micro_batch
        global_embeddings = self._cached
        if global_embeddings is None:
            global_embeddings = self._all_gather([micro_batch], [local_embeddings])

        def attach_gradient(gathered: Tensor, local: Tensor) -> Tensor:
            if not local.requires_grad:
                return gathered
            # This is zero, but carries the gradient back into this micro-batch's own rows.
            zeros = local - local.detach()
            # The step weights each micro-batch by its share of the global batch. That is right for parameters
            # that `combine` uses itself, which every micro-batch sees. No other sees these rows, so it is undone.
            zeros = zeros * (micro_batch.global_batch_size / len(local))
            return gathered + among_zeros([(zeros.to(gathered.dtype), micro_batch.offset)], len(gathered))

        # `combine` is cheap and sensitive to rounding, so it runs in full precision.
        with self.context.suspended(), torch.autocast(self.distributed.device.type, enabled=False):
            embeddings = tree_map(attach_gradient, global_embeddings, local_embeddings)
            result = self.combine(model, embeddings, **self.context.counters)
        terms = per_sample_terms(result, micro_batch.keys.new_empty(micro_batch.global_batch_size))
        return divide_means({name: values.mean(dtype=torch.float64) for name, values in terms.items()})

    def _all_gather(self, batch: Batch, embeddings: Sequence[Any]) -> Any:
        """Return all ranks' embeddings in the order of the global batch."""
        flattened = [tree_flatten(nested) for nested in embeddings]
        gathered = []
        for tensors in zip(*(leaves for leaves, _ in flattened), strict=True):
            parts = []
            for micro_batch, tensor in zip(batch, tensors, strict=True):
                if not isinstance(tensor, Tensor) or tensor.shape[:1] != micro_batch.keys.shape:
                    raise UsageError("A coupled loss's `embed` must return tensors with a row for each sample.")
                rows = tensor.to(self.distributed.dtype) if tensor.is_floating_point() else tensor
                parts.append((rows, micro_batch))
            gathered.append(gather_rows(parts, self.distributed, "the embeddings"))
        _, structure = flattened[0]
        return structure.unflatten(gathered)
