"""One layer of convolution, pooling and leaky neurons on one recording, as Numba loops.

The convolution does work only for events: each adds its weights to the `sums` that it reaches. Channels are the
innermost axis, padded to a multiple of LANES. A list of events has rows (channel, y, x, count), and those of frame t
run from `starts[t]` to `starts[t + 1]`. `events.py` allocates the other arrays.

Comparing vectors gives an integer with one bit per lane. Loops visit its set bits with `trailing_zeros(bits)`, which
finds the lowest one, and `bits &= bits - 1`, which clears it.
"""

from typing import NamedTuple

import numba
import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from .simd import load, multiply_add, store, where, zeros

LANES = 16  # The length of a vector of channels.
WIDE_LANES = 64  # The length of the vectors in `backpropagate_to_inputs`.
ALL_LANES = 2**LANES - 1  # A bit mask with every lane set.

Array = np.ndarray
kernel = numba.njit(nogil=True, cache=True, error_model="numpy")
inlined = numba.njit(inline="always")


class Neurons(NamedTuple):
    """A layer's constants. A spike's gradient is peak / (1 + linear |x| + quadratic x^2), x from the threshold."""

    beta: float
    threshold: float
    subtracts: bool  # A spike takes the threshold off the membrane,
    zeroes: bool  # or sets the membrane to zero, or does neither.
    peak: float
    linear: float
    quadratic: float


@kernel
def sort_by_frame(columns: Array, height: int, width: int, polarities: int, events: Array, starts: Array) -> None:
    """Fill `events` and `starts` from the columns (frame, polarity, y, x, count) that lie within the recording.

    This is a counting sort. The first pass counts each frame's events, and the second writes them. In between,
    `starts[t + 1]` is where frame t begins, and writing moves it on to where frame t + 1 begins.
    """
    steps = len(starts) - 2
    starts[:] = 0
    for counting in (True, False):
        for n in range(columns.shape[1]):
            frame = columns[0, n]
            polarity = columns[1, n]
            y = columns[2, n]
            x = columns[3, n]
            count = columns[4, n]
            if count and 0 <= frame < steps and 0 <= polarity < polarities and 0 <= y < height and 0 <= x < width:
                if counting:
                    starts[frame + 2] += 1
                else:
                    _write_event(events, starts[frame + 1], polarity, y, x, count)
                    starts[frame + 1] += 1
        if counting:
            for frame in range(steps):
                starts[frame + 2] += starts[frame + 1]


@kernel
def fire(
    events: Array,
    starts: Array,
    padding: tuple[int, int],
    weight: Array,
    bias: Array,
    neurons: Neurons,
    takes_max: bool,
    sums: Array,
    membranes: Array,
    winners: Array,
    spikes: Array,
    spike_starts: Array,
) -> None:
    """Run the layer from rest. Fills `membranes` and `winners`, and lists the `spikes` as the next layer's events.

    If `sums` has twice the sides of `membranes`, it is pooled: by the maximum if `takes_max`, and else by the sum.
    `padding` is the number of rows of zeros above the input, and that of the columns to its left.
    """
    threshold = neurons.threshold
    _, height, width, channels = membranes.shape
    pooled = len(sums) > height
    num_spikes = 0
    sums[:] = 0
    for t in range(len(winners)):
        for n in range(starts[t], starts[t + 1]):
            _convolve_event(events, n, padding, weight, sums, False)
        for y in range(height):
            for x in range(width):
                for c in range(0, channels, LANES):
                    if takes_max:
                        current = _max_pool(sums, winners, t, y, x, c)
                    elif pooled:
                        current = _sum_pool(sums, y, x, c)
                    else:
                        current = _take(sums, y, x, c)
                    previous = load(membranes, (t, y, x, c), LANES)
                    has_fired = previous > threshold
                    if neurons.zeroes:
                        previous = where(has_fired, 0, previous)
                    membrane = neurons.beta * previous + (current + load(bias, (c,), LANES))
                    if neurons.subtracts:
                        membrane = membrane - where(has_fired, threshold, zeros(sums, LANES))
                    store(membranes, (t + 1, y, x, c), membrane)
                    firing = membrane > threshold
                    while firing:
                        channel = c + trailing_zeros(firing)
                        _write_event(spikes, num_spikes, channel, y, x, 1)
                        num_spikes += 1
                        firing &= firing - 1
        spike_starts[t + 1] = num_spikes


