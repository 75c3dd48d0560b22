"""Cards whose memory is really too small. torch's allocator is given a limit, and raises its own errors."""

from functools import partial

import pytest
import torch
from gpus import TWO_RANKS, assert_ran_on_a_gpu, left_to_long_run, on_gpus
from jobs import largest_gap, spawn, summary, train, weights
from running_out import Fault, plant
from torch import nn
from torch.utils.data import TensorDataset
from toys import TOY, rank, toy

import anyrank

pytestmark = pytest.mark.gpu(1)

MIB = 2**20
OPTIONS = {"precision": "fp64", "epochs": 2, "log_with": ["none"], "threads": 1}


def pointwise(middle, depth, points, samples):
    """Each layer's output takes `points` / 16,384 MiB for each sample, and little time."""
    layers = [layer for _ in range(depth) for layer in (nn.Linear(8, 8), *middle(), nn.Tanh())]
    data = TensorDataset(torch.randn(samples, 8), torch.randn(samples))
    grid = torch.randn(points, 8)
    model = nn.Sequential(*layers)
    model.register_buffer("grid", grid)

    def loss(model, batch):
        inputs = (batch[0][:, None] + model.grid).flatten(0, 1)
        return (model(inputs).view(len(batch[0]), -1).mean(1) - batch[1]).square()

    return anyrank.Recipe(model=model, train=data, val=data, loss=loss, optimizer=partial(torch.optim.SGD, lr=0.1))


def many_samples():
    return pointwise(list, depth=8, points=4096, samples=64)


def batch_norm():
    return pointwise(lambda: [nn.BatchNorm1d(8)], depth=8, points=4096, samples=32)


def large_samples():
    return pointwise(list, depth=24, points=2**16, samples=2)


def large_optimizer():
    model = nn.Sequential(*(layer for _ in range(8) for layer in (nn.Linear(1200, 1200), nn.Tanh())))
    data = TensorDataset(torch.randn(8, 1200))
    return anyrank.Recipe(model=model, train=data, val=data, loss=lambda model, batch: model(batch[0]).square().mean(1))


def train_within(limit_mib, on_rank, recipe, out, options):
    """The limit is on top of what the process holds after one matrix product, which includes cuBLAS's workspaces."""
    device = torch.device("cuda", rank() % torch.cuda.device_count())
    with torch.cuda.device(device):
        weight = torch.ones(2, 2, device=device, requires_grad=True)
        nn.functional.linear(weight, weight, weight[0]).sum().backward()
    if limit_mib and on_rank in (None, rank()):
        limit = torch.cuda.memory_reserved(device) + limit_mib * MIB
        torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info(device)[1], device)
    anyrank.train(recipe, out=out, **OPTIONS | options)


@pytest.mark.parametrize(
    ("recipe", "batch_size", "processes", "limit_mib", "on_rank", "flag"),
    [
        left_to_long_run(many_samples, 32, 1, 50, None, "--max-micro-batch"),
        (many_samples, 64, 2, 50, 1, "--max-micro-batch"),
        (batch_norm, 32, 2, 80, 0, "--recompute"),
        (large_samples, 1, 1, 70, None, "--offload-activations"),
        (large_optimizer, 4, 2, 340, None, "--zero-redundancy"),
    ],
)
def test_a_run_on_too_small_a_card_ends_as_on_a_large_one(
    recipe, batch_size, processes, limit_mib, on_rank, flag, tmp_path
):
    options = {"batch_size": batch_size}
    spawn(train_within, None, None, recipe, tmp_path / "large", options, env=on_gpus(1)).wait()
    ranks = TWO_RANKS if processes == 2 else {"env": on_gpus(1)}
    job = spawn(train_within, limit_mib, on_rank, recipe, tmp_path / "small", options, **ranks).wait()

    small = summary(tmp_path / "small")
    assert_ran_on_a_gpu(small)
    assert small["processes"] == processes
    assert {finding["id"] for finding in small["findings"]} == {"out-of-memory"}
    assert flag in job.output
    assert largest_gap(weights(tmp_path / "large"), weights(tmp_path / "small")) < 1e-9
    assert small["val"] == pytest.approx(summary(tmp_path / "large")["val"], abs=1e-9)


def test_a_card_on_which_nothing_helps_gets_figures_and_a_checkpoint(tmp_path):
    job = spawn(train_within, 300, None, large_optimizer, tmp_path, {"batch_size": 4}, env=on_gpus(1)).wait(1)
    assert "in the optimizer. Apart from activations, a process holds 88.0 MiB of weights" in job.output
    assert "Add GPUs, with --zero-redundancy" in job.output
    assert (tmp_path / "checkpoints/step-000000000.safetensors").exists()


def test_fp16_keeps_its_scale_through_retries_and_a_divided_optimizer(tmp_path):
    flags = [*TOY, "--precision", "fp16", "--epochs", 3]
    faults = [Fault("forward", 1), Fault("backward", 7, 1, 0.5), Fault("optimizer", 9, 1)]
    train(tmp_path / "calm", *flags, hook=toy(), **TWO_RANKS)
    job = train(tmp_path / "disturbed", *flags, hook=partial(plant, faults, toy()), **TWO_RANKS)
    assert "--zero-redundancy" in job.output
    assert largest_gap(weights(tmp_path / "calm"), weights(tmp_path / "disturbed")) == 0
