import torch
from jobs import spawn
from references import compare_with_plain_batch_norm
from torch import nn

from anyrank.trainers.invariance import batchnorm
from anyrank.trainers.invariance.batchnorm import CrossRankBatchNorm


def test_equals_plain_batch_norm_on_the_whole_batch():
    assert spawn(compare_with_plain_batch_norm, processes=3).wait().output.count("compared on 3") == 3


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
        assert running_mean is not None  # Without it, the real kernel takes its dtype from a half-precision input.
        mean = counts @ means / counts.sum()
        var = counts @ (invstds**-2 - eps + (means - mean) ** 2) / counts.sum()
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
