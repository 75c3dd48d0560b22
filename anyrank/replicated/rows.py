"""What makes BatchNorm and the random operators treat a piece's rows as a part of the whole batch."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from anyrank.trainers.invariance.batchnorm import CrossRankBatchNorm
from anyrank.trainers.invariance.randomness.whole_batch_noise import WholeBatchNoise
from anyrank.trainers.patches import replacing

from .ranks import ranks


class ScriptBatchNorm(CrossRankBatchNorm):
    def _all_reduce(self, tensor: Tensor) -> Tensor:
        return ranks.sum_over_ranks(f"the statistics of {self._layer_description}", None, tensor).detach()


class ScriptRows:
    def __init__(self) -> None:
        self.uses_compile = False
        self.uses_inductor = False
        self.rng_mode: Any = WholeBatchNoise(self._is_compiled_noise_different)
        self.batch_norm: CrossRankBatchNorm

    def begin(self) -> None:
        """Call this once the ranks have joined."""
        self.batch_norm = ScriptBatchNorm(ranks.group(ranks.device), ranks.collectives)
        self.batch_norm.enabled = False
        self.batch_norm.layers_in_pieces = WeakSet()

    def note_compile(self, real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Stands in for `torch.compile`."""
        self.uses_compile = True
        self.uses_inductor |= kwargs.get("backend") in (None, "inductor")
        return real(*args, **kwargs)

    def _is_compiled_noise_different(self) -> bool:
        return self.uses_inductor and not torch._inductor.config.fallback_random

    @contextmanager
    def on_rows(self, rows: range, count: int, *, is_padding: bool) -> Iterator[None]:
        self.batch_norm.is_padding = is_padding
        with replacing(self.batch_norm, "enabled", True), self.rng_mode.on_rows(rows, count):
            yield
