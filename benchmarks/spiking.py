"""A training step of the spiking CNN on N-MNIST, beside snnTorch's loop over time and SpikingJelly's multi-step mode.

All start from the same briefly trained weights, since an untrained net hardly fires, which would flatter a kernel
that pays by the spike. Each gets its batch ready-made, and the peers get channels_last.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import snntorch
import torch
from snntorch import functional as SF
from spikingjelly.activation_based import neuron, surrogate
from timing import DEVICE, Row, Setup, compare, compare_memory, race, train_quietly
from torch import Tensor, nn

from anyrank.data import load_events
from anyrank.models import SpikingCNN

BATCH, TRAINING_STEPS = 32, 100
LONG_STEPS = 300
Forward = Callable[[], Tensor]


def with_anyrank(model: SpikingCNN, events: Tensor, steps: int) -> Forward:
    return lambda: model(events, steps)


def with_snntorch(model: SpikingCNN, events: Tensor, steps: int) -> Forward:
    layers = [snntorch.Leaky(0.5, init_hidden=True) if isinstance(each, snntorch.Leaky) else each for each in model]
    net = nn.Sequential(*layers).to(DEVICE, memory_format=torch.channels_last)  # type: ignore[call-overload]
    frames = [frame.contiguous(memory_format=torch.channels_last) for frame in model.frames(events, steps).unbind(1)]

    def forward() -> Tensor:
        for neurons in net[2::3]:
            neurons.reset_mem()
        return torch.stack([net(frame) for frame in frames])

    return forward


def with_spikingjelly(model: SpikingCNN, events: Tensor, steps: int) -> Forward:
    model.to(memory_format=torch.channels_last)
    frames = model.frames(events, steps).transpose(0, 1).flatten(0, 1).contiguous(memory_format=torch.channels_last)
    settings = {"decay_input": False, "v_reset": None, "detach_reset": True, "step_mode": "m"}
    neurons = neuron.LIFNode(2.0, surrogate_function=surrogate.ATan(), **settings).to(DEVICE)

    def forward() -> Tensor:
        x = frames
        for layer in model:
            if isinstance(layer, snntorch.Leaky):
                x = neurons(x.movedim(1, -1).unflatten(0, (steps, -1))).flatten(0, 1).movedim(-1, 1)
                neurons.reset()
            else:
                x = layer(x)
        return x.unflatten(0, (steps, -1))

    return forward


CONTENDERS = {"anyrank": with_anyrank, "snnTorch": with_snntorch, "SpikingJelly": with_spikingjelly}


def make_step(name: str, weights: dict[str, Tensor], events: Tensor, labels: Tensor, steps: int) -> Callable[[], None]:
    (model := SpikingCNN().to(DEVICE)).load_state_dict(weights)
    forward, labels = CONTENDERS[name](model, events.to(DEVICE), steps), labels.to(DEVICE)
    criterion, optimizer = SF.mse_count_loss(0.8, 0.2), torch.optim.Adam(model.parameters(), lr=0, fused=True)

    def step() -> None:
        criterion(forward(), labels).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def memory_of_a_step(name: str, weights: dict[str, Tensor], events: Tensor, labels: Tensor, steps: int) -> float:
    """How far a step raises a fresh process's peak, in MiB. The batch is not counted. On a CPU this needs Linux."""

    def peak() -> float:
        if DEVICE.type == "cuda":
            return torch.cuda.max_memory_allocated() / 2**20
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024

    make_step(name, weights, events[:2, :, :100], labels[:2], 2)()  # loads the code
    step = make_step(name, weights, events, labels, steps)
    torch.cuda.reset_peak_memory_stats() if DEVICE.type == "cuda" else Path("/proc/self/clear_refs").write_text("5")
    before = peak()
    step()
    return peak() - before


@cache
def trained_weights_and_batch(data: str | None, steps: int) -> tuple[Any, ...]:
    shape = {"widths": [12, 32], "kernel_size": 5, "time_steps": steps}
    weights = train_quietly("snn", data=data, epochs=TRAINING_STEPS, max_steps=TRAINING_STEPS, **shape).weights
    part: Any = load_events(data, time_steps=steps, sparse=True).train
    return weights, *part.unseeded_batch(torch.randperm(len(part))[:BATCH].tolist()), steps


def race_on_recordings(setup: Setup, steps: int, rounds: int) -> Iterator[Row]:
    given = trained_weights_and_batch(setup.nmnist, steps)
    work = f"`snn` step, {'N-MNIST' if setup.nmnist else 'demo recordings'}, T={steps}"
    yield from compare(work, race({name: make_step(name, *given) for name in CONTENDERS}, rounds))


def short_recordings(setup: Setup) -> Iterator[Row]:
    return race_on_recordings(setup, 30, 2 * setup.rounds)


def long_recordings(setup: Setup) -> Iterator[Row]:
    return race_on_recordings(setup, LONG_STEPS, setup.rounds // 3)


def measure(setup: Setup) -> Iterator[Row]:
    yield from long_recordings(setup)
    given = trained_weights_and_batch(setup.nmnist, LONG_STEPS)
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as fresh:
        peaks = {name: fresh.submit(memory_of_a_step, name, *given).result() for name in CONTENDERS}
    ours = peaks.pop("anyrank")
    for name, theirs in peaks.items():
        yield compare_memory(f"its memory, T={LONG_STEPS}", ours, name, theirs)
