"""Sending objects to a fresh process of the same Python, including lambdas and classes defined in a notebook."""

import marshal
import sys
from types import CodeType
from typing import Any

import cloudpickle
import torch


class Pickler(cloudpickle.Pickler):
    """`torch.save` looks this class up by name, in the module that it is given."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):  # cloudpickle would drop the code's file name, which tracebacks need.
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def save(value: Any, file: Any) -> None:
    """This goes through `torch.save`, since plain pickling would copy a tensor's storage for each view of it."""
    torch.save(value, file, pickle_module=sys.modules[__name__])


def load(file: Any, *, mmap: bool = False) -> Any:
    """This loads onto the CPU, or every rank would put the sender's tensors on the same GPU."""
    return torch.load(file, map_location="cpu", mmap=mmap, weights_only=False)
