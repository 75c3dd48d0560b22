"""Random numbers as a function of the sample, instead of the process that happens to hold it.

A generator's output depends on everything that was drawn before, and so on how a batch is split among the ranks.
Here, as in JAX, each sample has a key, and every random number is a hash of a key and a counter. The hash is
SplitMix64 (Steele et al. 2014), computed on the device of the keys.

A resumed run must see the same numbers, so these hashes are part of the stored format.
"""

import hashlib
import math
import random
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

# SplitMix64's constants, as signed int64.
GOLDEN_GAMMA = 0x9E3779B97F4A7C15 - 2**64
FIRST_MULTIPLIER = 0xBF58476D1CE4E5B9 - 2**64
SECOND_MULTIPLIER = 0x94D049BB133111EB - 2**64

MANTISSA_BITS = {torch.float32: 23, torch.float64: 52}


def make_key(*parts: int | str) -> int:
    """Hash numbers and names into one int64 key."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, signed=True)


@lru_cache(maxsize=4096)
def salt_of(counter: int) -> int:
    """Return what `fold_in` mixes into a key for a counter that is a plain number."""
    return make_key(counter)


@torch.compiler.disable  # The hash relies on int64 overflow, which is undefined in the C++ that Inductor generates.
def fold_in(key: Tensor | int, counter: Tensor | int) -> Tensor:
    """Return new keys, unrelated to `key` and to those of any other `counter`. One of the two must be a tensor."""
    if isinstance(counter, Tensor):
        x = key + (counter + 1) * GOLDEN_GAMMA
    else:
        x = torch.as_tensor(key ^ make_key(counter))
    x = (x ^ _top_bits(x, 34)) * FIRST_MULTIPLIER
    x = (x ^ _top_bits(x, 37)) * SECOND_MULTIPLIER
    return x ^ _top_bits(x, 33)


def fold_in_array(key: int | np.ndarray, counters: np.ndarray) -> np.ndarray:
    """`fold_in` for an int64 array. With unsigned numbers and no copies, NumPy is several times as fast."""
    x = (key + (counters + 1) * GOLDEN_GAMMA).view(np.uint64)
    x ^= x >> 30
    x *= FIRST_MULTIPLIER % 2**64
    x ^= x >> 27
    x *= SECOND_MULTIPLIER % 2**64
    x ^= x >> 31
    return x.view(np.int64)


def rand(
    keys: Tensor, shape: int | Sequence[int] = (), *, stream: int = 0, dtype: torch.dtype = torch.float32
) -> Tensor:
    """Return uniform noise in [0, 1), of `shape` for each key. Calls that should differ need another `stream`."""
    bits = round(1 - math.log2(torch.finfo(dtype).eps))  # With more bits than `dtype` holds, some would round to 1.
    integers = _top_bits(_random_integers(keys, shape, stream), bits)
    return (integers.double() / 2**bits).to(dtype)


def randn(
    keys: Tensor, shape: int | Sequence[int] = (), *, stream: int = 0, dtype: torch.dtype = torch.float32
) -> Tensor:
    """Return standard normal noise, of `shape` for each key. Calls that should differ need another `stream`."""
    integers = _top_bits(_random_integers(keys, shape, ~stream), 52)
    uniform = (integers.double() + 0.5) / 2**52
    return torch.special.ndtri(uniform).to(dtype)


def rand_by_position(keys: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Return uniform noise in (0, 1). The value at an index does not depend on `shape`, so padding changes nothing."""
    for size in shape:
        keys = fold_in(keys[..., None], torch.arange(size, device=keys.device))
    return uniform_from(keys, dtype)


