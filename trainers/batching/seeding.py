"""Seeding the global generators for each sample, but only those that the samples draw from.

Seeding all of them takes several times as long as loading a row of a table, and most datasets draw from one or none.
"""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from numpy.random.mtrand import get_bit_generator, set_bit_generator

from .rng import gpu_generator, seed_numpy, seed_torch, set_gpu_state


class GlobalGenerator(NamedTuple):
    seed: Callable[[int], object]
    peek: Callable[[], object]  # Returns something that tells its states apart. It may draw a number for that.


def _peek_at_torch() -> object:
    on_gpu = gpu_generator()
    return torch.get_rng_state().numpy().tobytes(), on_gpu and (on_gpu.initial_seed(), on_gpu.get_offset())


GLOBAL_GENERATORS = (
    GlobalGenerator(seed_torch, _peek_at_torch),
    GlobalGenerator(seed_numpy, np.random.random),
    GlobalGenerator(random.seed, random.random),
)


class DrawWatch:
    """Learns which of the global generators some code draws from."""

    def __init__(self) -> None:
        self.drawn: list[GlobalGenerator] = []

    @contextmanager
    def watching(self, key: int) -> Iterator[None]:
        """Seed the generators that are not in `drawn`. Those that have moved when the context ends are added to it."""
        expected = {}
        for generator in GLOBAL_GENERATORS:
            if generator not in self.drawn:
                generator.seed(key)
                expected[generator] = generator.peek()
                generator.seed(key)
        yield
        self.drawn += [generator for generator, state in expected.items() if generator.peek() != state]

    def seed_the_others(self, key: int) -> None:
        for generator in GLOBAL_GENERATORS:
            if generator not in self.drawn:
                generator.seed(key)


_spare_bit_generators: list[np.random.MT19937] = []


@contextmanager
def generators_set_aside() -> Iterator[None]:
    """A quick `fork_global_rngs` for loading, where the code inside seeds the generators before it draws.

    Copying NumPy's state is slow, so its generator is swapped for a spare. NumPy then forgets the second of a pair of
    normal numbers, which does no harm, since each step seeds it anew.
    """
    spare = _spare_bit_generators.pop() if _spare_bit_generators else np.random.MT19937(0)
    of_numpy = get_bit_generator()
    of_python = random.getstate()
    of_torch = torch.get_rng_state()
    of_gpu = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None
    set_bit_generator(spare)
    try:
        yield
    finally:
        set_bit_generator(of_numpy)
        _spare_bit_generators.append(spare)
        random.setstate(of_python)
        torch.set_rng_state(of_torch)
        if of_gpu is not None:
            set_gpu_state(of_gpu)
