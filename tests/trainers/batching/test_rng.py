import random

import numpy as np
import pytest
import torch
from jobs import spawn
from toys import Noisy, toy_recipe

from anyrank.trainers.batching.batch import MicroBatchDataset
from anyrank.trainers.batching.rng import fold_in, rand, randn
from anyrank.trainers.batching.sampler import MicroBatchSpec


def test_fold_is_splitmix64():
    published = [6457827717110365317, 3203168211198807973, 9817491932198370423]  # the sequence of seed 1234567
    assert [value % 2**64 for value in fold_in(1234567, torch.arange(3)).tolist()] == published


@pytest.mark.parametrize("draw", [rand, randn])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_samples_noise_ignores_the_rest_of_its_batch(draw, dtype):
    keys = torch.arange(37)
    whole = draw(keys, (3, 7), dtype=dtype)
    assert (whole.shape, whole.dtype) == ((37, 3, 7), dtype)
    assert torch.equal(whole, torch.cat([draw(piece, (3, 7), dtype=dtype) for piece in keys.split(5)]))


def test_noise_has_the_right_distribution_even_from_consecutive_keys():
    keys = torch.arange(500)
    uniform, normal = rand(keys, 400), randn(keys, 400)
    for values, quantile in ((uniform, lambda x: x), (normal, torch.special.ndtr)):
        levels = quantile(values.flatten().sort().values.double())
        assert (levels - torch.linspace(0, 1, len(levels))).abs().max() < 0.005  # Kolmogorov-Smirnov, p = 1e-4
    others = [normal, rand(keys, 400, stream=1), uniform.roll(1, 0), uniform.roll(1, 1)]
    correlations = torch.corrcoef(torch.stack([uniform, *others]).flatten(1))[0, 1:]
    assert correlations.abs().max() < 0.01


def test_uniform_noise_never_rounds_up_to_one():
    assert rand(torch.arange(100), 1000, dtype=torch.bfloat16).max() < 1


def compare_compiled_noise():
    keys = torch.arange(4)
    compiled = torch.compile(lambda keys: 2 * rand(keys, 8586))
    for _ in range(3):
        assert torch.equal(compiled(keys), 2 * rand(keys, 8586))


@pytest.mark.slow
def test_compiling_changes_no_noise():
    spawn(compare_compiled_noise).wait()


def test_a_datasets_draws_follow_the_key_and_leave_the_global_generators_alone():
    dataset = MicroBatchDataset(Noisy(toy_recipe().train), torch.float32)
    before = torch.get_rng_state(), np.random.get_state()[1].copy(), random.getstate()
    inputs, _ = dataset.__getitems__(MicroBatchSpec([0, 0, 0], [7, -8, 7], False, 3, True, 0, 0)).data
    assert torch.equal(inputs[0], inputs[2])
    assert not torch.equal(inputs[0], inputs[1])
    assert torch.equal(before[0], torch.get_rng_state())
    assert (before[1] == np.random.get_state()[1]).all()
    assert before[2] == random.getstate()
