"""--zero-redundancy divides the optimizer's state, and changes neither the result nor the checkpoints."""

import json
from dataclasses import replace
from functools import partial

import own_recipes
import research_recipes
import torch
from jobs import largest_gap, spawn, start_training, summary, weights
from safetensors import safe_open
from toys import TOY, rank, toy

import anyrank
from anyrank.trainers.trainer import Trainer

OPTIONS = {"precision": "fp64", "epochs": 3, "batch_size": 4, "log_with": ["none"], "threads": 1}


def one_optimizer_for_two_phases():
    model = own_recipes.mlp()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    first, last = (anyrank.Phase(name=name, loss=own_recipes.mean_loss, epochs=1, optimizer=optimizer) for name in "ac")
    between = anyrank.Phase(name="b", loss=own_recipes.mean_loss)
    return own_recipes.simple(model, loss=None, phases=[first, between, last])


RECIPES = [
    *(own_recipes.frozen_and_unused, own_recipes.own_optimizer, own_recipes.one_cycle, own_recipes.phases),
    *(research_recipes.gan, one_optimizer_for_two_phases),
]


def train_each(root, **options):
    for recipe in RECIPES:
        anyrank.train(recipe, out=root / recipe.__name__, **OPTIONS | options)


def tensors_of_checkpoint(run):
    with safe_open(max((run / "checkpoints").iterdir()), "pt") as file:
        return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118


def test_a_run_resumes_on_any_number_of_processes_with_it_or_without(tmp_path):
    spawn(partial(train_each, max_steps=4), tmp_path / "plain").wait()
    spawn(partial(train_each, max_steps=4, zero_redundancy=True), tmp_path / "moved", processes=2).wait()
    for recipe in RECIPES:
        plain, moved = (tensors_of_checkpoint(tmp_path / folder / recipe.__name__) for folder in ("plain", "moved"))
        assert largest_gap(plain, moved) < 1e-9, recipe.__name__

    spawn(partial(train_each, resume=True, max_steps=99), tmp_path / "plain").wait()
    spawn(partial(train_each, resume=True, max_steps=7), tmp_path / "moved", processes=3).wait()
    spawn(partial(train_each, resume=True, max_steps=99, zero_redundancy=False), tmp_path / "moved").wait()
    for recipe in RECIPES:
        plain, moved = (tmp_path / folder / recipe.__name__ for folder in ("plain", "moved"))
        assert summary(moved)["status"] == "done"
        assert largest_gap(weights(plain), weights(moved)) < 1e-9, recipe.__name__


def noting_the_state(file):
    toy()()
    run = Trainer.run

    def run_and_note(trainer):
        def size():
            return sum(state["exp_avg"].numel() for state in trainer.phase.step.optimizer.state.values())

        at_start = size()
        outcome = run(trainer)
        file.with_suffix(f".{rank()}").write_text(json.dumps([at_start, size()]))
        return outcome

    Trainer.run = run_and_note


def test_each_rank_holds_only_its_share_also_after_loading_and_saving(tmp_path):
    start_training(tmp_path / "run", *TOY, "--max-steps", 2, hook=toy()).wait()
    hook = partial(noting_the_state, tmp_path / "sizes")
    start_training(tmp_path / "run", "--resume", "--max-steps", 4, "--zero-redundancy", processes=2, hook=hook).wait()
    assert [json.loads((tmp_path / f"sizes.{rank}").read_text()) for rank in range(2)] == [[30, 30], [26, 26]]


class Normalized(torch.optim.SGD):
    def step(self, closure=None):
        torch.nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 0.1)
        return super().step(closure)


def with_normalized_steps(recipe):
    return replace(recipe, optimizer=partial(Normalized, lr=0.1))


def test_an_optimizer_that_may_couple_its_parameters_is_not_divided(tmp_path):
    flags = [*TOY, "--precision", "fp64", "--max-steps", 3, "--zero-redundancy"]
    start_training(tmp_path / "1", *flags, hook=toy(with_normalized_steps)).wait()
    job = start_training(tmp_path / "2", *flags, processes=2, hook=toy(with_normalized_steps)).wait()
    assert "--zero-redundancy has no effect on Normalized" in job.output
    assert largest_gap(weights(tmp_path / "1"), weights(tmp_path / "2")) < 1e-9
