"""Every shard starts from the same buffers, and what the shards make of them is combined after the step.

A buffer of floats, such as BatchNorm's running mean, becomes the average over the shards that have changed it,
weighted by their samples. Any other buffer, such as a counter, takes its value from shard 0, as it would under DDP.

A parameter that the forward pass changes is treated in the same way. Copying all parameters for each shard would
cost too much, so that goes only for those that the dry run sees change, and for those that look as if they might.
"""

from contextlib import suppress
from itertools import product

import torch
from torch import Tensor, nn

from ...batching.batch import MicroBatch
from ...invariance.dry_run import DryRunner, recipe_calls
from ...invariance.terms import Sums
from ...state.buffers import BufferPlace, assign, buffer_places, parameters_likely_to_change

# The names under which changed buffers go into a `TreeSum` begin with these.
WEIGHTED = "weighted sum of "
FROM_FIRST_SHARD = "shard 0's "


class ShardBuffers:
    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.places = buffer_places(model)
        self.include({parameter for module in model.modules() for parameter in parameters_likely_to_change(module)})

    def __contains__(self, tensor: object) -> bool:
        return any(place.get() is tensor for place in self.places.values())

    def include(self, parameters: set[nn.Parameter]) -> None:
        for path, module in self.model.named_modules():
            for key, parameter in module.named_parameters(recurse=False):
                if parameter in parameters:
                    self.places[f"{path}.{key}"] = BufferPlace(module._parameters, key)

    def include_those_that_change(self, runner: DryRunner, shard_size: int) -> None:
        """Run a shard through each of the recipe's functions, to see which parameters that changes."""
        with runner.isolated(), suppress(Exception):  # Training meets any error again, and says more.
            for counters, call in product(runner.counters_to_try, recipe_calls(runner.recipe)):
                runner.context.counters = counters
                runner.use_evenly_spaced(call, 2 * shard_size)
                runner.run(call, runner.second_half)
                values = [variable.value for variable in runner.snapshot.changed()]
                self.include({value for value in values if isinstance(value, nn.Parameter)})

    def summands(self, changed: Sums, shard: MicroBatch) -> Sums:
        """Turn a shard's changed buffers into tensors whose sums over the shards `combine` can use."""
        summands = {}
        for name, value in changed.items():
            has_fractions = value.is_floating_point() or value.is_complex()
            if has_fractions and value.shape == self._tensor(name).shape:
                # The last element sums the weights. In float64, the average of equal values is exactly that value.
                values = value.flatten().to(torch.promote_types(value.dtype, torch.float64))
                summands[WEIGHTED + name] = torch.cat([values, values.new_ones(1)]) * len(shard.keys)
            elif shard.shard == 0:
                summands[FROM_FIRST_SHARD + name] = value
        return summands

    def combine(self, sums: Sums) -> None:
        """Give the buffers their new values, and take those out of `sums`."""
        for name in self.places:
            weighted = sums.pop(WEIGHTED + name, None)
            if weighted is not None:
                average = weighted[:-1] / weighted[-1]
                assign(self._tensor(name), average.view(self._tensor(name).shape))
            if FROM_FIRST_SHARD + name in sums:
                assign(self._tensor(name), sums.pop(FROM_FIRST_SHARD + name))

    def _tensor(self, name: str) -> Tensor:
        place = self.places[name]
        return place.container[place.key]
