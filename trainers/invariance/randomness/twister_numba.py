"""Some rows of the dropout mask that torch would draw on a CPU, without the cost of the other rows.

torch's generator there is the Mersenne Twister (Matsumoto and Nishimura 1998), and takes two words for each value.
Renewing its 624 words is cheap. Turning them into values is what takes torch's time, and is skipped for other rows.
"""

import math
from functools import cache

import numba
import numpy as np
import torch
from torch import Tensor

WORDS = 624
PARTNER = 397
# torch's state holds the seed, a count of the words that are left, the next word's position, and then the words.
LEFT, NEXT, FIRST_WORD = 2, 2, 3  # The first counts in int32, and the others in int64.
u32 = np.uint32


def draw_rows(rows: Tensor, p: float, before: int, after: int) -> None:
    """Like `bernoulli_(p)` on a matrix that has `before` and `after` more columns. `rows` must be contiguous."""
    state = torch.get_rng_state()
    halves, wholes = (state.numpy().view(dtype) for dtype in (np.int32, np.int64))
    words = wholes[FIRST_WORD : FIRST_WORD + WORDS].astype(u32)
    position = _draw(words, WORDS + 1 - int(halves[LEFT]), rows.numpy(), math.ceil(p * 2**53), before, after)
    wholes[FIRST_WORD : FIRST_WORD + WORDS] = words
    halves[LEFT] = WORDS + 1 - position
    wholes[NEXT] = position
    torch.set_rng_state(state)


@cache
def draws_like_torch() -> bool:
    """Some builds of torch take this mask from Intel's MKL instead."""
    results = []
    for is_torch in (True, False):
        with torch.random.fork_rng(devices=[]):
            mask = torch.empty(3, 900 if is_torch else 500, dtype=torch.float32, device="cpu")
            if is_torch:
                mask = mask.bernoulli_(0.7)[:, 100:600]
            else:
                draw_rows(mask, 0.7, 100, 300)
            results.append((mask, torch.get_rng_state()))
    return all(map(torch.equal, *results))


@numba.njit(nogil=True, cache=True, error_model="numpy")
def _draw(words: np.ndarray, position: int, rows: np.ndarray, threshold: int, before: int, after: int) -> int:
    """Return the position of the next word."""
    tempered = np.empty(WORDS + 1, u32)
    for row in rows:
        position = _skip(words, position, 2 * before)
        done = 0
        spare = 0  # A value's two words may lie on both sides of a renewal.
        while done < len(row):
            if position == WORDS:
                _renew(words)
                position = 0
            count = min(WORDS - position, 2 * (len(row) - done) - spare)
            _temper(words[position : position + count], tempered[spare:])
            position += count
            pairs, rest = divmod(spare + count, 2)
            values = row[done : done + pairs]
            for index in range(pairs):
                high = np.int64(tempered[2 * index] & u32(2**21 - 1))
                values[index] = (high << 32 | np.int64(tempered[2 * index + 1])) < threshold
            done += pairs
            spare = rest
            tempered[0] = tempered[2 * pairs]
        position = _skip(words, position, 2 * after)
    return position


@numba.njit(inline="always")
def _skip(words: np.ndarray, position: int, count: int) -> int:
    position += count
    while position > WORDS:
        _renew(words)
        position -= WORDS
    return position


@numba.njit(inline="always")
def _temper(words: np.ndarray, tempered: np.ndarray) -> None:
    for index in range(len(words)):
        y = u32(words[index] ^ words[index] >> u32(11))
        y = u32(y ^ y << u32(7) & u32(0x9D2C5680))
        y = u32(y ^ y << u32(15) & u32(0xEFC60000))
        tempered[index] = y ^ y >> u32(18)


@numba.njit(cache=True)
def _renew(words: np.ndarray) -> None:
    for index in range(WORDS - PARTNER):
        words[index] = _twist(words[index], words[index + 1], words[index + PARTNER])
    for index in range(WORDS - PARTNER, WORDS - 1):
        words[index] = _twist(words[index], words[index + 1], words[index + PARTNER - WORDS])
    words[WORDS - 1] = _twist(words[WORDS - 1], words[0], words[PARTNER - 1])


@numba.njit(inline="always")
def _twist(word: np.uint32, following: np.uint32, partner: np.uint32) -> np.uint32:
    mixed = u32(word & u32(0x80000000) | following & u32(0x7FFFFFFF))
    return u32(partner ^ mixed >> u32(1) ^ (following & u32(1)) * u32(0x9908B0DF))
