"""The training step is a plain Accelerate step."""

import json
from collections import Counter
from dataclasses import replace
from functools import partial

import pytest
import torch
from accelerate import Accelerator
from accelerate.optimizer import AcceleratedOptimizer
from jobs import largest_gap, train, weights
from torch.nn.parallel import DistributedDataParallel
from toys import TOY, rank, small, toy, toy_loss, toy_recipe

from anyrank.trainers.batching.sampler import GlobalBatchSampler

WATCHED = [
    (Accelerator, "prepare_model"),
    (Accelerator, "prepare_optimizer"),
    (Accelerator, "backward"),
    (Accelerator, "no_sync"),
    (Accelerator, "clip_grad_norm_"),
    (AcceleratedOptimizer, "step"),
    (DistributedDataParallel, "forward"),
    (DistributedDataParallel, "register_comm_hook"),
    (DistributedDataParallel, "_register_builtin_comm_hook"),
]


def count_calls(folder, hook):
    """Each rank keeps the number of calls to each watched function in a file."""
    counts = Counter()

    def watch(owner, name):
        function = getattr(owner, name)

        def counted(*args, **kwargs):
            counts[name] += 1
            (folder / f"calls-{rank()}.json").write_text(json.dumps(counts))
            return function(*args, **kwargs)

        setattr(owner, name, counted)

    for owner, name in WATCHED:
        watch(owner, name)
    if hook:
        hook()


def calls_on_two_ranks(folder, *flags, hook=None):
    train(folder / "run", *flags, "--clip", 1, "--max-steps", 2, processes=2, hook=partial(count_calls, folder, hook))
    first, second = (json.loads((folder / f"calls-{index}.json").read_text()) for index in (0, 1))
    assert first == second
    return first


PLAIN = {"prepare_model": 1, "prepare_optimizer": 1, "forward": 2, "backward": 2, "clip_grad_norm_": 2, "step": 2}
PLAIN |= {"register_comm_hook": 1}  # It sums the gradients, and keeps them apart from other collectives.


@pytest.mark.parametrize("flags", [[], ["--precision", "bf16"]])
def test_a_default_run_goes_through_accelerate_and_ddp(flags, tmp_path):
    assert calls_on_two_ranks(tmp_path, *small("snn"), *flags) == PLAIN


def test_accumulation_uses_no_sync(tmp_path):
    calls = calls_on_two_ranks(tmp_path, *TOY, "--accumulate", 2, hook=toy())
    assert calls == PLAIN | {"forward": 4, "backward": 4, "no_sync": 2}


class HandWrittenSGD(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    @torch.no_grad()
    def step(self, scale=1):
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter -= scale * group["lr"] * parameter.grad


def with_hand_written_optimizer(recipe):
    """It takes no closure, and leaves out some parameters that have gradients."""
    return replace(
        recipe,
        optimizer=lambda model: HandWrittenSGD(model[3].parameters()),
        schedule=lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5),
    )


def test_a_hand_written_optimizer_over_some_of_the_parameters_equals_a_plain_loop(tmp_path):
    flags = [*TOY, "--epochs", 1, "--lr", 0.1, "--clip", 0.1, "--precision", "fp64"]
    train(tmp_path, *flags, processes=2, hook=toy(with_hand_written_optimizer))

    recipe = with_hand_written_optimizer(toy_recipe())
    model = recipe.model.double()
    optimizer = recipe.optimizer(model)
    scheduler = recipe.schedule(optimizer)
    for spec in GlobalBatchSampler(18, 4, seed=0, training=True):
        inputs, labels = recipe.train[spec.indices]
        model.zero_grad()
        toy_loss(model, (inputs.double(), labels)).mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        scheduler.step()
    assert largest_gap(weights(tmp_path), model.state_dict()) < 1e-12
