"""What would go wrong on a GPU or on another platform, as far as a CPU can show it. tests/gpu has the real thing."""

import os
import platform
import signal
from unittest.mock import patch

import own_recipes
import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from jobs import spawn, summary
from torch import nn

import anyrank
from anyrank.launch import process_state
from anyrank.launch.process_state import preserve_process_state
from anyrank.trainers import Options, Phase
from anyrank.trainers.batching.rng import seeded_for_building
from anyrank.trainers.distributed.context import DistributedContext
from anyrank.trainers.invariance.precision import without_tf32
from anyrank.trainers.optim import make_optimizer

QUICK = {"epochs": 1, "batch_size": 4, "wandb": "disabled", "threads": 1}


def test_sgds_momentum_starts_at_zero_when_fp16_skips_the_first_step():
    model = nn.Linear(50, 50, bias=False)
    before = model.weight.detach().clone()
    optimizer = make_optimizer(
        model, [model.weight], Phase(name="any", loss=sum), Options(model="any", optimizer="sgd")
    )
    scaler = torch.amp.GradScaler("cpu")
    with patch.object(torch, "empty_like", lambda tensor: torch.full_like(tensor, torch.nan)):
        for factor in (torch.inf, 1):
            scaler.scale(factor * model.weight.sum()).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    torch.testing.assert_close(model.weight, before - 1e-3)


def test_building_a_recipe_seeds_the_gpus_generator_and_puts_it_back(monkeypatch):
    generator = torch.Generator()
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "manual_seed", generator.manual_seed)
    monkeypatch.setattr(torch.cuda, "get_rng_state", generator.get_state)
    monkeypatch.setattr(torch.cuda, "set_rng_state", generator.set_state)
    draws = []
    for number, seed in enumerate([0, 0, 1]):
        generator.manual_seed(number)
        with seeded_for_building(seed):
            draws.append(torch.rand((), generator=generator))
        assert generator.initial_seed() == number
    assert draws[0] == draws[1] != draws[2]


def check_tf32_switches():
    """These settings cannot all be undone, so this has a process of its own."""
    switches = (torch.backends.cudnn.conv, torch.backends.cudnn.rnn, torch.backends.cuda.matmul)

    def assert_off_for_a_while():
        before = [switch.fp32_precision for switch in switches]
        with without_tf32():
            assert "tf32" not in [switch.fp32_precision for switch in switches]
        assert [switch.fp32_precision for switch in switches] == before

    real_init = Accelerator.__init__

    def as_on_a_gpu_with_compile(*args, **kwargs):
        real_init(*args, **kwargs)
        torch.backends.cuda.matmul.allow_tf32 = True

    for users_choice in (False, True):
        torch.backends.cuda.matmul.allow_tf32 = users_choice
        with preserve_process_state(), patch.object(Accelerator, "__init__", as_on_a_gpu_with_compile):
            DistributedContext(Options(model="any", compile=True))
        assert torch.backends.cuda.matmul.allow_tf32 == users_choice

    torch.set_float32_matmul_precision("medium")
    assert_off_for_a_while()
    assert torch.get_float32_matmul_precision() == "medium"
    with without_tf32():
        assert not torch.backends.cudnn.allow_tf32  # A program that reads the old switch still can.
    torch.backends.cudnn.conv.fp32_precision = "ieee"
    with pytest.raises(RuntimeError):
        _ = torch.backends.cudnn.allow_tf32
    assert_off_for_a_while()


def train_as_on_windows(out):
    del dist.HashStore, os.sched_getaffinity, os.fork, signal.SIGKILL
    with patch.object(platform, "system", lambda: "Windows"):
        assert anyrank.train(own_recipes.padded_transformer, out=out, **QUICK).summary["warnings"] == []
        with pytest.raises(anyrank.UsageError, match="On Windows, run it in WSL"):
            anyrank.train(own_recipes.padded_transformer, out=out / "two", processes=2, **QUICK)


def check_settings_and_platforms(out):
    check_tf32_switches()
    train_as_on_windows(out)


def test_tf32_stays_as_the_user_set_it_by_either_switch_and_one_process_trains_on_windows(tmp_path):
    spawn(check_settings_and_platforms, tmp_path).wait()
    assert summary(tmp_path)["status"] == "done"


def train_where_torch_has_mpi(out):
    with patch.object(dist, "is_mpi_available", lambda: True):
        anyrank.train(own_recipes.simple, out=out, **QUICK)


def test_cpu_ranks_never_choose_mpi(tmp_path):
    spawn(train_where_torch_has_mpi, tmp_path, processes=2).wait()
    assert summary(tmp_path)["processes"] == 2


@pytest.mark.parametrize(("is_supported", "expected"), [(True, [None, "0"]), (False, ["1", "0"])])
def test_rtx_40_cards_get_the_nccl_settings_that_the_user_has_not_made(is_supported, expected, monkeypatch):
    monkeypatch.setattr(os, "environ", {"NCCL_IB_DISABLE": "0"})
    monkeypatch.setattr(process_state, "check_cuda_p2p_ib_support", lambda: is_supported)
    process_state.avoid_unsupported_nccl_transports()
    assert [os.environ.get(name) for name in ("NCCL_P2P_DISABLE", "NCCL_IB_DISABLE")] == expected


def mock_cudnn_rnn(x, *args):
    """Like the real one, it draws its mask from a generator of its own, which every rank starts alike."""
    dropout = args[10]
    mask = torch.rand(x.shape, generator=torch.Generator().manual_seed(0)) >= dropout
    return x * mask, *(x.new_empty(0) for _ in range(4))


def with_mock_rnn(dropout=0.5):
    def loss(model, batch):
        x = batch[0]
        if x.dtype == torch.float32:  # A GPU's fused attention does not run in fp64 either.
            with torch.library._scoped_library("aten", "IMPL") as library:
                library.impl("_cudnn_rnn", mock_cudnn_rnn, "CPU")
                sizes = (3, 4, 0, 2, True)  # The mode, the hidden size, the projection, the layers, batch_first.
                x, *_ = torch._cudnn_rnn(x, [], 0, None, x, None, *sizes, dropout, model.training, False, [], None)
        return nn.functional.cross_entropy(model(x), batch[1])

    return own_recipes.simple(loss=loss)


def test_dropout_inside_cudnns_rnn_is_no_fault(tmp_path):
    assert anyrank.train(with_mock_rnn, out=tmp_path, **QUICK).summary["warnings"] == []
