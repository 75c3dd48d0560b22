"""What the loop knows about a recipe's random ops. Without calibration that is nothing, and torch draws as usual.

`per_sample.py` makes the draws follow the samples. It needs parts of torch that are not public, so only a run that
calibrates imports it.
"""

import re
from collections import Counter
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...locations import SourceLocation
from .call_sites import CallSite
from .noise import NoiseSpec

DROPOUT_FUNCTIONS = re.compile("drop|stochastic_depth|attention_forward")
Tape = list[NoiseSpec | None]


class RandomOp(NamedTuple):
    """One call to a random operator."""

    site: CallSite
    shape: torch.Size
    location: SourceLocation | None
    can_be_keyed: bool
    is_dropout: bool
    sees_whole_batch: bool = False  # Then every rank draws all of it alike, and it needs no keys.


@dataclass
class SitePlan:
    """How to draw at one call site."""

    op: RandomOp
    number: int
    batch_axis: int | None  # With None, the op is left alone.
    repeats: int = 1  # How often that axis holds the whole batch, as it does for two views that are concatenated.


class PlainRandomness:
    """Leaves every random op alone. `PerSampleRNGMode` explains each method."""

    advice = "Use `keys`, or --recompute for gradient checkpointing"  # For noise that cannot follow the samples.

    def __init__(self) -> None:
        super().__init__()
        self.plans: dict[CallSite, SitePlan] = {}
        self.unkeyed_ops: list[RandomOp] = []  # They depend on the batch size, but cannot be drawn from the keys.
        self.has_fused_dropout = False  # Whether a GPU's attention or RNN kernel draws a mask of its own.
        self.unkeyed_draws = 0  # How often one of `unkeyed_ops` has run.
        self.keys: Tensor | None = None
        self.has_seen_backward = False  # Whether the recipe itself takes gradients, as a gradient penalty does.

    @property
    def is_recording(self) -> bool:
        return False

    def copy(self) -> "PlainRandomness":
        """Return one for a dry run, which then cannot change how training draws."""
        return PlainRandomness()

    def begin_training(self, *, compiles: bool) -> None:
        pass

    def using_keys(self, keys: Tensor) -> AbstractContextManager[None]:
        return nullcontext()

    def during_dry_backward(self) -> AbstractContextManager[None]:
        return nullcontext()

    def on_whole_batch(self) -> AbstractContextManager[None]:
        return nullcontext()

    def on_rows(self, rows: range, count: int) -> AbstractContextManager[None]:
        return nullcontext()

    def trying_rows(self, rows: range, count: int) -> AbstractContextManager[None]:
        return nullcontext()

    def forget_trials(self) -> None:
        """These two serve `WholeBatchNoise`, which learns from a probe's trials and not from calibration."""

    def learn_from_trials(self) -> tuple[Any, ...]:
        return ()

    def position(self) -> Counter[int]:
        return Counter()

    def return_to(self, position: Counter[int]) -> None:
        pass

    def without_fused_dropout(self) -> AbstractContextManager[None]:
        return nullcontext()

    def taping(self, tape: Tape) -> AbstractContextManager[None]:
        return nullcontext()

    def replaying(self, tape: Tape) -> AbstractContextManager[None]:
        return nullcontext()
