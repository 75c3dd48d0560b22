import copy
from contextlib import ExitStack

import pytest
import torch
import torch.distributed as dist
from jobs import spawn
from torch import nn

from anyrank.trainers import Options
from anyrank.trainers.distributed.context import DistributedContext
from anyrank.trainers.invariance import batchnorm
from anyrank.trainers.invariance.batchnorm import CrossRankBatchNorm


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
            if (
                own or distributed.device.type not in batchnorm.SYNC_BATCH_NORM_DEVICES
            ):  # there a padding sample passes unchanged
                torch.testing.assert_close(actual, expected[own or slice(1)], atol=1e-11, rtol=0)
            torch.testing.assert_close(mine.grad, x.grad[own] if own else 0 * mine, atol=1e-11, rtol=0)

        torch.testing.assert_close(spanning.state_dict(), plain.state_dict(), atol=1e-11, rtol=0)
        for parameter, reference in zip(spanning.parameters(), plain.parameters(), strict=True):
            dist.all_reduce(total := torch.zeros_like(parameter) if parameter.grad is None else parameter.grad)
            torch.testing.assert_close(total, reference.grad, atol=1e-10, rtol=0)
    print(f"compared on {distributed.world_size}")


def test_equals_plain_batch_norm_on_the_whole_batch():
    assert spawn(compare_with_plain_batch_norm, processes=3).wait().output.count("compared on 3") == 3


@pytest.mark.gpu(3)
def test_equals_plain_batch_norm_on_gpus():
    assert spawn(compare_with_plain_batch_norm, processes=3, env={}).wait().output.count("compared on 3") == 3


def test_the_layers_are_left_as_they_were():
    layer = nn.BatchNorm1d(3)
    with CrossRankBatchNorm().installed(layer):
        assert "forward" in vars(layer)
    assert layer.forward.__func__ is nn.BatchNorm1d.forward


def with_cuda_kernels_on_the_cpu():
    """torch's SyncBatchNorm runs as it is, on plain formulas in place of its five CUDA kernels."""

    def rows(x):
        return x.movedim(1, -1).flatten(0, -2)

    def by_channel(formula, *maps):
        return formula(*(each.movedim(1, -1) for each in maps)).movedim(-1, 1)

    def gather(_x, means, invstds, running_mean, running_var, momentum, eps, counts):
        mean = counts @ means / counts.sum()
        var = counts @ (invstds**-2 - eps + (means - mean) ** 2) / counts.sum()
        if running_mean is not None:
            running_mean.lerp_(mean, momentum)
            running_var.lerp_(var * counts.sum() / (counts.sum() - 1), momentum)
        return mean, (var + eps).rsqrt()

    def normalise(x, weight, bias, mean, invstd, _eps):
        return by_channel(lambda x: (x - mean) * invstd if weight is None else (x - mean) * invstd * weight + bias, x)

    def reduce(grad, x, mean, invstd, *_):
        total, moment = rows(grad).sum(0), (rows(grad) * (rows(x) - mean)).sum(0)
        return total, moment, moment * invstd, total

    def back(grad, x, mean, invstd, weight, total, moment, counts):
        scale, n = invstd if weight is None else invstd * weight, counts.sum()
        return by_channel(lambda grad, x: (grad - total / n - (x - mean) * invstd**2 * moment / n) * scale, grad, x)

    torch.batch_norm_stats = lambda x, eps: (rows(x).mean(0), (rows(x).var(0, correction=0) + eps).rsqrt())
    torch.batch_norm_gather_stats_with_counts, torch.batch_norm_elemt = gather, normalise
    torch.batch_norm_backward_reduce, torch.batch_norm_backward_elemt = reduce, back
    batchnorm.SYNC_BATCH_NORM_DEVICES, batchnorm._Normalize = {"cpu"}, None
    compare_with_plain_batch_norm()


def test_the_gpu_path_takes_uneven_micro_batches_and_padding_samples():
    assert spawn(with_cuda_kernels_on_the_cpu, processes=3).wait().output.count("compared on 3") == 3