@kernel
def backpropagate(
    events: Array,
    starts: Array,
    padding: tuple[int, int],
    membranes: Array,
    winners: Array,
    neurons: Neurons,
    grad_spikes: Array,
    grad_membranes: Array,
    grad_sums: Array,
    grad_currents: Array,
    grad_weight: Array,
    grad_bias: Array,
    grad_beta: Array,
    grad_threshold: Array,
) -> None:
    """Backpropagate through time. Fills `grad_currents`, and adds to the gradients of the four parameters.

    `grad_membranes` is empty, unless the loss looks at this layer's membranes.
    """
    _, height, width, channels = membranes.shape
    pool = len(grad_sums) // height
    for t in range(len(winners) - 1, -1, -1):
        for c in range(0, channels, LANES):
            bias_total = load(grad_bias, (c,), LANES)
            beta_total = load(grad_beta, (c,), LANES)
            threshold_total = load(grad_threshold, (c,), LANES)
            for y in range(height):
                for x in range(width):
                    excess = load(membranes, (t + 1, y, x, c), LANES) - neurons.threshold
                    distance = where(excess > 0, excess, 0 - excess)
                    divisor = 1 + distance * (neurons.linear + neurons.quadratic * distance)
                    from_spike = neurons.peak * load(grad_spikes, (t, y, x, c), LANES) / divisor
                    from_next_step = load(grad_currents, (t + 1, y, x, c), LANES)
                    previous = load(membranes, (t, y, x, c), LANES)
                    threshold_total = threshold_total - from_spike
                    if neurons.subtracts:
                        threshold_total = threshold_total - where(excess > 0, from_next_step, 0)
                    if neurons.zeroes:  # A membrane that was set to zero has no effect on the next step.
                        from_next_step = where(excess > 0, 0, from_next_step)
                        previous = where(previous > neurons.threshold, 0, previous)

                    grad = multiply_add(neurons.beta, from_next_step, from_spike)
                    if len(grad_membranes):
                        grad = grad + load(grad_membranes, (t, y, x, c), LANES)
                    store(grad_currents, (t, y, x, c), grad)
                    bias_total = bias_total + grad
                    beta_total = multiply_add(grad, previous, beta_total)
                    # Max pooling passes each channel's gradient only to the position that won. In a sum, all win.
                    for row in range(pool * y, pool * y + pool):
                        for column in range(pool * x, pool * x + pool):
                            won = winners[t, row, column, c // LANES]
                            store(grad_sums, (row, column, c), where(won, grad, 0))
            store(grad_bias, (c,), bias_total)
            store(grad_beta, (c,), beta_total)
            store(grad_threshold, (c,), threshold_total)
        for n in range(starts[t], starts[t + 1]):
            _convolve_event(events, n, padding, grad_weight, grad_sums, True)


@kernel
def backpropagate_to_inputs(grad_currents: Array, winners: Array, kernel_rows: Array, grad_inputs: Array) -> None:
    """Fill `grad_inputs`. A channel contributes its `kernel_rows` only at the positions where it won the pooling."""
    steps, height, width, blocks = winners.shape
    shift = height // grad_currents.shape[1] - 1  # This is 1 with pooling and 0 without, so `y >> shift` is y // pool.
    for t in range(steps):
        grad_inputs[t] = 0
        for dy in range(len(kernel_rows)):
            for start in range(0, kernel_rows.shape[2], WIDE_LANES):
                for y in range(height):
                    for x in range(width):
                        total = zeros(kernel_rows, WIDE_LANES)
                        for block in range(blocks):
                            won = np.int64(winners[t, y, x, block])
                            while won:
                                # With an unsigned index, Numba leaves out its check for negative ones.
                                c = np.uint64(block * LANES + trailing_zeros(won))
                                won &= won - 1
                                grad = grad_currents[t, y >> shift, x >> shift, c]
                                total = multiply_add(grad, load(kernel_rows, (dy, c, start), WIDE_LANES), total)
                        index = (t, y + dy, x, start)
                        store(grad_inputs, index, load(grad_inputs, index, WIDE_LANES) + total)


@kernel
def pool_spikes(membranes: Array, threshold: float, size: int, takes_max: bool, spikes: Array, starts: Array) -> None:
    """List a layer's `spikes` anew, pooled over windows of `size` x `size`: by the maximum, or else by the sum."""
    _, height, width, channels = membranes.shape
    num_spikes = 0
    for t in range(1, len(membranes)):
        for y in range(height // size):
            for x in range(width // size):
                for c in range(0, channels, LANES):
                    listed = 0
                    for row in range(size * y, size * y + size):
                        for column in range(size * x, size * x + size):
                            firing = (load(membranes, (t, row, column, c), LANES) > threshold) & ~listed
                            if takes_max:  # Only a channel's first spike in the window counts.
                                listed |= firing
                            while firing:
                                _write_event(spikes, num_spikes, c + trailing_zeros(firing), y, x, 1)
                                num_spikes += 1
                                firing &= firing - 1
        starts[t] = num_spikes


@kernel
def backpropagate_to_spikes(
    grad_inputs: Array,
    padding: tuple[int, int],
    membranes: Array,
    threshold: float,
    size: int,
    takes_max: bool,
    grad_spikes: Array,
) -> None:
    """Fill a layer's `grad_spikes`, from the gradient of the next layer's pooled and padded inputs.

    As in torch, the first of equal values wins a maximum. That is the first spike, or the corner of a silent window.
    """
    steps, height, width, channels = grad_spikes.shape
    for t in range(steps):
        for y in range(height // size):
            for x in range(width // size):
                for c in range(0, channels, LANES):
                    grad = load(grad_inputs, (t, y + padding[0], x + padding[1], c), LANES)
                    decided = 0
                    for row in range(size * y, size * y + size):
                        for column in range(size * x, size * x + size):
                            won = ALL_LANES
                            if takes_max:
                                won = (load(membranes, (t + 1, row, column, c), LANES) > threshold) & ~decided
                                decided |= won
                            store(grad_spikes, (t, row, column, c), where(won, grad, 0))
                    if takes_max:
                        corner = (t, size * y, size * x, c)
                        store(grad_spikes, corner, where(decided, load(grad_spikes, corner, LANES), grad))


@inlined
def _convolve_event(
    events: Array, n: int, padding: tuple[int, int], weight: Array, sums: Array, backward: bool
) -> None:
    """Add event n's weights to the sums that it reaches. If `backward`, add those sums to its weights instead."""
    channel = events[n, 0]
    y = events[n, 1] + padding[0]
    x = events[n, 2] + padding[1]
    count = events[n, 3]
    # The event reaches the sums from (top, left) to (y, x), as far as those exist.
    top = y - weight.shape[1] + 1
    left = x - weight.shape[2] + 1
    first_column = max(left, 0)
    end_column = min(x + 1, sums.shape[1])
    row_length = (end_column - first_column) * sums.shape[2]
    for row in range(max(top, 0), min(y + 1, len(sums))):
        for offset in range(0, row_length, LANES):
            weight_index = (channel, row - top, first_column - left, offset)
            sum_index = (row, first_column, offset)
            weight_vector = load(weight, weight_index, LANES)
            sum_vector = load(sums, sum_index, LANES)
            if backward:
                store(weight, weight_index, multiply_add(count, sum_vector, weight_vector))
            else:
                store(sums, sum_index, multiply_add(count, weight_vector, sum_vector))


@inlined
def _max_pool(sums: Array, winners: Array, t: int, y: int, x: int, c: int) -> object:
    """Return the largest of 2x2 sums, and record its position in `winners`. As in torch, the first wins a tie."""
    top = 2 * y
    left = 2 * x
    block = c // LANES
    upper_left = _take(sums, top, left, c)
    upper_right = _take(sums, top, left + 1, c)
    lower_left = _take(sums, top + 1, left, c)
    lower_right = _take(sums, top + 1, left + 1, c)

    upper_right_wins = upper_right > upper_left
    lower_right_wins = lower_right > lower_left
    upper = where(upper_right_wins, upper_right, upper_left)
    lower = where(lower_right_wins, lower_right, lower_left)
    lower_wins = lower > upper

    winners[t, top, left, block] = ~lower_wins & ~upper_right_wins
    winners[t, top, left + 1, block] = ~lower_wins & upper_right_wins
    winners[t, top + 1, left, block] = lower_wins & ~lower_right_wins
    winners[t, top + 1, left + 1, block] = lower_wins & lower_right_wins
    return where(lower_wins, lower, upper)


@inlined
def _sum_pool(sums: Array, y: int, x: int, c: int) -> object:
    upper = _take(sums, 2 * y, 2 * x, c) + _take(sums, 2 * y, 2 * x + 1, c)
    lower = _take(sums, 2 * y + 1, 2 * x, c) + _take(sums, 2 * y + 1, 2 * x + 1, c)
    return upper + lower


@inlined
def _take(sums: Array, y: int, x: int, c: int) -> object:
    """Return a vector of sums, and reset them to zero for the next frame."""
    taken = load(sums, (y, x, c), LANES)
    store(sums, (y, x, c), zeros(sums, LANES))
    return taken


@inlined
def _write_event(events: Array, n: int, channel: int, y: int, x: int, count: int) -> None:
    events[n, 0] = channel
    events[n, 1] = y
    events[n, 2] = x
    events[n, 3] = count
