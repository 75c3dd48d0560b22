"""Noting the state of the random generators where samples get noise, to see whether the ranks draw the same."""

import pickle
import random
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from anyrank.checks.pretend.devices import asking_frame, real_devices
from anyrank.checks.scripts.records import Draw
from anyrank.scripts.patching import replace, wrap
from anyrank.trainers.locations import SourceLocation, is_user_frame, user_location

from .gpus import gpus
from .recorder import recorder

NOISE = {"rand", "randn", "rand_like", "randn_like", "randint_like", "normal", "bernoulli", "poisson"}

seed_locations: dict[str, SourceLocation | None] = {}  # The line that last seeded each generator.
_cuda_seeds: list[int] = []  # The pretend GPUs draw from the CPU's generator, so their own seeds are kept here.


def install() -> None:
    for generator, module, name in [
        ("torch", torch, "manual_seed"),
        ("numpy", np.random, "seed"),
        ("random", random, "seed"),
    ]:
        wrap(module, name, partial(_seed, generator))
    replace(torch.cuda, manual_seed=_cuda_seeds.append, manual_seed_all=_cuda_seeds.append)
    gpus.operation_hooks.append(_before_operation)


def _seed(generator: str, real: Any, *args: Any, **kwargs: Any) -> Any:
    seed_locations[generator] = user_location()
    return real(*args, **kwargs)


def seed_all(seed: int) -> None:
    """Seed the three global generators, without taking that for the script's doing."""
    torch.default_generator.manual_seed(seed)
    np.random.set_state(np.random.RandomState(seed % 2**32).get_state())
    random.setstate(random.Random(seed).getstate())


def get_states() -> dict[str, Any]:
    with real_devices():
        return {"torch": torch.get_rng_state(), "numpy": np.random.get_state(), "random": random.getstate()}


def set_states(states: dict[str, Any]) -> None:
    torch.set_rng_state(states["torch"])
    np.random.set_state(states["numpy"])
    random.setstate(states["random"])


@contextmanager
def preserving_states() -> Iterator[None]:
    states = get_states()
    try:
        yield
    finally:
        set_states(states)


def state_checksums() -> dict[str, int]:
    states = get_states()
    with real_devices():
        states["torch"] = states["torch"].numpy()
    return {generator: zlib.crc32(pickle.dumps(state)) for generator, state in states.items()}


def _before_operation(name: str, tensors: list[Tensor]) -> None:
    """Note the noise that the training loop or the model adds. The loaders note that of their datasets."""
    record = recorder.record
    if name not in NOISE or record.rank is None or not record.steps or gpus.is_loading_data:
        return
    key = ("torch", user_location())
    if key not in record.draws and torch.is_grad_enabled() and is_user_frame(asking_frame()):
        state = hash((state_checksums()["torch"], *_cuda_seeds[-1:]))
        record.draws[key] = Draw(state, seed_locations.get("torch"))
