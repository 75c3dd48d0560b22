"""Comparisons of the fast paths with their references, which run on the CPU and in the GPU tests alike."""

import copy
import math
from contextlib import ExitStack
from functools import partial

import snntorch
import torch
import torch.distributed as dist
from torch import nn

from anyrank.models import SpikingCNN, neurons
from anyrank.trainers import Options
from anyrank.trainers.batching.rng import fold_in
from anyrank.trainers.distributed.context import DistributedContext
from anyrank.trainers.invariance.batchnorm import CrossRankBatchNorm
from anyrank.trainers.invariance.precision import without_tf32
from anyrank.trainers.invariance.randomness.noise import fill_with_torch

# Each surrogate's gradient at a distance x from the threshold, with snnTorch's default for its slope k.
SLOPES = {
    "atan": lambda x, k=2: k / 2 / (1 + (math.pi / 2 * k * x) ** 2),
    "fast_sigmoid": lambda x, k=25: 1 / (k * x.abs() + 1) ** 2,
    "straight_through_estimator": torch.ones_like,
}


def counts(*shape, rate=0.15):
    return torch.poisson(torch.full(shape, rate), torch.Generator().manual_seed(0))


def firing_net(sensor, dtype=torch.float32, **settings):
    torch.manual_seed(0)
    model = SpikingCNN(sensor, **settings).to(dtype)
    for name, parameter in model.named_parameters():
        parameter.data *= 1 if name.endswith(("beta", "threshold")) else 4  # or the later layers stay silent
    return model


def in_full_precision(layer):
    """snnTorch's surrogates round gradients to float32, even in a float64 net."""
    slope = SLOPES[layer.spike_grad.name]
    if layer.spike_grad.slope:
        slope = partial(slope, k=layer.spike_grad.slope)
    layer.spike_grad = lambda x: (x > 0).to(x.dtype) + slope(x.detach()) * (x - x.detach())


def oracle_of(model):
    oracle = copy.deepcopy(model)
    oracle.backend = "snntorch"
    for layer in oracle:
        if isinstance(layer, snntorch.Leaky) and layer.threshold.dtype == torch.float64:
            in_full_precision(layer)
    return oracle


def spikes_and_gradients(model, *inputs):
    spikes = model(*inputs)
    upstream = torch.arange(spikes.numel(), device=spikes.device).sin().view_as(spikes).to(spikes.dtype)
    return spikes, torch.autograd.grad(spikes, list(model.parameters()), upstream)


def assert_agree(actual, expected):
    assert torch.equal(actual[0], expected[0])
    for grad, reference in zip(actual[1], expected[1], strict=True):
        tolerance = 1e-12 if grad.dtype == torch.float64 else 2e-4  # snnTorch itself rounds by up to 1e-4
        assert 0 <= (grad - reference).abs().max() < tolerance * reference.abs().max()


@without_tf32()
def compare_the_scan_with_snntorch(device):
    for dtype, settings in (
        (torch.float32, {}),
        (torch.float64, {"reset": "zero", "slope": 3}),
        (torch.float64, {"surrogate": "fast_sigmoid"}),
    ):
        model = firing_net((18, 20), dtype, beta=0.9, learn_beta=True, learn_threshold=True, **settings).to(device)
        frames = counts(2, 5, 2, 18, 20).to(device, dtype)
        expected = spikes_and_gradients(oracle_of(model), frames)
        assert expected[0].any()
        model.forward = lambda frames, model=model: model._layer_by_layer(frames, neurons.fused)[-1]
        assert_agree(spikes_and_gradients(model, frames), expected)
        assert neurons.fused_works(torch.device(device), dtype)
    print("compared")


def compare_tritons_noise_with_torchs(device):
    from anyrank.trainers.invariance.randomness.noise_triton import fill_with_triton

    keys = fold_in(5, torch.arange(3, device=device))
    cases = [
        (torch.float32, torch.float32, None),
        (torch.float64, torch.float64, None),
        (torch.bool, torch.float64, 0.9),
        (torch.bool, torch.float32, 0.3),
        (torch.float16, torch.float32, 0.3),
    ]
    for output_dtype, dtype, below in cases:
        expected, actual = torch.zeros(2, 70, 2, 1, 3, 5, dtype=output_dtype, device=device).permute(0, 4, 3, 2, 1, 5)
        fill_with_torch(expected, keys, (-3, 2), dtype, below)
        fill_with_triton(actual, keys, (-3, 2), dtype, below)
        assert torch.equal(actual, expected), (output_dtype, dtype)
    print("compared")


class WithActivation(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x).tanh()


LAYERS = [
    (lambda: WithActivation(3), (3, 2, 2)),
    (lambda: nn.BatchNorm1d(3), (3,)),
    (lambda: nn.BatchNorm1d(3, affine=False, momentum=None), (3, 4)),
    (lambda: nn.BatchNorm2d(3, eps=0.1), (3, 4, 5)),
    (lambda: nn.BatchNorm3d(3, track_running_stats=False), (3, 2, 3, 4)),
]


def compare_with_plain_batch_norm():
    distributed = DistributedContext(Options(model="none", threads=1))
    own = [slice(0, 4), slice(4, 5), None][distributed.rank]  # uneven, and the third has a padding sample
    torch.manual_seed(0)
    installed = ExitStack()
    for make, shape in LAYERS:
        plain = make().double().to(distributed.device)
        for parameter in plain.parameters():
            nn.init.normal_(parameter)
        spanning = copy.deepcopy(plain)
        installed.enter_context(CrossRankBatchNorm().installed(spanning)).is_padding = own is None

        for training in (True, True, False):
            x, upstream = torch.randn(2, 5, *shape, dtype=torch.float64).to(distributed.device)
            x = (x + 100).to(memory_format=torch.channels_last if x.dim() == 4 else torch.preserve_format)
            mine = x[own or slice(1)].clone().requires_grad_()
            expected, actual = plain.train(training)(x.requires_grad_()), spanning.train(training)(mine)
            expected.backward(upstream)
            actual.backward(upstream[own] if own else torch.zeros_like(actual))
            torch.testing.assert_close(actual, expected[own or slice(1)], atol=1e-11, rtol=0)
            torch.testing.assert_close(mine.grad, x.grad[own] if own else 0 * mine, atol=1e-11, rtol=0)

        torch.testing.assert_close(spanning.state_dict(), plain.state_dict(), atol=1e-11, rtol=0)
        for parameter, reference in zip(spanning.parameters(), plain.parameters(), strict=True):
            dist.all_reduce(total := torch.zeros_like(parameter) if parameter.grad is None else parameter.grad)
            torch.testing.assert_close(total, reference.grad, atol=1e-10, rtol=0)
    print(f"compared on {distributed.world_size}")