def uniform_from(keys: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a number in (0, 1) for each key."""
    bits = MANTISSA_BITS[dtype]
    return _top_bits(keys, bits).to(dtype).add_(0.5).div_(2**bits)


def _random_integers(keys: Tensor, shape: int | Sequence[int], stream: int) -> Tensor:
    if isinstance(shape, int):
        shape = (shape,)
    stream_keys = fold_in(keys, stream)
    counters = torch.arange(math.prod(shape), device=keys.device)
    return fold_in(stream_keys[..., None], counters).view(*keys.shape, *shape)


def _top_bits(x: Tensor, count: int) -> Tensor:
    return (x >> (64 - count)) & (2**count - 1)  # torch's shift alone would copy the sign bit.


def seed_torch(key: int, *, with_gpu: bool = True) -> None:
    torch.default_generator.manual_seed(key % 2**64)
    if with_gpu and torch.cuda.is_initialized():
        torch.cuda.manual_seed(key % 2**63)


def seed_numpy(key: int) -> None:
    np.random.seed(key % 2**32)


def seed_global_rngs(key: int, *, with_gpu: bool = False) -> None:
    """Seed the global CPU generators of torch, NumPy and `random`."""
    seed_torch(key, with_gpu=with_gpu)
    seed_numpy(key)
    random.seed(key)


def seed_all_rngs(key: int) -> None:
    """Seed the generator of this process's GPU too."""
    seed_global_rngs(key, with_gpu=True)


def gpu_generator() -> torch.Generator | None:
    """Return the global generator of this process's GPU, if it uses one."""
    return torch.cuda.default_generators[torch.cuda.current_device()] if torch.cuda.is_initialized() else None


def generator_checksums() -> tuple[int, ...]:
    """Return a number for the state of each global generator on the host: torch's, NumPy's and Python's."""
    return zlib.crc32(torch.get_rng_state().numpy().data), *host_generator_checksums()


def host_generator_checksums() -> tuple[int, int]:
    """Return the numbers for NumPy's and Python's alone. Each keeps a second normal draw for later, which counts."""
    _, words, position, has_normal, _ = np.random.get_state()
    _, python_words, normal = random.getstate()
    numpy_checksum = zlib.crc32(np.asarray(words).data, 2 * int(position) + int(has_normal))
    return numpy_checksum, hash((python_words, normal is None))


class HostRNGState(NamedTuple):
    """The states of NumPy's and Python's global generators, which torch knows nothing of."""

    numpy: Any
    python: Any

    @classmethod
    def capture(cls) -> "HostRNGState":
        return cls(np.random.get_state(), random.getstate())

    def restore(self) -> None:
        np.random.set_state(self.numpy)
        random.setstate(self.python)


class RNGState(NamedTuple):
    """The states of all global generators, including that of this process's GPU."""

    host: HostRNGState
    cpu: Tensor
    cuda: Tensor | None

    @classmethod
    def capture(cls) -> "RNGState":
        cuda = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None
        return cls(HostRNGState.capture(), torch.get_rng_state(), cuda)

    def restore(self) -> None:
        self.host.restore()
        torch.set_rng_state(self.cpu)
        if self.cuda is not None:
            set_gpu_state(self.cuda)


def set_gpu_state(state: Tensor) -> None:
    """Setting a whole state would make cuDNN seed an RNN's dropout anew, so the same seed gets only its offset."""
    seed, *rest = state.numpy().view(np.uint64).tolist()
    generator = gpu_generator() if len(rest) == 1 else None  # torch does not promise this layout.
    if generator and generator.initial_seed() == seed:
        generator.set_offset(rest[0])
    else:
        torch.cuda.set_rng_state(state)


@contextmanager
def fork_global_rngs() -> Iterator[None]:
    """Like `torch.random.fork_rng`, but also put NumPy's and Python's generators back afterwards."""
    state = RNGState.capture()
    try:
        yield
    finally:
        state.restore()


@contextmanager
def seeded_for_building(seed: int) -> Iterator[None]:
    """Build a recipe inside this context, so that its initial weights and its random data follow from the seed."""
    with fork_global_rngs():
        seed_all_rngs(make_key(seed, "build"))  # A lazy layer makes its weights on the GPU.
        yield
