"""Estimating how much of a forward pass is split, and saying so in one line. This is advice on speed."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor

from ...locations import SourceLocation, user_location
from .call_probe import Obstacle

PRODUCTS = ("matmul", "__matmul__", "mm", "bmm", "cdist")
# About so many square matrices do these apply.
WIDE_LAYERS = {"multi_head_attention_forward": 4, "lstm": 8, "lstm_cell": 8, "gru": 6, "gru_cell": 6}
MUCH = 0.3  # If more than this share of the work runs on every rank, the line names the cause.
MAX_NAMES = 4


class Work:
    """Counts one multiplication or one value as a unit. This rank's rows stand for those of all ranks."""

    def __init__(self, *, counts_all: bool = True) -> None:
        self.counts_all = counts_all  # Otherwise what needs no gradient, such as an optimizer, counts only in a module.
        self.factor = 0.0  # Within a split call, the rows of all ranks for each of this rank's. Otherwise it is 0.
        self.is_paused = False
        self.obstacle: Obstacle | None = None  # That of the innermost module which is running on every rank.
        self.split_names: dict[str, None] = {}
        self.unsplit_names: dict[str, None] = {}
        self._split = 0.0
        self._unsplit: Counter[Obstacle] = Counter()

    def add(self, function: Any, args: Any, result: Any) -> None:
        output = result[0] if isinstance(result, tuple) and result else result
        if self.is_paused or not isinstance(output, Tensor) or output.is_nested:
            return
        each = _units_for_each_value(getattr(function, "__name__", ""), args)
        is_view = type(output) is Tensor and output._base is not None  # A subclass is always a view of a plain tensor.
        units = 0 if is_view and each == 1 else output.numel() * each
        if self.factor:
            self._split += self.factor * units
        elif self.obstacle or self.counts_all or torch.is_grad_enabled():
            self._unsplit[self.obstacle or _outside_of_modules(user_location())] += units

    def split_share(self) -> float:
        return self._split / max(1, self._unsplit.total() + self._split)

    def name_split(self) -> str:
        return ", ".join(_some(self.split_names)) or "nothing"

    def name_unsplit(self) -> str:
        return ", ".join(_some(self.unsplit_names))

    def advice(self) -> str:
        """If much of the work runs on every rank, return the line that causes most of that, and how it does."""
        if not self._unsplit or 1 - self.split_share() <= MUCH:
            return ""
        ((obstacle, _),) = self._unsplit.most_common(1)
        return f"{obstacle.location or 'the loss'}: {obstacle.reason}"

    def describe(self) -> str:
        on_every_rank = ", ".join([*_some(self.unsplit_names), "the loss's own code"])
        share = 1 - self.split_share() if self._unsplit else 0
        text = f"{self.name_split()}; on every rank: {on_every_rank} (about {share:.0%} of the work)"
        return f"{text}. For more speed, see {self.advice()}" if self.advice() else text


def _outside_of_modules(location: SourceLocation | None) -> Obstacle:
    return Obstacle("only calls of modules can be split", location)


def _units_for_each_value(name: str, args: Any) -> int:
    has_weight = len(args) > 1 and isinstance(args[1], Tensor) and args[1].dim() > 1
    if has_weight and name.startswith(("linear", "conv")):
        return args[1].shape[1:].numel()
    if name in WIDE_LAYERS and isinstance(args[0], Tensor):
        return WIDE_LAYERS[name] * args[0].shape[-1]
    return args[0].shape[-1] if has_weight and name in PRODUCTS else 1


def _some(names: dict[str, None]) -> list[str]:
    more = [f"{len(names) - MAX_NAMES} more"] if len(names) > MAX_NAMES else []
    return [*list(names)[:MAX_NAMES], *more]
