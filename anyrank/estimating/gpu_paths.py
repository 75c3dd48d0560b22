"""Sending anyrank's own code down the paths that it takes on a GPU, and telling copies on the host from the others."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from anyrank.scripts.patching import replace, returning, wrap
from anyrank.trainers import trainer
from anyrank.trainers.batching import bursts, loader
from anyrank.trainers.invariance import mixing
from anyrank.trainers.invariance.dry_run import DryRunner
from anyrank.trainers.invariance.randomness import noise
from anyrank.trainers.invariance.splitting import call_probe, separability
from anyrank.trainers.memory.savings import Savings
from anyrank.trainers.state import checksums, snapshot

from .hollow import HollowTensors, is_hollow
from .ledger import is_on_host

# These modules are told that a tensor is on a GPU. Other code might then call CUDA, so it is told the truth.
TOLD_OF_A_GPU = ("anyrank.models.", "anyrank.data.", "anyrank.trainers.invariance.batchnorm")
SCAN = "anyrank.models.kernels.scan"


@contextmanager
def gpu_paths(mode: HollowTensors) -> Iterator[None]:
    with ExitStack() as stack:
        for patch in (*_devices(mode), *_fast_kernels(), *_comparisons(mode)):
            stack.enter_context(patch)
        yield


def _devices(mode: HollowTensors) -> Iterator[ExitStack]:
    def is_told_of_a_gpu(tensor: Tensor) -> bool:
        return sys._getframe(2).f_globals.get("__name__", "").startswith(TOLD_OF_A_GPU) and not is_on_host(tensor)

    def move(real: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """Code names the host with the text "cpu". It has its GPU from a tensor or from Accelerate, as an object."""
        target = kwargs.get("device", args[0] if args else None)
        if isinstance(target, str) and target == "cpu" and not is_on_host(tensor):
            with mode.on_host():
                return real(tensor, *args, **kwargs | {"copy": True})
        if isinstance(target, torch.device) and is_on_host(tensor):
            with mode.on_host(False):
                return real(tensor, *args, **kwargs | {"copy": True})
        return real(tensor, *args, **kwargs)

    def read(real: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        mode.note_reading([tensor])
        return real(tensor, *args, **kwargs)

    is_cuda = property(lambda tensor: is_told_of_a_gpu(tensor))
    is_cpu = property(lambda tensor: not is_told_of_a_gpu(tensor))
    yield replace(Tensor, is_cuda=is_cuda, is_cpu=is_cpu, cpu=lambda tensor: tensor.to("cpu"))
    yield wrap(Tensor, "to", move)
    yield wrap(Tensor, "tolist", read)
    lazy = torch.nn.parameter.UninitializedTensorMixin  # type: ignore[attr-defined]
    yield replace(lazy, _allowed_methods=[*lazy._allowed_methods, Tensor.to])  # It knows only the real method.
    yield replace(Savings, _has_gpu=True)
    yield replace(bursts, MAX_BURST_BATCHES=1)
    # Accelerate moves a batch only if there is a GPU.
    yield wrap(loader, "_next_batch", lambda real, *args: [each.to(torch.device("cpu")) for each in real(*args)])
    for module in (checksums, snapshot):
        yield replace(module, is_on_gpu=lambda tensor: not is_on_host(tensor))


def _fast_kernels() -> Iterator[ExitStack]:
    """Triton's kernels write into tensors that torch has made, so leaving them out changes no size."""

    def way_to_fill(real: Any, output: Tensor) -> Callable[..., None]:
        return returning(None) if is_hollow(output) else noise.fill_with_numpy

    yield wrap(noise, "_fastest_way_to_fill", way_to_fill)
    for name in ("anyrank.models.snn", "anyrank.models.over_time"):
        if name in sys.modules:
            yield replace(sys.modules[name], fused_works=returning(True))
    undo = ExitStack()
    real_scan = sys.modules.get(SCAN)
    undo.callback(lambda: sys.modules.update({SCAN: real_scan}) if real_scan else sys.modules.pop(SCAN))
    sys.modules[SCAN] = SimpleNamespace(scan=_Scan.apply)  # type: ignore[assignment]
    yield undo


class _Scan(torch.autograd.Function):
    """Makes the same tensors as the spiking neurons' kernel in models/kernels/scan.py, which needs Triton."""

    @staticmethod
    def forward(ctx: Any, currents: Tensor, *_constants: Any) -> Tensor:
        ctx.save_for_backward(currents.clone())  # These stand for the membranes.
        return currents.sign()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (membranes,) = ctx.saved_tensors
        grad_currents = torch.zeros_like(membranes)
        grad_constants = torch.zeros_like(membranes[:2])
        return grad_currents.add_(grad.contiguous()).add_(grad_constants[0]), None, None, None, None


def _comparisons(mode: HollowTensors) -> Iterator[ExitStack]:
    """anyrank's checks run, since they take memory. But values that were made up must not pass for a fault."""

    def unless_guessed(no_fault: Any, real: Any, *args: Any, **kwargs: Any) -> Any:
        guesses = mode.guesses
        answer = real(*args, **kwargs)
        mode.true_comparisons += mode.guesses == guesses
        return answer if mode.guesses == guesses else no_fault

    for module in (separability, call_probe):
        yield wrap(module, "is_close", partial(unless_guessed, True))
    yield wrap(DryRunner, "differences", partial(unless_guessed, []))
    yield wrap(call_probe.CallProbe, "_first_coupling", partial(unless_guessed, None))
    yield wrap(mixing, "_first_rows_differ", partial(unless_guessed, False))
    yield replace(trainer, require_sound_step=returning(None))
