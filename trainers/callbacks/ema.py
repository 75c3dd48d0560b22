"""An exponential moving average (EMA) of the weights. Every rank has the same weights, so no collective is needed."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn


class ExponentialMovingAverage:
    """After each step, `average = decay * average + (1 - decay) * weights`. It starts from the initial weights.

    Buffers, such as BatchNorm's statistics, are averaged too. Counters and frozen parameters are not.
    """

    def __init__(self, model: nn.Module, decay: float, trained: Collection[nn.Parameter]) -> None:
        self.model = model
        self.decay = decay
        saved = model.state_dict().keys()
        names = [name for name, parameter in model.named_parameters() if parameter in trained]
        names += [name for name, _ in model.named_buffers() if name in saved]

        tensors = self._tensors_of_model()
        self.averages = {name: tensors[name].detach().clone() for name in names if _can_be_averaged(tensors[name])}

    def on_step_end(self) -> None:
        tensors = self._tensors_of_model()
        for name, average in self.averages.items():
            if average.shape != tensors[name].shape:  # The model has replaced a buffer with one of another size.
                self.averages[name] = tensors[name].detach().clone()
        if self.averages:
            latest = [tensors[name] for name in self.averages]
            torch._foreach_lerp_(list(self.averages.values()), latest, 1 - self.decay)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Give the model the averages for a while. Its own values wait on the CPU, so this takes no GPU memory."""
        tensors = self._tensors_of_model()
        own_values = {name: tensors[name].detach().to("cpu", copy=True) for name in self.averages}
        self._put_into_model(self.averages)
        try:
            yield
        finally:
            self._put_into_model(own_values)

    def copy_from_model(self) -> None:
        tensors = self._tensors_of_model()
        self.averages = {name: tensors[name].detach().clone() for name in self.averages}

    @torch.no_grad()
    def _put_into_model(self, values: dict[str, Tensor]) -> None:
        tensors = self._tensors_of_model()
        for name, value in values.items():
            tensors[name].copy_(value)

    def _tensors_of_model(self) -> dict[str, Tensor]:
        """They are looked up each time, since a model may assign a new tensor to a buffer."""
        return dict(self.model.named_parameters()) | dict(self.model.named_buffers())


def _can_be_averaged(tensor: Tensor) -> bool:
    """A mask of infinities would turn into NaN."""
    has_fractions = tensor.is_floating_point() or tensor.is_complex()
    return has_fractions and not tensor.is_sparse and bool(tensor.isfinite().all())
